"""A job as `status` and `list` show it."""

from collections import defaultdict
from typing import Any

from sqlalchemy import Connection, exists, select

from ...storage.database import Database
from ...storage.tables import ACTIVE, events, job_models, jobs, outputs, shards
from .lifecycle import find_job
from .roster import serving, timestamp


def job_status(database: Database, job_id: str) -> dict[str, Any]:
    with database.read() as connection:
        return _describe(connection, database, [find_job(connection, job_id)])[0]


def list_jobs(database: Database, status: str | None, limit: int | None) -> list[dict[str, Any]]:
    query = select(jobs).where(jobs.c.expires_at.is_(None))
    query = query.order_by(jobs.c.created_at.desc(), jobs.c.id).limit(limit)
    with database.read() as connection:
        found = connection.execute(query.where(jobs.c.status == status) if status else query).all()
        return [
            job
            for at in range(0, len(found), 500)
            for job in _describe(connection, database, found[at : at + 500])
        ]


def is_over(status: dict[str, Any]) -> bool:
    """The job has ended, and nobody is still to write its output."""
    return status["status"] not in ACTIVE and (status["output"] or {}).get("state") != "due"


def _describe(connection: Connection, database: Database, found: Any) -> list[dict[str, Any]]:
    ids = [job.id for job in found]
    history, models = defaultdict(list), defaultdict(list)
    for event in connection.execute(select(events).where(events.c.job_id.in_(ids)).order_by(events.c.id)):
        history[event.job_id].append({"status": event.status, "at": timestamp(event.at)})
    for model in connection.execute(
        select(job_models).where(job_models.c.job_id.in_(ids)).order_by(job_models.c.id)
    ):
        models[model.job_id].append(
            {"name": model.model, "commit": model.commit, "precision": model.precision}
        )
    written = {
        output.job_id: {"location": output.location, "state": output.state, "error": output.error}
        for output in connection.execute(select(outputs).where(outputs.c.job_id.in_(ids)))
    }
    return [
        {
            "id": job.id,
            "status": job.status,
            "error": job.error,
            "waiting": _why_waiting(connection, database, job) if job.status in ACTIVE else None,
            "input": job.name,
            "output": written.get(job.id),
            "queue": job.queue,
            "priority": job.priority,
            "seed": job.seed,
            "models": models[job.id],
            "rows": {
                name: getattr(job, name) for name in ("total", "succeeded", "failed", "truncated", "reused")
            },
            "tokens": {name: getattr(job, f"{name}_tokens") for name in ("prompt", "cached", "completion")},
            "history": history[job.id],
        }
        for job in found
    ]


def _why_waiting(connection: Connection, database: Database, job: Any) -> str | None:
    workers = serving(connection, database, job.queue, job.id)
    for worker in workers:
        if job.id in worker["jobs"] and worker["problem"]:
            return f"{worker['id']} keeps trying: {worker['problem']}"
    leased = (shards.c.job_id == job.id) & shards.c.open & (shards.c.lease_until > database.now)
    if connection.scalar(select(exists().where(leased))):
        return None
    if not workers:
        return f"no worker serves the queue {job.queue!r}. Start one with `batchline worker --queue {job.queue}`."
    reasons = []
    for worker in workers:
        if job.id in worker["refusals"]:
            reasons.append(f"{worker['id']} leaves it alone: {worker['refusals'][job.id]}")
        elif worker["problem"]:
            reasons.append(f"{worker['id']} keeps trying: {worker['problem']}")
        elif job.id in worker["jobs"] or not worker["jobs"]:
            reasons.append(f"{worker['id']} is {worker['activity']}")
        else:
            reasons.append(f"{worker['id']} is busy with {worker['jobs'][0]}")
    return "; ".join(reasons[:5]) + (f"; and {len(reasons) - 5} more workers" if len(reasons) > 5 else "")
