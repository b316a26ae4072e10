"""Hold matrices as the GPU's matmul reads them, and launch it with a tile."""

# Triton's language and launches do not follow Python's types.
# pyright: reportArgumentType=false, reportAttributeAccessIssue=false, reportCallIssue=false
# pyright: reportOperatorIssue=false

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
from torch import Tensor, nn

from ....operations import MatrixShape
from ....quantised import FP8, Matrix
from ...plain.matrices import Matrices
from ...stage_kernels import Kernels
from ..rounding import Fp8Rows, to_fp8
from .kernel import multiply_tile
from .routing import Routing
from .widening import widen_lines

BAND = 8  # tiles of rows that go through the weights together, so that both stay in the L2 cache
WIDENED_LINES = 16  # the tile of one program that only widens
WIDENED_INPUTS = 256


@dataclass(frozen=True)
class Tile:
    """Hold the outputs that one program of our kernel computes, and how it is launched."""

    rows: int
    columns: int
    warps: int
    stages: int
    depth: int = 128  # bytes of a token in each turn, so that it takes as much shared memory in any type

    def __str__(self) -> str:
        return f"Triton, {self.rows} by {self.columns}, {self.stages} stages of {self.depth} bytes"


# Only an H100 has the shared memory for this. With scales by group or widened weights, no card has the registers.
WIDE_TILE = Tile(128, 256, 8, 3)


def can_multiply(shape: MatrixShape, kernels: Kernels) -> bool:
    """Say whether our kernel takes a matrix. It takes any, but in FP8 arithmetic a group must be one turn."""
    if not (shape.encoding and kernels.multiplies_fp8(shape)):
        return True
    return kernels.device.fp8 and shape.encoding.group in (32, 64, 128, shape.inputs)


class TiledMatrices(nn.Module):
    """Own what the plain `Matrices` would, with scales and zeros transposed, so that a turn reads adjacent ones."""

    numbers: Tensor  # [lines, width], where a line is one output of one matrix
    scales: Tensor | None  # [groups, lines]
    zeros: Tensor | None  # [groups, lines], or with two groups in each byte
    orders: Tensor | None  # [matrices, inputs]
    bias: Tensor | None  # [matrices, outputs]

    def __init__(self, kernels: Kernels, matrices: Sequence[Matrix], bias: Tensor | None) -> None:
        super().__init__()
        plain = Matrices(matrices, bias, kernels.precision)
        self.count, self.outputs, self.inputs = plain.count, plain.outputs, plain.inputs
        self.multiplies_fp8 = plain.multiplies_fp8
        self.group = plain.inputs if plain.scales is None else min(plain.group, plain.inputs)
        self._bits = 0 if plain.scales is None or plain.multiplies_fp8 else plain.code.bits
        self._dtype = kernels.dtype
        scales = plain.scales.float() if plain.scales is not None and plain.multiplies_fp8 else plain.scales
        for name, part in (("scales", scales), ("zeros", plain.zeros)):
            # A view of one row would count as contiguous, and keep strides that cuBLAS refuses.
            turned = None if part is None else part.T.clone(memory_format=torch.contiguous_format)
            self.register_buffer(name, turned)
        for name in ("numbers", "orders", "bias"):
            self.register_buffer(name, getattr(plain, name))

    def multiply(
        self,
        x: Tensor | Fp8Rows,
        tile: Tile,
        total: Tensor | None = None,
        routing: Routing | None = None,
        gathers: bool = False,
        gated: bool = False,
    ) -> Tensor:
        """Multiply x [rows, inputs] by the only matrix, and add that to the contiguous `total` if there is one.

        With `routing`, made for this tile, multiply each of its rows by that row's matrix. If it `gathers`, x has a
        row for each token instead. If `gated`, give silu of each output's first half times its second.
        """
        if isinstance(x, Tensor):
            x = to_fp8(x, self.group) if self.multiplies_fp8 else x
        if isinstance(x, Fp8Rows):
            left, left_scales, right, rows = x.codes, x.scales, self.numbers.view(FP8), x.count
        else:
            left, left_scales, right, rows = (x if routing else self.in_order(x)), None, self.numbers, len(x)
        rows = len(routing.sources) if routing else rows
        units = self.outputs // 2 if gated else 0
        out = left.new_empty(rows, units or self.outputs, dtype=self._dtype) if total is None else total
        depth = self.group if self.multiplies_fp8 and self._several else tile.depth // left.itemsize
        down = len(routing.owners) if routing else triton.cdiv(rows, tile.rows)
        multiply_tile[(down * triton.cdiv(self.outputs, tile.columns),)](
            left.contiguous(), left_scales, right, self.scales, self.zeros, routing and self.orders, self.bias,
            routing and routing.sources, routing and routing.starts, routing and routing.owners, out,
            rows, len(left), int(gathers), int(total is not None), units,
            self.outputs, self.inputs, right.shape[1], len(right), *self._encoding(depth),
            self.inputs % depth > 0, self._bits > 0 or tile.rows < 64 <= tile.columns,
            tile.rows, tile.columns, depth, BAND, tile.stages, num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
        return out

    def in_order(self, x: Tensor) -> Tensor:
        """Put x's columns in the order of the only matrix's. Gathering them in the loop would stall every turn."""
        return x if self.orders is None else x.index_select(1, self.orders[0])

    def widen(self, first: int, out: Tensor) -> Tensor:
        """Fill `out` [lines, inputs] with the lines from `first` on, with their columns as they are stored."""
        widen_lines[(triton.cdiv(self.inputs, WIDENED_INPUTS), triton.cdiv(len(out), WIDENED_LINES))](
            self.numbers, self.scales, self.zeros, out, first, len(out),
            self.inputs, self.numbers.shape[1], len(self.numbers),
            *self._encoding(WIDENED_INPUTS), WIDENED_INPUTS, WIDENED_LINES,
        )  # fmt: skip
        return out

    @property
    def _several(self) -> bool:
        """Say whether a line has more than one scale."""
        return self.group < self.inputs

    def _encoding(self, depth: int) -> tuple[int, int, int]:
        """Return the kernels' BITS, GROUP and SPAN, for turns of `depth` inputs."""
        group = self.group if self._several else 0
        return self._bits, group, math.gcd(group, depth)
