"""The Llama-shaped decoder layer, with its norms, rotary and activation fused."""

from typing import Any

import torch
from torch import Tensor, nn

from ..families.llama import stacked
from ..splitting.tensor import Share
from .attention import PagedAttention
from .linear import Linear
from .pointwise import gate, rms_norm
from .step import DeviceStep


class FusedLayer(nn.Module):
    first_norm: Tensor
    second_norm: Tensor
    head_norms: Tensor | None

    def __init__(
        self, layer: Any, attention: PagedAttention, dtype: torch.dtype, quantize: bool, share: Share
    ) -> None:
        super().__init__()
        source, mlp = layer.self_attn, layer.mlp
        self.attention, self.epsilon = attention, float(layer.input_layernorm.variance_epsilon)
        self.share = share
        self.qkv = Linear(*stacked(source.q_proj, source.k_proj, source.v_proj), dtype, quantize)
        self.output = Linear(source.o_proj.weight, source.o_proj.bias, dtype, quantize)
        self.gate_up = Linear(*stacked(mlp.gate_proj, mlp.up_proj), dtype, quantize)
        self.down = Linear(mlp.down_proj.weight, mlp.down_proj.bias, dtype, quantize)
        self.register_buffer("first_norm", layer.input_layernorm.weight.data)
        self.register_buffer("second_norm", layer.post_attention_layernorm.weight.data)
        normed = hasattr(source, "q_norm")
        self.register_buffer(
            "head_norms", torch.stack([source.q_norm.weight, source.k_norm.weight]) if normed else None
        )

    def forward(
        self, hidden: Tensor, *, position_embeddings: tuple[Tensor, Tensor], step: DeviceStep, **_: Any
    ) -> Tensor:
        """Update hidden [1, tokens, width] in place."""
        x, (cos, sin), epsilon = hidden[0], position_embeddings, self.epsilon
        rotary = (cos.contiguous(), sin.contiguous(), self.head_norms, epsilon)
        self._add(
            self.output, x, self.attention(self.qkv(rms_norm(x, self.first_norm, epsilon)), step, rotary)
        )
        self._add(self.down, x, gate(self.gate_up(rms_norm(x, self.second_norm, epsilon))))
        return hidden

    def _add(self, linear: Linear, x: Tensor, inputs: Tensor) -> None:
        """Of a stage's ranks, only the first carries what x held."""
        linear.add_to(x.zero_() if self.share.index else x, inputs)
        self.share.add_up(x)
