"""Keep a job's phases, as the queue sees them: each has its options, its shards and its counters.

A phase is `waiting` until its planner is done, and then `filed`. It is `superseded` once a later one has taken over
all of its rows. The job's own counters are the sums of all its phases', and so tell of work and not of results.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, Connection, ScalarSelect, bindparam, func, select, update

from ...storage.database import Database
from ...storage.tables import COUNTERS, jobs, phases, shards
from ..protocol.options import JobOptions

IS_LIVE = phases.c.state != "superseded"
# An interim phase repeats rows, or runs others that are not the job's. But each phase with a name has its own.
HAS_OWN_ROWS = IS_LIVE & (~phases.c.interim | phases.c.name.is_not(None))
_COUNTED = ("total", *COUNTERS, "device_seconds")
_ADD_COUNTS = [
    update(table).where(own).values({name: table.c[name] + bindparam(f"more_{name}") for name in _COUNTED})
    for table, own in (
        (jobs, jobs.c.id == bindparam("job")),
        (phases, (phases.c.job_id == bindparam("job")) & (phases.c.number == bindparam("phase"))),
    )
]


@dataclass(frozen=True)
class PhaseCounts:
    """Count the rows of a job's phases that are not superseded."""

    total: int
    succeeded: int
    failed: int
    has_waiting_phase: bool
    makes_tables: bool  # then its planners judge its failures, and its results are no outcomes
    own_total: int  # these two leave out the phases that only serve a later one
    own_failed: int
    has_answers: bool  # a model has answered one of its own rows, or they are all skipped


def progress_of(connection: Connection, job_id: str) -> PhaseCounts:
    counts = (phases.c.total, phases.c.succeeded, phases.c.failed, phases.c.skipped)
    columns = select(*counts, phases.c.state, phases.c.name, HAS_OWN_ROWS)
    live = connection.execute(columns.where(phases.c.job_id == job_id, IS_LIVE)).all()
    own = [phase for phase in live if phase._mapping[HAS_OWN_ROWS]]
    return PhaseCounts(
        total=sum(phase.total for phase in live),
        succeeded=sum(phase.succeeded for phase in live),
        failed=sum(phase.failed for phase in live),
        has_waiting_phase=any(phase.state == "waiting" for phase in live),
        makes_tables=any(phase.name for phase in live),
        own_total=sum(phase.total for phase in own),
        own_failed=sum(phase.failed for phase in own),
        has_answers=any(one.succeeded > one.skipped or 0 < one.total == one.skipped for one in own),
    )


def has_work_in(database: Database, job_id: str, kinds: Collection[str]) -> bool:
    """Say whether a job has a phase of one of these kinds that is still to be planned, or has rows left to run."""
    is_unfinished = (phases.c.state == "waiting") | (phases.c.succeeded + phases.c.failed < phases.c.total)
    own = (phases.c.job_id == job_id) & phases.c.kind.in_(kinds) & IS_LIVE
    return bool(database.column(select(phases.c.id).where(own, is_unfinished)))


def tell_planners(connection: Connection, job_id: str, **changes: Any) -> None:
    """Note that a job has changed, so that the planners of its waiting phases get a turn."""
    waiting = (phases.c.job_id == job_id) & (phases.c.state == "waiting")
    connection.execute(update(phases).where(waiting).values(news=phases.c.news + 1, **changes))


def add_counts(
    connection: Connection, job_id: str, phase: int, counts: Mapping[str, Any], sign: int = 1
) -> None:
    """Add to the counters of a phase, and to those of its job."""
    more = {f"more_{name}": sign * counts.get(name, 0) for name in _COUNTED}
    for statement in _ADD_COUNTS:
        connection.execute(statement, {"job": job_id, "phase": phase} | more)


def result_phase(job_id: str) -> ScalarSelect[int]:
    """Select the number of the phase whose rows are the job's results just now."""
    candidates = (phases.c.job_id == job_id) & (phases.c.state == "filed") & ~phases.c.interim
    return select(func.max(phases.c.number)).where(candidates).scalar_subquery()


def live_shards(job_id: str) -> ColumnElement[bool]:
    """Match the shards of a job, but for those of phases that are superseded."""
    live = select(phases.c.number).where(phases.c.job_id == job_id, IS_LIVE)
    return (shards.c.job_id == job_id) & shards.c.phase.in_(live)


def options_of_phase(connection: Connection, job_id: str, number: int, job_options: JobOptions) -> JobOptions:
    """Return the job's options, with any of the phase's own in their place."""
    own = connection.scalar(
        select(phases.c.options).where(phases.c.job_id == job_id, phases.c.number == number)
    )
    return job_options.overlaid(own)
