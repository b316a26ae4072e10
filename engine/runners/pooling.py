"""Run an embedding model or a classifier."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from ...models.hardware.transfers import download
from ...models.pooling.pooler import Pooler
from ..pipeline.recorder import Recorder
from ..sampling.sampler import SamplingSettings
from ..scheduling.plans import Sequence
from ..scheduling.waiting import WaitingQueue
from .padding import WholeModelRunner
from .runner import Advance


class _QueuedBatch(NamedTuple):
    """Hold a batch that the device has been given."""

    sequences: list[Sequence]
    wait: Callable[[], list[Tensor]]  # for its vectors


class PoolingRunner(WholeModelRunner):
    """Own the sequences that wait for their vectors. Each step starts one batch of them, of like lengths.

    A device that `works_ahead` is given the next batch before the host waits for the last, so it never stands idle.
    """

    def __init__(self, pooler: Pooler, recorder: Recorder, max_tokens: int, works_ahead: bool) -> None:
        super().__init__(pooler.model, recorder)
        self._pooler = pooler
        self._max_tokens = max_tokens  # in a batch, counting its padding
        self._works_ahead = works_ahead
        self._waiting = WaitingQueue()
        self._arrivals = 0
        self._in_flight: deque[_QueuedBatch] = deque()

    def add(self, sequences: dict[Sequence, SamplingSettings]) -> None:
        self._arrivals += 1
        for sequence in sequences:
            self._waiting.push(sequence, (self._arrivals, -sequence.prompt_length))

    def finish(self, sequence: Sequence) -> None:
        sequence.done = True

    def settle(self) -> list[Advance]:
        return self._collect(leaving=0)

    def _run_step(self) -> list[Advance]:
        longest = 0

        def fits(batch: list[Sequence], sequence: Sequence) -> bool:
            nonlocal longest
            longest = max(longest, batch[0].prompt_length, sequence.prompt_length)
            return longest * (len(batch) + 1) <= self._max_tokens

        if batch := self._waiting.take_batch(fits):
            vectors = self._pooler([one.tokens for one in batch], [one.token_types for one in batch])
            self._in_flight.append(_QueuedBatch(batch, download(vectors)))
        return self._collect(leaving=1 if batch and self._works_ahead else 0)

    def _collect(self, leaving: int) -> list[Advance]:
        """Wait for the oldest batches, until only so many are in flight."""
        advances = []
        while len(self._in_flight) > leaving:
            sequences, wait = self._in_flight.popleft()
            [vectors] = wait()
            pairs = zip(sequences, vectors.tolist(), strict=True)
            advances += [Advance(sequence, embedding=vector) for sequence, vector in pairs]
        return advances
