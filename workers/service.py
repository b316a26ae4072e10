"""A long-lived worker: woken by Celery where there is a broker, and looking for itself besides."""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ..jobs.queue.waking import TASK, celery_app, celery_queue
from ..storage.errors import BatchlineError, Unavailable
from .chores.housekeeping import keep_house
from .worker import Worker

SWEEP_SECONDS = 3.0  # between looks at the queue when a broker does the waking
IDLE_SECONDS = 0.1  # the same, when nothing does
HOUSEKEEPING_SECONDS = 2.0
DRAIN_SECONDS = 8.0

log = logging.getLogger("batchline")


def serve(worker: Worker) -> None:
    """Work until SIGTERM or SIGINT."""
    broker = worker.backend.settings.broker_url
    failures: list[Exception] = []

    def guarded(action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:
            failures.append(error)
            worker.stopping.set()

    def repeat(action: Callable[[], None], seconds: float) -> None:
        while not worker.stopping.is_set():
            guarded(action)
            worker.stopping.wait(seconds)

    def housekeeping() -> None:
        with suppress(Unavailable):
            keep_house(worker.backend, worker.options.id)

    def finish() -> None:
        worker.stopping.wait()
        log.info("stopping")
        # A server that has frozen must not keep us: the leases run out by themselves.
        closing = _start(worker.close)
        closing.join(DRAIN_SECONDS)
        if failures:
            error = failures[0]
            log.error("%s", error, exc_info=None if isinstance(error, BatchlineError) else error)
        if broker:
            time.sleep(0.5)  # for Celery to acknowledge its task
        os._exit(1 if failures else 0)

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: worker.stopping.set())
    log.info("%s serves %s", worker.options.id, ", ".join(worker.options.queues))
    _start(lambda: repeat(worker.drain, SWEEP_SECONDS if broker else IDLE_SECONDS))
    _start(lambda: repeat(housekeeping, HOUSEKEEPING_SECONDS))
    finisher = _start(finish)
    while broker and not worker.leads and not worker.stopping.wait(0.2):
        pass  # only a group's leader takes tasks
    if broker and not worker.stopping.is_set():
        guarded(lambda: _consume(worker, broker, lambda: guarded(worker.drain)))
        worker.stopping.set()
    finisher.join()


def _start(action: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=action, daemon=True)
    thread.start()
    return thread


def _consume(worker: Worker, broker: str, drain: Callable[[], None]) -> None:
    from celery import signals

    app = celery_app(broker)
    queues = [celery_queue(queue) for queue in worker.options.queues]

    @app.task(name=TASK)
    def _task() -> None:
        drain()

    def stop(**_: Any) -> None:
        worker.stopping.set()

    def follow_role(consumer: Any) -> None:
        """A member of a group may start or stop leading it at any time."""
        if not consumer.task_consumer:  # it is reconnecting
            return
        for queue in queues:
            consuming = consumer.task_consumer.consuming_from(queue)
            if worker.leads and not consuming:
                consumer.add_task_queue(queue)
            elif consuming and not worker.leads:
                consumer.cancel_task_queue(queue)

    def ready(sender: Any, **_: Any) -> None:
        sender.timer.call_repeatedly(1, follow_role, [sender])

    signals.worker_ready.connect(ready, weak=False)
    signals.worker_shutting_down.connect(stop, weak=False)
    signals.setup_logging.connect(lambda **_: None, weak=False)  # ours stays as it is
    os.environ.setdefault("C_FORCE_ROOT", "1")  # its warning is about pickled messages, which we refuse
    # With `solo` a task would stop Celery's heartbeats, and with `prefork` it would never hear of SIGTERM.
    alone = {"without_mingle": True, "without_gossip": True, "without_heartbeat": True}
    app.Worker(
        pool_cls="threads", concurrency=1, queues=queues, hostname=worker.options.id, quiet=True, **alone
    ).start()
