"""Looking at the queue and carrying out what policy.py decides."""

import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import wait
from dataclasses import dataclass, replace

from ..engine.requests import Refusal
from ..jobs.backend import Backend
from ..jobs.queue.offers import Offer, Offers
from ..jobs.queue.roster import living
from ..jobs.queue.waking import wake_workers
from ..jobs.queue.work import LeasedShard, Queue
from ..jobs.queue.worker_state import WorkerState
from ..models.checkpoints.files import Checkpoint
from ..models.errors import ModelError
from . import policy
from .engine_client import EngineClient
from .fetching import Fetcher
from .group.crash_isolation import CrashIsolation
from .held_shards import HeldShards
from .options import WorkerOptions
from .policy import Candidate, Claim, Fetch, Load, Prepare

LOOK_SECONDS = 0.5  # between looks at the queue, when nothing is known to have changed
NEWS_SECONDS = 0.025  # between the much cheaper looks for a job that has arrived or ended
HAND_BACK_SECONDS = 2.0
ROSTER_SECONDS = 0.25  # for which a look at the other workers serves. They report only twice a second.
REFUSAL_SECONDS = 60  # after which a refused job is tried again: this copy of its model may have been mended
QUICK_FETCH_SECONDS = 0.02  # enough to find a model that is in a folder

log = logging.getLogger("batchline")


