"""The worker's handle on one rank's process."""

import json
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from typing import IO, Any

Events = queue.SimpleQueue[tuple["RankProcess", dict[str, Any]]]
# With the last, asking whether there is a GPU does not start CUDA, which would not survive a fork.
_ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "TOKENIZERS_PARALLELISM": "true", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}


class _Standby:
    """Started when it is first needed, and again if it has died."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def fork(self, commands: int, events: int) -> None:
        if not self._process or self._process.poll() is not None:
            self._socket, theirs = socket.socketpair()
            # -P keeps the user's own files off the import path. A session of its own keeps Ctrl-C from
            # reaching the ranks before the worker has saved their rows.
            with theirs:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", "batchline.workers.rank.forkserver"],
                    stdin=theirs.fileno(),
                    stdout=2,
                    start_new_session=True,
                    env=os.environ | _ENVIRONMENT,
                )
        with suppress(ConnectionError):  # the rank's pipes then close, which says that it is gone
            socket.send_fds(self._socket, [b"."], [commands, events])

    def kill(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()


_standby = _Standby()


class RankProcess:
    """Threads do the reading and writing, so that a rank that hangs cannot block its worker."""

    def __init__(self, events: Events) -> None:
        self.events = events
        self.silence = 0.0
        self._pid: int | None = None
        self._gone = threading.Event()
        self._outbox: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        (their_input, commands), (news, their_output) = os.pipe(), os.pipe()
        _standby.fork(their_input, their_output)
        os.close(their_input)
        os.close(their_output)
        for loop, pipe in ((self._write, os.fdopen(commands, "wb")), (self._read, os.fdopen(news, "rb"))):
            threading.Thread(target=loop, args=[pipe], daemon=True).start()

    def send(self, command: dict[str, Any]) -> None:
        self._outbox.put(command)

    def kill(self) -> None:
        self._outbox.put(None)
        if self._pid and not self._gone.is_set():
            with suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)
        if not self._gone.wait(2 if self._pid else 0):  # the standby has not answered, and may be stuck
            _standby.kill()

    def _write(self, pipe: IO[bytes]) -> None:
        with suppress(BrokenPipeError), pipe:
            while command := self._outbox.get():
                pipe.write(json.dumps(command).encode() + b"\n")
                pipe.flush()

    def _read(self, pipe: IO[bytes]) -> None:
        with pipe:
            for line in pipe:
                try:
                    event = json.loads(line)
                except ValueError:  # cut short by the rank's death
                    continue
                self.silence, self._pid = 0.0, event.get("pid", self._pid)
                self.events.put((self, event))
        self._gone.set()
        self.events.put((self, {"event": "exited", "cause": "exited", "killed": False}))
