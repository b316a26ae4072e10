"""Add LoRA adapters' updates to a linear layer's outputs. The tuned kernels subclass this."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from ..stage_kernels import Kernel, Kernels


@dataclass(frozen=True)
class Factors:
    """Hold one adapter's update of one of the linear layers that are stacked in a call."""

    a: Tensor  # [rank, inputs], until a kernel has packed it
    b: Tensor  # [outputs, rank], likewise
    column: int  # of its first output, among the call's
    outputs: int


class LowRank(Kernel):
    """Own every loaded adapter's update of one call: a linear layer, or several that are stacked.

    An adapter lies in a slot, and slot 0 stays empty for the base's own tokens. The tuned kernels find their
    matrices through `table`, int64 [slots, parts, 5]: the addresses of a and b, the rank, the column and the outputs.
    """

    fits_graphs = False  # it reads its tiles on the host
    tile_tokens = 1 << 30  # at most

    def __init__(self, kernels: Kernels, parts: int, slots: int) -> None:
        self.held: dict[int, dict[int, Factors]] = {}  # by slot, and then by part
        self.rank = 0  # the largest that is held
        self._place = kernels.device.place
        self._dtype = kernels.dtype
        self._table = np.zeros((slots, parts, 5), np.int64)

    @classmethod
    def make_tiles(cls, slots: np.ndarray) -> np.ndarray:
        """Cut tokens into int32 tiles [tiles, 3] by their slots: the first token, how many they are, and the slot."""
        index = np.arange(len(slots))
        run_start = np.maximum.accumulate(np.where(np.diff(slots, prepend=-1) != 0, index, 0))
        first = np.flatnonzero((index - run_start) % cls.tile_tokens == 0)
        return np.stack([first, np.diff(first, append=len(slots)), slots[first]], axis=1).astype(np.int32)

    def hold(self, slot: int, part: int, a: Tensor, b: Tensor, column: int) -> int:
        """Hold one adapter's update of one part, and return the bytes that it takes."""
        factors = Factors(*self._pack(a, b), column=column, outputs=len(b))
        self.held.setdefault(slot, {})[part] = factors
        self._table[slot, part] = (factors.a.data_ptr(), factors.b.data_ptr(), len(a), column, len(b))
        self._note_change()
        return factors.a.nbytes + factors.b.nbytes

    def drop(self, slot: int) -> None:
        if self.held.pop(slot, None):
            self._table[slot] = 0
            self._note_change()

    def _note_change(self) -> None:
        self.rank = int(self._table[:, :, 2].max())

    def _pack(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        a, b = (factor.to(self._place, self._dtype, copy=True).contiguous() for factor in (a, b))
        return a, b

    def add_to(self, out: Any, x: Any, tiles: Any) -> None:
        """Add each token's own adapter's update of x [tokens, inputs] to out [tokens, outputs]."""
        for first, count, slot in tiles.tolist():
            rows = slice(first, first + count)
            for factors in self.held.get(slot, {}).values():
                columns = slice(factors.column, factors.column + factors.outputs)
                out[rows, columns].addmm_(x[rows] @ factors.a.T, factors.b.T)