class Every:
    """Says when something that is done every so many seconds is due. It is due at first."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._next = -math.inf

    def is_due(self) -> bool:
        """True starts the wait for the next time."""
        if time.monotonic() < self._next:
            return False
        self._next = time.monotonic() + self._seconds
        return True


@dataclass(frozen=True)
class _Refused:
    """An offer that this worker leaves to others for a while."""

    job_id: str
    reason: str
    until: float


class Claimer:
    """A worker's view of the queue: when to look at it, who else is serving it, and which offers it has refused.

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
    ) -> None:
        self.awaited_jobs: list[str] = []  # that it will take when their model or the engine is ready
        self._backend = backend
        self._offers = Offers(backend.database, options.queues, options.only)
        self._queue = queue
        self._fetcher = fetcher
        self._engine = engine
        self._shards = shards
        self._rows = rows
        self._refused: dict[int, _Refused] = {}  # by offer's id
        self._peers: list[WorkerState] = []
        self._prepared_offer: int | None = None
        self._latest_event: int | None = None
        self._load_at_last_look = Load()
        self._routine_look = Every(LOOK_SECONDS)
        self._news_look = Every(NEWS_SECONDS)
        self._roster_look = Every(ROSTER_SECONDS)
        self._hand_back = Every(HAND_BACK_SECONDS)

    @property
    def refusals(self) -> dict[str, str]:
        """Why it leaves each of some jobs alone. Any thread may read it."""
        return {refused.job_id: refused.reason for refused in list(self._refused.values())}

    def claim(self) -> Iterator[tuple[LeasedShard, Checkpoint]]:
        """Look at the queue if it is time to. The caller must take up each shard before it asks for the next."""
        routine = self._routine_look.is_due()
        if routine:
            self._shards.release_unwanted()
        if self._has_reason_to_look() or routine:
            if self._hand_back.is_due():
                self._hand_back_shards()
            yield from self._claim_from(self._candidates())
            self._load_at_last_look = self._load()

    def refuse(self, offer: Offer, reason: str) -> None:
        """Leave an offer to other workers."""
        if offer.id not in self._refused:
            log.info("leaving %s alone: %s", offer.job_id, reason)
        self._refused[offer.id] = _Refused(offer.job_id, reason, time.monotonic() + REFUSAL_SECONDS)

    def forget_refusals(self) -> None:
        self._refused = {}

    def abandon(self, offer: Offer, error: ModelError) -> None:
        """Fail an offer's rows, because no worker could load their model."""
        message = f"cannot load {offer.model}: {str(error).rstrip('.')}."
        log.info("%s: %s", offer.job_id, message)
        self._queue.abandon(offer, Refusal(message, "model", "model_not_available").error)

    def _load(self) -> Load:
        return Load(
            running=self._rows.most_urgent(),
            rows=self._rows.count_by_priority(),
            shards=Counter(shard.offer.id for shard in self._shards.held),
            unsaved=self._shards.unsaved,
        )

    def _has_reason_to_look(self) -> bool:
        if self._news_look.is_due():
            event_before = self._latest_event
            self._latest_event = self._offers.latest_event()
            if self._latest_event != event_before:
                return True
        before = self._load_at_last_look
        running = self._rows.most_urgent()
        if not self._shards.held or running != before.running:
            return True
        if running is None or not before.is_full(running.priority):
            return False
        return self._load().rows_ahead(running.priority) <= policy.BACKLOG // 2

    def _other_workers(self) -> list[WorkerState]:
        if self._roster_look.is_due():
            with self._backend.database.read() as connection:
                workers = living(connection, self._backend.database)
            self._peers = [worker for worker in workers if worker.id != self._queue.holder.owner]
        return self._peers

    def _candidates(self) -> dict[int, Candidate]:
        """By offer's id, in the order in which they deserve a turn."""
        now = time.monotonic()
        still_refused = {offer for offer, refused in self._refused.items() if refused.until > now}
        offers = self._offers.look(still_refused)
        offered = {offer.id for offer in offers}
        # A refusal that has run out is shown until the offer is accepted, or gone.
        self._refused = {
            offer: why for offer, why in self._refused.items() if offer in still_refused | offered
        }
        held = {shard.offer.id for shard in self._shards.held}
        self._fetcher.keep_only((offered | held) - self._refused.keys())
        loaded = {model.name for model in self._engine.status.loaded}
        return {offer.id: Candidate(offer) for offer in policy.in_order(offers, loaded)}

    def _claim_from(self, candidates: dict[int, Candidate]) -> Iterator[tuple[LeasedShard, Checkpoint]]:
        while candidates:
            match policy.next_action(list(candidates.values()), self._load(), self._other_workers()):
                case Fetch(offer):
                    if candidate := self._fetch(offer):
                        candidates[offer.id] = candidate
                    else:
                        del candidates[offer.id]
                case Claim(offer, model):
                    shard = self._claim_one(offer, model)
                    if shard and offer.free_shards > 1:
                        rest = replace(offer, free_shards=offer.free_shards - 1)
                        candidates[offer.id] = replace(candidates[offer.id], offer=rest)
                    else:
                        del candidates[offer.id]
                    if shard:
                        yield shard, model
                case Prepare(offer, model):
                    self._prepare(offer, model)
                    break
                case None:
                    break
        self.awaited_jobs = [one.offer.job_id for one in candidates.values() if one.fetching_for is not None]

    def _fetch(self, offer: Offer) -> Candidate | None:
        """None if this worker cannot have the offer's model."""
        if not self._fetcher.allows(offer.model):
            self.refuse(offer, f"its --allow-model does not cover {offer.model}")
            return None
        now = time.monotonic()
        fetch = self._fetcher.for_offer(offer)
        if fetch.began >= now:
            wait([fetch.checkpoint], QUICK_FETCH_SECONDS)
        # A job is pinned to a precision, which is not known until the engine has its device.
        if not fetch.checkpoint.done() or not self._engine.status.device:
            return Candidate(offer, fetching_for=max(now - fetch.began, 0))
        try:
            model = fetch.checkpoint.result()
        except ModelError as error:
            if offer.fingerprint:  # another worker has it
                self.refuse(offer, f"cannot load {offer.model}: {error}")
            else:
                self.abandon(offer, error)
            return None
        shared = policy.helpers(offer, self._other_workers())
        return Candidate(offer, model, open_shards=self._offers.open_shards(offer) if shared else 0)

    def _claim_one(self, offer: Offer, model: Checkpoint) -> LeasedShard | None:
        if not self._shards.of(offer):
            precision = self._engine.precision(model)
            if difference := self._queue.pin(offer, model.commit, model.fingerprint, precision):
                self.refuse(offer, difference)
                return None
            self._refused.pop(offer.id, None)
        return self._queue.claim(offer)

    def _prepare(self, offer: Offer, model: Checkpoint) -> None:
        """Load the next job's model in the background. Tried once for each job, since it may crash the ranks."""
        if self._engine.status.layers and self._prepared_offer != offer.id:
            self._prepared_offer = offer.id
            self._engine.prepare(model)

    def _hand_back_shards(self) -> None:
        for offer in {shard.offer.id: shard.offer for shard in self._shards.held}.values():
            peers = self._other_workers()
            if not policy.any_idle(peers):
                return
            newest_first = self._shards.of(offer)[::-1]
            unbegun = [shard for shard in newest_first if not self._shards.has_begun(shard)]
            open_shards = self._offers.open_shards(offer)
            count = policy.shards_to_hand_back(offer, open_shards, len(unbegun), self._load(), peers)
            if spare := sorted(newest_first, key=self._shards.has_begun)[:count]:
                self._shards.save(now=spare)
                self._shards.release(spare)
                threading.Thread(target=wake_workers, args=[self._backend, offer.job_id], daemon=True).start()
