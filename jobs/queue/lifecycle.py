"""Every change of a job's status. Whoever changes a job and its shards locks the job first."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, bindparam, delete, exists, func, insert, select, update

from ...storage.database import Database
from ...storage.errors import Damaged, Refused, Unknown
from ...storage.tables import ACTIVE, COUNTERS, ENDED, events, jobs, outputs, parts, shards, totals, unfiled
from ..backend import Backend
from .shards import prefix_of, read_entries

_ADD = update(jobs).where(jobs.c.id == bindparam("job"))
_ADD = _ADD.values({name: jobs.c[name] + bindparam(f"more_{name}") for name in COUNTERS})
_ADD_TOTAL = update(totals).where(totals.c.name == bindparam("total"))
_ADD_TOTAL = _ADD_TOTAL.values(count=totals.c.count + bindparam("more"))


def find_job(connection: Connection, job_id: str, lock: bool = False) -> Any:
    query = select(jobs).where(jobs.c.id == job_id)
    # key_share asks for FOR NO KEY UPDATE, which does not block rows that only refer to the job.
    job = (
        job_id.isprintable()
        and connection.execute(query.with_for_update(key_share=True) if lock else query).first()
    )
    if not job:
        raise Unknown(f"there is no job {job_id!r}. `batchline list` shows the jobs.")
    return job


def advance(
    connection: Connection, database: Database, job_id: str, status: str, error: str | None = None
) -> bool:
    """Move forward to a status. False if the job is already there or beyond."""
    earlier = ACTIVE if status in ENDED else ACTIVE[: ACTIVE.index(status)]
    ended_at = database.now if status in ENDED else None
    change = update(jobs).where(jobs.c.id == job_id, jobs.c.status.in_(earlier))
    if moved := connection.execute(change.values(status=status, error=error, ended_at=ended_at)).rowcount:
        connection.execute(insert(events).values(job_id=job_id, status=status, at=database.now))
    return bool(moved)


def add_counts(connection: Connection, job_id: str, counts: dict[str, int], sign: int = 1) -> None:
    connection.execute(
        _ADD, {"job": job_id} | {f"more_{name}": sign * counts.get(name, 0) for name in COUNTERS}
    )


def add_totals(connection: Connection, counts: Mapping[str, int]) -> None:
    """Call it last in a transaction, since every job shares these rows."""
    more = [{"total": name, "more": counts[name]} for name in sorted(counts) if counts[name]]
    if more:
        connection.execute(_ADD_TOTAL, more)


def settle(connection: Connection, database: Database, job_id: str) -> None:
    """End the job if nothing is left to do, or too much has gone wrong."""
    job = find_job(connection, job_id)
    limit = job.options.get("max_failed")
    if limit is not None and job.failed and job.failed >= round(limit * job.total, 6):
        stopped = f"{job.failed:,} of {job.total:,} rows failed, which reaches --max-failed {limit * 100:g}%."
        advance(connection, database, job_id, "failed", f"{stopped} {commonest_error(connection, job_id)}")
    elif connection.scalar(select(exists().where(shards.c.job_id == job_id, shards.c.open))):
        return
    elif job.succeeded:
        advance(connection, database, job_id, "finished")
    else:
        advance(
            connection, database, job_id, "failed", f"no row succeeded. {commonest_error(connection, job_id)}"
        )


def commonest_error(connection: Connection, job_id: str) -> str:
    counts, examples = Counter[str](), {}
    own = shards.c.job_id == job_id
    for causes in connection.scalars(
        select(parts.c.causes).join(shards).where(own, parts.c.failed > 0).order_by(parts.c.id)
    ):
        for cause, (count, example) in causes.items():
            counts[cause] += count
            examples.setdefault(cause, example)
    unrun = select(shards.c.error, shards.c.rows - shards.c.saved).where(own, shards.c.error.is_not(None))
    for error, count in connection.execute(unrun):
        counts[error["message"]] += count
    [(cause, count)] = counts.most_common(1)
    return f"The most common error, in {count:,} row{'s' * (count > 1)}: {examples.get(cause, cause)}"


def cancel(backend: Backend, job_id: str) -> None:
    with backend.database.write() as connection:
        job = find_job(connection, job_id, lock=True)
        if not advance(connection, backend.database, job_id, "cancelled") and job.status != "cancelled":
            raise Refused(f"{job_id} has already {job.status}.")


def retry(backend: Backend, job_id: str) -> int:
    """Queue the rows that failed, are missing, or lie in a damaged part. Returns how many there are."""
    database = backend.database
    runnable = (shards.c.job_id == job_id) & shards.c.job_model_id.is_not(
        None
    )  # the others would be refused again
    counters = [parts.c[name] for name in COUNTERS]
    with database.read() as connection:
        ended_at = find_job(connection, job_id).ended_at
        stored = select(parts.c.id, parts.c.shard_id, parts.c.key, parts.c.sha256, *counters).join(shards)
        recorded = connection.execute(stored.where(runnable)).all()
    dropped = [part for part in recorded if ended_at and (part.failed or not _intact(backend, part))]

    with database.write() as connection:
        job = find_job(connection, job_id, lock=True)
        if not ended_at or job.ended_at != ended_at:
            raise Refused(f"{job_id} has not ended. Wait for it, or cancel it first.")
        counts = Counter[str]()
        unrun = func.coalesce(func.sum(shards.c.rows - shards.c.saved), 0)
        counts["failed"] = int(
            connection.scalar(select(unrun).where(runnable, shards.c.error.is_not(None))) or 0
        )
        for part in dropped:
            counts.update({name: getattr(part, name) for name in COUNTERS})
            connection.execute(delete(parts).where(parts.c.id == part.id))
            remaining = shards.c.saved - part.succeeded - part.failed
            connection.execute(update(shards).where(shards.c.id == part.shard_id).values(saved=remaining))
        # The new attempt shuts out any worker that has not yet noticed the end.
        fresh = {
            "open": True,
            "attempt": shards.c.attempt + 1,
            "failures": 0,
            "owner": None,
            "lease_until": None,
            "error": None,
        }
        if reopened := connection.execute(
            update(shards).where(runnable, shards.c.saved < shards.c.rows).values(fresh)
        ).rowcount:
            add_counts(connection, job_id, counts, -1)
            connection.execute(
                update(jobs).where(jobs.c.id == job_id).values(status="queued", error=None, ended_at=None)
            )
            connection.execute(insert(events).values(job_id=job_id, status="queued", at=database.now))
            again = {"state": "due", "error": None, "owner": None, "tries": 0, "not_before": 0}
            connection.execute(update(outputs).where(outputs.c.job_id == job_id).values(again))
            add_totals(connection, {**counts, "retries": reopened})
        return int(connection.scalar(select(unrun).where(runnable)) or 0)


def _intact(backend: Backend, part: Any) -> bool:
    try:
        return bool(read_entries(backend.store, part.key, part.sha256))
    except Damaged:
        return False


def remove(backend: Backend, job_id: str) -> None:
    with backend.database.write() as connection:
        if (job := find_job(connection, job_id, lock=True)).status in ACTIVE:
            raise Refused(f"{job_id} has not ended. Cancel it first.")
        unfile(connection, backend.database, [job])
    backend.store.clear(prefix_of(job_id))


def unfile(connection: Connection, database: Database, locked: Sequence[Any]) -> None:
    """Delete jobs from the database. Their objects are the caller's to clear."""
    connection.execute(delete(jobs).where(jobs.c.id.in_([job.id for job in locked])))
    # These stay for a later sweep, in case we crash now or a stale worker writes one more part.
    connection.execute(
        insert(unfiled).values(touched_at=database.now), [{"job_id": job.id} for job in locked]
    )
    add_totals(connection, {name: sum(getattr(job, name) for job in locked) for name in COUNTERS})
