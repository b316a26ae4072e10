"""Say what a fused block needs of a CPU's linear layer, and give such a layer on packed weights."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from ....operations import MatrixShape
from ....quantised import Matrix
from ...choosing.candidates import Contest, Work
from ...stage_kernels import Kernel, Kernels
from ..jit.matmul import ADD, GATE, GELU, STORE
from .matrices import NO_NORM, USUAL_BLOCKING, Norm, PackedMatrices, blockings

TIMED_TOKENS = 256  # a full step
FEW_TOKENS = 64  # wait for memory whatever the blocking, which a contest on one matrix would not feel


class CpuLinear(nn.Module, Kernel):
    """Compute `nn.Linear` on its own copy of the weights. Given a gate, it computes silu(gate(x)) * linear(x)."""

    weight = None  # T5 looks whether this is a tensor

    def __init__(self, weight: Matrix) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape

    def into(
        self,
        x: np.ndarray,
        out: np.ndarray,
        add: bool = False,
        norm: Norm = NO_NORM,
        gated: bool = True,
        gelu: bool = False,
    ) -> np.ndarray:
        """Write or add the product of x [rows, inputs] to out [rows, outputs], or with `gelu` write its GELU.

        Unless `gated`, a gate's two factors are left apart: `out` then has whole panels, each half the gate's.
        """
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, self.in_features).float().contiguous().numpy()
        out = self.into(rows, np.empty((len(rows), self.out_features), np.float32))
        return torch.from_numpy(out).view(*x.shape[:-1], self.out_features).to(x.dtype)


class PackedLinear(CpuLinear):
    """Own a copy of the weights that is packed for our tile, in the stage's format."""

    @classmethod
    def supports(cls, shape: MatrixShape, kernels: Kernels) -> bool:
        return not kernels.multiplies_fp8(shape)

    @classmethod
    def contests(cls, shape: MatrixShape, kernels: Kernels) -> list[Contest]:
        candidates = () if shape.encoding else blockings(shape.inputs, kernels.numbers)
        return [Contest(Work.TOKENS, TIMED_TOKENS, candidates)] if len(candidates) > 1 else []

    def __init__(
        self, kernels: Kernels, weight: Matrix, bias: Tensor | None, gate: nn.Linear | None = None
    ) -> None:
        super().__init__(weight)
        self._mode = STORE if gate is None else GATE
        parts = [(weight, bias)] if gate is None else [(gate.weight, gate.bias), (weight, bias)]
        self._matrix = PackedMatrices(1, weight, kernels.numbers, len(parts))
        self._matrix.put(0, parts)
        shape = replace(MatrixShape.of(weight, bias), outputs=len(weight) * len(parts))
        self._choice = kernels.choice(self, shape) if self.contests(shape, kernels) else None

    def into(
        self,
        x: np.ndarray,
        out: np.ndarray,
        add: bool = False,
        norm: Norm = NO_NORM,
        gated: bool = True,
        gelu: bool = False,
    ) -> np.ndarray:
        mode = ADD if add else GELU if gelu else self._mode if gated else STORE
        blocking = self._choice.at(TIMED_TOKENS) if self._choice and len(x) > FEW_TOKENS else USUAL_BLOCKING
        return self._matrix.multiply(x, out, mode, norm, blocking)
