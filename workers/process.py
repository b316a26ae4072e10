"""The worker's handle on one rank's process."""

import json
import os
import queue
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from typing import IO, Any

Events = queue.SimpleQueue[tuple["RankProcess", dict[str, Any]]]


class RankProcess:
    """Threads do the reading and writing, so that a rank that hangs cannot block its worker."""

    def __init__(self, events: Events) -> None:
        self.events = events
        self.silence = 0.0
        # -P keeps the user's own files off the import path. A session of its own keeps Ctrl-C from
        # reaching the rank before the worker has saved its rows.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.rank"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
            env=os.environ | {"HF_HUB_OFFLINE": "1", "TOKENIZERS_PARALLELISM": "true"},
        )
        self._outbox: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        for loop, pipe in ((self._write, self._process.stdin), (self._read, self._process.stdout)):
            threading.Thread(target=loop, args=[pipe], daemon=True).start()

    def send(self, command: dict[str, Any]) -> None:
        self._outbox.put(command)

    def kill(self) -> None:
        self._process.kill()
        self._outbox.put(None)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(3)

    def _write(self, pipe: IO[bytes]) -> None:
        with suppress(BrokenPipeError), pipe:
            while command := self._outbox.get():
                pipe.write(json.dumps(command).encode() + b"\n")
                pipe.flush()

    def _read(self, pipe: IO[bytes]) -> None:
        with pipe:
            for line in pipe:
                if line.endswith(b"\n"):
                    self.silence = 0.0
                    self.events.put((self, json.loads(line)))
        code = self._process.wait()
        cause = (
            f"exited with code {code}"
            if code >= 0
            else f"was killed by signal {-code} ({signal.strsignal(-code)})"
        )
        self.events.put((self, {"event": "exited", "cause": cause, "killed": code == -signal.SIGKILL}))
