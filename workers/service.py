"""Run a long-lived worker: its loop, its chores, and how it ends."""

import logging
import os
import signal
import threading
import time

from ..jobs.chores import Chores
from ..jobs.supervision import Supervisor
from ..storage.errors import BatchlineError
from .chores.listening import RETRY_SECONDS, Listener, consume
from .worker import Worker

# Between an idle worker's looks at the queue, in case news was lost or a lease has run out.
LOOK_SECONDS = 3.0
POLL_SECONDS = 1.0  # the same, while no news can reach it
CLOSE_SECONDS = 8.0

log = logging.getLogger("batchline")


def serve(worker: Worker) -> None:
    """Work until SIGTERM or SIGINT. Only an error in the worker's own loop ends it sooner, with exit code 1."""
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: worker.stopping.set())
    log.info("%s serves %s", worker.options.id, ", ".join(worker.options.queues))
    service = Service(worker)
    worker.stopping.wait()
    log.info("stopping")
    closing = threading.Thread(target=worker.close, daemon=True)
    closing.start()
    closing.join(CLOSE_SECONDS)  # a server that has frozen must not keep us: the leases run out by themselves
    if error := service.error:
        log.error("%s", error, exc_info=None if isinstance(error, BatchlineError) else error)
    if worker.backend.settings.broker_url:
        time.sleep(0.5)  # for Celery to acknowledge its task
    os._exit(1 if service.error else 0)


class Service:
    """Own the threads of a long-lived worker, which run from now until it is stopping."""

    def __init__(self, worker: Worker) -> None:
        self.error: Exception | None = None  # that ended the worker's loop
        self._worker = worker
        backend = worker.backend
        self._listener = Listener(backend, worker.options.queues, worker.news, worker.stopping)
        Chores(backend, "worker", worker.options.id, worker.stopping, worker.planning())
        threading.Thread(target=self._work, daemon=True).start()
        if broker_url := backend.settings.broker_url:
            consumer = Supervisor(backend, "listening to the broker")
            consumer.repeat(lambda: self._consume(broker_url), RETRY_SECONDS, worker.stopping)

    def _work(self) -> None:
        while not self._worker.stopping.is_set():
            self._drain()
            self._worker.news.wait(LOOK_SECONDS if self._listener.is_hearing else POLL_SECONDS)

    def _consume(self, broker_url: str) -> None:
        worker = self._worker
        if worker.leads:  # only a group's leader takes jobs
            consume(broker_url, worker.options.id, worker.options.queues, self._on_message)

    def _on_message(self) -> None:
        """Drain the queue, and return only once the worker is idle, so that the next message goes to another."""
        self._worker.news.set()
        self._drain()

    def _drain(self) -> None:
        try:
            self._worker.drain()
        except Exception as error:
            self.error = self.error or error
            self._worker.stopping.set()
