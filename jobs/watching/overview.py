"""Describe a page of the list of jobs, and one job in detail."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, false, func, select

from ...storage.database import Database, timestamp
from ...storage.errors import Refused
from ...storage.tables import ACTIVE, ENDED, batches, jobs, phases, schedules
from ..phases.phase import HELD
from ..protocol.options import INTERNAL
from ..queue.lifecycle import FailureCause, failures_by_cause, find_job
from .pace import Interval, Pace, chart_of, pace_of
from .status import JobStatus, describe_jobs

JOBS_ON_A_PAGE = 25
SHOWN_CAUSES = 20
STATUS_FILTERS = {"active": ACTIVE} | {status: (status,) for status in ACTIVE + ENDED}
_LISTED = jobs.c.expires_at.is_(None)
_NEWEST_FIRST = (jobs.c.created_at.desc(), jobs.c.id)


@dataclass(frozen=True)
class JobFilter:
    """Say which jobs to list. An empty field lets every job through."""

    status: str = ""  # a key of STATUS_FILTERS
    queue: str = ""
    search: str = ""  # part of a job's id, of its name or of its input's name


@dataclass(frozen=True)
class WatchedJob:
    """Hold a job's status, with its pace and where it came from."""

    job: JobStatus
    pace: Pace | None
    schedule: str | None  # the name of the one that submitted it
    is_batch: bool  # it came through the Batch API


@dataclass(frozen=True)
class JobList:
    """Hold one page of the jobs that pass a filter, the newest first."""

    jobs: list[WatchedJob]
    total: int
    page: int  # from 1
    pages: int
    queues: list[str]  # of all jobs, filtered or not


@dataclass(frozen=True)
class EarlierJob:
    """Name a job that a new one could start from."""

    id: str
    name: str  # its own, or else its input's
    submitted_at: str


@dataclass(frozen=True)
class Step:
    """Say how far one of the phases has come that batchline lays out by itself, such as a cascade's."""

    kind: str
    state: str  # "waiting", "running" or "finished"
    model: str | None
    total: int  # rows
    succeeded: int
    failed: int


@dataclass(frozen=True)
class JobDetail(WatchedJob):
    """Hold all that the database alone can say of one job."""

    chart: list[Interval]
    failures: list[FailureCause]  # the commonest causes
    other_failed_rows: int  # that failed for any other
    steps: list[Step]  # none for a job of one phase, or for a pipeline, whose status lists its phases
    whole_job: str | None  # for a sample, the latest job that went on from it to all the rows


