"""Turn the scheduler's plans into steps on rank 0, and keep them in flight through the paged pipeline."""

import heapq
from collections import deque
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from ...models.errors import WorkerLacks
from ...models.step import PAGE, StatePlaces
from ..decoding.generate import Reader, WantedLogprobs
from ..events import EngineLoad
from ..options import Model
from ..pipeline.messages import AllocateCache, HeadWork, PackedBatch, RunStep, StepReply, VacateCache
from ..pipeline.stage_runner import StageRunner
from ..prompts.images import ImageEmbedder, mark_images
from ..sampling.sampler import SamplingSettings
from ..scheduling.cache.dividing import CacheDivider, Room
from ..scheduling.plans import Chunk, Plan, Sequence
from ..scheduling.scheduler import Scheduler
from .runner import Advance

MAX_DECODES = 1024  # in one step
# The slowest steps say nothing of a stage's speed: they compile a kernel, or build a grammar's tables.
UNCOUNTED_STEPS = 3


class _SentStep(NamedTuple):
    """Hold a step in flight, and what reads the logits that its sequences' decodings have asked for."""

    chunks: list[Chunk]
    readers: list[Reader]


class PagedRunner:
    """Own one model's scheduler and its steps in flight. Replies come back in the order that the steps were sent."""

    def __init__(
        self, stage_runner: StageRunner, model: Model, rooms: list[Room], images: ImageEmbedder | None
    ) -> None:
        stages = len(rooms) // stage_runner.share.count
        self.seconds = [0.0] * stages
        self._unreported = [0.0] * stages  # the same, since `take_load`
        self._slowest = [(0.0, [0.0] * stages)] * UNCOUNTED_STEPS  # a heap of the steps left out of `seconds`
        self._stage_runner = stage_runner
        self._key = model.key
        self._images = images
        self._allocated = False
        self._in_flight: deque[_SentStep] = deque()
        self._settings: dict[int, SamplingSettings] = {}  # of sequences that the sampler has not heard of
        self._ended: list[int] = []  # sequences that the sampler has yet to be told to forget

        # A GPU must always have its next step queued. Where one stage holds the whole model, we plan that
        # step with stand-ins for the tokens still being drawn. A pipeline gets one more micro-batch,
        # and so does one whose activations spend time on a network.
        policy = stage_runner.policy
        self._plans_ahead = policy.works_ahead and stages == 1
        micro_batches = stages
        if stages > 1 and (policy.works_ahead or stage_runner.ring.silence):
            micro_batches += 1
        self._most_in_flight = micro_batches + 1 if self._plans_ahead else micro_batches
        step_tokens = model.step_tokens(policy)
        most_rows = min(max(step_tokens // 2, 1), MAX_DECODES) * micro_batches
        self._divider = CacheDivider(rooms, most_rows, step_tokens)
        self.capacity = self._divider.most_pages * PAGE
        if not self.capacity:
            raise WorkerLacks("--kv-cache is too small for a single page of it")
        self.sizes = self._divider.first  # that the cache has, or will have before the next step is planned
        window = self._divider.window
        self._scheduler = Scheduler(self.sizes, step_tokens, most_rows, micro_batches, window, policy)

    def add(self, sequences: dict[Sequence, SamplingSettings]) -> None:
        self._settings.update((sequence.id, settings) for sequence, settings in sequences.items())
        for sequence in sequences:
            mark_images(sequence)
        self._scheduler.add(sequences)
        self.sizes = self._divider.add(list(sequences), self.sizes)

    def finish(self, sequence: Sequence) -> None:
        self._scheduler.finish(sequence)
        self._divider.finish(sequence)
        if sequence.id in self._settings:
            del self._settings[sequence.id]
        else:
            self._ended.append(sequence.id)

    def step(self) -> list[Advance]:
        """Fill the pipeline, and wait for its oldest step."""
        if self.sizes is not self._scheduler.sizes:
            if self._in_flight:
                return self._collect()
            self.leave(for_now=False)
            self.enter()
        while len(self._in_flight) < self._most_in_flight and (plan := self._scheduler.plan()).chunks:
            self._in_flight.append(sent := _SentStep(plan.chunks, []))
            images = self._images.of_step(plan.chunks) if self._images else None
            step = self._make_step(plan, sent.readers, images.indices if images else None)
            self._stage_runner.handle(step, images.embeddings if images else None)
        if self._in_flight:
            return self._collect()
        self.sizes = self._divider.reconsider(self.sizes)  # a row may have outgrown all the pages
        return []

    def settle(self) -> list[Advance]:
        advances = []
        while self._in_flight:
            advances += self._collect()
        return advances

    def leave(self, for_now: bool) -> None:
        """Give up the cache, unless sequences are to go on and it is in the host's memory, which has room for it."""
        keeps_cache = for_now and not self._stage_runner.policy.has_own_memory
        if self._allocated and not keeps_cache:
            self._stage_runner.tell(VacateCache(self._key))
            self._scheduler.restart(self.sizes)
            self._allocated = False
            if self._images:
                self._images.leave()

    def enter(self) -> None:
        if not self._allocated:
            self._stage_runner.tell(AllocateCache(self._key, self._scheduler.sizes))
            self._allocated = True
            if self._images:
                self._images.enter()

    def close(self) -> None:
        """Do nothing, since it is the model manager that has the ranks drop their stages."""

    def take_load(self) -> EngineLoad:
        seconds, self._unreported = self._unreported, [0.0] * len(self._unreported)
        pages = self._scheduler.pages
        return EngineLoad(seconds, 1 - pages.available / pages.count)

    def _make_step(self, plan: Plan, readers: list[Reader], image_tokens: np.ndarray | None) -> RunStep:
        """Turn a plan into the message that the ranks get, and add to `readers`."""
        chunks = plan.chunks
        tokens: list[int] = []
        wanted: list[int] = []
        drawing: list[Sequence] = []
        logprobs = WantedLogprobs()
        for chunk in chunks:
            sequence = chunk.sequence
            tokens += sequence.tokens[chunk.start : chunk.end]
            if sequence.decoding.wants_logits:
                positions = range(chunk.start, chunk.end)
                first = len(tokens) - len(positions)
                readers.append(
                    sequence.decoding.want_logits(logprobs, sequence.tokens, positions, first, sequence.pages)
                )
            if chunk.last and sequence.max_tokens:
                wanted.append(len(tokens) - 1)
                drawing.append(sequence)
        if self._images:
            tokens = self._images.real_tokens(tokens)
        if self._plans_ahead:
            for number, sequence in enumerate(drawing, 1):
                if sequence.computed + 1 < sequence.prompt_length + sequence.max_tokens:
                    sequence.tokens.append(-number)  # a stand-in: see `Step.token_ids`

        starts = _int32([chunk.start for chunk in chunks])
        lengths = _int32([chunk.end for chunk in chunks]) - starts
        adapters = _int32([chunk.sequence.adapter for chunk in chunks])
        batch = PackedBatch(
            tokens=_int32(tokens),
            chunks=np.stack([starts, lengths], axis=1),
            table_rows=_int32([chunk.sequence.table_row for chunk in chunks]),
            table_edits=_int32(plan.table_edits).reshape(-1, 3),
            wanted=_int32(sorted(wanted + logprobs.scored + logprobs.looked_up)),
            copies=_int32(plan.copies).reshape(-1, 2),
            adapters=adapters if adapters.any() else None,
            window_edits=_int32(plan.window_edits).reshape(-1, 3) if self.sizes.window_pages else None,
            states=_state_places(chunks, lengths) if self.sizes.states else None,
            image_tokens=image_tokens,
        )
        sampled = [sequence.id for sequence in drawing]
        begun = [(id, self._settings.pop(id)) for id in sampled if id in self._settings]
        head = HeadWork(np.array(sampled, np.int64), begun, self._ended, logprobs)
        self._ended = []
        return RunStep(self._key, batch, head, self._stage_runner.ring.recorder.mark(), seconds=[])

    def _collect(self) -> list[Advance]:
        """Wait for the oldest step in flight."""
        chunks, readers = self._in_flight.popleft()
        reply, _ = self._stage_runner.ring.receive()
        assert isinstance(reply, StepReply)
        self._scheduler.returned(chunks)
        self._count_seconds(reply.seconds)
        scores, logprobs = iter(reply.scores), iter(reply.logprobs)
        for read in readers:
            read(scores, logprobs)
        draws = chain.from_iterable(block.each() for block in reply.draws)
        ended = [chunk.sequence for chunk in chunks if chunk.last]
        if readers:
            owners = (chunk.owner or chunk.sequence for chunk in chunks if chunk.sequence.decoding.has_ended)
            ended += dict.fromkeys(owners)
        return [Advance(sequence, next(draws) if sequence.max_tokens else None) for sequence in ended]

    def _count_seconds(self, seconds: list[float]) -> None:
        self._unreported = [total + more for total, more in zip(self._unreported, seconds, strict=True)]
        _, counted = heapq.heappushpop(self._slowest, (max(seconds), seconds))
        self.seconds = [total + more for total, more in zip(self.seconds, counted, strict=True)]


def _int32(values: list[Any]) -> np.ndarray:
    return np.array(values, np.int32)


def _state_places(chunks: list[Chunk], lengths: np.ndarray) -> StatePlaces:
    firsts = lengths.cumsum() - lengths
    own = _int32([chunk.sequence.state for chunk in chunks])
    origins = own.copy()
    saves = np.full(lengths.sum(), -1, np.int32)
    for index, chunk in enumerate(chunks):
        if chunk.origin is not None:
            origins[index] = chunk.origin
        for position, place in chunk.saves:
            saves[firsts[index] + position - chunk.start] = place
    return StatePlaces(np.stack([firsts, lengths, origins, own], axis=1, dtype=np.int32), saves)
