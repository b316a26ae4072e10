"""Run a mixture of experts as two grouped matmuls."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from ....experts import ExpertWeights, group_by_expert
from ....operations import ExpertsShape
from ....quantised import Matrix
from ...plain.matrices import alike
from ...stage_kernels import Kernel, Kernels
from ..jit.matmul import GATE, STORE
from ..memory import scratch
from .matrices import PackedMatrices


class PackedExperts(nn.Module, Kernel):
    """Take the place of transformers' experts, with its own packed copy of them."""

    @classmethod
    def supports(cls, shape: ExpertsShape, kernels: Kernels) -> bool:
        return not any(map(kernels.multiplies_fp8, (shape.opening, shape.closing)))

    def __init__(self, kernels: Kernels, weights: ExpertWeights) -> None:
        super().__init__()
        numbers = kernels.numbers
        self.activation = weights.activation
        self.opening = _packed(weights.opening, weights.opening_bias, numbers, 1 if self.activation else 2)
        self.closing = _packed(weights.closing, weights.closing_bias, numbers, 1)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Mix each token's experts into [tokens, width]. Their numbers and their weights are both [tokens, k]."""
        choices, starts = group_by_expert(top_k_index, len(self.opening.packed))
        bounds = starts.tolist()
        tokens = choices.numpy() // top_k_index.shape[1]
        in_order = np.arange(len(choices))

        units = scratch("units", len(choices), self.opening.outputs)
        mode = STORE if self.activation else GATE
        self.opening.multiply_groups(hidden_states.contiguous().numpy(), tokens, bounds, units, mode)
        if self.activation:
            units = self.activation(torch.from_numpy(units)).contiguous().numpy()
        out = scratch("experts", len(choices), self.closing.outputs)
        self.closing.multiply_groups(units, in_order, bounds, out, STORE)

        places = choices.argsort().view_as(top_k_index)
        shares = top_k_weights.float()
        return nn.functional.embedding_bag(
            places, torch.from_numpy(out), mode="sum", per_sample_weights=shares
        )


def _packed(matrices: Sequence[Matrix], bias: Tensor | None, numbers: str, parts: int) -> PackedMatrices:
    """Pack one matrix of each expert. With two `parts`, each is a gate above the matrix that it gates."""
    first = matrices[0]
    size = len(first) // parts
    halves = [slice(start, start + size) for start in range(0, len(first), size)]
    packed = PackedMatrices(len(matrices), first[:size], numbers, parts)
    for index, matrix in enumerate(alike(matrices)):
        packed.put(index, [(matrix[half], None if bias is None else bias[index, half]) for half in halves])
    return packed
