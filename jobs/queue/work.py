"""What a worker changes in the queue: it pins a job, claims its shards, and commits their parts."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from sqlalchemy import Connection, case, exists, insert, select, update

from ...engine.requests import RowError
from ...storage.tables import ACTIVE, answers, job_models, jobs, parts, shards
from ..backend import Backend
from .leases import Lease, LeaseHolder, is_current
from .lifecycle import add_counts, add_totals, advance, settle
from .offers import Offer
from .shards import PartRecord

MAX_FAILURES = 6  # of one shard, with no row of it succeeding in between
# A shard that still has an owner when it is claimed was never released: its worker died, or lost touch.
_LAPSE_COUNTED = shards.c.failures + case((shards.c.owner.is_(None), 0), else_=1)


@dataclass(frozen=True, eq=False)
class LeasedShard:
    """A shard that a worker has claimed, and where its rows are."""

    lease: Lease
    offer: Offer
    key: str  # in the store
    sha256: str
    saved_rows: frozenset[int]  # that earlier attempts committed


class Queue:
    """One worker's writes to the queue. Each is one transaction, and a shard changes only under its current lease."""

    def __init__(self, backend: Backend, holder: LeaseHolder) -> None:
        self._database = backend.database
        self.holder = holder

    def pin(self, offer: Offer, commit: str | None, fingerprint: str, precision: str) -> str | None:
        """Take a job on with these weights, unless it has begun with others. Returns the difference, if any."""
        own = job_models.c.id == offer.id
        unpinned = update(job_models).where(own, job_models.c.fingerprint.is_(None))
        with self._database.write() as connection:
            if not _lock_if_active(connection, offer.job_id):
                return None
            connection.execute(unpinned.values(commit=commit, fingerprint=fingerprint, precision=precision))
            pinned = connection.execute(select(job_models).where(own)).one()
            if pinned.fingerprint != fingerprint:
                return f"the job began with other files of {offer.model} than this worker has"
            if pinned.precision != precision:
                return f"the job began in {pinned.precision}, and this worker runs in {precision}"
            advance(connection, self._database, offer.job_id, "initialized")
        return None

    def mark_loaded(self, job_id: str) -> None:
        with self._database.write() as connection:
            advance(connection, self._database, job_id, "model_loaded")

    def claim(self, offer: Offer) -> LeasedShard | None:
        """The offer's first free shard, if it still has one."""
        job_is_active = exists().where(jobs.c.id == offer.job_id, jobs.c.status.in_(ACTIVE))
        wanted = (shards.c.job_model_id == offer.id) & shards.c.open & job_is_active
        with self._database.write() as connection:
            claimed = self.holder.claim(connection, shards, wanted, failures=_LAPSE_COUNTED)
            if not claimed:
                return None
            lease, shard = claimed
            saved_rows = _saved_rows(connection, shard.id) if shard.saved else frozenset[int]()
            add_totals(connection, {"retries": int(shard.failures > 0)})
        if shard.failures >= MAX_FAILURES:
            cause = (
                f"one shard was tried {shard.failures} times, and each time its worker died or lost touch."
            )
            self.fail(offer.job_id, cause)
            return None
        return LeasedShard(lease, offer, shard.key, shard.sha256, saved_rows)

    def unwanted(self, held: Collection[LeasedShard]) -> list[LeasedShard]:
        """Those whose job has ended, or that another worker has taken over."""
        current = is_current(shards, [shard.lease for shard in held])
        query = (
            select(shards.c.id, shards.c.attempt)
            .join(jobs)
            .where(current, shards.c.open, jobs.c.status.in_(ACTIVE))
        )
        with self._database.read() as connection:
            wanted = {Lease(shards, row.id, row.attempt) for row in connection.execute(query)}
        return [shard for shard in held if shard.lease not in wanted]

    def release(self, held: Collection[LeasedShard]) -> None:
        """Giving a shard back does not count as a failure."""
        self.holder.release([shard.lease for shard in held])

    def commit(
        self, shard: LeasedShard, part: PartRecord, reusable: Mapping[bytes, bytes] | None = None
    ) -> bool:
        """Record a part that is in the store. False if the lease is lost. Doing it twice does no harm."""
        job_id = shard.offer.job_id
        saved = shards.c.saved + len(part["row_numbers"])
        progress = update(shards).where(is_current(shards, [shard.lease]), shards.c.open)
        progress = progress.values(saved=saved, open=saved < shards.c.rows)
        if part["succeeded"]:
            progress = progress.values(failures=0)
        with self._database.write() as connection:
            active = _lock_if_active(connection, job_id)
            if connection.scalar(select(parts.c.id).where(parts.c.key == part["key"])):
                return True
            if not active or not connection.execute(progress).rowcount:
                return False
            connection.execute(insert(parts), {**part, "shard_id": shard.lease.key})
            if reusable:
                # In order, so that two jobs with rows in common cannot deadlock.
                rows = [{"key": key, "job_id": job_id, "result": reusable[key]} for key in sorted(reusable)]
                connection.execute(self._database.upsert(answers, "job_id"), rows)
            add_counts(connection, job_id, part)
            settle(connection, self._database, job_id)
        return True

    def blame(self, held: Collection[LeasedShard], cause: str) -> None:
        """Count a failure against each shard. At the cap, its job fails."""
        current = is_current(shards, [shard.lease for shard in held])
        count = update(shards).where(current).values(failures=shards.c.failures + 1)
        with self._database.write() as connection:
            rows = connection.execute(count.returning(shards.c.job_id, shards.c.failures)).all()
            add_totals(connection, {"retries": len(rows)})
        for job_id in {row.job_id for row in rows if row.failures >= MAX_FAILURES}:
            self.fail(job_id, f"gave up after {MAX_FAILURES} attempts. In the last, {cause}")

    def fail(self, job_id: str, error: str) -> None:
        with self._database.write() as connection:
            advance(connection, self._database, job_id, "failed", error)

    def abandon(self, offer: Offer, error: RowError) -> None:
        """Fail every unsaved row of a model that cannot load. The job's other models go on."""
        close = (
            update(shards)
            .where(shards.c.job_model_id == offer.id, shards.c.open)
            .values(open=False, error=error)
        )
        with self._database.write() as connection:
            if not _lock_if_active(connection, offer.job_id):
                return
            unsaved = sum(connection.scalars(close.returning(shards.c.rows - shards.c.saved)))
            add_counts(connection, offer.job_id, {"failed": unsaved})
            settle(connection, self._database, offer.job_id)


def _lock_if_active(connection: Connection, job_id: str) -> bool:
    """Lock a job, and say whether it has yet to end."""
    status = select(jobs.c.status).where(jobs.c.id == job_id).with_for_update(key_share=True)
    return connection.scalar(status) in ACTIVE


def _saved_rows(connection: Connection, shard_id: int) -> frozenset[int]:
    lists = connection.scalars(select(parts.c.row_numbers).where(parts.c.shard_id == shard_id))
    return frozenset(row for rows in lists for row in rows)
