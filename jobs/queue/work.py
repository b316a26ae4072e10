"""A worker's dealings with the queue: what is on offer, leases on shards, and committing parts."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, bindparam, case, func, insert, select, tuple_, update

from ...engine.requests import RowError
from ...storage.tables import ACTIVE, answers, events, job_models, jobs, parts, shards
from ..backend import Backend
from ..protocol.options import JobOptions
from .lifecycle import add_counts, add_totals, advance, settle

MAX_COUNTED = 64
MAX_FAILURES = 6  # of one shard, with no row of it succeeding in between
_NEWS = select(func.max(events.c.id))


@dataclass(frozen=True, eq=False)
class Offer:
    """The rows of one job that name one model."""

    id: int
    job_id: str
    model: str
    commit: str | None
    fingerprint: str | None
    free: int  # shards to claim, counted up to MAX_COUNTED
    priority: int
    waited: float
    seed: int
    options: JobOptions


@dataclass(frozen=True, eq=False)
class Lease:
    shard_id: int
    attempt: int
    offer: Offer
    key: str
    sha256: str
    saved_rows: frozenset[int]


def _held(leases: Collection[Lease]) -> Any:
    ids = [lease.shard_id for lease in leases]  # said twice, so that SQLite uses the primary key
    return shards.c.id.in_(ids) & tuple_(shards.c.id, shards.c.attempt).in_(
        [(x.shard_id, x.attempt) for x in leases]
    )


class Queue:
    def __init__(
        self, backend: Backend, owner: str, queues: Collection[str], job_id: str | None = None
    ) -> None:
        self._database, self._owner = backend.database, owner
        now = self._database.now
        self._expiry = now + backend.settings.lease_seconds
        free = shards.c.open & (shards.c.lease_until.is_(None) | (shards.c.lease_until < now))
        claimable = (
            select(shards.c.id).where(shards.c.job_model_id == job_models.c.id, free).correlate(job_models)
        )
        # These two run many times a second, so they are built once.
        self._offers = (
            select(
                job_models,
                select(func.count())
                .select_from(claimable.limit(MAX_COUNTED).subquery())
                .scalar_subquery()
                .label("free"),
                jobs.c.priority,
                (now - jobs.c.created_at).label("waited"),
                jobs.c.seed,
                jobs.c.options,
            )
            .join(jobs)
            .where(jobs.c.status.in_(ACTIVE), jobs.c.id == job_id if job_id else jobs.c.queue.in_(queues))
            .where(claimable.exists())
            .where(
                job_models.c.id.not_in(bindparam("refused", expanding=True)),
            )
            .order_by(jobs.c.priority.desc(), jobs.c.created_at, job_models.c.id)
            .limit(32)
        )
        next_shard = (
            select(shards.c.id)
            .join(jobs)
            .where(shards.c.job_model_id == bindparam("offer"), free, jobs.c.status.in_(ACTIVE))
            .order_by(shards.c.id)
            .limit(1)
            # Lock only the shard: locking the joined job row would starve the other workers.
            .with_for_update(skip_locked=True, of=shards)
            .correlate(None)
        )
        lapsed = case((shards.c.owner.is_(None), 0), else_=1)
        self._claim = (
            update(shards)
            .where(shards.c.id == next_shard.scalar_subquery())
            .values(
                owner=owner,
                lease_until=self._expiry,
                attempt=shards.c.attempt + 1,
                failures=shards.c.failures + lapsed,
            )
            .returning(shards)
        )

    def offers(self, refused: Collection[int] = ()) -> list[Offer]:
        """What has a shard to claim, the most urgent first and then the oldest."""
        with self._database.read() as connection:
            rows = connection.execute(self._offers, {"refused": list(refused)}).all()
        return [
            Offer(
                r.id,
                r.job_id,
                r.model,
                r.commit,
                r.fingerprint,
                r.free,
                r.priority,
                r.waited,
                r.seed,
                JobOptions(**r.options),
            )
            for r in rows
        ]

    def news(self) -> int | None:
        """Changes when a job arrives or ends, and costs next to nothing."""
        with self._database.read() as connection:
            return connection.scalar(_NEWS)

    def open_shards(self, offer: Offer) -> int:
        with self._database.read() as connection:
            return (
                connection.scalar(
                    select(func.count()).where(shards.c.job_model_id == offer.id, shards.c.open)
                )
                or 0
            )

    def pin(self, offer: Offer, commit: str | None, fingerprint: str, precision: str) -> str | None:
        """Take a job on with these weights, unless it has begun with others. Returns the difference, if any."""
        with self._database.write() as connection:
            if not self._lock(connection, offer.job_id):
                return None
            own = job_models.c.id == offer.id
            first = update(job_models).where(own, job_models.c.fingerprint.is_(None))
            connection.execute(first.values(commit=commit, fingerprint=fingerprint, precision=precision))
            pinned = connection.execute(select(job_models).where(own)).one()
            if pinned.fingerprint != fingerprint:
                return f"the job began with other files of {offer.model} than this worker has"
            if pinned.precision != precision:
                return f"the job began in {pinned.precision}, and this worker runs in {precision}"
            advance(connection, self._database, offer.job_id, "initialized")
            return None

    def loaded(self, job_id: str) -> None:
        with self._database.write() as connection:
            advance(connection, self._database, job_id, "model_loaded")

    def claim(self, offer: Offer) -> Lease | None:
        with self._database.write() as connection:
            if not (shard := connection.execute(self._claim, {"offer": offer.id}).first()):
                return None
            saved = (
                connection.scalars(select(parts.c.row_numbers).where(parts.c.shard_id == shard.id)).all()
                if shard.saved
                else []
            )
            add_totals(connection, {"retries": int(shard.failures > 0)})
        if shard.failures >= MAX_FAILURES:
            self.fail(
                offer.job_id,
                f"one shard was tried {shard.failures} times, and each time its worker died or lost touch.",
            )
            return None
        return Lease(
            shard.id,
            shard.attempt,
            offer,
            shard.key,
            shard.sha256,
            frozenset(row for rows in saved for row in rows),
        )

    def renew(self, leases: Collection[Lease]) -> None:
        with self._database.write() as connection:
            # A shard that is locked is being committed or claimed. Waiting for it could deadlock.
            mine = (
                select(shards.c.id)
                .where(_held(leases), shards.c.owner == self._owner)
                .with_for_update(skip_locked=True)
            )
            connection.execute(
                update(shards).where(shards.c.id.in_(mine.correlate(None))).values(lease_until=self._expiry)
            )

    def still_wanted(self, leases: Collection[Lease]) -> set[tuple[int, int]]:
        """The shards and attempts that are still ours, and whose jobs have not ended."""
        with self._database.read() as connection:
            ours = (
                select(shards.c.id, shards.c.attempt)
                .join(jobs)
                .where(_held(leases), shards.c.open, jobs.c.status.in_(ACTIVE))
            )
            return {(shard, attempt) for shard, attempt in connection.execute(ours)}

    def release(self, leases: Collection[Lease]) -> None:
        """Giving a lease back is no failure."""
        with self._database.write() as connection:
            connection.execute(update(shards).where(_held(leases)).values(owner=None, lease_until=None))

    def commit(self, lease: Lease, part: dict[str, Any], answered: dict[bytes, bytes] | None = None) -> bool:
        """Record a part that is in the store. False if the lease is lost. Doing it twice does no harm."""
        job_id = lease.offer.job_id
        with self._database.write() as connection:
            active = self._lock(connection, job_id)
            if connection.scalar(select(parts.c.id).where(parts.c.key == part["key"])):
                return True
            saved = shards.c.saved + len(part["row_numbers"])
            changes = {"saved": saved, "open": saved < shards.c.rows} | (
                {"failures": 0} if part["succeeded"] else {}
            )
            mine = (shards.c.id == lease.shard_id) & (shards.c.attempt == lease.attempt) & shards.c.open
            if not active or not connection.execute(update(shards).where(mine).values(changes)).rowcount:
                return False
            connection.execute(insert(parts), part | {"shard_id": lease.shard_id})
            if answered:  # in order, so that two jobs with rows in common cannot deadlock
                rows = [{"key": key, "job_id": job_id, "result": answered[key]} for key in sorted(answered)]
                connection.execute(self._database.upsert(answers, "job_id"), rows)
            add_counts(connection, job_id, part)
            settle(connection, self._database, job_id)
            return True

    def blame(self, leases: Collection[Lease], cause: str) -> None:
        """Count a failure against each shard. At the cap, its job fails."""
        with self._database.write() as connection:
            counted = update(shards).where(_held(leases)).values(failures=shards.c.failures + 1)
            rows = connection.execute(counted.returning(shards.c.job_id, shards.c.failures)).all()
            add_totals(connection, {"retries": len(rows)})
        for job_id in {job_id for job_id, failures in rows if failures >= MAX_FAILURES}:
            self.fail(job_id, f"gave up after {MAX_FAILURES} attempts. In the last, {cause}")

    def fail(self, job_id: str, error: str) -> None:
        with self._database.write() as connection:
            advance(connection, self._database, job_id, "failed", error)

    def abandon(self, offer: Offer, error: RowError) -> None:
        """Fail every unsaved row of a model that cannot load. The job's other models go on."""
        with self._database.write() as connection:
            if self._lock(connection, offer.job_id):
                closed = (
                    update(shards)
                    .where(shards.c.job_model_id == offer.id, shards.c.open)
                    .values(open=False, error=error)
                )
                unsaved = sum(connection.scalars(closed.returning(shards.c.rows - shards.c.saved)))
                add_counts(connection, offer.job_id, {"failed": unsaved})
                settle(connection, self._database, offer.job_id)

    def _lock(self, connection: Connection, job_id: str) -> bool:
        """True if the job is active."""
        return (
            connection.scalar(
                select(jobs.c.status).where(jobs.c.id == job_id).with_for_update(key_share=True)
            )
            in ACTIVE
        )
