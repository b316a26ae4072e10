"""The models that a group holds, and whose turn it is. This is the engine as rank 0 offers it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from ..models.errors import MemberLacks, ModelError
from ..models.split import Seat
from .engine import Engine
from .options import Model
from .paths import Plan, patiently
from .requests import Request, Result
from .station import Station


@dataclass(eq=False)
class _Entry:
    model: Model
    plan: Plan | None = None
    engine: Engine | None = None
    rows: dict[int, Request] = field(default_factory=dict)  # unfinished
    unsent: list[int] = field(default_factory=list)  # those that the engine has not been given
    speeds: list[float] = field(default_factory=list)  # of the stages, as its own steps showed them


class Library:
    def __init__(self, station: Station, tell: Callable[..., None] = lambda *_, **__: None) -> None:
        self._station, self._tell = station, tell
        self._entries: dict[str, _Entry] = {}  # the least recently used first
        self._current: _Entry | None = None
        self._results: list[Result] = []
        self.generated = 0  # tokens

    @property
    def busy(self) -> bool:
        return bool(self._results) or any(entry.rows for entry in self._entries.values())

    @property
    def preparing(self) -> bool:
        return any(entry.plan and not entry.engine for entry in self._entries.values())

    def _entry(self, model: Model) -> _Entry:
        entry = self._entries.setdefault(model.key, _Entry(model))
        entry.model = model  # the same files may since have moved
        return entry

    def add(self, model: Model, requests: list[Request]) -> None:
        entry = self._entry(model)
        entry.rows.update((request.id, request) for request in requests)
        entry.unsent += [request.id for request in requests]

    def abort(self, ids: Iterable[int]) -> None:
        ids = list(ids)
        for entry in self._entries.values():
            own = [row for row in ids if entry.rows.pop(row, None)]
            if entry.engine:
                entry.engine.abort(own)

    def step(self) -> list[Result]:
        """Run one step of the model with the most urgent row, and return the rows that have finished."""
        wanted = [entry for entry in self._entries.values() if entry.rows]
        if len(wanted) > 1:
            wanted.sort(
                key=lambda one: (max(row.priority for row in one.rows.values()), one is self._current)
            )
        if wanted and self._try(self._switch, entry := wanted[-1]) and (engine := entry.engine):
            if unsent := [entry.rows[row] for row in dict.fromkeys(entry.unsent) if row in entry.rows]:
                engine.add(unsent)
            entry.unsent = []
            self._collect(entry, engine, engine.step())
        results, self._results = self._results, []
        return results

    def open(self, model: Model) -> Engine:
        """Load a model if need be, and give it the ranks."""
        self._switch(entry := self._entry(model))
        assert entry.engine
        return entry.engine

    def prepare(self, model: Model) -> None:
        """Start loading a model in the background, if there is room beside those with work to do."""
        if not (entry := self._entry(model)).plan:
            self._try(lambda _: self._begin(entry, needed=False), entry)

    def finish_preparing(self) -> None:
        """For an idle moment."""
        for entry in list(self._entries.values()):
            self._settle()
            if entry.plan and not entry.engine and entry.plan.loaded:
                self._try(self._switch, entry)

    def rebalance(self) -> None:
        """The running model's unfinished rows start again, if it is placed afresh."""
        entry = self._current
        if (
            entry
            and entry.plan
            and entry.engine
            and (speeds := entry.plan.better_speeds(entry.engine.runner))
        ):
            self._tell("unbalanced", model=entry.model.key)
            self._unload(entry)
            entry.speeds = speeds

    def rest(self) -> None:
        """Leave the device to another program."""
        self._leave()
        self._station.tell("clear")

    def drop(self, key: str) -> None:
        """With any rows that it has."""
        if entry := self._entries.get(key):
            entry.rows.clear()
            self._unload(entry)

    def _try(self, action: Callable[[_Entry], object], entry: _Entry) -> bool:
        try:
            action(entry)
        except ModelError as error:
            self.drop(entry.model.key)
            self._tell(
                "unloadable", model=entry.model.key, cause=str(error), member=isinstance(error, MemberLacks)
            )
            return False
        return True

    def _collect(self, entry: _Entry, engine: Engine, results: list[Result]) -> None:
        self._results += [result for result in results if entry.rows.pop(result["id"], None)]
        self.generated, engine.generated = self.generated + engine.generated, 0

    def _settle(self) -> None:
        if (entry := self._current) and entry.engine:
            self._collect(entry, entry.engine, entry.engine.settle())

    def _leave(self) -> None:
        self._settle()
        if (entry := self._current) and entry.engine:
            entry.engine.runner.leave(for_now=bool(entry.rows))
        self._current = None

    def _switch(self, entry: _Entry) -> None:
        if entry is self._current:
            return
        self._leave()
        for other in self._entries.values():  # its rows may have been cancelled while it waited
            if other.engine and not other.rows and other is not entry:
                other.engine.runner.leave(for_now=False)
        key = entry.model.key
        if entry.engine:
            entry.engine.runner.enter()
        else:
            self._tell("loading", model=key)
            with patiently(self._station):
                entry.engine = (entry.plan or self._begin(entry, needed=True)).finish()
        assert entry.plan
        self._current = self._entries[key] = self._entries.pop(key)
        self._tell("running", model=key, layers=entry.plan.layers, path=entry.plan.path)

    def _begin(self, entry: _Entry, needed: bool) -> Plan:
        self._settle()
        station, held = self._station, [other for other in self._entries.values() if other.plan]

        def taken(entries: list[_Entry]) -> list[float]:
            return [
                sum(one.plan.bytes[rank] for one in entries if one.plan) for rank in range(station.ring.size)
            ]

        survey = station.ask("survey", held=taken(held))
        seats = [Seat(**answer["seat"]) for answer in survey]
        for rank in range(len(entry.speeds) * station.share.count):
            seats[rank] = replace(seats[rank], speed=entry.speeds[rank // station.share.count])
        plan = Plan(station, entry.model, seats)
        on_host = station.ring.device.kind == "cpu"  # a GPU's models wait in its host's memory, not its own
        room = [
            (min(answer["cache"], seat.memory) if on_host else answer["cache"]) - size
            for answer, seat, size in zip(survey, seats, plan.bytes, strict=True)
        ]

        def fits(entries: list[_Entry]) -> bool:
            return all(size <= free for size, free in zip(taken(entries), room, strict=True))

        held.sort(key=lambda other: bool(other.rows))
        if not needed and not fits([other for other in held if other.rows]):
            self._unload(entry)
            return plan
        while held and not fits(held):
            self._unload(held.pop(0))
        plan.begin()
        entry.plan = plan
        self._tell("held", model=entry.model.key, held=True)
        return plan

    def _unload(self, entry: _Entry) -> None:
        """Its unfinished rows stay, and start again when it is next loaded."""
        self._settle()
        if entry.engine:
            entry.engine.runner.close()
        entry.plan, entry.engine, entry.unsent = None, None, list(entry.rows)
        self._current = None if entry is self._current else self._current
        self._station.tell("drop", entry.model.key)
        if not entry.rows:
            self._entries.pop(entry.model.key, None)
        self._tell("held", model=entry.model.key, held=False)
