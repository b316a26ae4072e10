"""The models that a group holds, and whose turn it is. This is the engine as rank 0 offers it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from ..models.errors import MemberLacks, ModelError
from ..models.splitting.placement import Seat
from .engine import Engine
from .events import (
    ModelDropped,
    ModelEvent,
    ModelHeld,
    ModelLoading,
    ModelRunning,
    ModelUnbalanced,
    ModelUnloadable,
)
from .model_loader import Plan, patiently
from .options import Model
from .pipeline.stage_runner import StageRunner
from .requests import Request, Result


@dataclass(eq=False)
class _Entry:
    model: Model
    plan: Plan | None = None
    engine: Engine | None = None
    rows: dict[int, Request] = field(default_factory=dict)  # unfinished
    unsent: list[int] = field(default_factory=list)  # those that the engine has not been given
    speeds: list[float] = field(default_factory=list)  # of the stages, as its own steps showed them


class ModelManager:
    def __init__(
        self, stage_runner: StageRunner, report: Callable[[ModelEvent], None] = lambda _: None
    ) -> None:
        self._stage_runner, self._report = stage_runner, report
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
            self._report(ModelUnbalanced(entry.model.key))
            self._unload(entry)
            entry.speeds = speeds

    def rest(self) -> None:
        """Leave the device to another program."""
        self._leave()
        self._stage_runner.tell("clear")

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
            self._report(ModelUnloadable(entry.model.key, str(error), isinstance(error, MemberLacks)))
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
            self._report(ModelLoading(key))
            with patiently(self._stage_runner):
                entry.engine = (entry.plan or self._begin(entry, needed=True)).finish()
        assert entry.plan
        self._current = self._entries[key] = self._entries.pop(key)
        self._report(ModelRunning(key, entry.plan.layers, entry.plan.path))

    def _begin(self, entry: _Entry, needed: bool) -> Plan:
        self._settle()
        stage_runner, held = self._stage_runner, [other for other in self._entries.values() if other.plan]

        def taken(entries: list[_Entry]) -> list[float]:
            return [
                sum(one.plan.bytes[rank] for one in entries if one.plan)
                for rank in range(stage_runner.ring.size)
            ]

        survey = stage_runner.ask("survey", held=taken(held))
        seats = [Seat(**answer["seat"]) for answer in survey]
        for rank in range(len(entry.speeds) * stage_runner.share.count):
            seats[rank] = replace(seats[rank], speed=entry.speeds[rank // stage_runner.share.count])
        plan = Plan(stage_runner, entry.model, seats)
        on_host = (
            stage_runner.ring.device.kind == "cpu"
        )  # a GPU's models wait in its host's memory, not its own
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
        self._report(ModelHeld(entry.model.key))
        return plan

    def _unload(self, entry: _Entry) -> None:
        """Its unfinished rows stay, and start again when it is next loaded."""
        self._settle()
        if entry.engine:
            entry.engine.runner.close()
        entry.plan, entry.engine, entry.unsent = None, None, list(entry.rows)
        self._current = None if entry is self._current else self._current
        self._stage_runner.tell("drop", entry.model.key)
        if not entry.rows:
            self._entries.pop(entry.model.key, None)
        self._report(ModelDropped(entry.model.key))
