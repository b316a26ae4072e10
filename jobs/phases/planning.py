"""Give a waiting phase's planner a turn whenever its job has changed. Any of its workers may, under a lease."""

import threading
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from sqlalchemy import ColumnElement, Connection, exists, update

from ...storage.database import DatabaseRow
from ...storage.errors import Refused, Unavailable
from ...storage.tables import ACTIVE, jobs, phases
from ..backend import Backend
from ..leases import MAX_LAPSES, Changes, Lease, LeaseHolder, is_current, lapse_counted
from ..ledger import enter_usage
from ..protocol.options import JobOptions
from ..queue.lifecycle import advance, find_job, read_job, settle
from ..queue.waking import wake_workers
from ..supervision import explain_failure
from .filing import file_plan
from .kinds import PLANNERS
from .phase import CannotPlan, DuePhase, PhasePlan
from .texts.measuring import RulerOf


@dataclass
class Planning:
    """Plan, in one worker's name, the phases of the jobs that it serves."""

    backend: Backend
    owner: str
    ruler_of: RulerOf
    queues: Collection[str] = ("default",)
    only: str | None = None  # the one job of a `run`
    stop: threading.Event = field(default_factory=threading.Event)
    image_folder: Path | None = None  # only a `run` has one, since a worker opens no file that a row names
    left_alone: Collection[str] = ()  # kinds of phase that another thread plans
    _filed: int = field(default=0, init=False)

    def is_due(self) -> ColumnElement[bool]:
        """Match the phases that have news."""
        own = (
            jobs.c.id == self.only if self.only else jobs.c.run_key.is_(None) & jobs.c.queue.in_(self.queues)
        )
        is_active = exists().where(jobs.c.id == phases.c.job_id, own, jobs.c.status.in_(ACTIVE))
        return (
            (phases.c.state == "waiting")
            & (phases.c.seen < phases.c.news)
            & is_active
            & phases.c.kind.not_in(self.left_alone)
        )

    def plan_due(self) -> None:
        """Give turns for as long as they file anything, since what one phase files is news to the next."""
        before = None
        while before != self._filed and not self.stop.is_set():
            before = self._filed
            LeaseHolder(self.backend, self.owner).work_through(
                phases, self.is_due(), self._take_turn, failures=lapse_counted(phases)
            )

    def _take_turn(self, row: DatabaseRow) -> Changes:
        job = read_job(self.backend.database, row.job_id)
        phase = DuePhase(
            self.backend, row, job.seed, JobOptions(**job.options), self.ruler_of, self.image_folder
        )
        try:
            if row.failures >= MAX_LAPSES:
                raise CannotPlan(
                    f"it was begun {row.failures} times, and each time its worker died or lost touch"
                )
            for plan in PLANNERS[row.kind](phase):
                if self.stop.is_set() or not self._file(phase, plan):
                    return {}
        except Unavailable:
            self.backend.database.change(update(phases).where(phases.c.id == row.id).values(failures=0))
            raise  # the lease runs out, and the turn is taken again
        except Exception as error:  # it would come again in every turn, and the job would never end
            self._fail(row, error)
        return {"seen": row.news, "failures": 0}

    def _file(self, phase: DuePhase, plan: PhasePlan) -> bool:
        database = self.backend.database
        with database.write(in_line_for=phase.job_id) as connection:
            if not _hold(connection, phase.row):
                return False
            file_plan(connection, phase.row, plan)
            settle(connection, database, phase.job_id)
            # A plan may hold rows that have their answers.
            enter_usage(connection, database, phase.job_id, {})
        self._filed += 1
        if plan.shards:
            wake_workers(self.backend, phase.job_id)
        return True

    def _fail(self, row: DatabaseRow, error: Exception) -> None:
        cause = str(error) if isinstance(error, CannotPlan) else explain_failure(self.backend, error)
        message = f"phase {row.name}: {cause}" if row.name else cause
        advice = "" if isinstance(error, Refused) else f" Run `batchline retry {row.job_id}`."
        with self.backend.database.write() as connection:
            if _hold(connection, row):
                advance(
                    connection, self.backend.database, row.job_id, "failed", f"{message.rstrip('.')}.{advice}"
                )


def _hold(connection: Connection, row: DatabaseRow) -> bool:
    """Lock a job and its phase, and say whether the job is active and the phase still ours. None can claim it then."""
    job = find_job(connection, row.job_id, lock=True)
    ours = update(phases).where(is_current(phases, [Lease(phases, row.id, row.attempt)]))
    return job.status in ACTIVE and bool(connection.execute(ours.values(failures=0)).rowcount)
