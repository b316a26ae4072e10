"""Run the worker's loop: save what has finished, claim more, and feed the engine."""

import logging
import math
import threading
import time
from contextlib import suppress
from dataclasses import dataclass

from ..engine.requests import Result
from ..jobs.backend import Backend
from ..jobs.leases import LeaseHolder
from ..jobs.phases.planning import Planning
from ..jobs.queue import roster
from ..jobs.queue.work import LeasedShard, Queue
from ..jobs.queue.worker_state import WorkerState
from ..jobs.results.reuse import describe_weights
from ..models.checkpoints.files import Checkpoint
from ..models.errors import ModelError
from ..storage.errors import BatchlineError, Unavailable
from .chores.heartbeat import Heartbeat
from .chores.idle_command import IdleCommand
from .chores.preloading import Preloader
from .chores.tracing import Tracer
from .claiming import Claimer
from .engine_client import Crash, EngineClient, EngineStatus, Unloadable
from .fetching import Fetcher
from .group.crash_isolation import CrashIsolation
from .held_shards import HeldShards
from .options import WorkerOptions
from .policy import RunningWork
from .setbacks import Setbacks

POLL_SECONDS = 0.05  # the longest wait for the engine in one turn of the loop
LONGEST_TURN_SECONDS = 0.25  # for an engine whose results come as fast as they are taken
RETRY_SECONDS = 0.5  # between tries, while the database or the store is out
OUTAGE_SECONDS = 600  # after which the worker's shards are better off with another

log = logging.getLogger("batchline")


@dataclass(frozen=True)
class _Outage:
    """Note that the database or the store is not answering."""

    cause: str
    since: float


