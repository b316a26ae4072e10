"""Make every change of a job's status. Whoever changes a job and its shards locks the job first."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, delete, insert, select, update

from ...storage.database import Database, DatabaseRow
from ...storage.errors import Refused, Unknown
from ...storage.tables import (
    ACTIVE,
    COUNTERS,
    ENDED,
    declines,
    events,
    job_models,
    jobs,
    output_parts,
    outputs,
    parts,
    phases,
    shards,
    unfiled,
)
from ...storage.totals import add_totals
from ..backend import Backend
from ..leases import UNOWNED
from ..protocol.options import JobOptions
from ..protocol.pipelines import INPUT
from ..webhooks import events as webhooks
from .phases import add_counts, live_shards, progress_of, tell_planners
from .shards import PartRecord, prefix_of


@dataclass(frozen=True)
class FailureCause:
    """Count the rows of a job that failed for one reason."""

    rows: int
    example: str  # one row's whole message


def find_job(connection: Connection, job_id: str, lock: bool = False) -> Row[Any]:
    query = select(jobs).where(jobs.c.id == job_id)
    if lock:
        # key_share asks for FOR NO KEY UPDATE, which does not block rows that only refer to the job.
        query = query.with_for_update(key_share=True)
    job = connection.execute(query).first() if job_id.isprintable() else None  # Postgres refuses a NUL
    if job is None:
        raise Unknown(f"there is no job {job_id!r}. `batchline list` shows the jobs.")
    return job


def read_job(database: Database, job_id: str) -> DatabaseRow:
    with database.read() as connection:
        return find_job(connection, job_id)


def options_of(database: Database, job_id: str) -> JobOptions:
    return JobOptions(**read_job(database, job_id).options)


def advance(
    connection: Connection, database: Database, job_id: str, status: str, error: str | None = None
) -> bool:
    """Move forward to a status. False if the job is already there or beyond."""
    earlier = ACTIVE if status in ENDED else ACTIVE[: ACTIVE.index(status)]
    ended_at = database.now if status in ENDED else None
    change = update(jobs).where(jobs.c.id == job_id, jobs.c.status.in_(earlier))
    change = change.values(status=status, error=error, ended_at=ended_at)
    if moved := connection.execute(change.returning(*webhooks.JOB_COLUMNS)).first():
        connection.execute(insert(events).values(job_id=job_id, status=status, at=database.now))
        if moved.notify and status in ENDED:
            webhooks.record_job_end(connection, database, moved)
        add_totals(connection, {"failed_jobs": int(status == "failed")})
    return bool(moved)


def too_many_failed(failed: int, total: int, limit: float | None) -> str | None:
    """Say how many rows have failed, if that reaches a --max-failed."""
    if failed and limit is not None and failed >= round(limit * total, 6):
        return f"{failed:,} of {total:,} rows failed, which reaches --max-failed {limit * 100:g}%"
    return None


def settle(connection: Connection, database: Database, job_id: str) -> str | None:
    """End the job if nothing is left to do, or too much has gone wrong. Return its error, if it has failed."""
    rows = progress_of(connection, job_id)
    if rows.has_waiting_phase:
        tell_planners(connection, job_id)
    if rows.makes_tables:
        if not rows.has_waiting_phase:
            advance(connection, database, job_id, "finished")
        return None
    limit = find_job(connection, job_id).options.get("max_failed") if rows.own_failed else None
    if excess := too_many_failed(rows.own_failed, rows.own_total, limit):
        cause = f"{excess}."
    elif rows.succeeded + rows.failed < rows.total:
        return None
    elif rows.succeeded:
        if not rows.has_waiting_phase:
            advance(connection, database, job_id, "finished")
        return None
    else:
        cause = "no row succeeded."
    commonest = failures_by_cause(connection, job_id)[0]
    rows = "1 row" if commonest.rows == 1 else f"{commonest.rows:,} rows"
    error = f"{cause} The most common error, in {rows}: {commonest.example}"
    advance(connection, database, job_id, "failed", error)
    return error


def failures_by_cause(connection: Connection, job_id: str, phase: int | None = None) -> list[FailureCause]:
    """List why the rows of a job, or of one of its phases, have failed, the commonest cause first."""
    counts = Counter[str]()
    examples: dict[str, str] = {}
    own = live_shards(job_id) if phase is None else live_shards(job_id) & (shards.c.phase == phase)
    named = select(phases.c.number, phases.c.name).where(phases.c.job_id == job_id)
    origins = JobOptions(**find_job(connection, job_id).options).origins
    places = {}
    for number, name in connection.execute(named):
        places[number] = f"phase {name}, " if name and phase is None else ""
        if (origin := origins.get(name, INPUT)) != INPUT:
            places[number] += f"in the table {origin}, "
    recorded = select(shards.c.phase, parts.c.causes).join_from(parts, shards).where(own, parts.c.failed > 0)
    for number, causes in connection.execute(recorded.order_by(parts.c.id)):
        for cause, (count, example) in causes.items():
            counts[places[number] + cause] += count
            examples.setdefault(places[number] + cause, places[number] + example)
    abandoned = select(shards.c.phase, shards.c.error, shards.c.rows - shards.c.saved)
    for number, error, count in connection.execute(abandoned.where(own, shards.c.error.is_not(None))):
        counts[places[number] + error["message"]] += count
    return [FailureCause(count, examples.get(cause, cause)) for cause, count in counts.most_common()]


def cancel(backend: Backend, job_id: str) -> None:
    with backend.database.write() as connection:
        job = find_job(connection, job_id, lock=True)
        if not advance(connection, backend.database, job_id, "cancelled") and job.status != "cancelled":
            raise Refused(f"{job_id} has already {job.status}.")
        _leave_run(connection, job_id)


def end_run(backend: Backend, job_id: str) -> None:
    """Note that `run` is done with a job, so that the same command will make a new one."""
    with backend.database.write() as connection:
        _leave_run(connection, job_id)


def _leave_run(connection: Connection, job_id: str) -> None:
    connection.execute(update(jobs).where(jobs.c.id == job_id).values(run_key=None))


@dataclass(frozen=True)
class Reopening:
    """Say what a retry changes in a job, as worked out from the job when it had ended at `ended_at`."""

    ended_at: float | None
    options: dict[str, Any]
    replaced: list[tuple[DatabaseRow, PartRecord | None]]  # parts, each with any that keeps some of its rows
    # It runs in the same transaction, and is given the first window that was reopened in each phase, by its number.
    then: Callable[[Connection, dict[int, int]], None] | None = None


def retriable_shards(job_id: str) -> ColumnElement[bool]:
    """Match a job's shards but for those with no model, whose rows were refused, or wait for a later phase."""
    return live_shards(job_id) & shards.c.job_model_id.is_not(None)


