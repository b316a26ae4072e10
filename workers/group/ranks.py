"""Start a worker's rank processes, bring them into their group, and notice when any fails."""

import queue
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ...engine.events import ModelLoading
from ...storage.errors import BatchlineError
from ..rank.messages import Beat, Command, Crashed, Event, Exited, Fatal, Locate, LostPeer, Opened, Ready
from .process import Inbox, RankProcess
from .rendezvous import Fault, Rendezvous

LOAD_PATIENCE = 12  # loading may take this many times as long as a step
SILENT_SECONDS = 30


class RanksFailed(Exception):
    """Say that the ranks must all be replaced."""

    def __init__(self, fault: Fault) -> None:
        self.fault = fault


def _memory_kills() -> int:
    """Count the processes that the kernel has killed for memory. It sends a bare SIGKILL, so only this tells."""
    with suppress(OSError):
        return sum(map(int, re.findall(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE)))
    return 0


class Ranks:
    """Own one start of this host's ranks. They live and die together: if any fails, the group makes a new `Ranks`."""

    def __init__(self, rendezvous: Rendezvous, step_seconds: float) -> None:
        self._rendezvous = rendezvous
        self._step_seconds = step_seconds
        self._inbox: Inbox = queue.SimpleQueue()
        self._memory_kills = _memory_kills()
        self._watched_at = time.monotonic()
        self._processes = [RankProcess(self._inbox) for _ in range(rendezvous.ranks)]
        self._opened: dict[int, Opened] = {}  # these three go by a rank's index on this host
        self._ready: set[int] = set()
        self._loading = [True] * rendezvous.ranks
        self._first_rank: int | None = None  # in the whole group, once this host has a place in it
        for index, process in enumerate(self._processes):
            process.send(rendezvous.opening(index))

    @property
    def opened(self) -> bool:
        """Tell whether every rank has its device."""
        return len(self._opened) == len(self._processes)

    @property
    def device(self) -> str | None:
        """Return the ranks' kind of device, once the group has formed."""
        return self._opened[0].device if len(self._ready) == len(self._processes) else None

    @property
    def devices(self) -> float:
        """Count the devices of the whole group, or none until it has formed."""
        return self._rendezvous.count_devices(list(self._opened.values())) if self.device else 0

    def send(self, command: Command) -> None:
        """Send a command to this host's first rank."""
        self._processes[0].send(command)

    def kill(self) -> None:
        self._ready.clear()
        for process in self._processes:
            process.kill()
        self._rendezvous.clean_up()

    def events(self, timeout: float) -> Iterator[Event]:
        """Yield the ranks' events, waiting only for the first. Raises RanksFailed."""
        self._check_silence()
        if fault := self._rendezvous.fault():
            raise RanksFailed(fault)
        self._join_when_possible()
        with suppress(queue.Empty):
            while True:
                process, event = self._inbox.get(timeout=timeout)
                timeout = 0
                self._handle(self._processes.index(process), event)
                yield event

    def _check_silence(self) -> None:
        now = time.monotonic()
        # Only time in which we were listening counts: the worker itself may have been frozen.
        listened = min(now - self._watched_at, 1)
        self._watched_at = now
        for index, process in enumerate(self._processes):
            process.silence += listened
            limit = self._patience(index)
            if not self._loading[index]:
                limit = min(limit, SILENT_SECONDS)
            if process.silence > limit:
                raise self._failure(index, f"hung: it was silent for {process.silence:.0f} s")

    def _join_when_possible(self) -> None:
        if not self.opened or self._first_rank is not None:
            return
        if joinings := self._rendezvous.join([self._opened[index] for index in sorted(self._opened)]):
            self._first_rank = joinings[0].rank
            for process, joining in zip(self._processes, joinings, strict=True):
                process.send(joining)

    def _patience(self, index: int) -> float:
        return self._step_seconds * (LOAD_PATIENCE if self._loading[index] else 1)

    def _failure(self, index: int, what: str, out_of_memory: bool = False, ours: bool = True) -> RanksFailed:
        return RanksFailed(Fault(f"rank {(self._first_rank or 0) + index} {what}", out_of_memory, ours))

    def _handle(self, index: int, event: Event) -> None:
        match event:
            case Beat():
                self._loading[index] = event.loading
                if event.stuck_for > self._patience(index):
                    raise self._failure(index, f"hung: one step took over {event.stuck_for:.0f} s")
            case ModelLoading():
                self._loading = [True] * len(self._processes)
            case Opened():
                self._opened[index] = event
                self._join_when_possible()
            case Ready():
                self._ready.add(index)
                if self.device:
                    self._rendezvous.clean_up()
            case Locate():
                self._rendezvous.locate(event, self._processes[index].send)
            case Fatal():
                raise BatchlineError(event.cause)
            case Crashed():
                raise self._failure(index, f"raised {event.cause}", event.out_of_memory)
            case Exited(killed=True) if _memory_kills() > self._memory_kills:
                raise self._failure(index, "was killed for lack of memory", out_of_memory=True)
            case Exited():
                raise self._failure(index, event.cause)
            case LostPeer():
                raise self._failure(index, "lost touch with another rank", ours=False)
