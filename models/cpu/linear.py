"""Linear layers whose weights are packed once, at load, into the order that the tile reads."""

import numpy as np
import torch
from torch import Tensor, nn

from ..loading.mapping import blocks
from ..loading.quantise import to_int8
from .compiling import load_kernel
from .jit.formats import FLOAT, GROUP, GROUP_BYTES, KINDS, PAIR, QUAD
from .jit.matmul import ADD, BLOCK_ROWS, GATE, STORE
from .jit.simd import LANES, LINE
from .jit.tile import STRIPS, TILE_COLUMNS
from .kernel_cache import Variant
from .memory import aligned, scratch

_NO_NORM = np.empty(0, np.float32)


def _pad_rows(matrix: Tensor, multiple: int) -> Tensor:
    missing = -len(matrix) % multiple
    return torch.cat([matrix, matrix.new_zeros(missing, *matrix.shape[1:])]) if missing else matrix


def _interleave(gate: Tensor, up: Tensor) -> Tensor:
    """Give each panel half gate and half up columns, so that one tile holds both factors."""
    halves = [_pad_rows(part, TILE_COLUMNS // 2).unflatten(0, (-1, TILE_COLUMNS // 2)) for part in (gate, up)]
    return torch.cat(halves, dim=1).flatten(0, 1)


class PackedLinear(nn.Module):
    """`nn.Linear`, or with `gated` the pair silu(gate(x)) * up(x), whose weights come stacked."""

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        weights: str,
        gated: bool = False,
        less: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.in_features = weight.shape[1]
        self.out_features = len(weight) // 2 if gated else len(weight)
        self._variant = Variant("matmul", weights)
        self._mode = GATE if gated else STORE
        bias = torch.zeros(len(weight)) if bias is None else bias
        if gated:
            weight, bias = _interleave(*weight.chunk(2)), _interleave(*bias.chunk(2))
        bias = _pad_rows(bias, TILE_COLUMNS).float()
        affine, kind, groups = (
            torch.stack([torch.ones_like(bias), bias]),
            KINDS[weights],
            -(-self.in_features // GROUP),
        )
        steps = {FLOAT: self.in_features, PAIR: -(-self.in_features // 2), QUAD: groups * GROUP // 4}[kind]
        # Rows a power of two apart would compete for the same sets of the cache.
        self._left_floats = (
            groups * {FLOAT: GROUP, PAIR: GROUP // 2, QUAD: GROUP_BYTES // 4}[kind] // LANES * LANES + LANES
        )
        self.packed = aligned([len(bias) // TILE_COLUMNS, STRIPS, steps, LANES], kind)
        target = torch.from_numpy(self.packed.view(np.int32)).flatten(0, 1)
        for start, rows in blocks(weight, TILE_COLUMNS):
            block = _pad_rows(rows, TILE_COLUMNS).float()
            block = block if less is None else block - less
            if kind is QUAD:
                block, affine[0, start : start + len(block)] = to_int8(block)
                block = block.view(torch.uint8) ^ 128
            elif kind is PAIR:
                block = block.bfloat16()
            words = (
                nn.functional.pad(block, (0, steps * 4 // block.itemsize - block.shape[1]))
                .contiguous()
                .view(torch.int32)
            )
            target[start // LANES :][: len(block) // LANES] = words.unflatten(0, (-1, LANES)).transpose(1, 2)
        self._affine = affine.numpy()

    def into(
        self,
        x: np.ndarray,
        out: np.ndarray,
        add: bool = False,
        norm: np.ndarray = _NO_NORM,
        epsilon: float = 0.0,
    ) -> np.ndarray:
        """Write or add the product of x [rows, inputs] to out [rows, outputs]. `norm` is an RMS norm's weight."""
        left = scratch("left", len(x), self._left_floats)
        sums = scratch("sums", torch.get_num_threads(), BLOCK_ROWS * TILE_COLUMNS)
        mode, tickets = ADD if add else self._mode, np.zeros((len(sums), LINE // 8), np.int64)
        multiply = load_kernel(self._variant)
        multiply(x, norm, epsilon, self.packed, self._affine, out, mode, left, sums, tickets)
        return out

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, self.in_features).contiguous().numpy()
        return torch.from_numpy(self.into(rows, self._output(len(rows)))).view(
            *x.shape[:-1], self.out_features
        )

    def _output(self, rows: int) -> np.ndarray:
        return np.empty((rows, self.out_features), np.float32)


class PackedHead(PackedLinear):
    """The output head. Logits are too large to allocate afresh, so each call overwrites the last one's."""

    def __init__(self, weight: Tensor, bias: Tensor | None, weights: str) -> None:
        # Pythia's logits lie near 1,000. Summing what they all share apart keeps its rounding out of a softmax.
        sample = weight[:: len(weight) // 1000 + 1].float()
        mean = sample.mean(0)
        shared = mean if mean.norm() > (sample - mean).norm(dim=1).mean() else None
        super().__init__(weight, bias, weights, less=shared)
        self.shared = shared

    def forward(self, x: Tensor) -> Tensor:
        logits = super().forward(x)
        return logits if self.shared is None else logits.add_((x @ self.shared)[..., None])

    def _output(self, rows: int) -> np.ndarray:
        return scratch("logits", rows, self.out_features)
