"""What the queue has for a worker to claim. Nothing here changes the database."""

from collections.abc import Collection
from dataclasses import dataclass

from sqlalchemy import bindparam, func, select

from ...storage.database import Database
from ...storage.tables import ACTIVE, events, job_models, jobs, shards
from ..protocol.options import JobOptions
from .leases import is_free

MAX_OFFERS = 32  # in one look
MAX_COUNTED = 64  # free shards of one offer
_LATEST_EVENT = select(func.max(events.c.id))


@dataclass(frozen=True)
class Offer:
    """The rows of one job that name one model, as they stood at one look."""

    id: int
    job_id: str
    model: str
    priority: int
    free_shards: int  # counted up to MAX_COUNTED
    waited: float  # seconds since the job was submitted
    seed: int
    options: JobOptions
    commit: str | None = None  # these two are set once a worker has pinned the job to its weights
    fingerprint: str | None = None


class Offers:
    """The offers in some queues, or of one job. Its query runs many times a second, so it is built once."""

    def __init__(self, database: Database, queues: Collection[str], job_id: str | None = None) -> None:
        self._database = database
        free = (
            select(shards.c.id)
            .where(shards.c.job_model_id == job_models.c.id, shards.c.open, is_free(database, shards))
            .correlate(job_models)
        )
        counted = free.limit(MAX_COUNTED).subquery()
        self._query = (
            select(
                job_models,
                jobs.c.priority,
                select(func.count()).select_from(counted).scalar_subquery().label("free_shards"),
                (database.now - jobs.c.created_at).label("waited"),
                jobs.c.seed,
                jobs.c.options,
            )
            .join(jobs)
            .where(jobs.c.id == job_id if job_id else jobs.c.queue.in_(queues))
            .where(jobs.c.status.in_(ACTIVE), free.exists())
            .where(job_models.c.id.not_in(bindparam("refused", expanding=True)))
            .order_by(jobs.c.priority.desc(), jobs.c.created_at, job_models.c.id)
            .limit(MAX_OFFERS)
        )

    def look(self, refused: Collection[int] = ()) -> list[Offer]:
        """Those with a shard to claim, the most urgent first and then the oldest."""
        with self._database.read() as connection:
            rows = connection.execute(self._query, {"refused": list(refused)}).all()
        return [
            Offer(
                id=row.id,
                job_id=row.job_id,
                model=row.model,
                priority=row.priority,
                free_shards=row.free_shards,
                waited=row.waited,
                seed=row.seed,
                options=JobOptions(**row.options),
                commit=row.commit,
                fingerprint=row.fingerprint,
            )
            for row in rows
        ]

    def latest_event(self) -> int | None:
        """Changes when a job arrives or ends, and costs next to nothing."""
        with self._database.read() as connection:
            return connection.scalar(_LATEST_EVENT)

    def open_shards(self, offer: Offer) -> int:
        """How many of its shards have unsaved rows, whether they are held or not."""
        count = select(func.count()).where(shards.c.job_model_id == offer.id, shards.c.open)
        with self._database.read() as connection:
            return connection.execute(count).scalar_one()
