"""Run the server that --engine-command starts for one model, and keep its output."""

import logging
import os
import re
import shlex
import socket
import subprocess
import tempfile
import threading
import time
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path

import psutil

from ..tied_process import TiedProcess
from .options import RemoteOptions

GRACE_SECONDS = 5  # from its SIGTERM to its SIGKILL
LOG_BYTES = 32 << 20  # after which the file starts afresh. A server may write a line for each request
KEPT_LOGS = 20  # of servers that have failed
_OUR_SECRETS = ("BATCHLINE_", "AWS_", "PG")
_ENVIRONMENT = {
    **dict.fromkeys(["VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_DISABLE_TELEMETRY"], "1"),
    "RAY_USAGE_STATS_ENABLED": "0",
    "PYTHONUNBUFFERED": "1",
}
# A Python exception is a better cause than any other line that speaks of an error, such as a traceback's heading.
_ERROR_LINES = (
    re.compile(r"\b[\w.]*(Error|Exception): .*"),
    re.compile(r".*\b(error|failed|fatal)\b.*", re.IGNORECASE),
)
_COLOURS = re.compile(r"\x1b\[[\d;]*m")
_HARMLESS = re.compile(r"\b(WARNING|INFO|DEBUG)\b|Warning:")

log = logging.getLogger("batchline")


class ServerProcess:
    """Own one start of the command, which ends when the worker does, however that ends. A failure's log is kept."""

    def __init__(self, options: RemoteOptions, model: str) -> None:
        """Start the server on a free port of the loopback interface. Raises OSError."""
        self._redact = options.redact
        command = options.command or ""
        if model.startswith("-"):
            raise OSError("its name starts with a dash, and would be taken for a flag")
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self._port = listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self._port}/v1"
        words = shlex.split(command)
        if (
            any(os.path.basename(word).partition(".")[0] == "vllm" for word in words)
            and "--host" not in command
        ):
            # Alone among the usual servers, it would listen on every interface.
            words += ["--host", "127.0.0.1"]
        arguments = [word.replace("{port}", str(self._port)).replace("{model}", model) for word in words]
        environment = {name: value for name, value in os.environ.items() if not name.startswith(_OUR_SECRETS)}
        environment |= _ENVIRONMENT | ({"CUDA_VISIBLE_DEVICES": options.cards} if options.cards else {})
        self._run = TiedProcess(
            arguments, GRACE_SECONDS, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=environment
        )
        self._log = _new_log(options.logs)
        self._has_failed = False
        self._stopping = threading.Lock()
        self._first_errors: dict[re.Pattern[str], str] = {}  # since it started, or became ready
        self._last_line = ""
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self) -> None:
        assert self._run.process.stdout
        with self._run.process.stdout as output, open(self._log or os.devnull, "ab", buffering=0) as file:
            for raw in output:
                line = self._redact(raw.decode(errors="replace"))
                with suppress(OSError):  # a full disk must not stop the server
                    if self._log and file.seek(0, os.SEEK_END) > LOG_BYTES:
                        file.truncate(0)
                    file.write(line.encode())
                self._note(_COLOURS.sub("", line).strip()[:1000])

    def _note(self, line: str) -> None:
        self._last_line = line or self._last_line
        for pattern in _ERROR_LINES:
            if (
                pattern not in self._first_errors
                and (found := pattern.search(line))
                and not _HARMLESS.search(line)
            ):
                self._first_errors[pattern] = found[0]

    def why_ended(self) -> str | None:
        """Say why the server has ended, or None while it runs."""
        code = self._run.process.poll()
        if code is None:
            return None
        self._reader.join(0.5)
        cause = f"it ended with code {code}" if code >= 0 else f"it was killed by signal {-code}"
        return self.note_failure(cause)

    def note_failure(self, cause: str) -> str:
        """Keep the log, and add to a failure's cause the first error in it, or else its last line, and its name."""
        self._has_failed = True
        if said := next(filter(None, map(self._first_errors.get, _ERROR_LINES)), self._last_line):
            cause += f", after saying: {said[:400].rstrip('.')}"
        return f"{cause}. Its whole output is in {self._log}" if self._log else cause

    def note_ready(self) -> None:
        """Forget the errors that it has outlived, and warn if it listens beyond this machine."""
        self._first_errors = {}
        with suppress(psutil.Error):
            leader = psutil.Process(self._run.process.pid)
            for process in (leader, *leader.children(recursive=True)):
                for own in process.net_connections():
                    is_server = own.status == "LISTEN" and own.laddr.port == self._port
                    if is_server and not ip_address(own.laddr.ip).is_loopback:
                        advice = "Give its command --host 127.0.0.1"
                        log.warning("the engine listens on %s. %s", own.laddr.ip, advice)

    def stop(self) -> None:
        """Stop the server, and return once it has gone and its memory with it."""
        with self._stopping:
            if not self._run.asked_to_stop:
                self._run.stop()
        if self._log and not self._has_failed:
            self._log.unlink(missing_ok=True)


def _new_log(folder: Path | None) -> Path | None:
    """Make a file that only its owner can read, and remove the oldest ones. None if the folder cannot be written."""
    if folder:
        with suppress(OSError):
            folder.mkdir(0o700, parents=True, exist_ok=True)
            for old in sorted(folder.glob("*.log"), key=os.path.getmtime)[:-KEPT_LOGS]:
                old.unlink()
            descriptor, path = tempfile.mkstemp(".log", time.strftime("%Y%m%d-%H%M%S-"), folder)
            os.close(descriptor)
            return Path(path)
    return None
