"""What a stage needs of the hardware that it runs on."""

from typing import Any, Protocol

import torch
from torch import Tensor, nn


class Attention(Protocol):
    """One layer's KV cache, and attention over it."""

    @property
    def page_bytes(self) -> int: ...

    def allocate(self, pages: int) -> None: ...

    def __call__(self, qkv: Tensor, step: Any) -> Tensor:
        """From [tokens, (heads + 2 * kv_heads) * size] to [tokens, heads * size]."""
        ...


class Kernels(Protocol):
    device: torch.device
    dtype: torch.dtype  # of activations

    def attention(
        self, heads: int, kv_heads: int, size: int, scale: float, window: int | None, softcap: float | None
    ) -> Attention: ...

    def fused_layer(self, layer: Any, attention: Any, last: bool) -> nn.Module: ...

    def linear(self, weight: Tensor, bias: Tensor | None, head: bool) -> nn.Module: ...

    def loaded(self) -> None:
        """Give back the memory that loading took."""
