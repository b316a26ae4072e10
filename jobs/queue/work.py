"""Make a worker's changes to the queue: claim a job's shards, and commit their parts or decline them."""

import logging
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass
from typing import NamedTuple

from sqlalchemy import Connection, exists, insert, select, update

from ...engine.requests import RowError
from ...storage.database import Database, DatabaseRow
from ...storage.tables import ACTIVE, answers, job_models, jobs, parts, shards
from ...storage.totals import add_totals
from ..backend import Backend
from ..leases import MAX_LAPSES, UNOWNED, Lease, LeaseHolder, is_current, is_free, lapse_counted
from ..ledger import enter_usage
from ..protocol.options import JobOptions
from . import declines
from .declines import Decline
from .lifecycle import advance, settle
from .offers import Offer, is_claimable
from .phases import add_counts, options_of_phase
from .shards import PartRecord

failure_log = logging.getLogger("batchline.failures")


@dataclass(frozen=True)
class Pin:
    """Name the weights that a job's rows of one model are computed with. All its saved rows have the same."""

    commit: str | None
    fingerprint: str
    precision: str
    classes: list[str] | None = None  # of a classifier


class Account(NamedTuple):
    """Name the phase of a job that some device-seconds were spent on."""

    job_id: str
    phase: int


@dataclass(frozen=True, eq=False)
class LeasedShard:
    """Describe a shard that a worker has claimed, and where its rows are."""

    lease: Lease
    offer: Offer
    phase: int
    options: JobOptions  # of its phase
    key: str  # in the store
    sha256: str
    saved_rows: frozenset[int]  # that earlier attempts committed
    is_whole_job: bool  # so there is no other shard to ask for

    @property
    def account(self) -> Account:
        return Account(self.offer.job_id, self.phase)


