"""Run the blocks of a decoder layer, on transformers' own modules."""

from typing import Any

import torch
from torch import Tensor, nn

from ...operations import Operation
from ..blocks import BlockSource
from ..stage_kernels import Kernel, Kernels


class Norm(nn.Module, Kernel):
    """Hold one of transformers' RMS norms, and run it."""

    def __init__(self, kernels: Kernels, source: BlockSource) -> None:
        super().__init__()
        self.inner = source.norm

    def forward(self, x: Tensor) -> Tensor:
        return self.inner(x)


class MlpBlock(nn.Module, Kernel):
    """Hold a norm and one of transformers' MLPs. Activations are [1, tokens, width]."""

    def __init__(self, kernels: Kernels, source: BlockSource) -> None:
        super().__init__()
        self.norm = kernels.make(Operation.NORM, source.shape, source)
        self.mlp = source.module  # under its own name, by which adapters find its linear layers

    def forward(self, hidden: Tensor, **_: Any) -> Tensor:
        return hidden + self.mlp(self.norm(hidden))


class MixtureBlock(MlpBlock):
    """Hold a norm and one of transformers' mixtures, whose experts have a back end of their own.

    It updates the activations in place. In the model's last layer it may finish only the wanted tokens.
    """

    def __init__(self, kernels: Kernels, source: BlockSource) -> None:
        super().__init__(kernels, source)
        self._only_routes = dict(self.mlp.named_children()).keys() == {"gate", "experts"}
        # An adapter may hook a shared expert's linear layers, and its update is for every token of the step.
        self._skips_unwanted = source.last and self._only_routes

    def forward(self, hidden: Tensor, **options: Any) -> Tensor:
        x, wanted = hidden[0], options["step"].wanted
        if not (self._skips_unwanted and len(wanted) < len(x)):
            self._add_mixture(x)
        elif len(wanted):
            wanted = torch.as_tensor(wanted, device=x.device)
            x[wanted] = self._add_mixture(x[wanted])
        return hidden

    def _add_mixture(self, x: Tensor) -> Tensor:
        normed, experts = self.norm(x), self.mlp.experts
        if not (self._only_routes and hasattr(experts, "add_to")):
            return x.add_(self.mlp(normed[None])[0])
        _, shares, chosen = self.mlp.gate(normed)
        experts.add_to(x, normed, chosen, shares)
        return x


class AttentionBlock(nn.Module, Kernel):
    """Hold a norm, one of transformers' attention modules, and the attention kernel that this will call."""

    def __init__(self, kernels: Kernels, source: BlockSource) -> None:
        super().__init__()
        assert source.shape.heads
        self.norm = kernels.make(Operation.NORM, source.shape, source)
        self.self_attn = source.module
        self.attention = kernels.attention(source.shape.heads)

    def forward(self, hidden: Tensor, **options: Any) -> Tensor:
        return hidden + self.self_attn(self.norm(hidden), **options)[0]
