"""Say which logits the sampler will read, so that a head can leave out the others."""

from dataclasses import dataclass

import numpy as np
from torch import nn

SMALL_HEAD = 1 << 22  # weights. Up to here, choosing among them costs more than it saves.


@dataclass(frozen=True, slots=True)
class LogitNeeds:
    """Say what the rows of one call of the head need. A logit that is not needed may come back as minus infinity."""

    every: np.ndarray  # bool [rows]: it reports logprobs, which take the whole vocabulary
    only_best: np.ndarray  # bool [rows]: it takes the highest of its allowed logits, unchanged
    masked_rows: np.ndarray  # those that may take only some tokens
    allowed: np.ndarray  # int32 [masked rows, words]: a bit for each such token

    @classmethod
    def greedy(cls, rows: int) -> "LogitNeeds":
        return cls(
            np.zeros(rows, bool), np.ones(rows, bool), np.zeros(0, np.int64), np.zeros((0, 0), np.int32)
        )

    @classmethod
    def of_candidates(
        cls, candidates: list[list[int]], relative: list[bool], vocabulary: int
    ) -> "LogitNeeds":
        """Ask for only the candidates' logits in the `relative` rows, whose softmax need not sum over all tokens."""
        rows = np.flatnonzero(relative)
        allowed = np.zeros((len(rows), -(-vocabulary // 32)), np.uint32)
        for bits, row in zip(allowed, rows, strict=True):
            tokens = np.array(candidates[row], np.uint32)
            np.bitwise_or.at(bits, tokens // 32, np.uint32(1) << tokens % 32)
        return cls(~np.array(relative), np.zeros(len(relative), bool), rows, allowed.view(np.int32))


class SelectiveHead(nn.Module):
    """Mark a head that can save work. The model's own code calls it, so its stage sets `needs` around the call."""

    needs: LogitNeeds | None = None
