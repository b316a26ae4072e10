"""The CPU kernels, as a stage asks for them. Activations are float32, whatever the weights are."""

from typing import Any

import numba
import torch
from torch import Tensor, nn

from .attention import PagedAttention
from .layer import FusedLayer
from .linear import PackedHead, PackedLinear
from .memory import keep_freed_memory


def use_threads(count: int) -> None:
    numba.set_num_threads(min(count, numba.config.NUMBA_NUM_THREADS))  # pyright: ignore
    torch.set_num_threads(numba.get_num_threads())


class CpuKernels:
    device, dtype = torch.device("cpu"), torch.float32

    def __init__(self, dtype: str, quantize: str | None) -> None:
        self._weights = quantize or dtype

    def attention(
        self, heads: int, kv_heads: int, size: int, scale: float, window: int | None, softcap: float | None
    ) -> PagedAttention:
        return PagedAttention(
            heads, kv_heads, size, scale, window, softcap, narrow=self._weights != "float32"
        )

    def fused_layer(self, layer: Any, attention: Any, last: bool) -> nn.Module:
        return FusedLayer(layer, attention, self._weights, last)

    def linear(self, weight: Tensor, bias: Tensor | None, head: bool) -> nn.Module:
        return (PackedHead if head else PackedLinear)(weight, bias, self._weights)

    def loaded(self) -> None:
        keep_freed_memory()
