"""The operator's own command, which runs while there is no job."""

import logging
import os
import select
import signal
import subprocess
import time
from contextlib import suppress

CALM_SECONDS = 1.0  # without a job, before it starts
MAX_PAUSE_SECONDS = 300.0
# Shares the command's process group, and ends it when our pipe closes, which it also does if we are killed.
_KEEPER = 'trap "" TERM; read line; kill -TERM 0; sleep "$0"; kill -KILL 0'

log = logging.getLogger("batchline")


class Idling:
    def __init__(self, command: str | None, grace: float) -> None:
        self._command, self._grace = command, grace
        self._running: tuple[subprocess.Popen[bytes], subprocess.Popen[bytes], int] | None = None
        self._due, self._pause = time.monotonic() + CALM_SECONDS, CALM_SECONDS

    @property
    def due(self) -> bool:
        return bool(self._command) and self._gone() and time.monotonic() >= self._due

    def start(self) -> None:
        # Its shell may end before its program does. This pipe closes only when both have.
        watched, inherited = os.pipe()
        keeper = subprocess.Popen(
            ["sh", "-c", _KEEPER, str(self._grace)], stdin=subprocess.PIPE, process_group=0
        )
        command = subprocess.Popen(
            self._command or "",
            shell=True,
            stdin=subprocess.DEVNULL,
            pass_fds=[inherited],
            process_group=keeper.pid,
        )
        os.close(inherited)
        self._running = keeper, command, watched
        log.info("started the idle command")

    def stop(self) -> bool:
        """True once it has gone, and its memory with it."""
        if self._running and (pipe := self._running[0].stdin) and not pipe.closed:
            log.info("stopping the idle command")
            pipe.close()
        self._due, self._pause = time.monotonic() + CALM_SECONDS, CALM_SECONDS
        return self._gone()

    def _gone(self) -> bool:
        if self._running:
            keeper, command, watched = self._running
            if command.poll() is None or (
                keeper.poll() is None and not select.select([watched], [], [], 0)[0]
            ):
                return False
            with suppress(ProcessLookupError):
                os.killpg(keeper.pid, signal.SIGKILL)
            if keeper.stdin and not keeper.stdin.closed:
                self._pause = min(2 * self._pause, MAX_PAUSE_SECONDS)
                self._due = time.monotonic() + self._pause
                log.info(
                    "the idle command ended with code %d; it starts again in %.0f s",
                    command.returncode,
                    self._pause,
                )
                keeper.stdin.close()
            keeper.wait()
            os.close(watched)
            self._running = None
        return True
