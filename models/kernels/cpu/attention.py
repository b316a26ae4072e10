"""Keep one layer's paged KV cache on a CPU, and attend over it."""

from math import ceil

import numpy as np
import torch
from torch import Tensor

from ...operations import Heads
from ...step import PAGE, Step
from ..stage_kernels import Kernel, Kernels
from .compiling import load_kernel
from .jit.attention import Rotary, work_floats
from .jit.formats import KINDS
from .jit.simd import LANES
from .kernel_cache import Variant
from .memory import aligned, scratch

_EMPTY = np.empty((0, 0), np.float32)
NO_ROTARY: Rotary = (_EMPTY, _EMPTY, _EMPTY, 0.0)
NO_WINDOW = 2**31


class PagedAttention(Kernel):
    """Hold one layer's KV cache, in bfloat16 unless the weights are float32. Until it is allocated, it is one page."""

    @classmethod
    def supports(cls, shape: Heads, kernels: Kernels) -> bool:
        return not kernels.precision.fp8_kv_cache

    def __init__(self, kernels: Kernels, heads: Heads) -> None:
        self.heads = heads
        self._narrow = kernels.numbers != "float32"
        self._variant = Variant("attention", "bfloat16" if self._narrow else "float32")
        # The scale, the soft cap, each query head's ALiBi slope, and then each one's sink.
        slopes = heads.slopes or [0] * heads.queries
        sinks = heads.sinks or [-np.inf] * heads.queries
        self._scoring = np.array([heads.scale, heads.softcap or 0, *slopes, *sinks], float)
        group = heads.queries // heads.keys
        self._shape = (group, heads.size, heads.window or NO_WINDOW)
        self._work_floats = work_floats(group, heads.size)
        self.allocate(1)

    def allocate(self, pages: int) -> None:
        strips = ceil(self.heads.size / LANES)
        lines = strips * (LANES // 2 if self._narrow else LANES)
        shape = [pages, self.heads.keys, 2, lines, PAGE]
        # Sparse, so that one urgent row does not wait for a huge page to be zeroed in every layer.
        self.cache = aligned(shape, KINDS[self._variant.numbers], sparse=1 << 20)

    @property
    def page_bytes(self) -> int:
        return self.cache[0].nbytes

    def into(
        self, qkv: np.ndarray, step: Step, out: np.ndarray, rotary: Rotary = NO_ROTARY, last: bool = False
    ) -> np.ndarray:
        """Cache the keys of qkv [tokens, (queries + 2 * keys) * size], and attend into out [tokens, queries * size].

        In the model's `last` layer every token is cached, but only the step's wanted ones need have their `out`.
        """
        wanted = step.wanted if last else np.arange(len(qkv), dtype=np.int32)
        work = scratch("attention", torch.get_num_threads(), self._work_floats)
        layout = (step.positions, step.slots, step.starts, step.pages, step.page_starts, wanted)
        tickets = np.zeros(16, np.int64)  # two counters, a cache line apart
        attend = load_kernel(self._variant)
        attend(qkv, out, self.cache, layout, step.copies, rotary, self._shape, self._scoring, work, tickets)
        return out

    def __call__(self, qkv: Tensor, step: Step) -> Tensor:
        out = np.empty((len(qkv), self.heads.queries * self.heads.size), np.float32)
        return torch.from_numpy(self.into(qkv.numpy(), step, out))
