"""Telling Celery workers that a queue has work. A message carries nothing else, so losing one does no harm."""

import logging
from functools import cache
from typing import Any

from sqlalchemy import select

from ...storage.tables import jobs
from ..backend import Backend
from .roster import serving

TASK = "batchline.drain"
log = logging.getLogger("batchline")


def celery_app(broker_url: str) -> Any:
    from celery import Celery

    app = Celery("batchline", broker=broker_url, set_as_current=False)
    app.conf.update(
        accept_content=["json"],
        task_ignore_result=True,
        task_acks_late=True,
        worker_prefetch_multiplier=1,
        worker_enable_remote_control=False,
        worker_hijack_root_logger=False,
        worker_redirect_stdouts=False,
        worker_cancel_long_running_tasks_on_connection_loss=False,
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        # Without these, talking to a frozen Redis never returns.
        broker_transport_options={"socket_timeout": 3, "socket_connect_timeout": 3},
    )
    return app


_sender = cache(celery_app)  # making one costs more than sending does


def celery_queue(queue: str) -> str:
    return f"batchline.{queue}"


def wake_workers(backend: Backend, job_id: str) -> None:
    """Call it after the commit. A busy worker takes no message, so there is one for each."""
    if not (url := backend.settings.broker_url):
        return
    try:
        with backend.database.read() as connection:
            queue = connection.execute(select(jobs.c.queue).where(jobs.c.id == job_id)).scalar_one()
            count = max(len(serving(connection, backend.database, queue, job_id)), 1)
        app = _sender(url)
        with app.connection_for_write(transport_options={"max_retries": 0}) as broker:
            for _ in range(count):
                app.send_task(TASK, queue=celery_queue(queue), retry=False, connection=broker)
    except Exception as error:  # kombu passes on each transport's own errors
        log.warning(
            "the job is queued, but no worker could be woken (%s). Workers will find it within seconds.",
            type(error).__name__,
        )
