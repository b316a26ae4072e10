"""Which pages each running sequence has. Every rank keeps this, so a step need only say what has changed."""

import numpy as np

from ...models.step import PAGE, Step
from .messages import Batch


class PageTable:
    """One stage's copy: int32 [rows, places]. It must be given every step of its model, in order."""

    def __init__(self) -> None:
        self._table = np.zeros((0, 0), np.int32)

    def pack(self, batch: Batch) -> Step:
        if len(batch.table_edits):
            rows, places, pages = batch.table_edits.T
            self._make_room(rows.max() + 1, places.max() + 1)
            self._table[rows, places] = pages
        counts = (batch.chunks.sum(1) + PAGE - 1) // PAGE
        # Where each chunk's row starts in the table, less where its pages start among the step's.
        shifts = batch.table_rows * self._table.shape[1] - (counts.cumsum() - counts)
        pages = self._table.ravel().take(np.repeat(shifts, counts) + np.arange(counts.sum()))
        return Step.pack(batch.tokens, batch.chunks, pages, batch.wanted, batch.copies, batch.adapters)

    def _make_room(self, *needed: int) -> None:
        more = [
            2 * size - held if size > held else 0
            for size, held in zip(needed, self._table.shape, strict=True)
        ]
        if any(more):
            self._table = np.pad(self._table, [(0, count) for count in more])
