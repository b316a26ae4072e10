"""Decide what a worker claims next, and what it hands back. Nothing here has a database, a process or a clock."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from ..engine.requests import Request
from ..jobs.queue.offers import Offer, Sharing
from ..jobs.queue.worker_state import WorkerState
from ..models.checkpoints.files import Checkpoint

# Unfinished work. More than any KV cache holds, so that the engine never runs dry, and finds the prefixes that rows
# share. A row counts as at least MIN_ROW_TOKENS, since each has a cost of its own.
BACKLOG_TOKENS = 1 << 20
MIN_ROW_TOKENS = 1024
LARGE_BACKLOG_TOKENS = 4 * BACKLOG_TOKENS  # for anything but a CPU, which may decode a thousand rows at once
LIKELY_OUTPUT_TOKENS = 512  # most rows stop long before a larger max_tokens
MAX_UNSAVED_BYTES = 64 << 20  # of finished rows in memory
DEFER_SECONDS = 1.0  # for which an urgent job is left to an idle worker, before a busy one changes its model
PATIENCE_SECONDS = 60  # for which later jobs may go ahead of one, because their models are loaded


@dataclass(frozen=True)
class RunningWork:
    """Hold the most urgent rows that a worker has. Their model has the engine, and its other rows run beside them."""

    priority: int
    model: Checkpoint


@dataclass(frozen=True)
class Load:
    """Count what a worker holds."""

    running: RunningWork | None = None
    tokens: Mapping[int, int] = field(default_factory=dict)  # of unfinished rows, by priority
    shards: Mapping[int, int] = field(default_factory=dict)  # by offer's id
    unsaved_bytes: int = 0
    on_cpu: bool = True
    replicas: int = 1

    def fullness(self, priority: int) -> float:
        """Measure the backlog for a new row of this priority, where 1 is full. Less urgent rows do not count."""
        ahead = sum(tokens for level, tokens in self.tokens.items() if level >= priority)
        return ahead / self.replicas / (BACKLOG_TOKENS if self.on_cpu else LARGE_BACKLOG_TOKENS)


@dataclass(frozen=True)
class Candidate:
    """Hold an offer, and what is known of its model. Nothing is, until the policy asks with `Fetch`."""

    offer: Offer
    model: Checkpoint | None = None  # once its files are here
    fetching: bool = False
    sharing: Sharing = field(default_factory=Sharing)  # looked up only if there are other workers
    base: str | None = None  # the name of its base, if its model is known to be an adapter

    @property
    def runs_on(self) -> str:
        return self.base or self.offer.model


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
    """Say that nothing can be claimed now, and that this offer is next, so its model may load meanwhile."""

    offer: Offer
    model: Checkpoint


def backlog_tokens(request: Request) -> int:
    """Guess a row's size with no tokenizer. Since the guess grows with the text, it bounds memory too."""
    texts = request.input.prompts or [message["content"] for message in request.input.messages or ()]
    prompts = sum(len(text) // 4 if isinstance(text, str) else len(text) for text in texts)
    samples = max(len(request.input.prompts), 1) * request.sampling.samples
    output = LIKELY_OUTPUT_TOKENS if request.max_tokens is None else request.max_tokens
    return max(prompts + samples * min(output, LIKELY_OUTPUT_TOKENS), MIN_ROW_TOKENS)


def in_order(
    candidates: Collection[Candidate], loaded: Collection[str], running: str | None = None
) -> list[Candidate]:
    """Sort offers by priority, then by model, with the jobs of one model in turn.

    Models go by their oldest jobs, so that turns never cost a switch. One that is loaded goes ahead of any other
    whose jobs have not waited long. Among the models of one job, the one that is `running` goes first. An adapter
    counts as its base.
    """
    waited: dict[tuple[int, str], float] = {}
    for candidate in candidates:
        key = candidate.offer.priority, candidate.runs_on
        waited[key] = max(candidate.offer.waited, waited.get(key, 0))

    def place(candidate: Candidate) -> tuple[float, ...]:
        offer = candidate.offer
        longest_wait = waited[offer.priority, candidate.runs_on]
        can_wait = candidate.runs_on not in loaded and longest_wait < PATIENCE_SECONDS
        return -offer.priority, can_wait, -longest_wait, candidate.runs_on != running, offer.turn_at

    return sorted(candidates, key=place)


def next_action(
    candidates: Iterable[Candidate], load: Load, peers: Sequence[WorkerState]
) -> Fetch | Claim | Prepare | None:
    """Choose what to do, if anything, given the candidates in order and the other living workers."""
    if load.unsaved_bytes >= MAX_UNSAVED_BYTES:
        return None
    running = load.running
    for candidate in candidates:
        offer = candidate.offer
        model = candidate.model
        if running and candidate.runs_on == running.model.runs_on.name and not _has_room(offer, load):
            continue
        if model is None:
            return None if candidate.fetching else Fetch(offer)
        switches = running is not None and model.runs_on.fingerprint != running.model.runs_on.fingerprint
        if running and switches and offer.priority <= running.priority:
            return Prepare(offer, model)
        if _has_room(offer, load) and not _is_for_others(candidate, load, peers, switches):
            return Claim(offer, model)
    return None


def shards_to_hand_back(
    offer: Offer, sharing: Sharing, unbegun: int, load: Load, peers: Sequence[WorkerState]
) -> int:
    """Count the shards to give up to an idle worker. `unbegun` counts the held ones that have no finished row."""
    others = _helpers(offer, sharing, peers)
    if not any_idle(others):
        return 0
    held = load.shards[offer.id]
    if load.running and offer.priority < load.running.priority and offer.model != load.running.model.name:
        return held
    return max(min(held - _fair_share(sharing, others), unbegun), 0)


def any_idle(workers: Sequence[WorkerState]) -> bool:
    return any(worker.activity == "idle" for worker in workers)


def _has_room(offer: Offer, load: Load) -> bool:
    """Say whether to claim more. A job's first shard may pass a full backlog, so a small job waits for no huge one."""
    is_newcomer = offer.id not in load.shards and (
        not load.running or offer.priority >= load.running.priority
    )
    return load.fullness(offer.priority) < (2 if is_newcomer else 1)


def _is_for_others(candidate: Candidate, load: Load, peers: Sequence[WorkerState], switches: bool) -> bool:
    offer = candidate.offer
    others = _helpers(offer, candidate.sharing, peers)
    if not others:
        return False
    if switches and any_idle(others) and offer.waited < DEFER_SECONDS:
        return True
    return load.shards.get(offer.id, 0) >= max(_fair_share(candidate.sharing, others), 1)


def _helpers(offer: Offer, sharing: Sharing, peers: Sequence[WorkerState]) -> list[WorkerState]:
    """List the peers that work on an offer's job, or would drop what they are doing for it."""
    return [
        peer
        for peer in peers
        if peer.role == "leader"
        and peer.serves(offer.options.queue, offer.job_id, offer.foreground)
        and peer.id not in sharing.declined_by
        and (offer.job_id in peer.jobs or peer.priority is None or peer.priority < offer.priority)
    ]


def _fair_share(sharing: Sharing, others: Sequence[WorkerState]) -> int:
    return math.ceil(sharing.open_shards / (1 + len(others)))