class Queue:
    """Make one worker's writes to the queue. Each is one transaction, and a shard changes only under its lease."""

    def __init__(self, backend: Backend, holder: LeaseHolder, patience: float | None = None) -> None:
        """Write as this holder. `patience` takes the place of the setting `give_up_seconds`."""
        self.holder = holder
        self._database = backend.database
        self._patience = backend.settings.give_up_seconds if patience is None else patience

    def claim(self, offer: Offer, pin: Pin) -> LeasedShard | Decline | None:
        """Claim the offer's first free shard, if it still has one. Return a Decline if its rows need other weights."""
        claimable = (shards.c.job_model_id == offer.id) & is_claimable(self._database, self.holder.owner)
        with self._database.write(in_line_for=offer.job_id) as connection:
            job = _lock_if_active(connection, offer.job_id)
            if not job:
                return None
            if difference := self._pin(connection, offer, pin):
                # With no saved row, the pin is only that of a worker that is trying just now, and it may fail.
                return Decline(difference, "nothing") if _has_saved_rows(connection, offer) else None
            claimed = self.holder.claim(connection, shards, claimable, failures=lapse_counted(shards))
            if not claimed:
                return None
            lease, shard = claimed
            saved_rows = _saved_rows(connection, shard.id) if shard.saved else frozenset[int]()
            options = options_of_phase(connection, job.id, shard.phase, offer.options)
            _end_turn(connection, self._database, job.id)
            if job.status == "queued":
                advance(connection, self._database, job.id, "initialized")
            add_totals(connection, {"retries": int(shard.failures > 0)})
        if shard.failures >= MAX_LAPSES:
            cause = (
                f"one shard was tried {shard.failures} times, and each time its worker died or lost touch."
            )
            self.abandon(offer, RowError(code="server_error", message=cause, param=None))
            return None
        return LeasedShard(
            lease,
            offer,
            shard.phase,
            options,
            shard.key,
            shard.sha256,
            saved_rows,
            is_whole_job=shard.rows == job.total,
        )

    def mark_loaded(self, job_ids: Collection[str]) -> None:
        for job_id in job_ids:
            with self._database.write(in_line_for=job_id) as connection:
                advance(connection, self._database, job_id, "model_loaded")

    def unwanted(self, held: Collection[LeasedShard]) -> list[LeasedShard]:
        """List the held shards whose job has ended, or that another worker has taken over."""
        current = is_current(shards, [shard.lease for shard in held])
        query = select(shards.c.id, shards.c.attempt).join(jobs)
        query = query.where(current, shards.c.open, jobs.c.status.in_(ACTIVE))
        wanted = {Lease(shards, row.id, row.attempt) for row in self._database.rows(query)}
        return [shard for shard in held if shard.lease not in wanted]

    def release(self, held: Collection[LeasedShard]) -> None:
        """Give shards back, which does not count as a lapse."""
        self.holder.release([shard.lease for shard in held])

    def commit(
        self,
        shard: LeasedShard,
        part: PartRecord,
        reusable: Mapping[bytes, bytes] | None = None,
        device_seconds: float = 0.0,
    ) -> bool:
        """Record a part that is in the store. False if the lease is lost. Doing it twice does no harm."""
        job_id = shard.offer.job_id
        saved = shards.c.saved + len(part["row_numbers"])
        progress = update(shards).where(is_current(shards, [shard.lease]), shards.c.open)
        progress = progress.values(saved=saved, open=saved < shards.c.rows)
        if part["succeeded"]:
            progress = progress.values(failures=0)
        with self._database.write(in_line_for=job_id) as connection:
            job = _lock_if_active(connection, job_id)
            if connection.scalar(select(parts.c.id).where(parts.c.key == part["key"])):
                return True
            if not job or not connection.execute(progress).rowcount:
                return False
            saving = insert(parts).values(saved_at=self._database.now)
            connection.execute(saving, {**part, "shard_id": shard.lease.key})
            if reusable:
                # In order, so that two jobs with rows in common cannot deadlock.
                rows = [{"key": key, "job_id": job_id, "result": reusable[key]} for key in sorted(reusable)]
                connection.execute(self._database.upsert(answers, "job_id", "result"), rows)
            if part["succeeded"] and shard.offer.declined_before:
                declines.withdraw(connection, self.holder.owner, shard.offer.id)
            counts = {**part, "device_seconds": device_seconds}
            add_counts(connection, job_id, shard.phase, counts)
            error = settle(connection, self._database, job_id)
            enter_usage(connection, self._database, job_id, counts)
        _log_failure(job_id, error)
        return True

    def charge(self, account: Account, device_seconds: float) -> None:
        """Record time that led to no part. It was spent, so it needs no lease, and the job may have ended or gone."""
        spent = {"device_seconds": device_seconds}
        with self._database.write(in_line_for=account.job_id) as connection:
            add_counts(connection, account.job_id, account.phase, spent)  # which locks the job
            enter_usage(connection, self._database, account.job_id, spent)

    def decline(self, offer: Offer, decline: Decline, shard: LeasedShard | None = None) -> bool:
        """Leave an offer, or one shard of it, to other workers. True if none will take it, so its rows must fail."""
        shard_id = int(shard.lease.key) if shard else declines.WHOLE_OFFER
        owner = self.holder.owner
        with self._database.write() as connection:
            job = _lock_if_active(connection, offer.job_id)
            if not job:
                return False
            # Or many declined jobs could keep it from all others.
            _end_turn(connection, self._database, job.id)
            patience = 0 if job.expires_at else self._patience  # the caller of a direct request is waiting
            return declines.record(
                connection, self._database, job, offer.id, shard_id, owner, decline, patience
            )

    def retry_declined(self) -> None:
        """Try at once what this worker has declined for something that it lacked."""
        with self._database.write() as connection:
            declines.retry_now(connection, self.holder.owner)

    def count_retries(self, count: int) -> None:
        with self._database.write() as connection:
            add_totals(connection, {"retries": count})

    def fail(self, job_id: str, error: str) -> None:
        with self._database.write() as connection:
            failed = advance(connection, self._database, job_id, "failed", error)
        _log_failure(job_id, error if failed else None)

    def abandon(self, offer: Offer, error: RowError) -> None:
        """Fail every unsaved row of one model. The job's other models go on."""
        close = update(shards).where(shards.c.job_model_id == offer.id, shards.c.open)
        close = close.values(open=False, error=error).returning(
            shards.c.phase, shards.c.rows - shards.c.saved
        )
        with self._database.write() as connection:
            if not _lock_if_active(connection, offer.job_id):
                return
            unsaved = Counter[int]()  # by phase
            for phase, rows in connection.execute(close):
                unsaved[phase] += rows
            for phase, rows in unsaved.items():
                add_counts(connection, offer.job_id, phase, {"failed": rows})
            job_error = settle(connection, self._database, offer.job_id)
        if job_error:
            _log_failure(offer.job_id, job_error)
        elif unsaved:
            failure_log.warning("%s: %d rows failed: %s", offer.job_id, unsaved.total(), error["message"])

    def _pin(self, connection: Connection, offer: Offer, pin: Pin) -> str | None:
        """Pin an offer to these weights, unless others have saved rows or are in use. Returns any difference."""
        own = job_models.c.id == offer.id
        pinned = connection.execute(select(job_models).where(own)).one()
        if (pinned.fingerprint, pinned.precision) == (pin.fingerprint, pin.precision):
            return None
        if pinned.fingerprint:
            of_offer = shards.c.job_model_id == offer.id
            in_use = exists().where(of_offer, shards.c.open, ~is_free(self._database, shards))
            if _has_saved_rows(connection, offer) or connection.scalar(select(in_use)):
                if pinned.precision != pin.precision:
                    return f"the job began in {pinned.precision}, and this worker runs in {pin.precision}"
                return f"the job began with other files of {offer.model} than this worker has"
            # A worker whose lease has only run out must not wake up and commit with the old weights.
            lapsed = update(shards).where(of_offer, shards.c.owner.is_not(None))
            connection.execute(lapsed.values(attempt=shards.c.attempt + 1, **UNOWNED))
        connection.execute(update(job_models).where(own).values(asdict(pin)))
        return None


def _lock_if_active(connection: Connection, job_id: str) -> DatabaseRow | None:
    """Lock a job, and return it unless it has ended or is gone."""
    columns = (jobs.c.id, jobs.c.status, jobs.c.queue, jobs.c.run_key, jobs.c.total, jobs.c.expires_at)
    job = connection.execute(
        select(*columns).where(jobs.c.id == job_id).with_for_update(key_share=True)
    ).first()
    return job if job and job.status in ACTIVE else None


def _end_turn(connection: Connection, database: Database, job_id: str) -> None:
    connection.execute(update(jobs).where(jobs.c.id == job_id).values(turn_at=database.now))


def _has_saved_rows(connection: Connection, offer: Offer) -> bool:
    return bool(
        connection.scalar(select(exists().where(shards.c.job_model_id == offer.id, shards.c.saved > 0)))
    )


def _saved_rows(connection: Connection, shard_id: int) -> frozenset[int]:
    lists = connection.scalars(select(parts.c.row_numbers).where(parts.c.shard_id == shard_id))
    return frozenset(row for rows in lists for row in rows)


def _log_failure(job_id: str, error: str | None) -> None:
    if error:
        failure_log.warning("%s failed: %s", job_id, error)
