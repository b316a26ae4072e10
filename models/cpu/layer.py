"""The Llama-shaped decoder layer as five kernel calls on reused buffers."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..families.llama import stacked
from ..splitting.tensor import Share
from ..step import Step
from .attention import PagedAttention
from .linear import PackedLinear
from .memory import scratch


def _weight(norm: Any) -> np.ndarray:
    return norm.weight.float().clone().numpy()


class FusedLayer(nn.Module):
    def __init__(self, layer: Any, attention: PagedAttention, weights: str, last: bool, share: Share) -> None:
        super().__init__()
        source, mlp = layer.self_attn, layer.mlp
        self.attention, self.last, self.share = attention, last, share
        self.epsilon = float(layer.input_layernorm.variance_epsilon)
        self.norms = _weight(layer.input_layernorm), _weight(layer.post_attention_layernorm)
        self.linears = (
            PackedLinear(*stacked(source.q_proj, source.k_proj, source.v_proj), weights),
            PackedLinear(*stacked(source.o_proj), weights),
            PackedLinear(*stacked(mlp.gate_proj, mlp.up_proj), weights, gated=True),
            PackedLinear(*stacked(mlp.down_proj), weights),
        )
        self.head_norms = np.empty((0, attention.heads.size), np.float32)
        if hasattr(source, "q_norm"):
            self.head_norms = np.stack([_weight(source.q_norm), _weight(source.k_norm)])

    def forward(
        self, hidden: Tensor, *, position_embeddings: tuple[Tensor, Tensor], step: Step, **_: Any
    ) -> Tensor:
        """Update hidden [1, tokens, width] in place."""
        whole, (cos, sin), epsilon = hidden.numpy()[0], position_embeddings, self.epsilon
        qkv, output, gate_up, down = self.linears
        rotary = (cos.contiguous().numpy()[0], sin.contiguous().numpy()[0], self.head_norms, epsilon)
        heads = qkv.into(whole, scratch("wide", len(whole), qkv.out_features), False, self.norms[0], epsilon)
        x, mixed = (
            whole,
            self.attention.into(heads, step, scratch("mixed", len(whole), output.in_features), rotary),
        )
        if self.last:  # the other tokens were needed only for their keys and values
            x, mixed = x[step.wanted], mixed[step.wanted]
        self._add(output, mixed, x)
        wide = scratch("wide", len(x), gate_up.out_features)
        self._add(down, gate_up.into(x, wide, False, self.norms[1], epsilon), x)
        if self.last:
            whole[step.wanted] = x
        return hidden

    def _add(self, linear: PackedLinear, inputs: np.ndarray, x: np.ndarray) -> None:
        """Of a stage's ranks, only the first carries what x held."""
        linear.into(inputs, x, add=not self.share.index)
        if self.share.count > 1:
            self.share.add_up(torch.from_numpy(x))
