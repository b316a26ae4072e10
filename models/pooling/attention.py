"""Attend within each text of a packed batch, with torch's own kernels. Each function is an `Attention`."""

from inspect import signature

import torch
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn

from .packing import CAUSAL, WHOLE_TEXT, Packing, Window

# Later releases of torch refuse fewer keys than queries unless they are told. The kernel itself always takes them.
_GROUPED = {"enable_gqa": True} if "enable_gqa" in signature(varlen_attn).parameters else {}


def flash_attention(
    query: Tensor, key: Tensor, value: Tensor, packing: Packing, window: Window, scale: float
) -> Tensor:
    """Attend with no padding, in 16 bits, on a GPU from the A100 on."""
    bounds = (packing.starts, packing.starts, packing.longest, packing.longest)
    parts = map(_with_whole_heads, (query, key, value))
    return varlen_attn(*parts, *bounds, scale=scale, window_size=window, **_GROUPED)  # pyright: ignore


def efficient_attention(
    query: Tensor, key: Tensor, value: Tensor, packing: Packing, window: Window, scale: float
) -> Tensor:
    """Attend with no padding on any GPU, also in float32, by the kernel that torch's nested tensors use."""
    if window not in (WHOLE_TEXT, CAUSAL):
        return padded_attention(query, key, value, packing, window, scale)
    if (group := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    bounds = (packing.starts, packing.starts, packing.longest, packing.longest)
    parts = (_with_whole_heads(part)[None] for part in (query, key, value))
    mixed, *_ = torch.ops.aten._efficient_attention_forward(
        *parts, None, *bounds, 0.0, int(window == CAUSAL), scale=scale
    )
    return mixed[0]


def padded_attention(
    query: Tensor, key: Tensor, value: Tensor, packing: Packing, window: Window, scale: float
) -> Tensor:
    """Attend on any device, by putting the padding back for as long as that takes."""
    queries, keys, values = (packing.unpack(part).transpose(1, 2) for part in (query, key, value))
    mask = _padded_mask(packing, window)
    mixed = nn.functional.scaled_dot_product_attention(
        queries,
        keys,
        values,
        mask,
        is_causal=mask is None,
        scale=scale,
        enable_gqa=key.shape[1] != query.shape[1],
    )
    return packing.pack(mixed.transpose(1, 2))


def _padded_mask(packing: Packing, window: Window) -> Tensor | None:
    """Say which keys each query sees, as [texts, 1, queries or 1, keys]. Causal attention never reaches the padding."""
    if window == CAUSAL:
        return None
    mask = packing.real[:, None, None]
    if window == WHOLE_TEXT:
        return mask
    return mask & mask.new_ones(packing.longest, packing.longest).triu_(-window.before).tril_(window.after)


def _with_whole_heads(part: Tensor) -> Tensor:
    """Copy [tokens, heads, size] only if a head's numbers are not adjacent. The kernels follow the other strides."""
    return part if part.stride(2) == 1 else part.contiguous()
