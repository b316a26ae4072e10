"""Multiply FP8 activations by FP8 weights on the tensor cores, with scales by row or by group of inputs."""

# Triton's language and launches do not follow Python's types.
# pyright: reportArgumentType=false, reportAttributeAccessIssue=false, reportCallIssue=false
# pyright: reportOperatorIssue=false

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from ....operations import MatrixShape
from ....precision import HOPPER
from ....quantised import FP8, QuantisedWeight
from ...choosing.candidates import Contest, Work
from ...stage_kernels import Kernel, Kernels
from ..rounding import Fp8Rows, to_fp8

LIBRARY = "torch._scaled_mm"
BLOCK = 128  # the rows and the inputs that share a scale, where cuBLAS takes scales by block
BAND = 8  # tiles of rows that go through the weights together, so that both stay in the L2 cache


@dataclass(frozen=True)
class Tile:
    """Hold the outputs that one program of our kernel computes, and how it is launched."""

    rows: int
    columns: int
    warps: int
    stages: int

    def __str__(self) -> str:
        return f"Triton, {self.rows} by {self.columns}, {self.stages} stages"


# By tokens. Few are bound by reading the weights, and want many narrow programs. Many are bound by arithmetic.
TILES = {
    16: (Tile(16, 32, 4, 4), Tile(16, 64, 4, 4)),
    64: (Tile(64, 32, 4, 4), Tile(64, 64, 4, 4)),
    256: (Tile(64, 64, 4, 4), Tile(128, 128, 8, 3)),
    1024: (Tile(128, 128, 8, 3), Tile(64, 128, 4, 3)),
    4096: (Tile(128, 128, 8, 3), Tile(64, 128, 4, 3)),
}
# With scales by group, a program holds two sets of sums, and has no registers for this.
WIDE_TILE = Tile(128, 256, 8, 3)


# The sizes are not constants, so that one compilation serves all of a model's matrices.
@triton.jit(do_not_specialize=["rows", "pitch"])
def _multiply_fp8(
    x: tl.tensor, x_scales: tl.tensor, weight: tl.tensor, scales: tl.tensor, bias: tl.tensor, out: tl.tensor,
    rows: tl.tensor, pitch: tl.tensor, outputs: tl.tensor, inputs: tl.tensor,
    GROUPED: tl.constexpr, ADD: tl.constexpr, RAGGED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, BAND: tl.constexpr,
) -> None:  # fmt: skip
    """Compute one tile of `out`. If GROUPED, each turn of the loop is one group, with scales of its own."""
    in_band = BAND * tl.cdiv(outputs, COLUMNS)
    first = tl.program_id(0) // in_band * BAND
    height = tl.minimum(tl.cdiv(rows, ROWS) - first, BAND)
    row = (first + tl.program_id(0) % in_band % height) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(0) % in_band // height * COLUMNS + tl.arange(0, COLUMNS)
    # Beyond the edge a tile reads real rows again, which spares the loop its masks.
    read_row, read_column = row % rows, column % outputs
    k = tl.arange(0, DEPTH)
    left = x + read_row[:, None].to(tl.int64) * inputs + k[None, :]
    right = weight + read_column[None, :].to(tl.int64) * inputs + k[:, None]
    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    for turn in range(tl.cdiv(inputs, DEPTH)):
        if RAGGED:
            real = k < inputs - turn * DEPTH
            a, b = tl.load(left, real[None, :], 0.0), tl.load(right, real[:, None], 0.0)
        else:
            a, b = tl.load(left), tl.load(right)
        if GROUPED:
            a_scale, b_scale = (
                tl.load(x_scales + turn * pitch + read_row),
                tl.load(scales + turn * outputs + read_column),
            )
            sums += tl.dot(a, b) * a_scale[:, None] * b_scale[None, :]
        else:
            sums = tl.dot(a, b, sums)
        left += DEPTH
        right += DEPTH
    if not GROUPED:
        sums = sums * tl.load(x_scales + read_row)[:, None] * tl.load(scales + read_column)[None, :]
    if bias is not None:
        sums += tl.load(bias + read_column).to(tl.float32)[None, :]
    target = out + row[:, None].to(tl.int64) * outputs + column[None, :]
    inside = (row < rows)[:, None] & (column < outputs)[None, :]
    if ADD:
        sums += tl.load(target, inside, 0.0).to(tl.float32)
    tl.store(target, sums.to(out.dtype.element_ty), inside)


