"""Do the chores that workers, servers and `run` have beside their own work. Any number may do each at once."""

import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Literal

from sqlalchemy import ColumnElement, exists, select

from ..storage.tables import phases
from .backend import Backend
from .leases import is_free
from .outputs import delivery
from .phases.kinds import PLANNERS, SLOW
from .phases.planning import Planning
from .queue import roster
from .schedules import ticks
from .supervision import Supervisor
from .sweeping import sweep_expired, sweep_unfiled
from .webhooks.sender import WebhookSender

Process = Literal["worker", "server", "run"]

LOOK_SECONDS = 2.0  # or a quarter of a lease, if that is less
SWEEP_SECONDS = 60.0
ABANDONED_SECONDS = 3600


@dataclass(frozen=True)
class Chore:
    """Describe something to do as soon as the database says that it is due, or else every so many seconds."""

    name: str
    done_by: tuple[Process, ...]
    when: ColumnElement[bool] | float
    run: Callable[[], object]
    is_slow: bool = False  # so it gets a thread of its own, and the other chores do not wait


def _all_chores(
    backend: Backend, owner: str, stop: threading.Event, planning: Planning | None
) -> list[Chore]:
    database = backend.database
    sender = WebhookSender(backend, owner, stop)
    any_late = roster.any_late_here(backend)
    any_output = delivery.any_due(database)
    any_tick = ticks.any_due(database)
    chores = [
        Chore("sending webhooks", ("worker", "server", "run"), sender.any_due(), sender.start_due),
        Chore("looking for dead workers", ("worker", "run"), any_late, lambda: roster.remove_dead(backend)),
        Chore("writing outputs", ("worker",), any_output, lambda: delivery.deliver_due(backend, owner)),
        Chore(
            "firing schedules",
            ("worker",),
            any_tick,
            lambda: ticks.fire_due(backend, owner, database.clock()),
        ),
        Chore("expiring", ("server",), look_seconds(backend), lambda: sweep_expired(backend)),
        Chore("sweeping", ("worker",), SWEEP_SECONDS, lambda: _sweep(backend)),
    ]
    if not planning:
        return chores
    others = [kind for kind in PLANNERS if kind not in SLOW]
    # A worker has several jobs, and none of them should wait for another's query.
    shares: list[tuple[str, Process, Collection[str]]] = [
        ("planning", "run", ()),
        ("planning", "worker", SLOW),
        ("querying", "worker", others),
    ]
    for name, process, left_alone in shares:
        own = replace(planning, left_alone=[*planning.left_alone, *left_alone])
        any_phase = exists().where(own.is_due(), is_free(database, phases))
        chores.append(Chore(name, (process,), any_phase, own.plan_due, is_slow=process == "worker"))
    return chores


def _sweep(backend: Backend) -> None:
    roster.remove_dead(backend)
    sweep_unfiled(backend, ABANDONED_SECONDS)
    sweep_expired(backend)


def look_seconds(backend: Backend) -> float:
    return min(LOOK_SECONDS, backend.settings.lease_seconds / 4)


class Chores:
    """Own the threads that do one process's chores, from now until `stop` is set."""

    def __init__(
        self,
        backend: Backend,
        process: Process,
        owner: str,
        stop: threading.Event,
        planning: Planning | None = None,
    ) -> None:
        """Start the chores of this kind of process. A server plans no phases."""
        self._database = backend.database
        self._threads: dict[str, threading.Thread] = {}  # by slow chore
        own = [chore for chore in _all_chores(backend, owner, stop, planning) if process in chore.done_by]
        self.supervisors = [Supervisor(backend, chore.name) for chore in own]
        self._looked_for: list[tuple[ColumnElement[bool], Chore, Supervisor]] = []
        for chore, supervisor in zip(own, self.supervisors, strict=True):
            if isinstance(chore.when, ColumnElement):
                self._looked_for.append((chore.when, chore, supervisor))
            else:
                supervisor.repeat(chore.run, chore.when, stop)
        self._which_are_due = select(*(is_due for is_due, _, _ in self._looked_for))
        Supervisor(backend, "housekeeping").repeat(self.do_what_is_due, look_seconds(backend), stop)

    def do_what_is_due(self) -> None:
        """Ask in one query which chores are due, so that an idle process asks the database little, and do those."""
        with self._database.read() as connection:
            answers = connection.execute(self._which_are_due).one()
        for (_, chore, supervisor), is_due in zip(self._looked_for, answers, strict=True):
            if is_due and not chore.is_slow:
                _take_turn(chore, supervisor)
            elif is_due and not (chore.name in self._threads and self._threads[chore.name].is_alive()):
                thread = threading.Thread(
                    target=_take_turn, args=(chore, supervisor), name=chore.name, daemon=True
                )
                self._threads[chore.name] = thread
                thread.start()


def _take_turn(chore: Chore, supervisor: Supervisor) -> None:
    with supervisor.turn():
        chore.run()
