"""Find what the queue has for a worker to claim. Nothing here changes the database."""

from collections.abc import Collection
from dataclasses import dataclass

from sqlalchemy import ColumnElement, bindparam, exists, func, select

from ...storage.database import Database, DatabaseRow
from ...storage.tables import declines, job_models, jobs, shards
from ..leases import is_free
from ..protocol.options import JobOptions
from .declines import WHOLE_OFFER, is_declined

MAX_OFFERS = 32  # of each queue, in one look
MAX_COUNTED = 4096  # open shards of one offer. A share of this many is more than any worker holds.


@dataclass(frozen=True)
class Offer:
    """Describe the rows of one job that name one model, as they stood at one look."""

    id: int
    job_id: str
    model: str
    priority: int
    waited: float  # seconds since the job was submitted
    turn_at: float  # when a shard of the job was last claimed, or else when it was submitted
    seed: int
    options: JobOptions
    commit: str | None = None  # of the weights that it is pinned to
    foreground: bool = False  # it belongs to a `run`
    declined_before: bool = False  # by this worker
    answers_from: str | None = None  # as in the jobs table


@dataclass(frozen=True)
class Sharing:
    """Hold what decides how an offer is divided among workers."""

    open_shards: int = 0  # those with unsaved rows, whether they are held or not
    declined_by: frozenset[str] = frozenset()


def is_claimable(database: Database, worker_id: str) -> ColumnElement[bool]:
    """Match the rows of the shards table that this worker could claim."""
    declined = is_declined(database, worker_id, shards.c.job_model_id, shards.c.id)
    return shards.c.open & is_free(database, shards) & ~declined


class Offers:
    """Find one worker's offers: those in its queues, or those of its one job.

    A look reads an index in the order of the jobs' turns and stops early, so its cost does not grow with the queue.
    """

    def __init__(
        self, database: Database, worker_id: str, queues: Collection[str], job_id: str | None = None
    ) -> None:
        self._database = database
        # Written as a subquery with a limit, Postgres runs it for each offer, and cannot turn it into a join over
        # all the shards.
        first_claimable = (
            select(shards.c.id)
            .where(shards.c.job_model_id == job_models.c.id, is_claimable(database, worker_id))
            .limit(1)
            .correlate(job_models)
            .scalar_subquery()
        )
        declined_before = exists().where(
            declines.c.job_model_id == job_models.c.id, declines.c.worker_id == worker_id
        )
        query = (
            select(
                job_models,
                jobs.c.priority,
                jobs.c.turn_at,
                jobs.c.seed,
                jobs.c.options,
                jobs.c.run_key,
                jobs.c.answers_from,
                database.now - jobs.c.created_at,
                declined_before,
            )
            .join(jobs)
            .where(jobs.c.ended_at.is_(None), first_claimable.is_not(None))
            .where(~is_declined(database, worker_id, job_models.c.id, WHOLE_OFFER))
            .where(job_models.c.model.not_in(bindparam("skipped", expanding=True)))
            .order_by(jobs.c.priority.desc(), jobs.c.turn_at)
            .limit(MAX_OFFERS)
        )
        if job_id:
            self._queries = [query.where(jobs.c.id == job_id)]
        else:
            self._queries = [query.where(jobs.c.queue == queue, jobs.c.run_key.is_(None)) for queue in queues]

    def look(self, skipped_models: Collection[str] = ()) -> list[Offer]:
        """List the offers with a shard to claim, the most urgent first and then in the order of their turns."""
        given = {"skipped": list(skipped_models)}
        with self._database.read() as connection:
            offers = [_offer_of(row) for query in self._queries for row in connection.execute(query, given)]
        return sorted(offers, key=lambda offer: (-offer.priority, offer.turn_at, offer.id))

    def sharing(self, offer: Offer) -> Sharing:
        unsaved = select(shards.c.id).where(shards.c.job_model_id == offer.id, shards.c.open)
        count = select(func.count()).select_from(unsaved.limit(MAX_COUNTED).subquery())
        decliners = select(declines.c.worker_id).where(declines.c.job_model_id == offer.id)
        with self._database.read() as connection:
            return Sharing(connection.execute(count).scalar_one(), frozenset(connection.scalars(decliners)))


def _offer_of(row: DatabaseRow) -> Offer:
    *_, waited, declined_before = row
    return Offer(
        id=row.id,
        job_id=row.job_id,
        model=row.model,
        priority=row.priority,
        waited=waited,
        turn_at=row.turn_at,
        seed=row.seed,
        options=JobOptions(**row.options | ({"revision": row.revision} if row.revision else {})),
        commit=row.commit,
        foreground=row.run_key is not None,
        declined_before=bool(declined_before),
        answers_from=row.answers_from,
    )
