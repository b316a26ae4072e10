"""A worker's rank processes: starting them, bringing them into their group, and noticing when any fails."""

import queue
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ...engine.options import EngineOptions
from ...storage.errors import BatchlineError
from .process import Events, RankProcess
from .rendezvous import Fault, Rendezvous

LOAD_PATIENCE = 12  # loading may take this many times as long as a step
SILENT_SECONDS = 30


class Failed(Exception):
    def __init__(self, fault: Fault) -> None:
        self.fault = fault


def _memory_kills() -> int:
    """The kernel ends a process that takes too much with a bare SIGKILL. Only this counter tells."""
    with suppress(OSError):
        return sum(map(int, re.findall(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE)))
    return 0


class Ranks:
    """One start of them. If any fails, all are replaced."""

    def __init__(self, options: EngineOptions, meeting: Rendezvous, step_seconds: float) -> None:
        self._meeting, self._step_seconds = meeting, step_seconds
        self._events: Events = queue.SimpleQueue()
        self._kills, self._polled = _memory_kills(), time.monotonic()
        self._processes = [RankProcess(self._events) for _ in range(meeting.ranks)]
        self._opened: dict[int, dict[str, Any]] = {}
        self._first: int | None = None  # this host's lowest rank in the group
        self._ready: set[int] = set()
        self._loading = [True] * meeting.ranks
        for index, process in enumerate(self._processes):
            process.send(meeting.opening(index) | {"options": asdict(options)})

    @property
    def opened(self) -> bool:
        return len(self._opened) == len(self._processes)

    @property
    def device(self) -> str | None:
        """Known once the group has formed."""
        return self._opened[0]["device"] if len(self._ready) == len(self._processes) else None

    @property
    def has_news(self) -> bool:
        return not self._events.empty()

    def send(self, order: str, **details: Any) -> None:
        self._processes[0].send({"do": order, **details})

    def kill(self) -> None:
        self._ready.clear()
        for process in self._processes:
            process.kill()
        self._meeting.tidy()

    def events(self, timeout: float) -> Iterator[dict[str, Any]]:
        """Waits only for the first. Raises Failed."""
        self._watch()
        with suppress(queue.Empty):
            while True:
                process, event = self._events.get(timeout=timeout)
                timeout = 0
                self._note(self._processes.index(process), event)
                yield event

    def _watch(self) -> None:
        # Only time in which we were listening counts: the worker itself may have been frozen.
        passed, self._polled = min(time.monotonic() - self._polled, 1), time.monotonic()
        for index, process in enumerate(self._processes):
            process.silence += passed
            limit = self._patience(index)
            if process.silence > (limit if self._loading[index] else min(limit, SILENT_SECONDS)):
                raise self._failed(index, f"hung: it was silent for {process.silence:.0f} s")
        if fault := self._meeting.fault():
            raise Failed(fault)
        if self.opened and self._first is None:
            places = self._meeting.places([self._opened[index] for index in sorted(self._opened)])
            for process, place in zip(self._processes, places or (), strict=False):
                process.send(place)
            self._first = places[0]["rank"] if places else None

    def _patience(self, index: int) -> float:
        return self._step_seconds * (LOAD_PATIENCE if self._loading[index] else 1)

    def _failed(self, index: int, what: str, out_of_memory: bool = False, ours: bool = True) -> Failed:
        return Failed(Fault(f"rank {(self._first or 0) + index} {what}", out_of_memory, ours))

    def _note(self, index: int, event: dict[str, Any]) -> None:
        match event["event"]:
            case "beat":
                self._loading[index] = event["loading"]
                if event["stuck_for"] > self._patience(index):
                    raise self._failed(index, f"hung: one step took over {event['stuck_for']:.0f} s")
            case "ModelLoading":
                self._loading = [True] * len(self._processes)
            case "opened":
                self._opened[index] = event
            case "ready":
                self._ready.add(index)
                if self.device:
                    self._meeting.tidy()
            case "locate":
                self._meeting.locate(event, self._processes[index].send)
            case "fatal":
                raise BatchlineError(event["cause"])
            case "crashed":
                raise self._failed(index, f"raised {event['cause']}", event["out_of_memory"])
            case "exited" if event["killed"] and _memory_kills() > self._kills:
                raise self._failed(index, "was killed for lack of memory", out_of_memory=True)
            case "exited":
                raise self._failed(index, event["cause"])
            case "peer_lost":
                raise self._failed(index, "lost touch with another rank", ours=False)
