"""Look at the queue, and carry out what policy.py decides."""

import math
import threading
import time
from collections.abc import Iterator
from concurrent.futures import wait
from dataclasses import dataclass, replace

from ..jobs.backend import Backend
from ..jobs.queue.declines import Decline
from ..jobs.queue.offers import Offer, Offers, Sharing
from ..jobs.queue.roster import living
from ..jobs.queue.waking import wake_workers
from ..jobs.queue.work import LeasedShard, Pin, Queue
from ..jobs.queue.worker_state import WorkerState
from ..models.checkpoints.files import Checkpoint
from ..models.errors import ModelError
from . import policy
from .engine_client import EngineClient
from .fetching import Fetcher
from .group.crash_isolation import CrashIsolation
from .held_shards import HeldShards
from .options import WorkerOptions
from .policy import Candidate, Claim, Fetch, Load, Prepare, RunningWork
from .setbacks import Setbacks

LOOK_SECONDS = 1.0  # between a busy worker's looks at the queue, when nothing is known to have changed
HAND_BACK_SECONDS = 2.0
ROSTER_SECONDS = 0.25  # for which a look at the other workers serves. They report only twice a second.
# In a large fleet, or reading the roster would grow with the square of its size.
ROSTER_SECONDS_FOR_EACH = 0.02
QUICK_FETCH_SECONDS = 0.02  # enough to find a model that is in a folder


class _Timer:
    """Say whether some seconds have passed since it was last started. At first they have."""

    def __init__(self) -> None:
        self._end = -math.inf

    def has_run_out(self) -> bool:
        return time.monotonic() >= self._end

    def start(self, seconds: float) -> None:
        self._end = time.monotonic() + seconds


@dataclass(frozen=True)
class _Situation:
    """Hold all in a worker that could make a look at an unchanged queue end differently."""

    running: RunningWork | None
    engine_is_ready: bool
    fetches: int
    # None while the backlog is more than half full, so that it is topped up in large steps.
    shards: int | None


