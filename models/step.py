"""What a model needs to know about one packed step."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

PAGE = 16  # tokens in a page of the KV cache
RACE_BLOCK = 256  # tokens that enter sampling's first race together; changing it changes every seeded sample


@dataclass(frozen=True, slots=True)
class Step:
    """Chunks of several sequences, end to end with no padding. Every array is int32."""

    token_ids: np.ndarray  # [tokens]; -1 - i stands for the i-th token that the step before this one draws
    positions: np.ndarray  # [tokens]
    slots: np.ndarray  # [tokens] where each token's key and value go: page * PAGE + offset
    starts: np.ndarray  # [chunks + 1] each chunk's first token
    pages: np.ndarray  # [pages] the chunks' page tables, end to end
    page_starts: np.ndarray  # [chunks + 1]
    wanted: np.ndarray  # [outputs] the tokens whose logits somebody needs, in rising order
    copies: np.ndarray  # [copies, 2] slots to copy from and to, after the step's keys are written

    @classmethod
    def pack(
        cls,
        token_ids: list[int],
        chunks: list[list[int]],
        pages: list[int],
        wanted: list[int],
        copies: Sequence[Sequence[int]] = (),
    ) -> "Step":
        """Lay out chunks, each given as [first position, tokens]."""
        first, counts = np.array(chunks).T
        starts = np.concatenate([[0], counts.cumsum()])
        page_starts = np.concatenate([[0], (-(-(first + counts) // PAGE)).cumsum()])
        positions = np.arange(len(token_ids)) + np.repeat(first - starts[:-1], counts)
        table = np.array(pages)
        slots = table[np.repeat(page_starts[:-1], counts) + positions // PAGE] * PAGE + positions % PAGE
        arrays = (
            token_ids,
            positions,
            slots,
            starts,
            table,
            page_starts,
            wanted,
            np.reshape(copies, (-1, 2)),
        )
        return cls(*(np.array(array, np.int32) for array in arrays))
