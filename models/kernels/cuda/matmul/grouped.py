"""Multiply by quantised weights or by experts, widening weights as they are read, and finding each row's matrix."""

# Triton's language and launches do not follow Python's types.
# pyright: reportArgumentType=false, reportAttributeAccessIssue=false, reportCallIssue=false
# pyright: reportOperatorIssue=false, reportPossiblyUnboundVariable=false, reportIndexIssue=false

import math
from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from ....experts import group_by_expert
from ....operations import ExpertsShape, MatrixShape
from ...plain.experts import Experts
from ...plain.linear import Linear
from ...plain.matrices import Matrices
from ...stage_kernels import Kernels
from ..pointwise import gate


@dataclass(frozen=True)
class Routing:
    """Say which matrix each row of the output takes. Both tensors stay on the device."""

    choices: Tensor  # [rows] the rows, sorted by matrix
    starts: Tensor  # [matrices + 1] where each matrix's rows begin among them


@triton.jit
def _decode(codes: tl.tensor, BITS: tl.constexpr, INTEGER: tl.constexpr) -> tl.tensor:
    """Widen one code in each byte to float32. The small floats go by way of float16, which every card can widen."""
    wide = codes.to(tl.uint16)
    if INTEGER:
        values = codes.to(tl.float32)
    elif BITS == 4:
        values = ((wide & 7) << 9 | (wide & 8) << 12).to(tl.float16, bitcast=True).to(tl.float32) * 16384
    else:
        values = ((wide & 127) << 7 | (wide & 128) << 8).to(tl.float16, bitcast=True).to(tl.float32) * 256
    return values


