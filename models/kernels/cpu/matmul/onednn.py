"""Run linear layers on oneDNN, for processors with AMX, which is several times as fast as any tile of vectors."""

import numpy as np
import torch
from torch import Tensor, nn

from ....hardware import processor
from ....operations import MatrixShape
from ...stage_kernels import Kernels
from ..jit.tile import TILE_COLUMNS
from .linear import CpuLinear
from .matrices import NO_NORM, Norm

# In every call. For each new size oneDNN would compile a kernel, which may add up a row's terms in another order.
BLOCK_ROWS = 128


class OneDnnLinear(CpuLinear):
    """Own a copy of the weights in oneDNN's own layout."""

    @classmethod
    def supports(cls, shape: MatrixShape, kernels: Kernels) -> bool:
        if shape.encoding or kernels.numbers != "bfloat16" or not processor.has_amx():
            return False
        return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()

    def __init__(
        self, kernels: Kernels, weight: Tensor, bias: Tensor | None, gate: nn.Linear | None = None
    ) -> None:
        super().__init__(weight)
        self._dtype = dtype = kernels.stored_dtype
        self._own = _Product(weight, bias, dtype)
        self._gate = None if gate is None else _Product(gate.weight, gate.bias, dtype)

    def into(
        self,
        x: np.ndarray,
        out: np.ndarray,
        add: bool = False,
        norm: Norm = NO_NORM,
        gated: bool = True,
        gelu: bool = False,
    ) -> np.ndarray:
        rows, target = torch.from_numpy(x), torch.from_numpy(out)
        if len(norm.weight):
            rows = torch.rms_norm(rows, [self.in_features], torch.from_numpy(norm.weight), norm.epsilon)
        for start in range(0, len(x), BLOCK_ROWS):
            block = rows[start : start + BLOCK_ROWS].to(self._dtype)
            own = target[start : start + BLOCK_ROWS]
            if self._gate and not gated:
                _interleave(self._gate(block), self._own(block), own)
            elif self._gate:
                torch.mul(self._gate(block, "swish"), self._own(block), out=own)
            elif gelu:
                own.copy_(nn.functional.gelu(self._own(block).float()))
            elif add:
                own += self._own(block)
            else:
                own.copy_(self._own(block))
        return out


class _Product:
    """Hold one matrix and its bias."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        weight = weight.detach().to(dtype).contiguous()
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight, BLOCK_ROWS)
        self._bias = None if bias is None else bias.detach().to(dtype, copy=True)

    def __call__(self, x: Tensor, activation: str = "none") -> Tensor:
        padded = nn.functional.pad(x, (0, 0, 0, BLOCK_ROWS - len(x)))
        out = torch.ops.mkldnn._linear_pointwise(padded, self._weight, self._bias, activation, [], "")
        return out[: len(x)]


def _interleave(gate: Tensor, up: Tensor, out: Tensor) -> None:
    """Lay out a gate's two factors as our own packing would: in panels, whose first half is the gate's."""
    half = TILE_COLUMNS // 2
    count = -(-gate.shape[1] // half)
    panels = out[:, : count * TILE_COLUMNS].unflatten(1, (count, 2, half))
    for place, factor in enumerate((gate, up)):
        panels[:, :, place] = nn.functional.pad(factor, (0, -factor.shape[1] % half)).view(len(out), -1, half)
