"""Make padded batches, for the models that cannot take packed steps."""

import sys
import time
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..events import EngineLoad
from ..pipeline.recorder import Recorder
from ..scheduling.plans import RESERVED_TOKENS, Sequence
from ..scheduling.waiting import WaitingQueue
from .runner import Advance

MAX_SEQUENCES = 64
MAX_TOKENS = 8192  # in a batch, counting its padding and what it may generate


class BatchQueue:
    """Own the sequences that wait for a padded batch. The most urgent go first, with like lengths together."""

    def __init__(self, halvings: int, context: int | None = None, same_length: bool = False) -> None:
        """Take a `context` where prompt and output share one. With `same_length`, no prompt is padded."""
        self._context = context
        self._same_length = same_length
        self._max_sequences = max(MAX_SEQUENCES >> halvings, 1)
        self._max_tokens = max(MAX_TOKENS >> halvings, 1)
        self._queue = WaitingQueue()
        self._arrivals = 0

    def add(self, sequences: Iterable[Sequence]) -> None:
        self._arrivals += 1
        for sequence in sequences:
            self._push(sequence, self._arrivals)

    def resume(self, sequences: Iterable[Sequence]) -> None:
        """Take back sequences that outgrew their batch. They go first, and go on from their tokens so far."""
        for sequence in sequences:
            self._push(sequence, arrival=0)

    def outranks(self, priority: int) -> bool:
        sequence = self._queue.peek()
        return sequence is not None and sequence.priority > priority

    def take(self) -> list[Sequence]:
        """Take the next batch, which is empty only if nothing waits."""
        return self._queue.take_batch(lambda batch, sequence: self._fits([*batch, sequence]))

    def steps(self, batch: list[Sequence]) -> int:
        """Count the steps that a batch may run before it passes the model's last position or takes too much memory."""
        wanted = max(map(_tokens_left, batch))
        if len(batch) == 1:
            return wanted
        longest = min(self._context or self._max_tokens, self._max_tokens // len(batch))
        return min(wanted, longest - max(len(sequence.tokens) for sequence in batch))

    def _push(self, sequence: Sequence, arrival: int) -> None:
        self._queue.push(sequence, (arrival, -_tokens_left(sequence).bit_length(), -len(sequence.tokens)))

    def _fits(self, batch: list[Sequence]) -> bool:
        # Every row runs for as long as the longest. Most stop long before their max_tokens, and a batch can be
        # resumed, so it needs room for only some of them.
        output = min(max(map(_tokens_left, batch)), RESERVED_TOKENS)
        length = max(len(sequence.tokens) for sequence in batch) + output
        first = batch[0]
        last = batch[-1]
        return (
            len(batch) <= self._max_sequences
            and len(batch) * length <= self._max_tokens
            and length <= (self._context or length)
            and bool(first.max_tokens) == bool(last.max_tokens)
            and (len(first.tokens) == len(last.tokens) or not self._same_length)
            # An encoder's decoder takes its outputs so far unpadded.
            and (self._context is not None or len(output_of(first)) == len(output_of(last)))
        )


def output_of(sequence: Sequence) -> list[int]:
    return sequence.tokens[sequence.prompt_length :]


def _tokens_left(sequence: Sequence) -> int:
    return sequence.prompt_length + sequence.max_tokens - len(sequence.tokens)


class WholeModelRunner:
    """Run a model that is all on rank 0, and time its steps."""

    capacity = sys.maxsize

    def __init__(self, model: Any, recorder: Recorder) -> None:
        self.seconds = [0.0]
        self._model = model
        self._place = model.device
        self._recorder = recorder

    def step(self) -> list[Advance]:
        began = time.monotonic()
        with self._recorder.computing(self._recorder.mark()):
            advances = self._run_step()
        self.seconds[0] += time.monotonic() - began
        return advances

    def _run_step(self) -> list[Advance]:
        raise NotImplementedError

    def take_load(self) -> EngineLoad:
        seconds, self.seconds = self.seconds, [0.0]
        return EngineLoad(seconds)

    def settle(self) -> list[Advance]:
        return []

    def leave(self, for_now: bool) -> None:
        self._model.to("cpu")

    def enter(self) -> None:
        self._model.to(self._place)

    def close(self) -> None:
        """Do nothing, since nothing runs between steps."""


def pad(batch: list[list[int]], device: torch.device, left: bool) -> dict[str, Tensor]:
    """Turn lists of tokens into the keyword arguments of a transformers model, each [sequences, longest]."""
    prompts = [torch.tensor(tokens) for tokens in batch]

    def stack(rows: list[Tensor]) -> Tensor:
        return torch.nn.utils.rnn.pad_sequence(rows, True, 0, "left" if left else "right").to(device)

    return {"input_ids": stack(prompts), "attention_mask": stack(list(map(torch.ones_like, prompts)))}
