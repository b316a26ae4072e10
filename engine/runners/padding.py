"""Padded batches, for the models that cannot take packed steps."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..options import EngineOptions
from ..scheduler import Sequence
from .runner import Advance

MAX_SEQUENCES = 64
MAX_TOKENS = 8192  # in a batch, counting its padding and what it may generate


class Waiting:
    """Hands out sequences of like lengths together."""

    def __init__(self, options: EngineOptions, context: int | None = None, same_length: bool = False) -> None:
        self._context, self._same_length = context, same_length
        self._sequences, self._tokens = (
            max(limit >> options.halvings, 1) for limit in (MAX_SEQUENCES, MAX_TOKENS)
        )
        self._queue: list[tuple[int, int, int, int, int, Sequence]] = []  # the next one last
        self._arrivals = 0

    def add(self, sequences: Iterable[Sequence]) -> None:
        self._arrivals += 1
        self._queue += [
            (s.priority, -self._arrivals, s.max_tokens.bit_length(), s.prompt_length, -s.id, s)
            for s in sequences
        ]
        self._queue.sort()

    def outranks(self, priority: int) -> bool:
        while self._queue and self._queue[-1][-1].done:
            self._queue.pop()
        return bool(self._queue) and self._queue[-1][0] > priority

    def take(self) -> list[Sequence]:
        batch: list[Sequence] = []
        while self._queue and (
            self._queue[-1][-1].done or not batch or self._fits([*batch, self._queue[-1][-1]])
        ):
            if not (sequence := self._queue.pop()[-1]).done:
                batch.append(sequence)
        return batch

    def _fits(self, batch: list[Sequence]) -> bool:
        # Every row runs for as long as the longest, and must not pass the last position that the model has.
        length = max(sequence.prompt_length for sequence in batch) + max(
            sequence.max_tokens for sequence in batch
        )
        first, last = batch[0], batch[-1]
        return (
            len(batch) <= self._sequences
            and len(batch) * length <= self._tokens
            and length <= (self._context or length)
            and first.priority == last.priority
            and bool(first.max_tokens) == bool(last.max_tokens)
            and (first.prompt_length == last.prompt_length or not self._same_length)
        )


class WholeModel:
    """What the runners of a model that is all on one rank have in common."""

    def __init__(self, model: Any) -> None:
        self._model, self._place = model, model.device

    def settle(self) -> list[Advance]:
        return []

    def leave(self, for_now: bool) -> None:
        self._model.to("cpu")

    def enter(self) -> None:
        self._model.to(self._place)

    def close(self) -> None:
        """Nothing runs between steps."""


def pad(batch: list[Sequence], device: torch.device, left: bool, filler: int = 0) -> dict[str, Tensor]:
    prompts = [torch.tensor(sequence.tokens[: sequence.prompt_length]) for sequence in batch]

    def stack(rows: list[Tensor], value: int) -> Tensor:
        return torch.nn.utils.rnn.pad_sequence(rows, True, value, "left" if left else "right").to(device)

    return {
        "input_ids": stack(prompts, filler),
        "attention_mask": stack([torch.ones_like(row) for row in prompts], 0),
    }
