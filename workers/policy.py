"""What a worker claims next, and what it hands back. Pure functions: no database, process or clock."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from ..jobs.queue.offers import Offer
from ..jobs.queue.worker_state import WorkerState
from ..models.checkpoints.files import Checkpoint

BACKLOG = 1024  # rows: enough that the engine never runs dry, and finds the prefixes that they share
MAX_UNSAVED = 8 * BACKLOG  # finished rows in memory
DEFER_SECONDS = 1.0  # for which an urgent job is left to an idle worker, before a busy one makes way
PATIENCE_SECONDS = 60  # for which later jobs may go ahead of one, because their models are loaded
SLOW_FETCH_SECONDS = 3  # after which later jobs may go ahead of one whose model is still on its way


@dataclass(frozen=True)
class RunningWork:
    """The most urgent rows that a worker has."""

    priority: int
    model: Checkpoint


@dataclass(frozen=True)
class Load:
    """What a worker holds."""

    running: RunningWork | None = None
    rows: Mapping[int, int] = field(default_factory=dict)  # unfinished, by priority
    shards: Mapping[int, int] = field(default_factory=dict)  # by offer's id
    unsaved: int = 0  # finished rows

    def rows_ahead(self, priority: int) -> int:
        """Those that would run before a new row of this priority."""
        return sum(count for level, count in self.rows.items() if level >= priority)

    def is_full(self, priority: int) -> bool:
        return self.rows_ahead(priority) >= BACKLOG or self.unsaved >= MAX_UNSAVED


@dataclass(frozen=True)
class Candidate:
    """An offer, and what is known of its model. Nothing is, until the policy asks with `Fetch`."""

    offer: Offer
    model: Checkpoint | None = None  # once its files are here
    fetching_for: float | None = None  # seconds, while they are on their way
    open_shards: int = 0  # held by anyone or free. Counted only if another worker shares the offer.


@dataclass(frozen=True)
class Fetch:
    """Find or download the offer's model, and ask again."""

    offer: Offer


@dataclass(frozen=True)
class Claim:
    """Claim one shard of the offer, and ask again."""

    offer: Offer
    model: Checkpoint


@dataclass(frozen=True)
class Prepare:
    """Nothing can be claimed now. This offer is next, so its model may load meanwhile."""

    offer: Offer
    model: Checkpoint


def in_order(offers: Sequence[Offer], loaded: Collection[str]) -> list[Offer]:
    """Given the oldest first. Within a priority, loaded models go ahead of jobs that have not waited long."""

    def place(offer: Offer) -> tuple[int, bool]:
        return -offer.priority, offer.model not in loaded and offer.waited < PATIENCE_SECONDS

    return sorted(offers, key=place)


def next_action(
    candidates: Sequence[Candidate], load: Load, peers: Sequence[WorkerState]
) -> Fetch | Claim | Prepare | None:
    """Given the candidates in order, and the other living workers. None means that there is nothing to do."""
    blocked = False  # an earlier candidate has to wait, so no later one may be claimed
    passed_a_fetch = False
    for candidate in candidates:
        offer = candidate.offer
        model = candidate.model
        if model is None:
            if candidate.fetching_for is None:
                return Fetch(offer)
            if candidate.fetching_for < SLOW_FETCH_SECONDS or passed_a_fetch:
                return None
            passed_a_fetch = True
        elif blocked or _must_wait(offer, model, load):
            if load.running and model.fingerprint != load.running.model.fingerprint:
                return Prepare(offer, model)
            blocked = True
        elif not _is_for_others(candidate, load, helpers(offer, peers)):
            return Claim(offer, model)
    return None


def shards_to_hand_back(
    offer: Offer, open_shards: int, unbegun: int, load: Load, peers: Sequence[WorkerState]
) -> int:
    """Only ever for a worker that is idle. `unbegun` counts the held shards that have no finished row."""
    others = helpers(offer, peers)
    if not any_idle(others):
        return 0
    held = load.shards[offer.id]
    if load.running and offer.priority < load.running.priority:
        return held
    return max(min(held - _fair_share(open_shards, others), unbegun), 0)


def helpers(offer: Offer, peers: Sequence[WorkerState]) -> list[WorkerState]:
    """The peers that work on an offer's job, or would drop what they are doing for it."""
    return [
        peer
        for peer in peers
        if peer.role == "leader"
        and peer.serves(offer.options.queue, offer.job_id)
        and offer.job_id not in peer.refusals
        and (offer.job_id in peer.jobs or peer.priority is None or peer.priority < offer.priority)
    ]


def any_idle(workers: Sequence[WorkerState]) -> bool:
    return any(worker.activity == "idle" for worker in workers)


def _must_wait(offer: Offer, model: Checkpoint, load: Load) -> bool:
    if load.is_full(offer.priority):
        return True
    if load.running is None or offer.priority > load.running.priority:
        return False
    return offer.priority < load.running.priority or model.fingerprint != load.running.model.fingerprint


def _is_for_others(candidate: Candidate, load: Load, others: Sequence[WorkerState]) -> bool:
    if not others:
        return False
    offer = candidate.offer
    displaces = load.running is not None and offer.priority > load.running.priority
    if displaces and any_idle(others) and offer.waited < DEFER_SECONDS:
        return True
    return load.shards.get(offer.id, 0) >= _fair_share(candidate.open_shards, others)


def _fair_share(open_shards: int, others: Sequence[WorkerState]) -> int:
    return math.ceil(open_shards / (1 + len(others)))