@triton.jit(do_not_specialize=["rows"])
def _multiply_grouped(
    x: tl.tensor, numbers: tl.tensor, scales: tl.tensor, zeros: tl.tensor, orders: tl.tensor, bias: tl.tensor,
    choices: tl.tensor, starts: tl.tensor, shares: tl.tensor, out: tl.tensor, rows: tl.tensor,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, MATRICES: tl.constexpr, MATRIX_LANES: tl.constexpr,
    REPEATS: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Multiply one tile of one matrix's rows. Row i of `out` is made from row i // REPEATS of x."""
    tile = tl.program_id(0).to(tl.int64)
    if starts is None:
        matrix = tile * 0
        row = tile * ROWS + tl.arange(0, ROWS)
        real_row = row < rows
    else:
        # Each matrix's rows are cut into tiles of their own, and every program counts its way to its tile.
        every = tl.arange(0, MATRIX_LANES)
        ends = tl.load(starts + every + 1, every < MATRICES, 0)
        counts = ends - tl.load(starts + every, every < MATRICES, 0)
        tiles = (counts + ROWS - 1) // ROWS
        passed = tl.cumsum(tiles, 0) <= tile
        matrix = tl.sum(passed.to(tl.int64), 0)
        if matrix >= MATRICES:  # the grid is sized for the worst case
            return
        place = (
            tl.load(starts + matrix)
            + (tile - tl.sum(tl.where(passed, tiles, 0), 0)) * ROWS
            + tl.arange(0, ROWS)
        )
        real_row = place < tl.load(starts + matrix + 1)
        row = tl.load(choices + place, real_row, 0)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    real_column = (column < OUTPUTS)[:, None]
    line = (matrix * OUTPUTS + column)[:, None]  # of the weights
    source = x + (row // REPEATS)[:, None] * INPUTS
    GROUPS: tl.constexpr = (INPUTS + GROUP - 1) // GROUP

    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, INPUTS, DEPTH):
        k = start + tl.arange(0, DEPTH)[None, :]
        taken = k
        if orders is not None:
            taken = tl.load(orders + matrix * INPUTS + k, k < INPUTS, 0)
        left = tl.load(source + taken, real_row[:, None] & (k < INPUTS), 0.0)
        if BITS == 4:
            BYTES: tl.constexpr = (INPUTS + 1) // 2
            byte = start // 2 + tl.arange(0, DEPTH // 2)[None, :]
            pairs = tl.load(numbers + line * BYTES + byte, real_column & (byte < BYTES), 0)
            stored = tl.interleave(pairs & 15, pairs >> 4)
        else:
            stored = tl.load(numbers + line * INPUTS + k, real_column & (k < INPUTS), 0)
        if scales is None:
            right = stored
        else:
            if GROUPS == 1 or GROUP % DEPTH == 0:  # then one scale serves each output for this whole turn
                group = tl.full([1, 1], start // GROUP, tl.int32)
            else:
                group = tl.minimum(k // GROUP, GROUPS - 1)
            values = _decode(stored, BITS, zeros is not None)
            if zeros is not None:
                zero = tl.load(zeros + line * ((GROUPS * BITS + 7) // 8) + group * BITS // 8, real_column, 0)
                values -= (zero.to(tl.int32) >> group * BITS % 8 & (1 << BITS) - 1).to(tl.float32)
            scale = tl.load(scales + line * GROUPS + group, real_column, 0.0)
            right = (values * scale.to(tl.float32)).to(left.dtype)
        sums = tl.dot(left, tl.trans(right), sums, input_precision="ieee")

    if bias is not None:
        sums += tl.load(bias + matrix * OUTPUTS + column, column < OUTPUTS, 0.0).to(tl.float32)[None, :]
    if shares is not None:
        sums *= tl.load(shares + row, real_row, 0.0).to(tl.float32)[:, None]
    real = real_row[:, None] & (column < OUTPUTS)[None, :]
    tl.store(out + row[:, None] * OUTPUTS + column[None, :], sums.to(out.dtype.element_ty), real)


def multiply(
    matrices: Matrices, x: Tensor, routing: Routing | None = None, shares: Tensor | None = None
) -> Tensor:
    """Multiply x [rows, inputs] by the only matrix, or by those that `routing` says, and each row by its share.

    Where `routing` has k rows for each of x's, they lie together in the output.
    """
    rows = len(x) if routing is None else len(routing.choices)
    out = x.new_empty(rows, matrices.outputs)
    if not rows:
        return out
    # Few rows are bound by reading the weights, and want many narrow programs. Many are bound by arithmetic.
    usual_rows = triton.cdiv(rows, matrices.count)
    height, width, warps = (
        (16, 64, 4) if usual_rows <= 16 else (64, 64, 4) if usual_rows <= 128 else (128, 128, 8)
    )
    depth = (256 if height == 16 else 128) // x.itemsize
    bits, group = 0, matrices.inputs
    if matrices.scales is not None:
        bits, group = matrices.code.bits, matrices.group
        if group < matrices.inputs and group % 32 == 0:
            depth = math.gcd(depth, group)
    # Each matrix may leave one tile part empty.
    tiles = min(triton.cdiv(rows, height) + matrices.count - 1, rows)
    _multiply_grouped[(tiles, triton.cdiv(matrices.outputs, width))](
        x.contiguous(), matrices.numbers, matrices.scales, matrices.zeros, matrices.orders, matrices.bias,
        routing and routing.choices, routing and routing.starts, shares, out, rows,
        matrices.inputs, matrices.outputs, matrices.count, triton.next_power_of_2(matrices.count),
        rows // len(x), bits, group, height, width, depth, num_warps=warps,
    )  # fmt: skip
    return out


class QuantisedLinear(Linear):
    """Run that kernel on the plain layer's copy of a weight that the checkpoint has quantised."""

    @classmethod
    def supports(cls, shape: MatrixShape, kernels: Kernels) -> bool:
        return bool(shape.encoding or kernels.numbers == "int8") and not kernels.multiplies_fp8(shape)

    def forward(self, x: Tensor) -> Tensor:
        assert self.quantised
        return multiply(self.quantised, x.reshape(-1, x.shape[-1])).view(*x.shape[:-1], -1)


class GroupedExperts(Experts):
    """Launch that kernel twice, on the plain experts' weights."""

    fits_graphs = True

    @classmethod
    def supports(cls, shape: ExpertsShape, kernels: Kernels) -> bool:
        return not kernels.multiplies_fp8(shape.opening)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        routing = Routing(*group_by_expert(top_k_index, self.opening.count))
        units = (self.activation or gate)(multiply(self.opening, hidden_states, routing))
        out = multiply(self.closing, units, routing, shares=top_k_weights.contiguous())
        return out.view(*top_k_index.shape, -1).sum(1)
