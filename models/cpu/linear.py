"""Linear layers whose weights are packed once, at load, into the order that the tile reads.

The outputs are cut into panels of four strips. A strip is 16 outputs, stored as one vector for each step along
the inputs. A step is four bytes of an output's weights: one float32, two bfloat16 or four int8.
"""

from math import ceil

import numpy as np
import torch
from torch import Tensor, nn

from ..loading.mapping import blocks
from ..loading.quantise import to_int8
from .compiling import load_kernel
from .jit.formats import GROUP, GROUP_BYTES, KINDS
from .jit.matmul import ADD, BLOCK_ROWS, GATE, STORE
from .jit.simd import LANES, LINE
from .jit.tile import STRIPS, TILE_COLUMNS
from .kernel_cache import Variant
from .memory import aligned, scratch

_NO_NORM = np.empty(0, np.float32)


class PackedLinear(nn.Module):
    """`nn.Linear` on its own packed copy of the weights, as `weights` says: float32, bfloat16 or int8.

    With a `gate` it computes silu(gate(x)) * linear(x). `offset` is subtracted from every row of the weight.
    """

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        weights: str,
        gate: nn.Linear | None = None,
        offset: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self._variant = Variant("matmul", weights)
        self._mode = STORE if gate is None else GATE
        self._left_floats = _left_floats(self.in_features, weights)
        # A gate takes the first half of each panel, so that one tile holds both factors.
        parts = [(weight, bias)] if gate is None else [(gate.weight, gate.bias), (weight, bias)]
        panels = ceil(self.out_features * len(parts) / TILE_COLUMNS)
        self.packed = aligned([panels, STRIPS, _steps(self.in_features, weights), LANES], KINDS[weights])
        affine = torch.zeros(2, panels, TILE_COLUMNS)  # each output's scale and bias
        strips = torch.from_numpy(self.packed.view(np.int32)).chunk(len(parts), dim=1)
        for part, own_strips, own_affine in zip(parts, strips, affine.chunk(len(parts), dim=2), strict=True):
            _pack(*part, weights, offset, own_strips, own_affine)
        self._affine = affine.flatten(1).numpy()

    def into(
        self,
        x: np.ndarray,
        out: np.ndarray,
        add: bool = False,
        norm: np.ndarray = _NO_NORM,
        epsilon: float = 0.0,
        gated: bool = True,
    ) -> np.ndarray:
        """Write or add the product of x [rows, inputs] to out [rows, outputs]. `norm` is an RMS norm's weight.

        Unless `gated`, a gate's two factors are left apart: `out` then has whole panels, each half the gate's.
        """
        threads = torch.get_num_threads()
        left = scratch("left", len(x), self._left_floats)
        sums = scratch("sums", threads, BLOCK_ROWS * TILE_COLUMNS)
        tickets = np.zeros((threads, LINE // 8), np.int64)  # counters, a cache line apart
        mode = ADD if add else self._mode if gated else STORE
        multiply = load_kernel(self._variant)
        multiply(x, norm, epsilon, self.packed, self._affine, out, mode, left, sums, tickets)
        return out

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, self.in_features).contiguous().numpy()
        out = self.into(rows, self._output(len(rows)))
        return torch.from_numpy(out).view(*x.shape[:-1], self.out_features)

    def _output(self, rows: int) -> np.ndarray:
        return np.empty((rows, self.out_features), np.float32)


class PackedHead(PackedLinear):
    """The output head. Logits are too large to allocate afresh, so each call overwrites the last one's."""

    def __init__(self, weight: Tensor, bias: Tensor | None, weights: str) -> None:
        # Pythia's logits lie near 1,000. Summing what they all share apart keeps its rounding out of a softmax.
        sample = weight[:: len(weight) // 1000 + 1].float()
        mean = sample.mean(0)
        shared = mean if mean.norm() > (sample - mean).norm(dim=1).mean() else None
        super().__init__(weight, bias, weights, offset=shared)
        self.shared = shared

    def forward(self, x: Tensor) -> Tensor:
        logits = super().forward(x)
        if self.shared is not None:
            logits += (x @ self.shared)[..., None]
        return logits

    def _output(self, rows: int) -> np.ndarray:
        return scratch("logits", rows, self.out_features)


def _steps(inputs: int, weights: str) -> int:
    """The length of a strip. int8 is multiplied in whole groups."""
    return {"float32": inputs, "bfloat16": ceil(inputs / 2), "int8": ceil(inputs / GROUP) * GROUP // 4}[
        weights
    ]


def _left_floats(inputs: int, weights: str) -> int:
    """The room for one row of x, once the kernel has put it in the weights' format."""
    group_bytes = {"float32": GROUP * 4, "bfloat16": GROUP * 2, "int8": GROUP_BYTES}[weights]
    lines = ceil(inputs / GROUP) * group_bytes // LINE
    # One more, since rows a power of two apart would compete for the same sets of the cache.
    return (lines + 1) * LANES


def _pack(
    weight: Tensor, bias: Tensor | None, weights: str, offset: Tensor | None, strips: Tensor, affine: Tensor
) -> None:
    """Fill strips [panels, strips, steps, lanes] and affine [2, panels, outputs] from weight [outputs, inputs].

    Each needless copy of a block would cost more in page faults than packing it does.
    """
    _, panels, width = affine.shape
    steps = strips.shape[2]
    scales = torch.ones(panels * width)
    for start, block in blocks(weight, width):
        if offset is not None:
            block = block.float() - offset
        rows = ceil(len(block) / width) * width
        if weights == "int8":
            block, block_scales = to_int8(block)
            scales[start : start + len(block)] = block_scales
            words = (_padded(block, rows, steps * 4).view(torch.uint8) ^ 128).contiguous().view(torch.int32)
        elif weights == "bfloat16":
            words = _padded(block.bfloat16(), rows, steps * 2).contiguous().view(torch.int32)
        else:
            words = _padded(block, rows, steps)  # the copy below widens it
        target = strips[start // width : (start + rows) // width]
        if weights == "float32":
            target = target.view(torch.float32)
        target.copy_(words.unflatten(0, (len(target), -1, LANES)).transpose(2, 3))
    affine[0] = scales.view(panels, width)
    if bias is not None:
        affine[1] = _padded(bias[None], 1, panels * width).view(panels, width)


def _padded(matrix: Tensor, rows: int, columns: int) -> Tensor:
    if matrix.shape == (rows, columns):
        return matrix
    return nn.functional.pad(matrix, (0, columns - matrix.shape[1], 0, rows - len(matrix)))
