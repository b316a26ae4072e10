"""A worker's ranks: starting them, speaking to the first, and noticing when any of them fails."""

import logging
import queue
import re
import shutil
import tempfile
import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ..engine.options import EngineOptions
from ..engine.requests import Request, Result
from ..models.checkpoints import Checkpoint
from ..models.errors import ModelError
from ..storage.errors import BatchlineError
from .process import Events, RankProcess

MAX_FALSE_STARTS = 6
MAX_HALVINGS = 5
LOAD_PATIENCE = 12  # loading may take this many times as long as a step

log = logging.getLogger("batchline")


class Crash(Exception):
    """The ranks have lost every row that they held, and are starting again."""

    def __init__(self, cause: str, loaded: bool, shrunk: bool) -> None:
        super().__init__(cause)
        self.loaded = loaded  # the model had loaded, so a row may be to blame
        self.shrunk = shrunk  # memory ran out, and the batch is now smaller


def _memory_kills() -> int:
    """The kernel ends a process that takes too much with a bare SIGKILL. Only this counter tells."""
    with suppress(OSError):
        return sum(map(int, re.findall(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE)))
    return 0


class Group:
    def __init__(self, options: EngineOptions, step_seconds: float) -> None:
        self.options, self._step_seconds = options, step_seconds
        self.device: str | None = None  # known once the ranks have formed
        self.model: Checkpoint | None = None
        self.layers: list[list[int]] | None = None  # of each stage, once the model has loaded
        self.tokens = 0
        self.profile: str | None = None  # the mode for the rows that are added next
        self.recorded: deque[tuple[list[dict[str, Any]], str | None]] = deque(maxlen=10_000)
        self._profiling: str | None = None
        self._ranks: list[RankProcess] = []
        self._loads = self._false_starts = self._halvings = 0
        self._start()

    def _start(self) -> None:
        self._events: Events = queue.SimpleQueue()
        self._meeting = Path(tempfile.mkdtemp(prefix="batchline-"))
        self._ready, self._kills, self._polled = 0, _memory_kills(), time.monotonic()
        self._ranks = [RankProcess(self._events) for _ in range(self.options.pipeline)]
        place = {
            "size": len(self._ranks),
            "meeting": str(self._meeting / "store"),
            "options": asdict(self.options),
        }
        for rank, process in enumerate(self._ranks):
            process.send(place | {"rank": rank})

    def close(self) -> None:
        for process in self._ranks:
            process.kill()
        shutil.rmtree(self._meeting, ignore_errors=True)
        self._ranks, self.device, self.model, self.layers = [], None, None, None

    def precision(self, model: Checkpoint) -> str:
        return self.options.precision(self.device or "cpu", model.stated_dtype)

    def use(self, model: Checkpoint) -> None:
        """Rows may be added at once; they run when the model has loaded."""
        if self.model and self.model.fingerprint == model.fingerprint:
            return
        if not model.unchanged():
            raise ModelError("its files changed while the job was running")
        self.model, self.layers, self._profiling = model, None, None
        self._loads += 1
        dtype = self.precision(model).partition("+")[0]
        options = asdict(replace(self.options, device=self.device, dtype=dtype, halvings=self._halvings))
        self._ranks[0].send(
            {
                "do": "load",
                "load": self._loads,
                "name": model.name,
                "folder": str(model.folder),
                "options": options,
            }
        )

    def regrow(self) -> None:
        """Forget that memory ran out: the next job may need less."""
        if self._halvings:
            self._halvings = 0
            self.forget()

    def forget(self) -> None:
        """Have the next `use` load its model afresh."""
        self.model, self.layers = None, None

    def add(self, requests: list[Request]) -> None:
        if self.profile != self._profiling:
            self._profiling = self.profile
            self._ranks[0].send({"do": "profile", "mode": self.profile})
        self._ranks[0].send({"do": "add", "requests": [vars(request) for request in requests]})

    def abort(self, ids: Iterable[int]) -> None:
        self._ranks[0].send({"do": "abort", "ids": list(ids)})

    def poll(self, timeout: float) -> list[Result]:
        """Rows that have finished. Raises Crash, or ModelError if the model will not load."""
        self._watch()
        with suppress(queue.Empty):
            while True:
                process, event = self._events.get(timeout=timeout)
                timeout = 0
                if results := self._handle(self._ranks.index(process), event):
                    return results
        return []

    @property
    def has_news(self) -> bool:
        return bool(self._ranks) and not self._events.empty()

    def _watch(self) -> None:
        # Only time in which we were listening counts: the worker itself may have been frozen.
        passed, self._polled = min(time.monotonic() - self._polled, 1), time.monotonic()
        limit = self._patience()
        for rank, process in enumerate(self._ranks):
            process.silence += passed
            if process.silence > (min(limit, 30) if self.layers else limit):
                raise self._crash(f"rank {rank} hung: it was silent for {process.silence:.0f} s")

    def _patience(self) -> float:
        return self._step_seconds * (1 if self.layers else LOAD_PATIENCE)

    def _handle(self, rank: int, event: dict[str, Any]) -> list[Result]:
        match event["event"]:
            case "results":
                self.tokens += event["tokens"]
                return event["results"]
            case "beat" if event["stuck_for"] > self._patience():
                raise self._crash(f"rank {rank} hung: one step took over {event['stuck_for']:.0f} s")
            case "recorded":
                self.recorded.append((event["events"], event["table"]))
            case "ready":
                self._ready += 1
                if self._ready == len(self._ranks):
                    self.device, self._false_starts = event["device"], 0
                    shutil.rmtree(self._meeting, ignore_errors=True)
            case "loaded" if event["load"] == self._loads and self.model:
                self.layers = event["layers"]
                spans = ", ".join(f"{first}:{end}" for first, end in event["layers"])
                log.info("loaded %s on %s; layers %s", self.model.name, event["path"], spans)
            case "unloadable" if event["load"] == self._loads:
                self.model = None
                raise ModelError(event["cause"])
            case "fatal":
                raise BatchlineError(event["cause"])
            case "crashed":
                raise self._crash(f"rank {rank} raised {event['cause']}", event["out_of_memory"])
            case "exited" if event["killed"] and _memory_kills() > self._kills:
                raise self._crash(f"rank {rank} was killed for lack of memory", out_of_memory=True)
            case "exited":
                raise self._crash(f"rank {rank} {event['cause']}")
            case "peer_lost":
                raise self._crash(f"rank {rank} lost touch with another rank")
        return []

    def _crash(self, cause: str, out_of_memory: bool = False) -> Exception:
        crash = Crash(cause, loaded=bool(self.layers), shrunk=out_of_memory and self._halvings < MAX_HALVINGS)
        self._halvings += crash.shrunk
        self._false_starts += not self.device
        self.close()
        if self._false_starts >= MAX_FALSE_STARTS:
            return BatchlineError(f"the ranks do not start: {cause}")
        log.warning("%s; starting the ranks again%s", cause, " with half the batch" * crash.shrunk)
        self._start()
        return crash
