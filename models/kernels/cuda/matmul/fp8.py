"""Multiply FP8 activations by FP8 weights on the tensor cores, with scales by row or by group of inputs."""

import torch
from torch import Tensor, nn

from ....operations import MatrixShape
from ....precision import HOPPER
from ....quantised import FP8, QuantisedWeight
from ...choosing.candidates import Contest, Work
from ...stage_kernels import Kernel, Kernels
from ..rounding import Fp8Rows, to_fp8
from .matrices import WIDE_TILE, Tile, TiledMatrices, can_multiply

LIBRARY = "torch._scaled_mm"
BLOCK = 128  # the rows and the inputs that share a scale, where cuBLAS takes scales by block

# By tokens. Few are bound by reading the weights, and want many narrow programs. Many are bound by arithmetic.
TILES = {
    16: (Tile(16, 32, 4, 4), Tile(16, 64, 4, 4)),
    64: (Tile(64, 32, 4, 4), Tile(64, 64, 4, 4)),
    256: (Tile(64, 64, 4, 4), Tile(128, 128, 8, 3)),
    1024: (Tile(128, 128, 8, 3), Tile(64, 128, 4, 3)),
    4096: (Tile(128, 128, 8, 3), Tile(64, 128, 4, 3)),
}


class Fp8Linear(nn.Module, Kernel):
    """Own an FP8 matrix. It takes activations as floats, or already rounded by the norm or the gate before it."""

    block_scales: Tensor | None  # [outputs / 128, groups and padding], if they are the same within each block

    @classmethod
    def supports(cls, shape: MatrixShape, kernels: Kernels) -> bool:
        return kernels.multiplies_fp8(shape) and can_multiply(shape, kernels)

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
        self.matrix = TiledMatrices(kernels, [weight], bias)
        self.group = self.matrix.group
        self._dtype = kernels.dtype
        self._choice = kernels.choice(self, MatrixShape.of(weight, bias))
        self._by_row = self.group == weight.inputs
        self.register_buffer("block_scales", None if self._by_row else _by_block(weight.scales.float()))

    def forward(self, x: Tensor | Fp8Rows) -> Tensor:
        if isinstance(x, Tensor):
            rows = to_fp8(x.reshape(-1, x.shape[-1]), self.group)
            return self._multiply(rows).view(*x.shape[:-1], self.matrix.outputs)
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
        return self.matrix.multiply(x, tile, total)

    def _call_library(self, x: Fp8Rows) -> Tensor:
        matrix = self.matrix
        assert matrix.scales is not None
        if self.block_scales is None:
            scales = (x.scales.view(-1, 1), matrix.scales)
        else:
            scales = (x.scales.T, self.block_scales[:, : len(matrix.scales)].T)
        weight = matrix.numbers.view(FP8).T
        out = torch._scaled_mm(x.codes, weight, *scales, out_dtype=self._dtype, use_fast_accum=self._by_row)
        return out[: x.count] if matrix.bias is None else out[: x.count].add_(matrix.bias)


def _by_block(scales: Tensor) -> Tensor | None:
    """Keep one row of scales [outputs, groups] for each block, in rows of whole 16 bytes, if no others differ."""
    firsts = scales[::BLOCK]
    if not torch.equal(firsts.repeat_interleave(BLOCK, 0)[: len(scales)], scales):
        return None
    return nn.functional.pad(firsts, (0, -scales.shape[1] % 4), value=1.0)
