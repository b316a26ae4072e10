"""A rank hears from its worker on standard input, and answers on standard output, in JSON lines."""

import json
import os
import queue
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from ...engine.pipeline.ring import PeerLost
from ...models.errors import ModelError, out_of_memory

BEAT_SECONDS = 0.5


class Line:
    """The pipes to the worker. A rank ends as soon as they close, so none outlives its worker."""

    def __init__(self) -> None:
        self._out = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)  # whatever a library prints must not reach the worker as an event
        self._lock = threading.Lock()
        self._commands: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self.watchdog: Callable[[], dict[str, Any]] = lambda: {"stuck_for": 0, "loading": True}
        for loop in (self._listen, self._beat):
            threading.Thread(target=loop, daemon=True).start()

    def tell(self, event: str, **details: Any) -> None:
        try:
            with self._lock:
                self._out.write(json.dumps({"event": event, **details}).encode() + b"\n")
                self._out.flush()
        except BrokenPipeError:
            os._exit(0)

    def hear(self, timeout: float | None = None) -> dict[str, Any]:
        """Empty if no command came in time."""
        try:
            return json.loads(self._commands.get(timeout=timeout))
        except queue.Empty:
            return {}

    def fail(self, error: BaseException) -> NoReturn:
        """For any thread."""
        if isinstance(error, PeerLost):
            time.sleep(1)  # the rank that failed has the real cause, so let it be heard first
            self.tell("peer_lost")
        elif isinstance(error, ModelError):
            self.tell("fatal", cause=str(error))
        else:
            traceback.print_exception(error)
            cause = f"{type(error).__name__}: {error}"[:2000]
            self.tell("crashed", cause=cause, out_of_memory=out_of_memory(error))
        os._exit(1)  # the ring's threads may be inside gloo, which would abort an orderly exit

    def _listen(self) -> None:
        for command in sys.stdin.buffer:
            if command.endswith(b"\n"):
                self._commands.put(command)
        os._exit(0)

    def _beat(self) -> None:
        while True:
            self.tell("beat", pid=os.getpid(), **self.watchdog())
            time.sleep(BEAT_SECONDS)
