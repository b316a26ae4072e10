"""Telling workers that a queue has work: through the database's news, and through Celery if there is a broker."""

import logging
from contextlib import suppress

from sqlalchemy import select

from ...storage.errors import Unavailable
from ...storage.tables import jobs
from ..backend import Backend
from .broker import send_wake_ups
from .roster import serving

log = logging.getLogger("batchline")


def wake_workers(backend: Backend, job_id: str) -> None:
    """Call it after the commit. It never fails, since workers also look for themselves."""
    database = backend.database
    broker_url = backend.settings.broker_url
    with suppress(Unavailable):
        with database.read() as connection:
            job = connection.execute(select(jobs).where(jobs.c.id == job_id)).first()
            workers = serving(connection, database, job) if job and broker_url else []
        if not job:
            return
        database.announce(job.queue)
        if broker_url:
            _wake_through_broker(broker_url, job.queue, max(len(workers), 1))


def _wake_through_broker(broker_url: str, queue: str, workers: int) -> None:
    try:
        send_wake_ups(broker_url, queue, workers)
    except Exception as error:  # kombu passes on each transport's own errors
        log.warning(
            "the job is queued, but no worker could be woken through the broker (%s). "
            "Workers will find it within seconds.",
            str(error) or type(error).__name__,
        )
