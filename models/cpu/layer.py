"""The Llama-shaped decoder layer as eight kernel calls on reused buffers."""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor, nn

from ..step import Step
from .attention import PagedAttention
from .matmul import PackedLinear
from .memory import scratch
from .simd import LANES, address, fma, load_first, parallel, serial, splat, store_first, sum_lanes

LLAMA_SHAPED = {"LlamaDecoderLayer", "MistralDecoderLayer", "Qwen2DecoderLayer", "Qwen3DecoderLayer"}


@serial
def _normalise(source: int, target: int, weight: np.ndarray, epsilon: float) -> None:
    size = len(weight)
    squares = splat(0)
    for d in range(0, size, LANES):
        value = load_first(source + d * 4, size - d, 0)
        squares = fma(value, value, squares)
    factor = splat(1 / np.sqrt(sum_lanes(squares) / size + epsilon))
    for d in range(0, size, LANES):
        value = load_first(source + d * 4, size - d, 0) * factor
        store_first(target + d * 4, value * load_first(address(weight) + d * 4, size - d, 0), size - d)


@parallel
def _rms_norm(x: np.ndarray, weight: np.ndarray, epsilon: float, out: np.ndarray) -> None:
    for row in prange(len(x)):
        _normalise(address(x[row]), address(out[row]), weight, epsilon)


@serial
def _rotate_head(head: int, cos: int, sin: int, half: int) -> None:
    for d in range(0, half, LANES):
        count, low, high = half - d, head + d * 4, head + (half + d) * 4
        a, b = load_first(low, count, 0), load_first(high, count, 0)
        c, s = load_first(cos + d * 4, count, 0), load_first(sin + d * 4, count, 0)
        store_first(low, a * c - b * s, count)
        store_first(high, b * c + a * s, count)


@parallel
def _rotate(
    qkv: np.ndarray, heads: int, cos: np.ndarray, sin: np.ndarray, norms: np.ndarray, epsilon: float
) -> None:
    """Rotate the first `heads` heads of each token in place, after their own RMS norms if there are any."""
    size = cos.shape[1]
    for token in prange(len(qkv)):
        for index in range(heads):
            head = address(qkv[token]) + index * size * 4
            if len(norms):
                _normalise(head, head, norms[index], epsilon)
            _rotate_head(head, address(cos[token]), address(sin[token]), size // 2)


def _stack(*linears: nn.Linear, gated: bool = False) -> PackedLinear:
    bias = None if linears[0].bias is None else torch.cat([linear.bias for linear in linears])
    return PackedLinear(torch.cat([linear.weight for linear in linears]), bias, gated)


def _weight(norm: Any) -> np.ndarray:
    return norm.weight.float().clone().numpy()


class FusedLayer(nn.Module):
    @staticmethod
    def can_replace(layer: Any) -> bool:
        kind = type(layer)
        known = kind.__name__ in LLAMA_SHAPED and kind.__module__.startswith("transformers.")
        return known and layer.self_attn.config.hidden_act == "silu"

    def __init__(self, layer: Any, attention: PagedAttention) -> None:
        super().__init__()
        source, mlp = layer.self_attn, layer.mlp
        self.attention = attention
        self.epsilon = float(layer.input_layernorm.variance_epsilon)
        self.attention_norm, self.mlp_norm = (
            _weight(layer.input_layernorm),
            _weight(layer.post_attention_layernorm),
        )
        self.qkv, self.output = _stack(source.q_proj, source.k_proj, source.v_proj), _stack(source.o_proj)
        self.gate_up, self.down = _stack(mlp.gate_proj, mlp.up_proj, gated=True), _stack(mlp.down_proj)
        self.head_norms = np.empty((0, attention.size), np.float32)  # [heads + kv_heads, size]
        if hasattr(source, "q_norm"):
            norms = [_weight(source.q_norm)] * attention.heads + [_weight(source.k_norm)] * attention.kv_heads
            self.head_norms = np.stack(norms)

    def forward(
        self, hidden: Tensor, *, position_embeddings: tuple[Tensor, Tensor], step: Step, **_: Any
    ) -> Tensor:
        """Update hidden [1, tokens, width] in place."""
        x = hidden.numpy()[0]
        cos, sin = (table.contiguous().numpy()[0] for table in position_embeddings)
        tokens, width = x.shape
        normed = scratch("normed", tokens, width)

        _rms_norm(x, self.attention_norm, self.epsilon, normed)
        qkv = self.qkv.into(normed, scratch("wide", tokens, self.qkv.out_features))
        _rotate(qkv, self.attention.heads + self.attention.kv_heads, cos, sin, self.head_norms, self.epsilon)
        mixed = self.attention(qkv, step, scratch("mixed", tokens, self.output.in_features))
        self.output.into(mixed, x, add=True)

        _rms_norm(x, self.mlp_norm, self.epsilon, normed)
        inner = self.gate_up.into(normed, scratch("wide", tokens, self.gate_up.out_features))
        self.down.into(inner, x, add=True)
        return hidden
