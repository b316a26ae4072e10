"""The CPU kernels, as a stage asks for them. Activations are float32, whatever the weights are."""

import os
from collections.abc import Callable
from typing import Any

import numba
import psutil
import torch
from torch import Tensor, nn

from ..errors import WorkerLacks
from ..kernels import Forward, Heads
from ..loading.mapping import copied
from ..splitting.tensor import Share
from ..step import Step
from .attention import PagedAttention
from .layer import FusedLayer
from .linear import PackedHead, PackedLinear
from .memory import free_memory, keep_freed_memory

KV_MEMORY_SHARE = 0.3  # of the free memory, for all of a machine's ranks together


def use_threads(count: int | None, ranks: int) -> None:
    """Give Numba and torch `count` threads, or else this rank's even share of the physical cores."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = min(allowed, max(psutil.cpu_count(logical=False) or allowed, 2))
    wanted = count or max(cores // ranks, 1)
    numba.set_num_threads(min(wanted, numba.config.NUMBA_NUM_THREADS))  # pyright: ignore
    torch.set_num_threads(numba.get_num_threads())


class CpuKernels:
    """One stage's `Kernels` on a CPU. Owns the KV cache of every attention that it has made."""

    device = torch.device("cpu")
    dtype = torch.float32
    logit_bytes = 32 << 20

    def __init__(self, sharers: int, dtype: str, quantize: str | None) -> None:
        if dtype == "float16":
            raise WorkerLacks("--dtype float16 needs a GPU. On a CPU, use bfloat16")
        self._sharers = sharers
        self._weights = quantize or dtype
        self._attentions: list[PagedAttention] = []

    def attention(self, heads: Heads) -> PagedAttention:
        self._attentions.append(PagedAttention(heads, narrow=self._weights != "float32"))
        return self._attentions[-1]

    def fused_layer(self, layer: Any, attention: Any, last: bool, share: Share) -> nn.Module:
        return FusedLayer(layer, attention, self._weights, last, share)

    def linear(self, weight: Tensor, bias: Tensor | None, head: bool) -> nn.Module:
        kind = PackedHead if head else PackedLinear
        return kind(weight, bias, self._weights)

    def adopt(self, model: Any, layers: nn.ModuleList) -> None:
        for module in model.modules():
            if type(module) is nn.Embedding:
                # A plain table is as exact in its stored type, which may be half the size.
                module.weight.data = copied(module.weight.data)
                module.register_forward_hook(lambda _module, _ids, rows: rows.float())
            else:
                for parameter in module.parameters(recurse=False):
                    parameter.data = parameter.data.to(self.dtype, copy=True)
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.clone())
        keep_freed_memory()

    def rehearse(self, largest_step: Callable[[], None]) -> None:
        """The cache takes only a share of the memory, which leaves plenty for a step."""

    def room(self) -> int:
        return int(free_memory() * KV_MEMORY_SHARE / self._sharers)

    def allocate(self, pages: int) -> None:
        for attention in self._attentions:
            attention.allocate(pages)

    def vacate(self) -> None:
        self.allocate(1)

    def run(self, forward: Forward, step: Step, hidden: Tensor | None, drawn: Tensor | None) -> Tensor:
        return forward(step, hidden)
