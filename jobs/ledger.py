"""Enter what jobs use in the table `usage`, which has a row for each job and quarter of an hour, and outlives the job.

Entries only add. Tokens and seconds are entered as they are spent. Rows are entered when a job has more answered ones
than it has ever had, so a row that a retry or a cascade answers again counts once.
"""

from collections.abc import Mapping
from typing import Any

from sqlalchemy import Connection, bindparam, func, select

from ..storage.database import Database
from ..storage.tables import QUARTER_SECONDS, SPENT, jobs, phases, schedules, usage
from .queue.phases import HAS_OWN_ROWS

DIRECT = "(direct requests)"  # which share one id and one name, since there may be millions

_JOB = bindparam("job")
_IS_JOB, _IS_ENTRY = jobs.c.id == _JOB, usage.c.job_id == _JOB


def _one(column: Any, *conditions: Any) -> Any:
    return select(column).where(*conditions).scalar_subquery()


# Earlier entries name a job or a schedule that has been deleted since.
_FACTS = select(
    _one(jobs.c.expires_at, _IS_JOB).label("expires_at"),
    func.coalesce(_one(jobs.c.given_name, _IS_JOB), _one(func.max(usage.c.name), _IS_ENTRY)).label("name"),
    func.coalesce(
        _one(schedules.c.name, _IS_JOB, schedules.c.id == jobs.c.schedule_id),
        _one(func.max(usage.c.schedule), _IS_ENTRY),
    ).label("schedule"),
    _one(func.sum(phases.c.succeeded - phases.c.skipped), phases.c.job_id == _JOB, HAS_OWN_ROWS).label(
        "answered"
    ),
    _one(func.sum(usage.c.rows), _IS_ENTRY).label("entered"),
)


def enter_usage(connection: Connection, database: Database, job_id: str, spent: Mapping[str, Any]) -> None:
    """Enter what a locked job has `spent`, and its new rows. Call it last, since direct requests share an entry."""
    job = connection.execute(_FACTS.add_columns(database.now.label("now")), {"job": job_id}).one()
    counts = {name: spent.get(name, 0) for name in SPENT}
    counts["rows"] = max(int((job.answered or 0) - (job.entered or 0)), 0)
    whose = {"job_id": job_id, "name": job.name, "schedule": job.schedule}
    if job.expires_at:
        whose |= {"job_id": DIRECT, "name": DIRECT}
        counts["rows"] = spent.get("succeeded", 0)
    if any(counts.values()):
        entry = whose | counts | {"quarter": int(job.now // QUARTER_SECONDS)}
        connection.execute(database.upsert(usage, added=list(counts)), entry)
