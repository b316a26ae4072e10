"""Add LoRA updates in two launches, however many adapters a step has: x @ A, and then out += that @ B."""

# Triton's language and launches do not follow Python's types.
# pyright: reportArgumentType=false, reportAttributeAccessIssue=false, reportCallIssue=false
# pyright: reportOperatorIssue=false

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from ...hardware.transfers import pinned
from ..plain import low_rank as plain
from ..stage_kernels import Kernels

TOKENS = 32  # in a tile
RANKS = 16  # that a program takes at a time
FEATURES = 128  # inputs or outputs, likewise


@triton.jit
def _read_tile(tiles: tl.tensor, table: tl.tensor, PARTS: tl.constexpr, TOKENS: tl.constexpr) -> tuple:
    """Return this program's rows, which of them are real, and its entry in the table."""
    tile = tiles + tl.program_id(0) * 3
    index = tl.arange(0, TOKENS)[:, None]
    entry = table + (tl.load(tile + 2) * PARTS + tl.program_id(1)) * 5
    return (tl.load(tile) + index).to(tl.int64), index < tl.load(tile + 1), entry


@triton.jit
def _shrink(
    x: tl.tensor, narrow: tl.tensor, tiles: tl.tensor, table: tl.tensor, pitch: tl.tensor,
    INPUTS: tl.constexpr, PARTS: tl.constexpr, TOKENS: tl.constexpr, RANKS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:  # fmt: skip
    row, real, entry = _read_tile(tiles, table, PARTS, TOKENS)
    rank = tl.load(entry + 2)
    if tl.program_id(2) * RANKS < rank:
        a = tl.load(entry).to(tl.pointer_type(x.dtype.element_ty))
        r = tl.program_id(2) * RANKS + tl.arange(0, RANKS)
        sums = tl.zeros([TOKENS, RANKS], tl.float32)
        for start in range(0, INPUTS, FEATURES):
            k = start + tl.arange(0, FEATURES)[None, :]
            left = tl.load(x + row * INPUTS + k, real & (k < INPUTS), 0.0)
            right = tl.load(a + r[:, None] * INPUTS + k, (r < rank)[:, None] & (k < INPUTS), 0.0)
            sums = tl.dot(left, tl.trans(right), sums, input_precision="ieee")
        place = narrow + (row * PARTS + tl.program_id(1)) * pitch + r[None, :]
        tl.store(place, sums.to(x.dtype.element_ty), real)


@triton.jit
def _expand(
    narrow: tl.tensor, out: tl.tensor, tiles: tl.tensor, table: tl.tensor, pitch: tl.tensor,
    OUTPUTS: tl.constexpr, PARTS: tl.constexpr, TOKENS: tl.constexpr, RANKS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:  # fmt: skip
    row, real, entry = _read_tile(tiles, table, PARTS, TOKENS)
    outputs = tl.load(entry + 4)
    if tl.program_id(2) * FEATURES < outputs:
        b = tl.load(entry + 1).to(tl.pointer_type(out.dtype.element_ty))
        rank = tl.load(entry + 2)
        column = tl.program_id(2) * FEATURES + tl.arange(0, FEATURES)
        place = out + row * OUTPUTS + tl.load(entry + 3) + column[None, :]
        wanted = real & (column < outputs)[None, :]
        sums = tl.load(place, wanted, 0.0).to(tl.float32)
        start = 0
        while start < rank:
            r = start + tl.arange(0, RANKS)[None, :]
            left = tl.load(narrow + (row * PARTS + tl.program_id(1)) * pitch + r, real, 0.0)
            right = tl.load(b + column[:, None] * rank + r, (column < outputs)[:, None] & (r < rank), 0.0)
            sums = tl.dot(left, tl.trans(right), sums, input_precision="ieee")
            start += RANKS
        tl.store(place, sums.to(out.dtype.element_ty), wanted)


class LowRank(plain.LowRank):
    """Find the adapters through a table on the device that never moves, so that a graph outlives any one of them."""

    fits_graphs = True
    tile_tokens = TOKENS

    def __init__(self, kernels: Kernels, parts: int, slots: int) -> None:
        super().__init__(kernels, parts, slots)
        self.padded_rank = 0  # all that its launches depend on
        self._device_table = torch.zeros(self._table.shape, dtype=torch.int64, device=self._place)

    @classmethod
    def make_tiles(cls, slots: np.ndarray) -> np.ndarray:
        tiles = super().make_tiles(slots)
        return tiles[tiles[:, 2] > 0]

    @torch.inference_mode()
    def _note_change(self) -> None:
        super()._note_change()
        self.padded_rank = triton.cdiv(self.rank, RANKS) * RANKS
        self._device_table.copy_(pinned(self._table.copy(), self._place), non_blocking=True)

    def add_to(self, out: Tensor, x: Tensor, tiles: Tensor) -> None:
        parts = self._table.shape[1]
        blocks = self.padded_rank // RANKS
        narrow = x.new_empty(len(x), parts, blocks * RANKS)
        common = (tiles, self._device_table, blocks * RANKS)
        sizes = (parts, TOKENS, RANKS, FEATURES)
        _shrink[(len(tiles), parts, blocks)](x.contiguous(), narrow, *common, x.shape[1], *sizes)
        columns = triton.cdiv(out.shape[1], FEATURES)
        _expand[(len(tiles), parts, columns)](narrow, out, *common, out.shape[1], *sizes)
