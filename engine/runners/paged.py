"""Rank 0's side of the paged pipeline: turning the scheduler's plans into steps, and keeping them in flight."""

import heapq
from collections import deque
from typing import Any

from ...models.step import PAGE
from ..options import EngineOptions
from ..pipeline.stage_runner import StageRunner
from ..sampler import Draw
from ..scheduler import Chunk, Scheduler, Sequence
from .runner import Advance, Settings

# Host memory is taken only as it is touched, so prefixes that no row holds should not fill the cache.
REMEMBERED_PAGES = 128
MAX_DECODES = 1024  # in one step
# The slowest steps say nothing of a stage's speed: they compile a kernel, or build a grammar's tables.
UNCOUNTED_STEPS = 3


class PagedRunner:
    def __init__(
        self, stage_runner: StageRunner, key: str, pages: int, stages: int, options: EngineOptions
    ) -> None:
        self.capacity = pages * PAGE
        self.seconds = [0.0] * stages  # that each stage has computed for
        self._slowest = [(0.0, self.seconds)] * UNCOUNTED_STEPS
        self._stage_runner, self._key, self._allocated = stage_runner, key, False
        tokens, gpu = options.step_tokens, options.device == "cuda"
        # A GPU must always have its next step queued. Where one rank both plans and samples, it plans that
        # step with stand-ins for the tokens still being drawn. A pipeline gets one more micro-batch,
        # and so does one whose activations spend time on a network.
        self._ahead = gpu and stage_runner.ring.size == 1
        self._depth = stages + (
            (gpu and (stages > 1 or self._ahead)) or (stages > 1 and bool(stage_runner.ring.silence))
        )
        batches = self._depth - self._ahead
        sequences = min(max(tokens // 2, 1), MAX_DECODES) * batches
        self._scheduler = Scheduler(pages, tokens, sequences, batches, None if gpu else REMEMBERED_PAGES)
        self._in_flight: deque[list[Chunk]] = deque()
        self._settings: dict[int, Settings] = {}  # of sequences that the sampler has not heard of
        self._ended: list[int] = []

    def add(self, sequences: list[tuple[Sequence, Settings]]) -> None:
        self._settings.update((sequence.id, settings) for sequence, settings in sequences)
        self._scheduler.add(sequence for sequence, _ in sequences)

    def finish(self, sequence: Sequence) -> None:
        self._scheduler.finish(sequence)
        if self._settings.pop(sequence.id, None) is None:
            self._ended.append(sequence.id)

    def step(self) -> list[Advance]:
        """Fill the pipeline, and wait for its oldest step."""
        while len(self._in_flight) < self._depth and (chunks := self._scheduler.plan()):
            self._in_flight.append(chunks)
            self._stage_runner.handle(self._describe(chunks))
        return self._collect() if self._in_flight else []

    def settle(self) -> list[Advance]:
        return [advance for _ in range(len(self._in_flight)) for advance in self._collect()]

    def leave(self, for_now: bool) -> None:
        """A host has room for the keys of sequences that wait. A GPU's memory goes to the next model."""
        if self._allocated and not (for_now and self._stage_runner.ring.device.kind == "cpu"):
            self._stage_runner.tell("vacate", self._key)
            self._scheduler.restart()
            self._allocated = False

    def enter(self) -> None:
        if not self._allocated:
            self._stage_runner.tell("allocate", self._key, pages=self._scheduler.pages.count)
            self._allocated = True

    def close(self) -> None:
        """Its stages are dropped from the ranks' shelves."""

    def _describe(self, chunks: list[Chunk]) -> dict[str, Any]:
        names = (
            "tokens",
            "chunks",
            "pages",
            "wanted",
            "scored",
            "targets",
            "alternatives",
            "sampled",
            "begun",
        )
        step: dict[str, Any] = {name: [] for name in names}
        for chunk in chunks:
            sequence, offset = chunk.sequence, len(step["tokens"])
            step["tokens"] += sequence.tokens[chunk.start : chunk.end]
            step["chunks"].append([chunk.start, chunk.end - chunk.start])
            step["pages"] += [page.number for page in chunk.pages]
            if chunk.scoring is not None:
                targets = sequence.tokens[chunk.start + 1 : chunk.end + 1]
                step["wanted"] += range(offset, offset + len(targets))
                step["scored"] += [True] * len(targets)
                step["targets"] += targets
                step["alternatives"] += [chunk.scoring] * len(targets)
            if chunk.last and sequence.max_tokens:
                step["wanted"].append(len(step["tokens"]) - 1)
                step["scored"].append(False)
                step["sampled"].append(sequence.id)
                if self._ahead and chunk.end + 1 < sequence.prompt_length + sequence.max_tokens:
                    sequence.tokens.append(-len(step["sampled"]))
                if settings := self._settings.pop(sequence.id, None):
                    step["begun"].append([sequence.id, settings])
        copies = [copy for chunk in chunks for copy in chunk.copies]
        ended, self._ended = self._ended, []
        return step | {
            "do": "step",
            "model": self._key,
            "seconds": [],
            "ended": ended,
            "copies": copies,
            "mark": self._stage_runner.ring.recorder.mark(),
        }

    def _collect(self) -> list[Advance]:
        chunks = self._in_flight.popleft()
        reply, _ = self._stage_runner.ring.receive()
        self._scheduler.returned(chunks)
        _, counted = heapq.heappushpop(self._slowest, (max(reply["seconds"]), reply["seconds"]))
        self.seconds = [sum(pair) for pair in zip(self.seconds, counted, strict=True)]
        scores, samples = iter(reply["scores"]), iter(reply["samples"])
        advances = []
        for chunk in chunks:
            prompt_scores = None
            if chunk.scoring is not None:
                # Even for a sequence that was aborted: others may already share its pages.
                for position in range(chunk.start, chunk.end - chunk.last):
                    chunk.pages[position // PAGE].scores.append(next(scores))
                if chunk.last:
                    prompt_scores = [score for page in chunk.pages for score in page.scores]
                    chunk.sequence.scoring = None
            if chunk.last:
                draw = Draw(*next(samples)) if chunk.sequence.max_tokens else None
                advances.append(Advance(chunk.sequence, draw, prompt_scores))
        return advances
