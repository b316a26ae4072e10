"""Measure the whole installation, for monitoring."""

from dataclasses import dataclass

from sqlalchemy import func, literal, select, union_all

from ...storage.tables import ACTIVE, COUNTERS, jobs, phases, totals
from ..backend import Backend
from ..queue.phases import IS_LIVE
from ..queue.roster import living
from ..queue.worker_state import WorkerState


@dataclass(frozen=True)
class Depth:
    """Count the work that waits in one queue."""

    jobs: int = 0
    rows: int = 0
    oldest_seconds: float = 0  # of the jobs that no worker has taken


@dataclass(frozen=True)
class Metrics:
    """Hold what the database says at one moment, so every server reports the same."""

    queues: dict[str, Depth]
    totals: dict[str, int]  # these never go down
    workers: list[WorkerState]  # the living ones


def measure(backend: Backend) -> Metrics:
    database = backend.database
    # A job's own counters include rows that a retry has superseded before they ran.
    unended = select(func.sum(phases.c.total - phases.c.succeeded - phases.c.failed))
    left = func.sum(unended.where(phases.c.job_id == jobs.c.id, IS_LIVE).scalar_subquery())
    oldest = func.max(database.now - jobs.c.created_at).filter(jobs.c.status == "queued")
    waiting = (
        select(jobs.c.queue, func.count(), left, oldest)
        .where(jobs.c.status.in_(ACTIVE))
        .group_by(jobs.c.queue)
    )
    # In one statement, so that a job that is deleted meanwhile counts exactly once.
    counts = union_all(select(totals), *(select(literal(name), func.sum(jobs.c[name])) for name in COUNTERS))
    with database.read() as connection:
        workers = living(connection, database)
        served = [queue for worker in workers for queue in worker.queues]
        queues = dict.fromkeys(["default", *served], Depth())
        for queue, count, rows, age in connection.execute(waiting):
            queues[queue] = Depth(count, int(rows or 0), float(age or 0))
        summed: dict[str, int] = {}
        for name, count in connection.execute(counts):
            summed[name] = summed.get(name, 0) + int(count or 0)
    return Metrics(queues, summed, workers)
