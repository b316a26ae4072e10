"""The worker loop: one group of ranks, many leases."""

import logging
import threading
import time
from contextlib import suppress
from typing import Any

from ..engine.requests import Refusal, Result
from ..jobs import roster
from ..jobs.answers import describe_weights
from ..jobs.backend import Backend
from ..jobs.dispatch import wake_workers
from ..jobs.queue import Lease, Offer, Queue
from ..models.checkpoints import Checkpoint
from ..models.errors import ModelError
from ..storage.errors import Damaged, Unavailable
from .feeder import Feeder
from .group import Crash, Group
from .heartbeat import Heartbeat
from .intake import Intake
from .leases import Leases
from .options import WorkerOptions
from .tracing import Tracing

LOOK_SECONDS = 0.5  # between looks at the database, unless it is known to have more
POLL_SECONDS = 0.1
SHARE_SECONDS = 2.0
BACKLOG = 1024  # rows: enough that the engine never runs dry, and finds the prefixes that they share
OUTAGE_SECONDS = 600  # after which the worker's leases are better off with another

log = logging.getLogger("batchline")


class Worker:
    def __init__(self, backend: Backend, group: Group, options: WorkerOptions) -> None:
        self.backend, self.group, self.options = backend, group, options
        self.stopping = threading.Event()
        self._queue = Queue(backend, options.id, options.queues, options.only)
        self.leases = Leases(backend, self._queue)
        self.intake = Intake(backend, self._queue, group, options)
        self._feeder, self._tracing = Feeder(group), Tracing(backend, group, options.id)
        self._model: Checkpoint | None = None  # of the rows in the feeder
        self._unannounced: set[str] = set()  # jobs that have yet to be told that their model is loaded
        self._problem: tuple[str, float] | None = None
        self._next_look = self._next_share = 0.0
        self._more = False
        self._draining = threading.Lock()
        roster.bury(backend)
        self.heartbeat = Heartbeat(backend, options.id, self._queue, self.leases, group, self._state)

    def drain(self) -> None:
        """Keep the group fed until the queue is empty."""
        with self._draining:
            self._next_look = 0
            while not self.stopping.is_set():
                try:
                    busy = self._turn()
                    self._problem = None
                except Unavailable as error:
                    busy = self._endure(error)
                if not busy:
                    self.group.regrow()
                    return

    def _turn(self) -> bool:
        self._tracing.follow(self.leases.running())
        self._feeder.abort(self.leases.save())
        hungry = self._more and len(self._feeder) <= BACKLOG // 2
        if time.monotonic() >= self._next_look or hungry or not self.leases.held:
            self._next_look = time.monotonic() + LOOK_SECONDS
            self._feeder.abort(self.leases.release(self.leases.unwanted()))
            self._give_way()
            if len(self._feeder) <= BACKLOG // 2:
                self._claim()
                self._more = self._full
            self._tracing.follow(self.leases.running())
        busy = bool(self.leases.held or self._feeder or self.intake.considering or not self.group.device)
        self._run(POLL_SECONDS if self._feeder or (busy and not self.leases.held) else 0)
        return busy

    def _claim(self) -> None:
        for offer, model in self.intake.candidates(self.leases.held):
            if self._feeder and self._model and self._model.fingerprint != model.fingerprint:
                return  # its turn comes when the rows at hand are done
            held = sum(lease.offer.id == offer.id for lease in self.leases.held)
            if not held and not self.intake.accept(offer, model):
                continue
            self._model = model
            for _ in range(self.intake.share(offer)[0] - held):
                if self._full or not (lease := self._queue.claim(offer)):
                    break
                self._take(lease, model)
            if self._full:
                return

    @property
    def _full(self) -> bool:
        return len(self._feeder) >= BACKLOG or self.leases.unsaved >= 8 * BACKLOG

    def _take(self, lease: Lease, model: Checkpoint) -> None:
        try:
            weights = describe_weights(model.fingerprint, self.group.precision(model), model.dated)
            requests = self.leases.take(lease, weights)
        except Damaged as error:
            self._queue.fail(
                lease.offer.job_id, f"{error}. Do all machines have the same store? Submit the job again."
            )
        except Unavailable:
            self.leases.release([lease])
            raise
        else:
            self._feeder.add(requests)
            self._unannounced.update([lease.offer.job_id] if requests else [])

    def _give_way(self) -> None:
        """Hand back what is beyond this worker's share, if another has nothing to do."""
        if time.monotonic() < self._next_share:
            return
        self._next_share = time.monotonic() + SHARE_SECONDS
        for offer in self._offers_held():
            share, idle = self.intake.share(offer)
            extra = sum(lease.offer.id == offer.id for lease in self.leases.held) - share
            spare = [lease for lease in self.leases.unbegun() if lease.offer.id == offer.id]
            if idle and extra > 0 and spare:
                self._feeder.abort(self.leases.release(spare[-extra:]))
                threading.Thread(target=wake_workers, args=[self.backend, offer.job_id], daemon=True).start()

    def _offers_held(self) -> list[Offer]:
        return list({lease.offer.id: lease.offer for lease in self.leases.held}.values())

    def _run(self, timeout: float) -> None:
        try:
            if self._feeder and self._model and self.group.device:
                self.group.use(self._model)
                self._feeder.feed()
                while self.group.layers and self._unannounced:
                    self._queue.loaded(job_id := next(iter(self._unannounced)))
                    self._unannounced.remove(job_id)
            self.leases.record(self._feeder.poll(timeout))
        except ModelError as error:
            self._give_up_model(error)
        except Crash as crash:
            verdict = self._feeder.judge(crash)
            blamed = self.leases.holding(verdict.blamed)
            error = Refusal(f"this row crashes the engine every time: {crash}.", code="server_error").error
            self.leases.record((Result(id=row, error=error) for row in verdict.guilty), ran=False)
            self._feeder.abort(self.leases.save(now=self.leases.held))
            self._queue.blame(blamed, f"{crash} on {self.options.id}.")

    def _give_up_model(self, error: ModelError) -> None:
        self._unannounced.clear()
        rows = self._feeder.clear()
        leases = self.leases.holding(rows)
        offers = {lease.offer.id: lease.offer for lease in leases}
        self.leases.release(leases)
        for offer in offers.values():
            self.intake.abandon(offer, error)

    def _endure(self, error: Unavailable) -> bool:
        """Finished rows wait in memory, and the engine goes on with the rows that it has."""
        if not self._problem:
            log.warning("%s; trying again", error)
        self._problem = (str(error), self._problem[1] if self._problem else time.monotonic())
        if time.monotonic() - self._problem[1] > OUTAGE_SECONDS:
            self._feeder.abort(self.leases.release(self.leases.held))
        self.stopping.wait(0.5)
        return True

    @property
    def activity(self) -> str:
        if not self.group.device:
            return "starting its ranks"
        if self._feeder and self._model:
            return "running" if self.group.layers else f"loading {self._model.name}"
        if pending := self.intake.fetcher.pending:
            return f"fetching {pending[0].name}"
        return "running" if self.leases.held or self._problem else "idle"

    def _state(self) -> dict[str, Any]:
        model, problem = self.group.model, self._problem
        return {
            "group": self.options.id,
            "queues": self.options.queues,
            "only": self.options.only,
            "activity": self.activity,
            "problem": problem and problem[0],
            "model": model and model.name,
            "precision": model and self.group.precision(model),
            "layers": self.group.layers,
            "jobs": list(
                dict.fromkeys([*(lease.offer.job_id for lease in self.leases.held), *self.intake.considering])
            ),
            "refusals": self.intake.refusals,
        }

    def close(self) -> None:
        """Save what is finished, and give the rest back."""
        self.stopping.set()
        with self._draining:
            with suppress(Crash, ModelError):
                while self.group.has_news:
                    self.leases.record(self._feeder.poll(0))
            self.group.close()
            self.heartbeat.stop()
            try:
                self._tracing.follow([])
                self.leases.save(now=self.leases.held)
            except Unavailable as error:
                log.warning("%s; the unsaved rows will be computed again", error)
            self.leases.release(self.leases.held)
            with suppress(Unavailable):
                roster.leave(self.backend, self.options.id)
