"""Say what a phase is, to the code that lays out a job and to the code that plans one of its phases."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from sqlalchemy import select

from ...storage.database import DatabaseRow
from ...storage.errors import Unavailable
from ...storage.tables import phases
from ..backend import Backend
from ..protocol.endings import Failed
from ..protocol.options import JobOptions
from ..protocol.pipelines import Phase
from ..queue.lifecycle import find_job
from ..queue.phases import IS_LIVE
from ..queue.roster import serving
from ..results.outcomes import Outcome
from .filing import PhasePlan
from .texts.measuring import Ruler, RulerOf

HELD = "held"  # the kind of a first phase whose rows do not run, but wait for what later phases learn
MOST_LOST = 0.05  # of the rows that a planner learns from, to crashes and the like
_NO_FAULT_OF_THE_ROW = ("server_error", "model_not_available")


@dataclass(frozen=True)
class NewPhase:
    """Describe one phase of a new job. The first gets the input's rows, and the others are planned."""

    kind: str  # it is stored, and names the planner in `kinds.PLANNERS`
    options: dict[str, Any] = field(default_factory=dict)  # that take the place of the job's
    # An interim phase's outcomes only serve a later phase or its table, and are never the job's results.
    interim: bool = False
    name: str | None = None  # of its table, if it makes one


@dataclass(frozen=True)
class DuePhase:
    """Describe a waiting phase whose job has changed since its planner's last turn."""

    backend: Backend
    row: DatabaseRow  # of the phases table, as the turn began
    seed: int
    job_options: JobOptions
    ruler_of: RulerOf
    image_folder: Path | None

    @property
    def job_id(self) -> str:
        return self.row.job_id

    @cached_property
    def options(self) -> JobOptions:
        """Return the job's options, with the phase's own in their place."""
        return self.job_options.overlaid(self.row.options)

    def earlier(self, kind: str) -> DatabaseRow:
        """Find the job's phase of some kind, as it is now."""
        [found] = self.backend.database.rows(
            select(phases).where(phases.c.job_id == self.job_id, phases.c.kind == kind)
        )
        return found

    def is_ready(self) -> bool:
        """Say whether the earlier phases are all filed, and every row that they or this one have queued has ended."""
        own = (phases.c.job_id == self.job_id) & (phases.c.number <= self.row.number) & IS_LIVE
        is_running = (phases.c.kind != HELD) & (phases.c.succeeded + phases.c.failed < phases.c.total)
        is_waiting = (phases.c.state == "waiting") & (phases.c.id != self.row.id)
        return not self.backend.database.column(select(phases.c.id).where(own, is_running | is_waiting))

    @property
    def stated(self) -> Phase:
        """Return what the task file says of a phase of a pipeline."""
        return next(phase for phase in self.job_options.phases if phase.name == self.row.name)

    @cached_property
    def ruler(self) -> Ruler:
        """Return what measures texts in the tokens of the phase's model."""
        try:
            return self.ruler_of(self.options.model or "", self.options.revision)
        except Unavailable as error:
            database = self.backend.database
            with database.read() as connection:
                job = find_job(connection, self.job_id)
                has_help = len(serving(connection, database, job)) > 1
            if has_help and database.clock() - job.turn_at < self.backend.settings.give_up_seconds:
                raise  # the lease runs out, and another worker may have the tokenizer
            raise CannotPlan(str(error)) from None


class CannotPlan(Exception):
    """Say that earlier rows have failed in a way that a retry could mend. The job fails with this message."""


def insist_that_they_ran(rows: Iterable[Outcome], total: int, consequence: str) -> None:
    """Raise CannotPlan if a model could not run, or a plan would rest on that and not on its answers."""
    errors = (row.ending.error for row in rows if isinstance(row.ending, Failed))
    lost = (error["message"] for error in errors if error["code"] in _NO_FAULT_OF_THE_ROW)
    if message := next(islice(lost, int(MOST_LOST * total), None), None):
        raise CannotPlan(f"{consequence}, since {message.rstrip('.')}")


# In its turn, a planner yields what can be filed so far, which may be nothing. Each plan is filed before it goes on.
Planner = Callable[[DuePhase], Iterator[PhasePlan]]


def after_the_others(plan: Callable[[DuePhase], PhasePlan]) -> Planner:
    """Make a planner that waits until every row of the earlier phases has ended, and then files one plan."""

    def planner(phase: DuePhase) -> Iterator[PhasePlan]:
        if phase.is_ready():
            yield plan(phase)

    return planner
