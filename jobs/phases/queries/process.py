"""Start a query's process, hold it to its caps, and read its result."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Self, TypeVar

import psutil
import pyarrow as pa

from ....storage.errors import BatchlineError, Refused, Unavailable
from ...settings import Settings
from .messages import Exit, Order

T = TypeVar("T")

# Leads the child's process group. It ends the child and removes its folder at a line, or when we are killed.
_KEEPER = 'trap "" TERM; read line; kill -TERM 0; rm -rf "$0"'
# pyarrow and DuckDB would import numpy and pandas if they could, which takes longer than most queries.
_CHILD = """
import signal, sys
signal.signal(signal.SIGTERM, signal.SIG_DFL)
signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
sys.modules.update(numpy=None, pandas=None)
sys.path[:] = sys.argv[1:]
from queries.child import main
main()
"""
_PASSED_VARIABLES = ("LD_LIBRARY_PATH", "PYTHONHOME")
_WATCH_SECONDS = 0.02


class BadQuery(Refused):
    """Say why a query cannot run, or failed. `is_about_types` says that other types of column might mend it."""

    def __init__(self, message: str, is_about_types: bool = False) -> None:
        super().__init__(message)
        self.is_about_types = is_about_types


@contextmanager
def start_query(order: Order, folder: Path, settings: Settings) -> Iterator[pa.RecordBatchReader]:
    """Give the result of a new child, which works in the folder. Neither of those outlives the block."""
    variables = {name: os.environ[name] for name in _PASSED_VARIABLES if name in os.environ}
    libraries = [*map(os.path.abspath, filter(None, sys.path)), str(Path(__file__).parent.parent)]
    with ExitStack() as stack:
        try:
            keeper = subprocess.Popen(
                ["/bin/sh", "-c", _KEEPER, folder],
                stdin=subprocess.PIPE,
                env={"PATH": os.defpath},
                process_group=0,
            )
            stack.callback(keeper.communicate, b"\n")
            child = subprocess.Popen(
                [sys.executable, "-P", "-c", _CHILD, *libraries],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                cwd=folder,
                env=variables | {"TZ": "UTC", "PYTHONUTF8": "1"},
                process_group=keeper.pid,
            )
        except OSError as error:
            raise Unavailable(f"cannot start a process for the query: {error}") from error
        stack.enter_context(child)
        result = _Result(child, settings)
        stack.callback(result.close)
        yield pa.RecordBatchReader.from_batches(result.open(order), result)


class _Result:
    """The batches that a child writes, and the watchdog that kills it at a cap.

    The batches end only once the child has exited well. After a failure, every read raises it.
    """

    def __init__(self, child: subprocess.Popen[bytes], settings: Settings) -> None:
        self._child = child
        self._settings = settings
        self._failure: BatchlineError | None = None
        self._bytes = 0
        self._is_waiting = False
        self._closed = threading.Event()
        self._watchdog = threading.Thread(target=self._watch, name="query watchdog", daemon=True)
        self._watchdog.start()

    def open(self, order: Order) -> pa.Schema:
        """Send the order, and wait for the result's columns."""
        assert self._child.stdin
        with suppress(BrokenPipeError), self._child.stdin as pipe:  # its exit status will say why
            pipe.write(json.dumps(asdict(order)).encode())
        self._stream = self._wait_for(lambda: pa.ipc.open_stream(self._child.stdout))
        return self._stream.schema

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> pa.RecordBatch:
        batch = self._wait_for(self._stream.read_next_batch)
        self._bytes += batch.nbytes
        if self._bytes > self._settings.query_disk:
            raise self._stop(_out_of_disk(self._settings))
        return batch

    def close(self) -> None:
        self._stop(Unavailable("the query was stopped before its result was read"))
        self._closed.set()
        self._watchdog.join()

    def _wait_for(self, read: Callable[[], T]) -> T:
        if self._failure:
            raise self._failure
        self._is_waiting = True
        try:
            return read()
        except (StopIteration, OSError, pa.ArrowInvalid):
            # A stream that is cut between two batches looks whole, so only the exit status can tell.
            if self._child.wait() == 0:
                raise
            raise self._stop(self._explain_exit()) from None
        finally:
            self._is_waiting = False

    def _stop(self, failure: BatchlineError) -> BatchlineError:
        """Kill the child, and give the first reason that there was to."""
        self._failure = self._failure or failure
        self._child.kill()
        return self._failure

    def _watch(self) -> None:
        """Watch resident memory, since allocators reserve far more than they use, which an rlimit would count."""
        waited, last = 0.0, time.monotonic()
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(self._child.pid)
            while not self._closed.wait(_WATCH_SECONDS) and self._child.returncode is None:
                now = time.monotonic()
                if self._is_waiting:  # a slow reader is no fault of the query's
                    waited += now - last
                last = now
                if process.memory_info().rss > self._settings.query_memory:
                    self._stop(_out_of_memory(self._settings))
                elif max(waited, process.cpu_times().user) > self._settings.query_seconds:
                    self._stop(_over_cap(f"{self._settings.query_seconds:g} seconds", "query_seconds"))

    def _explain_exit(self) -> BatchlineError:
        assert self._child.stderr
        cause = self._child.stderr.read().decode(errors="replace").strip()
        match status := self._child.returncode:
            case Exit.BAD_QUERY | Exit.BAD_TYPES:
                return BadQuery(cause, is_about_types=status == Exit.BAD_TYPES)
            case Exit.OUT_OF_MEMORY:
                return _out_of_memory(self._settings)
            case Exit.OUT_OF_DISK:
                return _out_of_disk(self._settings)
            case Exit.BAD_MACHINE:
                return Unavailable(f"the query cannot use its temporary files: {cause}")
            case _ if -status in (signal.SIGSEGV, signal.SIGABRT, signal.SIGFPE):
                return BadQuery(
                    f"the query crashed DuckDB ({signal.Signals(-status).name}). Write it another way."
                )
            case _:
                return Unavailable(f"the query's process ended with status {status}. {cause[-500:]}".strip())


def _out_of_memory(settings: Settings) -> BadQuery:
    return _over_cap(f"{settings.query_memory.human_readable(decimal=True)} of memory", "query_memory")


def _out_of_disk(settings: Settings) -> BadQuery:
    return _over_cap(f"{settings.query_disk.human_readable(decimal=True)} of disk", "query_disk")


def _over_cap(amount: str, setting: str) -> BadQuery:
    return BadQuery(f"the query needs more than {amount}. Make it do less, or raise the setting {setting}.")
