"""The worker loop: one group of ranks, many leases."""

import logging
import threading
import time
from contextlib import suppress
from typing import Any

from ..engine.requests import Refusal, Result
from ..jobs.backend import Backend
from ..jobs.queue import roster
from ..jobs.queue.waking import wake_workers
from ..jobs.queue.work import Lease, Offer, Queue
from ..jobs.results.reuse import describe_weights
from ..models.checkpoints.files import Checkpoint
from ..models.errors import ModelError
from ..storage.errors import BatchlineError, Damaged, Unavailable
from .chores.heartbeat import Heartbeat
from .chores.idle_command import Idling
from .chores.tracing import Tracing
from .claiming import Intake
from .fetching import Fetcher
from .group.crash_isolation import Feeder
from .group.group import Crash, Group, Unloadable
from .held_shards import Leases
from .options import WorkerOptions

LOOK_SECONDS = 0.5  # between looks at the database, unless it is known to have more
POLL_SECONDS = 0.05
DEFER_SECONDS = 1.0  # for which an urgent job is left to an idle worker, before a busy one yields
SHARE_SECONDS = 2.0
BACKLOG = 1024  # rows: enough that the engine never runs dry, and finds the prefixes that they share
OUTAGE_SECONDS = 600  # after which the worker's leases are better off with another

log = logging.getLogger("batchline")