def reopen(backend: Backend, job_id: str, change: Reopening) -> int:
    """Replace some parts of a job that has ended, queue every row that is then unsaved, and return their count."""
    database = backend.database
    runnable = retriable_shards(job_id)
    with database.write() as connection:
        job = find_job(connection, job_id, lock=True)
        if not change.ended_at or job.ended_at != change.ended_at:
            raise Refused(f"{job_id} has not ended. Wait for it, or cancel it first.")
        undone: dict[int, Counter[str]] = defaultdict(Counter)  # by phase
        abandoned = select(shards.c.phase, shards.c.rows - shards.c.saved).where(
            runnable, shards.c.error.is_not(None)
        )
        for phase, rows in connection.execute(abandoned):
            undone[phase]["failed"] += rows
        for old, new in change.replaced:
            undone[old.phase].update(
                {name: getattr(old, name) - (new[name] if new else 0) for name in COUNTERS}
            )
            _replace_part(connection, old, new)
        # The new attempt shuts out any worker that has not yet noticed the end.
        unsaved = update(shards).where(runnable, shards.c.saved < shards.c.rows)
        unsaved = unsaved.values(open=True, failures=0, error=None, attempt=shards.c.attempt + 1, **UNOWNED)
        found = connection.execute(
            unsaved.returning(shards.c.phase, shards.c.window, shards.c.rows - shards.c.saved)
        ).all()
        reopened = [rows for _, _, rows in found]
        progress = progress_of(connection, job_id)
        if not reopened and not progress.has_waiting_phase:
            return 0
        for phase, counts in undone.items():
            add_counts(connection, job_id, phase, counts, -1)
        # The new attempt shuts out any planner that has not yet noticed the end.
        tell_planners(connection, job_id, attempt=phases.c.attempt + 1, failures=0, **UNOWNED)
        if change.then:
            change.then(connection, {phase: window for phase, window, _ in sorted(found, reverse=True)})
        _queue_again(connection, database, job_id, change.options)
        add_totals(connection, sum(undone.values(), Counter(retries=len(reopened))))
        return sum(reopened) or progress.total or 1


def _replace_part(connection: Connection, old: DatabaseRow, new: PartRecord | None) -> None:
    connection.execute(delete(parts).where(parts.c.id == old.id))
    if new:
        connection.execute(insert(parts).values(**new, shard_id=old.shard_id))
    remaining = shards.c.saved - old.succeeded - old.failed + (new["succeeded"] if new else 0)
    connection.execute(update(shards).where(shards.c.id == old.shard_id).values(saved=remaining))


def _queue_again(connection: Connection, database: Database, job_id: str, options: dict[str, Any]) -> None:
    connection.execute(
        update(jobs)
        .where(jobs.c.id == job_id)
        .values(status="queued", error=None, ended_at=None, options=options)
    )
    connection.execute(insert(events).values(job_id=job_id, status="queued", at=database.now))
    _leave_run(connection, job_id)
    offers = select(job_models.c.id).where(job_models.c.job_id == job_id)
    connection.execute(delete(declines).where(declines.c.job_model_id.in_(offers)))
    # The new attempt keeps a worker that is writing the old results from marking the output as written.
    output = update(outputs).where(outputs.c.job_id == job_id)
    connection.execute(
        output.values(
            state="due", error=None, tries=0, not_before=0, attempt=outputs.c.attempt + 1, **UNOWNED
        )
    )
    connection.execute(delete(output_parts).where(output_parts.c.job_id == job_id))


def remove(backend: Backend, job_id: str) -> None:
    with backend.database.write() as connection:
        job = find_job(connection, job_id, lock=True)
        if job.status in ACTIVE:
            raise Refused(f"{job_id} has not ended. Cancel it first.")
        unfile(connection, backend.database, [job])
    backend.store.clear(prefix_of(job_id))


def unfile(connection: Connection, database: Database, locked: Sequence[Row[Any]]) -> None:
    """Delete jobs from the database. Their objects are the caller's to clear."""
    connection.execute(delete(jobs).where(jobs.c.id.in_([job.id for job in locked])))
    # These stay for a later sweep, in case we crash now or a stale worker writes one more part.
    connection.execute(
        insert(unfiled).values(touched_at=database.now), [{"job_id": job.id} for job in locked]
    )
    add_totals(connection, {name: sum(getattr(job, name) for job in locked) for name in COUNTERS})