class Worker:
    """Run the loop between the queue and one engine, and own the engine from its start until `close`.

    One thread at a time is in the loop. Each open row of `shards` is also in `_rows`, which keeps it until the engine
    has answered it or its shard is let go.
    """

    def __init__(
        self, backend: Backend, engine: EngineClient, options: WorkerOptions, fetcher: Fetcher
    ) -> None:
        self.backend = backend
        self.engine = engine
        self.options = options
        self.fetcher = fetcher
        self.stopping = threading.Event()
        self._in_loop = threading.Lock()
        self._outage: _Outage | None = None
        self._running: RunningWork | None = None  # as of the last turn, for other threads to read

        # Whoever watches a `run` should not wait for a better worker to come.
        self._queue = Queue(backend, LeaseHolder(backend, options.id), patience=0 if options.only else None)
        self._rows = CrashIsolation(engine)
        self.shards = HeldShards(backend, self._queue, on_dropped=self._rows.abort)
        self._setbacks = Setbacks(self._queue, self.shards, self._rows)
        self._claimer = Claimer(
            backend, options, self._queue, fetcher, engine, self.shards, self._rows, self._setbacks
        )
        self.news = self._claimer.news  # any thread may set it, when a job may have arrived
        self._awaiting_load: dict[LeasedShard, Checkpoint] = {}  # their jobs are not yet marked model_loaded

        self._tracer = Tracer(backend, engine, options.id)
        self._preloader = Preloader(engine, fetcher, options.preload)
        self._idle_command = IdleCommand(options.idle_command, options.idle_grace)
        roster.remove_dead(backend)
        self._renewal = self._queue.holder.keep_renewing(lambda: [shard.lease for shard in self.shards.held])
        self.heartbeat = Heartbeat(backend, engine, self._state, lambda: len(self.shards))

    def planning(self) -> Planning:
        """Make what plans the phases of this worker's jobs."""
        from .texts.rulers import rulers  # which loads the tokenizers library, as few commands need

        ruler_of, options = rulers(self.fetcher, self.engine.max_context), self.options
        return Planning(self.backend, options.id, ruler_of, options.queues, options.only, self.stopping)

    def drain(self) -> None:
        """Work until the queue is empty. A member of a group that another worker leads stays in here."""
        with self._in_loop:
            self.news.set()
            while not self.stopping.is_set():
                try:
                    busy = self._lead() if self.leads else self._follow()
                except Unavailable as error:
                    self._wait_out(error)
                    continue
                self._outage = None
                if not busy:
                    self.engine.regrow()
                    self._start_idle_command()
                    return

    def close(self) -> None:
        """Save what is finished, and give the rest back."""
        self.stopping.set()
        with self._in_loop:
            self._idle_command.stop()
            with suppress(Crash, ModelError, BatchlineError):
                self._take_results(0, math.inf)
            self.engine.close()
            self.heartbeat.stop()
            try:
                self._tracer.follow([])
                self.shards.save(now=self.shards.held)
            except Unavailable as error:
                log.warning("%s; the unsaved rows will be computed again", error)
            self.shards.release(self.shards.held)
            self._renewal.close()
            with suppress(Unavailable):
                roster.leave(self.backend, self.options.id)

    def _lead(self) -> bool:
        """Take one turn of the loop, and return False if there is nothing to do and nothing to wait for."""
        self._save_results()
        self._preloader.advance()
        for shard, model in self._claimer.claim():
            self._take_up(shard, model)
        waiting = self._is_waiting(self.engine.status)
        self._compute(POLL_SECONDS if self._rows or (waiting and not self.shards) else 0)
        return waiting or bool(self.shards) or self._claimer.has_reason_to_look()

    def _follow(self) -> bool:
        """Take one turn as a member that does not lead. It holds no shards, but must always watch over its ranks."""
        self._claimer.awaited_jobs = []
        self.shards.save(now=self.shards.held)
        self.shards.release(self.shards.held)
        if self.engine.status.standing.leader_busy:
            self._idle_command.stop()
        else:
            self._start_idle_command()
        self._compute(2 * POLL_SECONDS)
        return True

    def _is_waiting(self, engine: EngineStatus) -> bool:
        fetching = self.fetcher.pending or self._claimer.awaited_jobs or self._preloader.pending
        return bool(not engine.device or engine.preparing or fetching)

    def _save_results(self) -> None:
        self._mark_loaded_jobs()
        self._tracer.follow(self.shards.unfinished_offers())
        held_before = len(self.shards)
        self.shards.save()
        if self._rows and len(self.shards) < held_before:
            self.engine.rebalance()

    def _mark_loaded_jobs(self) -> None:
        if not self._awaiting_load:
            return
        engine = self.engine.status
        loaded = {shard for shard, model in self._awaiting_load.items() if engine.has_loaded(model)}
        if loaded:
            self._queue.mark_loaded({shard.offer.job_id for shard in loaded})
        waiting = set(self.shards.held) - loaded
        self._awaiting_load = {
            shard: model for shard, model in self._awaiting_load.items() if shard in waiting
        }

    def _take_up(self, shard: LeasedShard, model: Checkpoint) -> None:
        weights = describe_weights(
            model.fingerprint, self.engine.precision(model), model.dated, model.corrections
        )
        if requests := self.shards.take(shard, model, weights, self.engine.tasks):
            self.shards.meter.start(self.engine.status, shard.account, model, (one.id for one in requests))
            self._rows.add(model, requests)
            self._awaiting_load[shard] = model
            if self.engine.status.has_loaded(model):
                self._feed()  # an urgent row should not wait for the shards that are claimed after its own

    def _feed(self) -> None:
        if not self._rows:
            return
        device_is_free = self._idle_command.stop()
        if device_is_free and self.engine.status.device:
            self._tracer.follow(self.shards.unfinished_offers())
            self._rows.feed()

    def _compute(self, timeout: float) -> None:
        self._running = self._rows.most_urgent()
        try:
            self._feed()
            self._take_results(timeout, LONGEST_TURN_SECONDS)
        except Unloadable as error:
            self._setbacks.cannot_load(error)
        except Crash as crash:
            self.shards.meter.crashed()
            self._setbacks.crashed(crash)
            if self.engine.status.standing.group:  # its next formation may have other members
                self._queue.retry_declined()

    def _take_results(self, timeout: float, longest: float) -> None:
        """Wait for results, and take them for as long as they keep coming, but no longer than `longest`."""
        began = time.monotonic()
        taken: list[Result] = []
        try:
            while results := self._rows.poll(timeout):
                self.shards.record(results)
                taken += results
                timeout = 0
                if time.monotonic() - began > longest:
                    break
        finally:
            self.shards.meter.count(self.engine.status, taken)

    def _wait_out(self, error: Unavailable) -> None:
        """Wait a moment. Finished rows stay in memory, and the engine goes on with the rows that it has."""
        if not self._outage:
            log.warning("%s; trying again", error)
        self._outage = _Outage(str(error), self._outage.since if self._outage else time.monotonic())
        if time.monotonic() - self._outage.since > OUTAGE_SECONDS:
            self.shards.release(self.shards.held)
        self.stopping.wait(RETRY_SECONDS)
        self.shards.meter.skip()  # the engine gets no new rows, and soon has none

    def _start_idle_command(self) -> None:
        if self._idle_command.is_due():
            self.engine.rest()
            self._idle_command.start()

    @property
    def leads(self) -> bool:
        """Say whether this worker takes jobs. In a group that spans hosts, only one does."""
        return self.engine.status.standing.leads

    @property
    def activity(self) -> str:
        """Say what follows the words "the worker is". Any thread may read it."""
        engine = self.engine.status
        if engine.standing.waiting or not engine.device:
            return engine.standing.waiting or "starting its ranks"
        running = self._running
        if running and engine.has_loaded(running.model):
            return "running"
        if not running and (fetches := self.fetcher.pending):
            return f"fetching {fetches[0].name}"
        loading = [running.model] if running else [*engine.preparing, *self._preloader.pending]
        if loading:
            return engine.kernel_work or f"loading {loading[0].name}"
        return "running" if self.shards.held or self._outage or engine.standing.leader_busy else "idle"

    def _state(self) -> WorkerState:
        """Describe the worker, for the heartbeat's thread."""
        engine = self.engine.status
        outage = self._outage
        offers = [shard.offer for shard in self.shards.held]
        return WorkerState(
            id=self.options.id,
            group=engine.standing.group or self.options.id,
            queues=list(self.options.queues),
            role=engine.standing.role,
            only=self.options.only,
            activity=self.activity,
            problem=outage.cause if outage else engine.trouble,
            jobs=list(dict.fromkeys([*(offer.job_id for offer in offers), *self._claimer.awaited_jobs])),
            priority=max((offer.priority for offer in offers), default=None),
            model=engine.model.name if engine.model else None,
            precision=self.engine.precision(engine.model) if engine.model else None,
            layers=engine.layers,
            models=[model.name for model in engine.loaded],
            member=engine.standing.member,
            speeds=engine.standing.speeds,
            layers_of=engine.standing.layers_of,
        )