def list_page(database: Database, wanted: JobFilter, page: int) -> JobList:
    """List one page of jobs, or the last for a page beyond it. Direct requests are never listed."""
    passing = [_LISTED, *_conditions(wanted)]
    now = database.clock()
    with database.read() as connection:
        matches = _search(connection, passing, text) if (text := wanted.search.strip()) else None
        counted = select(func.count()).select_from(jobs).where(*passing)
        total = connection.execute(counted).scalar_one() if matches is None else len(matches)
        pages = max(1, -(-total // JOBS_ON_A_PAGE))
        page = min(page, pages)
        start = (page - 1) * JOBS_ON_A_PAGE
        newest = select(jobs).order_by(*_NEWEST_FIRST)
        if matches is None:
            newest = newest.where(*passing).offset(start).limit(JOBS_ON_A_PAGE)
        else:
            newest = newest.where(jobs.c.id.in_(matches[start : start + JOBS_ON_A_PAGE]))
        found = connection.execute(newest).all()
        queues = sorted(connection.scalars(select(jobs.c.queue).where(_LISTED).distinct()))
        return JobList(_watch(connection, database, found, now), total, page, pages, queues)


def job_detail(database: Database, job_id: str) -> JobDetail:
    now = database.clock()
    with database.read() as connection:
        [watched] = _watch(connection, database, [find_job(connection, job_id)], now)
        failed = watched.job["rows"]["failed"]
        failures = failures_by_cause(connection, job_id)[:SHOWN_CAUSES] if failed else []
        return JobDetail(
            **vars(watched),
            chart=chart_of(connection, watched.job, now),
            failures=failures,
            other_failed_rows=max(0, failed - sum(failure.rows for failure in failures)),
            steps=[] if watched.job["phases"] else _steps(connection, watched.job),
            whole_job=_whole_job(connection, watched.job) if "sample" in watched.job["options"] else None,
        )


def latest_jobs(database: Database) -> list[EarlierJob]:
    named = select(jobs.c.id, jobs.c.given_name, jobs.c.name, jobs.c.created_at).where(_LISTED)
    found = database.rows(named.order_by(*_NEWEST_FIRST).limit(JOBS_ON_A_PAGE))
    return [EarlierJob(job.id, job.given_name or job.name, timestamp(job.created_at)) for job in found]


def _steps(connection: Connection, job: JobStatus) -> list[Step]:
    columns = [phases.c[name] for name in ("kind", "state", "options", "total", "succeeded", "failed")]
    own = (phases.c.job_id == job["id"]) & (phases.c.kind != HELD)
    found = connection.execute(select(*columns).where(own).order_by(phases.c.number))
    steps = []
    for phase in found:
        is_over = phase.succeeded + phase.failed >= phase.total
        state = "waiting" if phase.state == "waiting" else "finished" if is_over else "running"
        model = (phase.options or {}).get("model", job["options"].get("model"))
        steps.append(Step(phase.kind, state, model, phase.total, phase.succeeded, phase.failed))
    return steps if len(steps) > 1 else []


def _whole_job(connection: Connection, sample: JobStatus) -> str | None:
    """Find a job that uses a sample's answers, and has all its other options."""
    unstated = dict.fromkeys([*INTERNAL, "sample"])
    later = select(jobs.c.id, jobs.c.options).where(jobs.c.answers_from == sample["id"])
    found = connection.execute(later.where(jobs.c.sample_of.is_(None)).order_by(*_NEWEST_FIRST)).all()
    return next((job.id for job in found if job.options | unstated == sample["options"] | unstated), None)


def _search(connection: Connection, passing: list[ColumnElement[bool]], text: str) -> list[str]:
    """List the ids of the jobs that match, the newest first. Neither database can be relied on to fold all letters."""
    named = select(jobs.c.id, jobs.c.given_name, jobs.c.name).where(*passing).order_by(*_NEWEST_FIRST)
    wanted = _folded(text)
    return [job[0] for job in connection.execute(named) if any(wanted in _folded(name or "") for name in job)]


def _folded(text: str) -> str:
    """Spell a text without letter case and accents, however it has them encoded."""
    if text.isascii():
        return text.lower()
    letters = unicodedata.normalize("NFKD", text).casefold()
    return "".join(letter for letter in letters if not unicodedata.combining(letter))


def _conditions(wanted: JobFilter) -> list[ColumnElement[bool]]:
    if wanted.status and wanted.status not in STATUS_FILTERS:
        raise Refused(f"there is no status {wanted.status[:60]!r}. Use one of {', '.join(STATUS_FILTERS)}.")
    if not wanted.queue.isprintable():  # Postgres refuses a NUL
        return [false()]
    conditions = []
    if wanted.status:
        conditions.append(jobs.c.status.in_(STATUS_FILTERS[wanted.status]))
    if wanted.queue:
        conditions.append(jobs.c.queue == wanted.queue)
    return conditions


def _watch(
    connection: Connection, database: Database, found: Sequence[Row[Any]], now: float
) -> list[WatchedJob]:
    ids = [job.id for job in found]
    scheduled = select(jobs.c.id, schedules.c.name).join(schedules).where(jobs.c.id.in_(ids))
    schedule_of = {row.id: row.name for row in connection.execute(scheduled)}
    from_batches = set(connection.scalars(select(batches.c.job_id).where(batches.c.job_id.in_(ids))))
    return [
        WatchedJob(job, pace_of(connection, job, now), schedule_of.get(job["id"]), job["id"] in from_batches)
        for job in describe_jobs(connection, database, found)
    ]
