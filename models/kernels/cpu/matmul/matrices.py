"""Pack matrices once, at load, into the order that the tile reads.

The outputs are cut into panels of four strips. A strip is 16 outputs, stored as one vector for each step along
the inputs. A step is four bytes of an output's weights: one float32, two bfloat16 or four int8. A checkpoint's
quantised weights keep their own bits, as jit/widening.py describes.
"""

from collections.abc import Callable, Sequence
from math import ceil
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ....hardware.mapping import blocks
from ....quantised import Matrix, QuantisedWeight, stored_in, to_int8
from ..compiling import load_kernel
from ..jit import selecting, widening
from ..jit.formats import GROUP, KINDS, run_bytes, steps_for
from ..jit.matmul import BLOCK_ROWS, PANEL_BYTES
from ..jit.simd import LANES, LINE
from ..jit.tile import RUN, STRIPS, TILE_COLUMNS
from ..kernel_cache import Variant
from ..memory import aligned, scratch

_SCALE_KINDS = {
    torch.float32: widening.FLOAT32,
    torch.bfloat16: widening.BFLOAT16,
    torch.float16: widening.FLOAT16,
}
_CACHE_WAY_BYTES = 4096  # rows that are a multiple of this apart compete for the same sets of the L1 cache

Part = tuple[Matrix, Tensor | None]  # a weight and its bias
Rewrite = Callable[[Tensor], Tensor]


class Norm(NamedTuple):
    """Describe an RMS norm that a kernel applies to each row of its input."""

    weight: np.ndarray
    epsilon: float


NO_NORM = Norm(np.empty(0, np.float32), 0.0)


class Blocking(NamedTuple):
    """Say how many rows, and how many bytes of weights, a matmul keeps in the processor's caches at a time."""

    rows: int
    panel_bytes: int

    def __str__(self) -> str:
        return f"{self.rows} rows by {self.panel_bytes >> 10} KiB"


USUAL_BLOCKING = Blocking(BLOCK_ROWS, PANEL_BYTES)


