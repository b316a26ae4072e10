"""Run a mixture of experts, one expert at a time."""

from itertools import pairwise

from torch import Tensor, nn

from ...experts import ExpertWeights, group_by_expert
from ..stage_kernels import Kernel, Kernels
from .matrices import Matrices


class Experts(nn.Module, Kernel):
    """Take the place of transformers' experts, with its own copy of them."""

    fits_graphs = False  # it reads each expert's number of tokens

    def __init__(self, kernels: Kernels, weights: ExpertWeights) -> None:
        super().__init__()
        self.opening = Matrices(weights.opening, weights.opening_bias, kernels.precision)
        self.closing = Matrices(weights.closing, weights.closing_bias, kernels.precision)
        self.activation = weights.activation

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Mix each token's experts into [tokens, width]. Their numbers and their weights are both [tokens, k]."""
        tokens, k = top_k_index.shape
        choices, starts = group_by_expert(top_k_index, self.opening.count)
        out = hidden_states.new_zeros(tokens * k, self.closing.outputs)
        for expert, (begin, end) in enumerate(pairwise(starts.tolist())):
            if begin < end:
                own = choices[begin:end]
                units = self.opening.multiply(hidden_states[own // k], expert)
                out[own] = self.closing.multiply((self.activation or _gate)(units), expert)
        return (out.view(tokens, k, -1) * top_k_weights[:, :, None]).sum(1).to(out.dtype)


def _gate(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=1)
    return nn.functional.silu(gate) * up
