"""Run one job while its owner watches, for `batchline run` and for a session. Only the ranks import torch."""

import re
import shlex
import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol, TypeVar

from ..engine.options import EngineOptions
from ..jobs.backend import Backend
from ..jobs.chores import Chores
from ..jobs.leases import new_owner_id
from ..jobs.phases.aliases import resolve_model
from ..jobs.phases.kinds import PLANNERS
from ..jobs.phases.learning.kinds import EMBEDDING
from ..jobs.phases.submission import find_unfinished, submit
from ..jobs.protocol.options import JobOptions
from ..jobs.queue.lifecycle import end_run
from ..jobs.queue.phases import has_work_in
from ..jobs.sources.records import Warnings
from ..jobs.sources.source import Source
from ..jobs.watching.status import JobStatus, job_status
from ..jobs.webhooks.events import record_unwritten_results, set_notify
from ..jobs.webhooks.sender import send_before_leaving
from ..storage.errors import BatchlineError, Unavailable
from ..storage.tables import ACTIVE
from .engine_client import EngineClient
from .engines.choice import EngineChoice
from .engines.starting import start_engine
from .fetching import Fetcher
from .group.torchrun import Dismissed
from .options import WorkerOptions
from .worker import Worker

WATCH_SECONDS = 1.0  # each look takes a core from the ranks for a moment

Delivered = TypeVar("Delivered")


@dataclass(frozen=True)
class ForegroundJob:
    """Say what to run. The input is opened only once the engine is starting."""

    source: AbstractContextManager[Source]
    options: JobOptions
    notify: str | None


class Watcher(Protocol):
    """Show the owner how the job goes."""

    def began(self, status: JobStatus, warnings: Warnings | None) -> None:
        """Take note that the job is made, with these warnings, or is resumed, with none."""

    def went_on(self, status: JobStatus, worker: Worker) -> None:
        """Show the job's latest status."""


def run_here(
    backend: Backend,
    engine: EngineClient,
    fetcher: Fetcher,
    job: ForegroundJob,
    watcher: Watcher,
    deliver: Callable[[JobStatus], Delivered],
) -> Delivered:
    """Make or resume a job, work on it until it has ended, close the engine, and have the results delivered.

    Until they are, the job belongs to this run, and after an interruption the same call resumes it.
    """
    with closing(engine):
        fetcher.check(job.options)
        with job.source as source:
            status = _submit_or_resume(backend, job, source, watcher)
        status = _embed_beside(backend, fetcher, status, watcher)
        worker = Worker(backend, engine, WorkerOptions(new_owner_id(), only=status["id"]), fetcher)
        status = _work(worker, status, watcher, source.image_folder)
    try:
        delivered = deliver(status)
    except BatchlineError:
        record_unwritten_results(backend, status["id"])
        _let_go(backend, status)
        raise
    _let_go(backend, status)
    return delivered


def _submit_or_resume(backend: Backend, job: ForegroundJob, source: Source, watcher: Watcher) -> JobStatus:
    warnings = None
    if job_id := find_unfinished(backend, source, job.options):
        set_notify(backend, job_id, job.notify)
    else:
        warnings = source.new_warnings()
        job_id = submit(backend, source, job.options, warnings, foreground=True, notify=job.notify)
    status = job_status(backend.database, job_id)
    watcher.began(status, warnings)
    return status


def _embed_beside(backend: Backend, fetcher: Fetcher, status: JobStatus, watcher: Watcher) -> JobStatus:
    """Run a job's embedder on this machine's CPU, if its engine is a server that holds only the model that answers."""
    options = JobOptions(**status["options"])
    if (
        not options.embedder
        or options.labels_by_vectors
        or not has_work_in(backend.database, status["id"], EMBEDDING)
    ):
        return status
    if not fetcher.lacks_embedder(resolve_model(options.embedder, backend.settings.aliases)):
        return status
    own = EngineOptions(device="cpu", trust_remote_code=fetcher.trusted)
    engine, own_fetcher = start_engine(EngineChoice(own), backend.settings)
    with closing(engine):
        worker = Worker(backend, engine, WorkerOptions(new_owner_id(), only=status["id"]), own_fetcher)
        return _work(worker, status, watcher, None, EMBEDDING)


def _work(
    worker: Worker, status: JobStatus, watcher: Watcher, image_folder: Path | None, only: Collection[str] = ()
) -> JobStatus:
    """Drain the job, or `only` its phases of some kinds, and return its last status. The worker is always closed."""
    job_id, resumed = status["id"], status["status"] != "queued"
    others = [kind for kind in PLANNERS if kind not in only] if only else []
    with ThreadPoolExecutor(1) as pool, ExitStack() as leaving:
        leaving.callback(_close, worker)
        planning = replace(worker.planning(), image_folder=image_folder, left_alone=others)
        chores = Chores(worker.backend, "run", worker.options.id, worker.stopping, planning)
        watcher.went_on(status, worker)
        draining = pool.submit(worker.drain)
        while status["status"] in ACTIVE:
            is_drained = wait([draining], WATCH_SECONDS).done
            try:
                if is_drained:
                    chores.do_what_is_due()
                    if only and not has_work_in(worker.backend.database, job_id, only):
                        return job_status(worker.backend.database, job_id)
                before, status = status, job_status(worker.backend.database, job_id)
            except Unavailable:
                continue
            watcher.went_on(status, worker)
            if is_drained and status["status"] in ACTIVE:
                draining.result()
                _refuse_to_wait_in_vain(worker, status, resumed)
                # If nothing has moved, the rest is with other workers.
                if (status["rows"], status["preparing"]) == (before["rows"], before["preparing"]):
                    worker.stopping.wait(WATCH_SECONDS)
                draining = pool.submit(worker.drain)
    return status


def _close(worker: Worker) -> None:
    """Close a worker on a thread of its own. Cut short by a second interruption, it would keep its leases for ever."""
    closed = Future[None]()

    def close() -> None:
        try:
            closed.set_result(worker.close())
        except Exception as error:
            closed.set_exception(error)

    threading.Thread(target=close, daemon=True).start()
    closed.result()


def _refuse_to_wait_in_vain(worker: Worker, status: JobStatus, resumed: bool) -> None:
    own = [one["reason"] for one in status["declined"] if one["worker"] == worker.options.id]
    if own and status["stuck"]:
        advice = "Once that is mended, the same command goes on from its saved rows."
        if engine := re.match(
            r"the job began in the engine (.+?), and this worker runs in the engine", own[0]
        ):
            advice = f"If both have the same weights, add --engine-name {shlex.quote(engine[1])} to go on."
        afresh = f"To start afresh, run `batchline cancel {status['id']}`."
        raise BatchlineError(
            f"cannot {'resume' if resumed else 'finish'} {status['id']}: {own[0]}. {advice} {afresh}"
        )


def _let_go(backend: Backend, status: JobStatus) -> None:
    end_run(backend, status["id"])
    if status["notify"]:
        send_before_leaving(backend, status["id"])


def follow(engine: EngineClient) -> None:
    """Keep this process's rank for as long as the first has use for it, as all others do under torchrun."""
    with closing(engine), suppress(Dismissed):
        while True:
            engine.poll(WATCH_SECONDS)