class PackedMatrices:
    """Own a packed copy of `count` matrices that are shaped and stored `like` this one. `put` fills each.

    They are multiplied as `numbers` says: in float32, bfloat16 or int8. Quantised ones are never rounded to int8
    again. With two `parts`, each is a gate and the matrix that it gates.
    """

    def __init__(self, count: int, like: Matrix, numbers: str, parts: int = 1) -> None:
        self.outputs, self.inputs = like.shape
        if isinstance(like, QuantisedWeight):
            numbers = "bfloat16" if numbers == "int8" else numbers
            codes, scales, *zeros = (ceil(field.shape[1] * field.itemsize / 4) for field in _fields(like))
            steps = codes + scales + sum(zeros)
            group_words = ceil(like.group * like.code.bits / 32)
            kind = _SCALE_KINDS[like.scales.dtype]
            self._layout = (int(like.code), kind, self.inputs, group_words, codes, codes + scales)
        else:
            steps = _steps(self.inputs, numbers)
            self._layout = (widening.UNQUANTISED, 0, self.inputs, 0, 0, 0)
        self._numbers = numbers
        self._is_one_plain = count == 1 and isinstance(like, Tensor)
        self._left_floats = _left_floats(self.inputs, numbers)
        panels = ceil(self.outputs * parts / TILE_COLUMNS)
        self.packed = aligned([count, panels, STRIPS, steps, LANES], KINDS[numbers])
        self._affine = np.zeros((count, 2, panels * TILE_COLUMNS), np.float32)  # each output's scale and bias
        self._orders: dict[int, np.ndarray] = {}  # of the matrices whose inputs are reordered

    def put(self, index: int, parts: Sequence[Part], rewrite: Rewrite | None = None) -> None:
        """Pack one matrix. `rewrite` gets its rows in order, a block at a time, and returns what to pack instead."""
        # A gate takes the first half of each panel, so that one tile holds both factors.
        strips = torch.from_numpy(self.packed[index].view(np.int32)).chunk(len(parts), dim=1)
        affine = torch.from_numpy(self._affine[index]).view(2, -1, TILE_COLUMNS).chunk(len(parts), dim=2)
        for (weight, bias), own_strips, own_affine in zip(parts, strips, affine, strict=True):
            _pack(weight, bias, self._numbers, rewrite, own_strips, own_affine)
            if isinstance(weight, QuantisedWeight) and weight.order is not None:
                self._orders[index] = weight.order.numpy()

    def multiply(
        self,
        x: np.ndarray,
        out: np.ndarray,
        mode: int,
        norm: Norm = NO_NORM,
        blocking: Blocking = USUAL_BLOCKING,
    ) -> np.ndarray:
        """Multiply x [rows, inputs] by the only matrix, after any norm."""
        if self._is_one_plain:
            left, sums = self._room(len(x))
            if self._numbers == "float32" and not len(norm.weight) and x.strides[0] % _CACHE_WAY_BYTES:
                x, left = x[:0], x  # it is in the weights' format already, so no row needs preparing
            tickets = np.zeros((len(sums), LINE // 8), np.int64)  # counters, a cache line apart
            multiply = load_kernel(Variant("matmul", self._numbers))
            multiply(x, *norm, self.packed[0], self._affine[0], out, mode, left, sums, tickets, *blocking)
            return out
        if self._orders and len(norm.weight):
            norm = Norm(norm.weight[self._orders[0]], norm.epsilon)
        return self.multiply_groups(x, np.arange(len(x)), [0, len(x)], out, mode, norm)

    def select(
        self,
        x: np.ndarray,
        masks: np.ndarray,
        allowed: np.ndarray,
        errors: np.ndarray,
        margins: np.ndarray,
        out: np.ndarray,
    ) -> np.ndarray:
        """Compute some outputs of the only matrix, as jit/selecting.py describes. Returns which rows it filled."""
        threads = torch.get_num_threads()
        left = scratch("left", threads, self._left_floats)
        work = scratch("selecting", threads, selecting.work_floats(self.outputs))
        done = np.zeros(len(x), bool)
        load_kernel(Variant("selecting", self._numbers))(
            *(x, self.packed[0], self._affine[0], masks, allowed, errors, margins),
            *(out, done, left, work, np.zeros(1, np.int64)),
        )
        return done

    def multiply_groups(
        self,
        x: np.ndarray,
        sources: np.ndarray,
        starts: Sequence[int],
        out: np.ndarray,
        mode: int,
        norm: Norm = NO_NORM,
    ) -> np.ndarray:
        """Multiply row sources[i] of x into row i of `out`, by the m-th matrix from starts[m] to starts[m + 1]."""
        if self._orders:
            x, sources = x[sources], np.arange(len(sources))
            for index, order in self._orders.items():
                own = x[starts[index] : starts[index + 1]]
                own[:] = own.take(order, axis=1)
        spans = [
            (index, begin, min(begin + BLOCK_ROWS, starts[index + 1]))
            for index in range(len(self.packed))
            for begin in range(starts[index], starts[index + 1], BLOCK_ROWS)
        ]
        left, sums = self._room(len(sources))
        widened = scratch("widened", len(sums), PANEL_BYTES // 4)
        load_kernel(Variant("grouped", self._numbers))(
            *(x, sources, *norm),
            *(self.packed, self._layout, self._affine),
            *(np.array(spans, np.int64).reshape(-1, 3), out, mode),
            *(left, sums, widened, np.zeros(1, np.int64)),
        )
        return out

    def _room(self, rows: int) -> tuple[np.ndarray, np.ndarray]:
        """Return buffers for the rows in the weights' format, and for each thread's sums."""
        sums = scratch("sums", torch.get_num_threads(), BLOCK_ROWS * TILE_COLUMNS)
        return scratch("left", rows, self._left_floats), sums


def blockings(inputs: int, numbers: str) -> tuple[Blocking, ...]:
    """List the blockings that would make a difference to a matrix of floats, with the usual one first."""
    panel = STRIPS * _steps(inputs, numbers) * LINE
    others = {
        Blocking(BLOCK_ROWS, PANEL_BYTES // 2): panel > PANEL_BYTES // 2,  # for a small L2 cache
        Blocking(BLOCK_ROWS, PANEL_BYTES * 2): panel > PANEL_BYTES,
        Blocking(BLOCK_ROWS // 4, PANEL_BYTES): panel > PANEL_BYTES // 2,
    }
    return (USUAL_BLOCKING, *(blocking for blocking, matters in others.items() if matters))


def _fields(weight: QuantisedWeight) -> list[Tensor]:
    return [weight.codes, weight.scales, *([] if weight.zeros is None else [weight.zeros])]


def _steps(inputs: int, numbers: str) -> int:
    """Return the length of a strip. int8 is multiplied in whole groups."""
    return steps_for(KINDS[numbers], ceil(inputs / GROUP) * GROUP if numbers == "int8" else inputs)


def _left_floats(inputs: int, numbers: str) -> int:
    """Count the floats that one row of x takes, once the kernel has put it in the weights' format."""
    kind = KINDS[numbers]
    group_bytes = steps_for(kind, GROUP) // RUN * run_bytes(kind)
    lines = ceil(inputs / GROUP) * group_bytes // LINE
    # One more, since rows a power of two apart would compete for the same sets of the cache.
    return (lines + 1) * LANES


def _pack(
    weight: Matrix, bias: Tensor | None, numbers: str, rewrite: Rewrite | None, strips: Tensor, affine: Tensor
) -> None:
    """Fill strips [panels, strips, steps, lanes] and affine [2, panels, outputs] from weight [outputs, inputs].

    Each needless copy of a block would cost more in page faults than packing it does.
    """
    _, panels, width = affine.shape
    steps = strips.shape[2]
    scales = affine.new_ones(panels * width)
    for start, block in blocks(stored_in(weight), width):
        if rewrite:
            block = rewrite(block)
        rows = ceil(len(block) / width) * width
        target = strips[start // width : (start + rows) // width]
        if isinstance(weight, QuantisedWeight):
            words = torch.cat([_words(field, rows) for field in _fields(weight[start : start + rows])], dim=1)
        elif numbers == "int8":
            block, block_scales = to_int8(block)
            scales[start : start + len(block)] = block_scales
            words = (_padded(block, rows, steps * 4).view(torch.uint8) ^ 128).contiguous().view(torch.int32)
        elif numbers == "bfloat16":
            words = _words(block.bfloat16(), rows)
        else:
            words = _padded(block, rows, steps)  # the copy below widens it
            target = target.view(torch.float32)
        target.copy_(words.unflatten(0, (len(target), -1, LANES)).transpose(2, 3))
    affine[0] = scales.view(panels, width)
    if bias is not None:
        affine[1] = _padded(bias[None], 1, panels * width).view(panels, width)


def _words(matrix: Tensor, rows: int) -> Tensor:
    """View a matrix's bytes as int32 [rows, words], padded with zeros."""
    columns = matrix.shape[1] + -matrix.shape[1] % (4 // matrix.itemsize)
    return _padded(matrix, rows, columns).contiguous().view(-1).view(torch.int32).view(rows, -1)


def _padded(matrix: Tensor, rows: int, columns: int) -> Tensor:
    if matrix.shape == (rows, columns):
        return matrix
    return nn.functional.pad(matrix, (0, columns - matrix.shape[1], 0, rows - len(matrix)))