class Fp8Linear(nn.Module, Kernel):
    """Own an FP8 matrix. It takes activations as floats, or already rounded by the norm or the gate before it."""

    codes: Tensor  # uint8 [outputs, inputs]
    scales: Tensor  # float32 [groups, outputs]
    block_scales: Tensor | None  # [outputs / 128, groups and padding], if they are the same within each block
    bias: Tensor | None

    @classmethod
    def supports(cls, shape: MatrixShape, kernels: Kernels) -> bool:
        if not (shape.encoding and kernels.multiplies_fp8(shape) and kernels.device.fp8):
            return False
        return shape.encoding.group in (32, 64, 128, shape.inputs)

    @classmethod
    def contests(cls, shape: MatrixShape, kernels: Kernels) -> list[Contest]:
        assert shape.encoding
        by_row = shape.encoding.group == shape.inputs
        is_hopper = kernels.device.capability == HOPPER
        by_block = (
            shape.encoding.group == BLOCK
            and is_hopper
            and not (shape.outputs % BLOCK or shape.inputs % BLOCK)
        )
        library = [LIBRARY] if by_block or (by_row and not (shape.outputs % 16 or shape.inputs % 16)) else []
        return [
            Contest(
                Work.TOKENS,
                size,
                (first, *library, *[WIDE_TILE] * (by_row and is_hopper and size > 256), *others),
            )
            for size, (first, *others) in TILES.items()
        ]

    def __init__(self, kernels: Kernels, weight: QuantisedWeight, bias: Tensor | None) -> None:
        super().__init__()
        self.group = weight.group
        self._dtype = kernels.dtype
        self._choice = kernels.choice(self, MatrixShape.of(weight, bias))
        self._by_row = weight.group == weight.inputs
        scales = weight.scales.float()
        self.register_buffer("codes", weight.codes.contiguous())
        self.register_buffer("scales", scales.T.contiguous())
        self.register_buffer("block_scales", None if self._by_row else _by_block(scales))
        self.register_buffer("bias", None if bias is None else bias.to(self._dtype))

    def forward(self, x: Tensor | Fp8Rows) -> Tensor:
        if isinstance(x, Tensor):
            return self._multiply(to_fp8(x.reshape(-1, x.shape[-1]), self.group)).view(
                *x.shape[:-1], len(self.codes)
            )
        return self._multiply(x)

    def add_to(self, total: Tensor, x: Tensor | Fp8Rows) -> None:
        """Add this layer's output for x to `total`, which must be contiguous."""
        self._multiply(to_fp8(x, self.group) if isinstance(x, Tensor) else x, total)

    def _multiply(self, x: Fp8Rows, total: Tensor | None = None) -> Tensor:
        tile = self._choice.at(x.count)
        if tile == LIBRARY and x.count and (self._by_row or self.block_scales is not None):
            out = self._call_library(x)
            return out if total is None else total.add_(out)
        if tile == LIBRARY:  # it was timed with scales by block, and this checkpoint has finer ones
            tile = TILES[min(TILES, key=lambda size: abs(size - x.count))][0]
        outputs, inputs = self.codes.shape
        out = x.scales.new_empty(x.count, outputs, dtype=self._dtype) if total is None else total
        depth = 128 if self._by_row else self.group
        _multiply_fp8[(triton.cdiv(x.count, tile.rows) * triton.cdiv(outputs, tile.columns),)](
            x.codes, x.scales, self.codes.view(FP8), self.scales, self.bias, out,
            x.count, len(x.codes), outputs, inputs, not self._by_row, total is not None, inputs % depth > 0,
            tile.rows, tile.columns, depth, BAND, num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
        return out

    def _call_library(self, x: Fp8Rows) -> Tensor:
        if self.block_scales is None:
            scales = (x.scales.view(-1, 1), self.scales)
        else:
            scales = (x.scales.T, self.block_scales[:, : len(self.scales)].T)
        weight = self.codes.view(FP8).T
        out = torch._scaled_mm(x.codes, weight, *scales, out_dtype=self._dtype, use_fast_accum=self._by_row)
        return out[: x.count] if self.bias is None else out[: x.count].add_(self.bias)


def _by_block(scales: Tensor) -> Tensor | None:
    """Keep one row of scales [outputs, groups] for each block, in rows of whole 16 bytes, if no others differ."""
    firsts = scales[::BLOCK]
    if not torch.equal(firsts.repeat_interleave(BLOCK, 0)[: len(scales)], scales):
        return None
    return nn.functional.pad(firsts, (0, -scales.shape[1] % 4), value=1.0)
