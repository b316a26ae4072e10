"""Multiply 16-bit activations by a quantised matrix: widened as it is read, or in a large step once, for cuBLAS."""

from torch import Tensor, nn

from ....operations import MatrixShape
from ....quantised import Matrix
from ...choosing.candidates import Contest, Work
from ...stage_kernels import Kernel, Kernels
from .matrices import Tile, TiledMatrices

LIBRARY = "widened once, for cuBLAS"
WIDENED_BYTES = 128 << 20  # at a time
LIBRARY_TILE = 256  # outputs. A block of whole ones keeps cuBLAS's pointers aligned

# By tokens. Our kernel widens a weight again for each tile of rows, so many tokens are better off with cuBLAS.
CANDIDATES = {
    16: (Tile(16, 32, 2, 4, 256), Tile(16, 64, 4, 4, 256)),
    64: (Tile(64, 64, 4, 4), Tile(16, 64, 4, 4, 256)),
    256: (Tile(64, 64, 4, 4), LIBRARY, Tile(128, 128, 8, 3)),
    1024: (LIBRARY, Tile(128, 128, 8, 3)),
}


class QuantisedLinear(nn.Module, Kernel):
    """Own a matrix that the checkpoint or `--quantize int8` has quantised. It stays packed between steps."""

    @classmethod
    def supports(cls, shape: MatrixShape, kernels: Kernels) -> bool:
        return bool(shape.encoding or kernels.numbers == "int8") and not kernels.multiplies_fp8(shape)

    @classmethod
    def contests(cls, shape: MatrixShape, kernels: Kernels) -> list[Contest]:
        return [Contest(Work.TOKENS, size, candidates) for size, candidates in CANDIDATES.items()]

    def __init__(self, kernels: Kernels, weight: Matrix, bias: Tensor | None) -> None:
        super().__init__()
        self.matrix = TiledMatrices(kernels, [weight], bias)
        self._choice = kernels.choice(self, MatrixShape.of(weight, bias))

    def forward(self, x: Tensor) -> Tensor:
        return self._multiply(x.reshape(-1, x.shape[-1])).view(*x.shape[:-1], self.matrix.outputs)

    def add_to(self, total: Tensor, x: Tensor) -> None:
        """Add this layer's output for x to `total`, which must be contiguous."""
        self._multiply(x, total)

    def _multiply(self, x: Tensor, total: Tensor | None = None) -> Tensor:
        matrix, candidate = self.matrix, self._choice.at(len(x))
        if candidate != LIBRARY:
            return matrix.multiply(x, candidate, total)
        x = matrix.in_order(x)
        out = x.new_empty(len(x), matrix.outputs) if total is None else total
        size = max(WIDENED_BYTES // (matrix.inputs * x.itemsize * LIBRARY_TILE), 1) * LIBRARY_TILE
        room = x.new_empty(min(size, matrix.outputs), matrix.inputs)
        for first in range(0, matrix.outputs, size):
            block = matrix.widen(first, room[: matrix.outputs - first])
            out[:, first : first + size].addmm_(x, block.T, beta=int(total is not None))
        return out if matrix.bias is None else out.add_(matrix.bias)