class Claimer:
    """Own a worker's view of the queue: when to look at it, and who else is serving it.

    It decides nothing itself. It gathers values for `policy`, and does what that answers.
    """

    def __init__(
        self,
        backend: Backend,
        options: WorkerOptions,
        queue: Queue,
        fetcher: Fetcher,
        engine: EngineClient,
        shards: HeldShards,
        rows: CrashIsolation,
        setbacks: Setbacks,
    ) -> None:
        self.news = threading.Event()  # any thread may set it, to have the queue looked at
        self.awaited_jobs: list[str] = []  # that it will take when their model or the engine is ready
        self._backend = backend
        self._offers = Offers(backend.database, options.id, options.queues, options.only)
        self._queue = queue
        self._fetcher = fetcher
        self._engine = engine
        self._shards = shards
        self._rows = rows
        self._setbacks = setbacks
        self._peers: list[WorkerState] = []
        self._prepared_offer: int | None = None
        self._at_last_look: _Situation | None = None
        self._routine_look = _Timer()
        self._roster_look = _Timer()
        self._hand_back = _Timer()

    def has_reason_to_look(self) -> bool:
        return self.news.is_set() or self._situation() != self._at_last_look

    def claim(self) -> Iterator[tuple[LeasedShard, Checkpoint]]:
        """Look at the queue if it is time to. The caller must take up each shard before it asks for the next."""
        if self._routine_look.has_run_out():
            self._routine_look.start(LOOK_SECONDS)
            self._shards.release_unwanted()
        elif not self.has_reason_to_look():
            return
        self.news.clear()
        self._at_last_look = None  # so that a look that an outage cuts short is made again
        if self._hand_back.has_run_out():
            self._hand_back.start(HAND_BACK_SECONDS)
            self._hand_back_shards()
        before = self._situation()
        yield from self._claim_from(self._candidates())
        after = self._situation()
        # A fetch that ended during the look may have been missed by it.
        self._at_last_look = replace(after, fetches=max(before.fetches, after.fetches))

    def _situation(self) -> _Situation:
        load = self._load()
        half_full = load.running is not None and load.fullness(load.running.priority) > 0.5
        shards = None if half_full else len(self._shards)
        return _Situation(load.running, bool(self._engine.status.device), len(self._fetcher.pending), shards)

    def _load(self) -> Load:
        return Load(
            running=self._rows.most_urgent(),
            tokens=self._rows.tokens_by_priority,
            shards=self._shards.count_by_offer,
            unsaved_bytes=self._shards.unsaved_bytes,
            on_cpu=self._engine.status.device == "cpu",
            replicas=self._engine.status.replicas,
        )

    def _other_workers(self) -> list[WorkerState]:
        if self._roster_look.has_run_out():
            with self._backend.database.read() as connection:
                workers = living(connection, self._backend.database)
            self._peers = [worker for worker in workers if worker.id != self._queue.holder.owner]
            self._roster_look.start(max(ROSTER_SECONDS, ROSTER_SECONDS_FOR_EACH * len(workers)))
        return self._peers

    def _candidates(self) -> dict[int, Candidate]:
        """Map offers' ids to candidates. Models that are slow to download are left out, so that others can run."""
        downloading = self._fetcher.slow_models()
        offers = self._offers.look(downloading)
        self._fetcher.keep_only(
            {offer.id for offer in offers} | self._shards.count_by_offer.keys(), downloading
        )
        return {offer.id: Candidate(offer, base=self._fetcher.base_of(offer.model)) for offer in offers}

    def _claim_from(self, candidates: dict[int, Candidate]) -> Iterator[tuple[LeasedShard, Checkpoint]]:
        loaded = {model.name for model in self._engine.status.loaded}
        running = self._engine.status.model
        while candidates:
            ordered = policy.in_order(candidates.values(), loaded, running and running.runs_on.name)
            match policy.next_action(ordered, self._load(), self._other_workers()):
                case Fetch(offer):
                    if candidate := self._fetch(offer):
                        candidates[offer.id] = candidate
                    else:
                        del candidates[offer.id]
                case Claim(offer, model):
                    candidate = candidates.pop(offer.id)
                    if shard := self._claim_one(offer, model):
                        yield shard, model
                        if not shard.is_whole_job and shard in self._shards.held:  # or it was declined
                            last_turn = max(one.offer.turn_at for one in ordered)
                            candidates[offer.id] = replace(
                                candidate, offer=replace(offer, turn_at=last_turn + 1)
                            )
                case Prepare(offer, model):
                    self._prepare(offer, model)
                    break
                case None:
                    break
        self.awaited_jobs = [
            candidate.offer.job_id for candidate in candidates.values() if candidate.fetching
        ]

    def _fetch(self, offer: Offer) -> Candidate | None:
        """Fetch an offer's model, or return None if this worker cannot have it."""
        if not self._fetcher.allows(offer.model):
            self._step_aside(offer, Decline(f"its --allow-model does not cover {offer.model}", "nothing"))
            return None
        asked_at = time.monotonic()
        fetch = self._fetcher.for_offer(offer)
        if fetch.began >= asked_at:
            wait([fetch.checkpoint], QUICK_FETCH_SECONDS)
        # A job is pinned to a precision, which is not known until the engine has its device.
        if not fetch.checkpoint.done() or not self._engine.status.device:
            return Candidate(offer, fetching=True, base=self._fetcher.base_of(offer.model))
        try:
            model = fetch.checkpoint.result()
        except ModelError as error:
            self._setbacks.cannot_fetch(offer, error)
            self.news.set()
            return None
        sharing = self._offers.sharing(offer) if self._other_workers() else Sharing()
        return Candidate(offer, model, sharing=sharing, base=model.base.name if model.base else None)

    def _claim_one(self, offer: Offer, model: Checkpoint) -> LeasedShard | None:
        claimed = self._queue.claim(
            offer, Pin(model.commit, model.fingerprint, self._engine.precision(model), model.classes)
        )
        if isinstance(claimed, Decline):
            self._step_aside(offer, claimed)
            return None
        if claimed:
            self.news.set()  # a look sees only the first offers, and those behind this one may now be among them
        return claimed

    def _step_aside(self, offer: Offer, decline: Decline) -> None:
        self._setbacks.step_aside(offer, decline)
        self.news.set()

    def _prepare(self, offer: Offer, model: Checkpoint) -> None:
        """Load the next job's model in the background. Tried once for each job, since it may crash the ranks."""
        if self._engine.status.layers and self._prepared_offer != offer.id:
            self._prepared_offer = offer.id
            self._engine.prepare(model)

    def _hand_back_shards(self) -> None:
        if not self._shards or not policy.any_idle(peers := self._other_workers()):
            return
        for offer in {shard.offer.id: shard.offer for shard in self._shards.held}.values():
            newest_first = self._shards.of(offer)[::-1]
            unbegun = sum(not self._shards.has_begun(shard) for shard in newest_first)
            count = policy.shards_to_hand_back(
                offer, self._offers.sharing(offer), unbegun, self._load(), peers
            )
            if spare := sorted(newest_first, key=self._shards.has_begun)[:count]:
                self._shards.save(now=spare)
                self._shards.release(spare)
                threading.Thread(target=wake_workers, args=[self._backend, offer.job_id], daemon=True).start()