class Worker:
    def __init__(self, backend: Backend, group: Group, options: WorkerOptions, fetcher: Fetcher) -> None:
        self.backend, self.group, self.options = backend, group, options
        self.stopping = threading.Event()
        self._queue = Queue(backend, options.id, options.queues, options.only)
        self.leases = Leases(backend, self._queue)
        self.intake = Intake(backend, self._queue, group, options, fetcher)
        self._feeder, self._tracing = Feeder(group), Tracing(backend, group, options.id)
        self._idling = Idling(options.idle_command, options.idle_grace)
        self._preloads = [fetcher.named(name, None) for name in options.preload]
        self._unannounced: dict[Offer, str] = {}  # their jobs have yet to hear that these weights are loaded
        self._front: tuple[int, Checkpoint] | None = None  # the feeder's, for other threads to read
        self._problem: tuple[str, float] | None = None
        self._next_look = self._next_share = self._next_news = 0.0
        self._news = self._prefetched = None
        self._more = False
        self._draining = threading.Lock()
        roster.bury(backend)
        self.heartbeat = Heartbeat(backend, options.id, self._queue, self.leases, group, self._state)

    def drain(self) -> None:
        """Keep the group fed until the queue is empty. A member that does not lead stays in here."""
        with self._draining:
            self._next_look = 0
            while not self.stopping.is_set():
                try:
                    busy = self._turn() if self.group.meeting.leads else self._follow()
                    self._problem = None
                except Unavailable as error:
                    busy = self._endure(error)
                if not busy:
                    self.group.regrow()
                    self._idle()
                    return

    def _follow(self) -> bool:
        self.intake.considering = []
        self._feeder.abort(self.leases.save(now=self.leases.held))
        self._feeder.abort(self.leases.release(self.leases.held))
        self._idling.stop() if self.group.meeting.busy else self._idle()
        self._run(2 * POLL_SECONDS)
        return True

    def _idle(self) -> None:
        if self._idling.due:
            self.group.rest()
            self._idling.start()

    def _turn(self) -> bool:
        self._announce()
        self._tracing.follow(self.leases.running())
        shards = len(self.leases.held)
        self._feeder.abort(self.leases.save())
        if self._feeder and len(self.leases.held) < shards:
            self.group.rebalance()
        if self._should_look():
            if time.monotonic() >= self._next_look:
                self._next_look = time.monotonic() + LOOK_SECONDS
                self._feeder.abort(self.leases.release(self.leases.unwanted()))
            self._give_way()
            self._preload()
            self._claim()
            self._tracing.follow(self.leases.running())
        expecting = self.intake.considering or self._preloads or self.group.preparing or not self.group.device
        busy = bool(self.leases.held or self._feeder or expecting)
        self._run(POLL_SECONDS if self._feeder or (busy and not self.leases.held) else 0)
        return busy

    def _should_look(self) -> bool:
        now, before = time.monotonic(), self._news
        if now >= self._next_news:
            self._news, self._next_news = self._queue.news(), now + POLL_SECONDS / 2
        hungry = self._more and self._front and self._feeder.count(self._front[0]) <= BACKLOG // 2
        changed = self._news != before or self._front != self._feeder.front()
        return bool(now >= self._next_look or changed or hungry or not self.leases.held)

    def _announce(self) -> None:
        for offer, fingerprint in list(self._unannounced.items()):
            if loaded := self.group.holds(fingerprint, loaded=True):
                self._queue.loaded(offer.job_id)
            if loaded or not self._feeder:
                del self._unannounced[offer]

    def _preload(self) -> None:
        while self._preloads and self._preloads[0].checkpoint.done():
            fetch = self._preloads.pop(0)
            try:
                self.group.preload(fetch.checkpoint.result())
            except ModelError as error:
                log.warning("cannot load %s: %s", fetch.name, error)

    def _claim(self) -> None:
        """Take the shards that can run now. Of those that must wait, load the first one's model meanwhile."""
        self._more, blocked = False, False
        for offer, model in self.intake.candidates(self.leases.held):
            level, running = self._feeder.front() or (offer.priority, model)
            other = model.fingerprint != running.fingerprint
            full = self._feeder.count(offer.priority) > BACKLOG // 2
            if blocked or full or offer.priority < level or (offer.priority == level and other):
                self._more, blocked = self._more or full, True
                if other:
                    self._prefetch(offer, model)
                    break
            else:
                self._claim_from(offer, model, displacing=offer.priority > level)
        self._front = self._feeder.front()

    def _prefetch(self, offer: Offer, model: Checkpoint) -> None:
        """Once, since it may not fit, or may even be what crashes the ranks."""
        if self.group.layers and self._prefetched != offer.id:
            self._prefetched = offer.id
            self.group.prepare(model)

    def _claim_from(self, offer: Offer, model: Checkpoint, displacing: bool) -> None:
        share, idle = self.intake.share(offer)
        if displacing and idle and offer.waited < DEFER_SECONDS:
            return
        held = sum(lease.offer.id == offer.id for lease in self.leases.held)
        if not held and not self.intake.accept(offer, model):
            return
        for _ in range(min(share - held, offer.free)):
            if self._feeder.count(offer.priority) >= BACKLOG or self.leases.unsaved >= 8 * BACKLOG:
                self._more = True
                return
            if not (lease := self._queue.claim(offer)):
                return
            self._take(lease, model)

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
            self._feeder.add(model, requests)
            if requests:
                self._unannounced[lease.offer] = model.fingerprint
            if self.group.holds(model.fingerprint, loaded=True):
                self._feed()  # an urgent row should not wait for the shards that are claimed after its own

    def _give_way(self) -> None:
        """If another worker has nothing to do, hand back what is beyond this one's share, or has been displaced."""
        if time.monotonic() < self._next_share:
            return
        self._next_share = time.monotonic() + SHARE_SECONDS
        for offer in {lease.offer.id: lease.offer for lease in self.leases.held}.values():
            share, idle = self.intake.share(offer)
            own = [lease for lease in self.leases.held if lease.offer.id == offer.id]
            spare = [lease for lease in self.leases.unbegun() if lease in own][::-1][
                : max(len(own) - share, 0)
            ]
            if idle and self._front and offer.priority < self._front[0]:
                self._feeder.abort(self.leases.save(now=own))
                spare = own
            if idle and spare:
                self._feeder.abort(self.leases.release(spare))
                threading.Thread(target=wake_workers, args=[self.backend, offer.job_id], daemon=True).start()

    def _feed(self) -> None:
        if self._feeder and self._idling.stop() and self.group.device:
            self._tracing.follow(self.leases.running())
            self._feeder.feed()

    def _run(self, timeout: float) -> None:
        try:
            self._feed()
            self.leases.record(self._feeder.poll(timeout))
        except Unloadable as error:
            self._give_up(error)
        except Crash as crash:
            self.intake.reconsider()  # the group may have other members now
            verdict = self._feeder.judge(crash)
            blamed = self.leases.holding(verdict.blamed)
            error = Refusal(f"this row crashes the engine every time: {crash}.", code="server_error").error
            self.leases.record((Result(id=row, error=error) for row in verdict.guilty), ran=False)
            self._feeder.abort(self.leases.save(now=self.leases.held))
            self._queue.blame(blamed, f"{crash} on {self.options.id}.")

    def _give_up(self, error: Unloadable) -> None:
        leases = self.leases.holding(self._feeder.clear(error.model))
        if not leases:
            log.warning("cannot load %s: %s", error.model.name, error)
        self.leases.release(leases)
        for offer in {lease.offer.id: lease.offer for lease in leases}.values():
            self.intake.refuse(offer, str(error)) if error.member else self.intake.abandon(offer, error)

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
        group, front = self.group, self._front
        if group.meeting.waiting or not group.device:
            return group.meeting.waiting or "starting its ranks"
        if self._feeder and front:
            return "running" if group.holds(front[1].fingerprint, loaded=True) else f"loading {front[1].name}"
        if pending := self.intake.fetcher.pending:
            return f"fetching {pending[0].name}"
        if preparing := group.preparing or self._preloads[:1]:
            return f"loading {preparing[0].name}"
        return "running" if self.leases.held or self._problem or group.meeting.busy else "idle"

    def _state(self) -> dict[str, Any]:
        model, problem = self.group.model, self._problem
        return {
            "group": self.options.id,
            **self.group.meeting.state(self.group.layers),
            "models": [held.name for held in self.group.models],
            "priority": max((lease.offer.priority for lease in self.leases.held), default=None),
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
            self._idling.stop()
            with suppress(Crash, ModelError, BatchlineError):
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
