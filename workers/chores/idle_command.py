"""The operator's own command, which runs while there is no job."""

import logging
import os
import select
import signal
import subprocess
import time
from contextlib import suppress

CALM_SECONDS = 1.0  # without a job, before it starts
MAX_PAUSE_SECONDS = 300.0  # before a command that keeps ending is started again
# Leads the command's process group, and ends the group when our pipe closes, as it also does if we are killed.
_KEEPER = 'trap "" TERM; read line; kill -TERM 0; sleep "$0"; kill -KILL 0'

log = logging.getLogger("batchline")


class _Run:
    """One start of the command, in a process group of its own."""

    def __init__(self, command: str, grace: float) -> None:
        self.asked_to_stop = False
        # The command's shell may end before its program does. This pipe closes only when both have.
        self._alive_pipe, inherited = os.pipe()
        self._keeper = subprocess.Popen(
            ["sh", "-c", _KEEPER, str(grace)], stdin=subprocess.PIPE, process_group=0
        )
        self.shell = subprocess.Popen(
            command,
            shell=True,
            stdin=subprocess.DEVNULL,
            pass_fds=[inherited],
            process_group=self._keeper.pid,
        )
        os.close(inherited)

    def ask_to_stop(self) -> None:
        self.asked_to_stop = True
        if self._keeper.stdin:
            self._keeper.stdin.close()

    def has_ended(self) -> bool:
        if self.shell.poll() is None:
            return False
        pipe_closed = bool(select.select([self._alive_pipe], [], [], 0)[0])
        return pipe_closed or self._keeper.poll() is not None

    def clean_up(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._keeper.pid, signal.SIGKILL)
        self._keeper.communicate()
        os.close(self._alive_pipe)


class IdleCommand:
    """Owns at most one run of --idle-command. With no command it is never due, and always stopped."""

    def __init__(self, command: str | None, grace: float) -> None:
        self._command = command
        self._grace = grace
        self._run: _Run | None = None
        self._wait(CALM_SECONDS)

    def is_due(self) -> bool:
        return bool(self._command) and self._is_gone() and time.monotonic() >= self._due_at

    def start(self) -> None:
        self._run = _Run(self._command or "", self._grace)
        log.info("started the idle command")

    def stop(self) -> bool:
        """Does not wait. True once the command has gone, and its memory with it."""
        if self._run and not self._run.asked_to_stop:
            log.info("stopping the idle command")
            self._run.ask_to_stop()
        self._wait(CALM_SECONDS)
        return self._is_gone()

    def _wait(self, seconds: float) -> None:
        self._pause = seconds
        self._due_at = time.monotonic() + seconds

    def _is_gone(self) -> bool:
        if self._run and self._run.has_ended():
            if not self._run.asked_to_stop:
                self._wait(min(2 * self._pause, MAX_PAUSE_SECONDS))
                code = self._run.shell.returncode
                log.info("the idle command ended with code %d; it starts again in %.0f s", code, self._pause)
            self._run.clean_up()
            self._run = None
        return self._run is None
