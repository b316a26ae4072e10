"""Run a packed batch's attention, and whole BERT layers, on the CPU's kernels. Imports Numba."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..families.bert import BertParts
from ..kernels.cpu.compiling import load_kernel
from ..kernels.cpu.jit.text_attention import work_floats
from ..kernels.cpu.kernel_cache import Variant
from ..kernels.cpu.memory import scratch
from ..kernels.stage_kernels import Kernels
from ..linears import stacked, weights_of
from .packing import WHOLE_TEXT, Packing, Window


def numba_attention(
    query: Tensor, key: Tensor, value: Tensor, packing: Packing, window: Window, scale: float
) -> Tensor:
    """Attend within each text, in float32. This is an `Attention`."""
    qkv = torch.cat([query, key, value], 1).flatten(1).float().numpy()
    mixed = np.empty((len(qkv), query[0].numel()), np.float32)
    _attend(qkv, mixed, packing, (query.shape[1], key.shape[1], *window), scale)
    return torch.from_numpy(mixed).view(query.shape).to(query.dtype)


def _attend(qkv: np.ndarray, out: np.ndarray, packing: Packing, shape: tuple[int, ...], scale: float) -> None:
    """Call the kernel of jit/text_attention.py, which describes these arguments."""
    work = scratch(
        "attention", torch.get_num_threads(), work_floats(packing.longest, out.shape[1] // shape[0])
    )
    attend = load_kernel(Variant("text_attention", "float32"))
    attend(qkv, packing.starts.numpy(), out, shape, scale, work, np.zeros(1, np.int64))


class FusedBertLayer(nn.Module):
    """Own a BERT layer's weights. Its four matmuls also add the biases and the residuals, and apply the GELU."""

    def __init__(self, kernels: Kernels, parts: BertParts) -> None:
        super().__init__()
        # Finish only each text's first token, and leave NaN for the others, so that reading one cannot go unnoticed.
        self.firsts_only = False
        heads = parts.query.out_features // parts.attention.attention_head_size
        self._shape = (heads, heads, *WHOLE_TEXT)
        self._scale: float = parts.attention.scaling
        matrices = [stacked([parts.query, parts.key, parts.value])]
        matrices += map(weights_of, (parts.output, parts.up, parts.down))
        self._linears = [kernels.linear(weight, bias) for weight, bias in matrices]
        self._norms = [
            (norm.normalized_shape, norm.weight.float(), norm.bias.float(), norm.eps)
            for norm in (parts.attention_norm, parts.mlp_norm)
        ]

    def forward(self, hidden: Tensor, *_: Any, packing: Packing, **__: Any) -> Tensor:
        """Compute the layer for hidden [1, tokens, width], which it may overwrite."""
        qkv, output, up, down = self._linears
        x = hidden[0].float()
        heads = qkv.into(x.numpy(), scratch("wide", len(x), qkv.out_features))
        firsts = packing.starts[:-1]
        if self.firsts_only:
            x = x[firsts]
        mixed = scratch("mixed", len(x), output.in_features)
        _attend(heads, mixed, packing, self._shape, self._scale)
        output.into(mixed, x.numpy(), add=True)
        x = torch.layer_norm(x, *self._norms[0])
        units = up.into(x.numpy(), scratch("wide", len(x), up.out_features), gelu=True)
        down.into(units, x.numpy(), add=True)
        x = torch.layer_norm(x, *self._norms[1]).to(hidden.dtype)
        if self.firsts_only:
            hidden.fill_(torch.nan)[0, firsts] = x
            return hidden
        return x[None]
