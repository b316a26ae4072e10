"""Find what earlier jobs say about a model."""

from dataclasses import dataclass
from typing import Any

from sqlalchemy import Row, exists, func, select

from ...storage.database import Database
from ...storage.tables import events, job_models, jobs, phases


@dataclass(frozen=True)
class EarlierPace:
    """Say how one earlier job went."""

    tokens_per_second: float  # prompt tokens that were computed, and generated ones
    tokens_per_row: float  # generated


def earlier_paces(database: Database, model: str) -> list[EarlierPace]:
    """List the paces of the latest jobs that ran this model alone, in one go, and were not tiny."""
    loaded = select(func.min(events.c.at)).where(
        events.c.job_id == jobs.c.id, events.c.status == "model_loaded"
    )
    queued = select(func.count()).where(events.c.job_id == jobs.c.id, events.c.status == "queued")
    alone = select(job_models.c.job_id).group_by(job_models.c.job_id)
    alone = alone.having(func.count() == 1, func.min(job_models.c.model) == model)
    query = select(jobs, (jobs.c.ended_at - loaded.scalar_subquery()).label("seconds"))
    query = query.where(jobs.c.id.in_(alone), jobs.c.status == "finished", jobs.c.prompt_tokens > 0)
    # The time of a job of phases includes that of its queries, and its phases' answers differ in length.
    query = query.where(~exists().where(phases.c.job_id == jobs.c.id, phases.c.name.is_not(None)))
    query = query.where(queued.scalar_subquery() == 1).order_by(jobs.c.ended_at.desc()).limit(20)
    found = [job for job in database.rows(query) if job.seconds]
    work = [job.prompt_tokens - job.cached_tokens + job.completion_tokens for job in found]
    return [
        EarlierPace(tokens / job.seconds, job.completion_tokens / (job.succeeded - job.reused))
        for job, tokens in zip(found, work, strict=True)
        if tokens * 10 >= max(work)
    ]


def models_that_ran(database: Database) -> set[str]:
    """Find the models of the latest jobs in which some row has succeeded."""
    ran = select(job_models.c.model).join(jobs)
    ran = ran.where(job_models.c.fingerprint.is_not(None), jobs.c.succeeded > 0)
    return set(database.column(ran.order_by(job_models.c.id.desc()).limit(200)))


def latest_pin(database: Database, **known: str) -> Row[Any] | None:
    """Find the weights and precision of the latest job whose model has these columns."""
    query = select(job_models).filter_by(**known).order_by(job_models.c.id.desc()).limit(1)
    with database.read() as connection:
        return connection.execute(query).first()
