"""A rank's process. It hears from its worker on standard input, and answers on standard output, in JSON lines."""

import json
import os
import queue
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

BEAT_SECONDS = 0.5


class Line:
    """The pipes to the worker. A rank ends as soon as they close, so none outlives its worker."""

    def __init__(self) -> None:
        self._out = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)  # whatever a library prints must not reach the worker as an event
        self._lock = threading.Lock()
        self._commands: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self.stuck_for: Callable[[], float] = lambda: 0.0
        for loop in (self._listen, self._beat):
            threading.Thread(target=loop, daemon=True).start()

    def tell(self, event: str, **details: Any) -> None:
        try:
            with self._lock:
                self._out.write(json.dumps({"event": event, **details}).encode() + b"\n")
                self._out.flush()
        except BrokenPipeError:
            os._exit(0)

    def hear(self, wait: bool) -> dict[str, Any] | None:
        return json.loads(self._commands.get()) if wait or not self._commands.empty() else None

    def _listen(self) -> None:
        for command in sys.stdin.buffer:
            if command.endswith(b"\n"):
                self._commands.put(command)
        os._exit(0)

    def _beat(self) -> None:
        while True:
            self.tell("beat", pid=os.getpid(), stuck_for=self.stuck_for())
            time.sleep(BEAT_SECONDS)


def main() -> None:
    line = Line()
    from ..engine.ring import PeerLost
    from ..models.errors import ModelError, out_of_memory
    from .rank_loop import run_rank

    try:
        run_rank(line, line.hear(wait=True) or {})
    except PeerLost:
        time.sleep(2)  # the rank that failed has the real cause, so let it be heard first
        line.tell("peer_lost")
    except ModelError as error:
        line.tell("fatal", cause=str(error))
    except Exception as error:
        traceback.print_exc()
        line.tell(
            "crashed", cause=f"{type(error).__name__}: {error}"[:2000], out_of_memory=out_of_memory(error)
        )
