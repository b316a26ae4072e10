"""Padded batches, for the models that cannot take packed steps."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..options import EngineOptions
from ..scheduler import Sequence
from .runner import Advance

MAX_SEQUENCES = 64
MAX_TOKENS = 8192  # in a batch, counting its padding and what it may generate


class _Queued(NamedTuple):
    """A sequence in the queue. These sort by their fields in turn, and the greatest goes first."""

    priority: int
    negated_arrival: int
    output_size: int  # max_tokens, to within a factor of two
    prompt_length: int
    negated_id: int
    sequence: Sequence


class BatchQueue:
    """The sequences that wait for a padded batch. It hands out the most urgent first, with like lengths together."""

    def __init__(self, options: EngineOptions, context: int | None = None, same_length: bool = False) -> None:
        """With `same_length`, no prompt of a batch needs padding."""
        self._context = context
        self._same_length = same_length
        self._max_sequences = max(MAX_SEQUENCES >> options.halvings, 1)
        self._max_tokens = max(MAX_TOKENS >> options.halvings, 1)
        self._queue: list[_Queued] = []  # the next one last
        self._arrivals = 0

    def add(self, sequences: Iterable[Sequence]) -> None:
        self._arrivals += 1
        self._queue += [
            _Queued(
                one.priority, -self._arrivals, one.max_tokens.bit_length(), one.prompt_length, -one.id, one
            )
            for one in sequences
        ]
        self._queue.sort()

    def outranks(self, priority: int) -> bool:
        sequence = self._peek()
        return sequence is not None and sequence.priority > priority

    def take(self) -> list[Sequence]:
        """The next batch, which is empty only if nothing waits."""
        batch: list[Sequence] = []
        while sequence := self._peek():
            if batch and not self._fits([*batch, sequence]):
                break
            batch.append(sequence)
            self._queue.pop()
        return batch

    def _peek(self) -> Sequence | None:
        """The next sequence, after discarding any that were aborted while they waited."""
        while self._queue and self._queue[-1].sequence.done:
            self._queue.pop()
        return self._queue[-1].sequence if self._queue else None

    def _fits(self, batch: list[Sequence]) -> bool:
        # Every row runs for as long as the longest, and must not pass the last position that the model has.
        longest_prompt = max(sequence.prompt_length for sequence in batch)
        length = longest_prompt + max(sequence.max_tokens for sequence in batch)
        first = batch[0]
        last = batch[-1]
        return (
            len(batch) <= self._max_sequences
            and len(batch) * length <= self._max_tokens
            and length <= (self._context or length)
            and first.priority == last.priority
            and bool(first.max_tokens) == bool(last.max_tokens)
            and (first.prompt_length == last.prompt_length or not self._same_length)
        )


class WholeModelRunner:
    """The base of the runners whose model is all on rank 0. No step of theirs is ever left in flight."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._place = model.device

    def settle(self) -> list[Advance]:
        return []

    def leave(self, for_now: bool) -> None:
        self._model.to("cpu")

    def enter(self) -> None:
        self._model.to(self._place)

    def close(self) -> None:
        """Nothing runs between steps."""


def pad(batch: list[Sequence], device: torch.device, left: bool, filler: int = 0) -> dict[str, Tensor]:
    """The prompts as the keyword arguments of a transformers model, each [sequences, longest prompt]."""
    prompts = [torch.tensor(sequence.tokens[: sequence.prompt_length]) for sequence in batch]

    def stack(rows: list[Tensor], value: int) -> Tensor:
        return torch.nn.utils.rnn.pad_sequence(rows, True, value, "left" if left else "right").to(device)

    return {
        "input_ids": stack(prompts, filler),
        "attention_mask": stack([torch.ones_like(row) for row in prompts], 0),
    }
