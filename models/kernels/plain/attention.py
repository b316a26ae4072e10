"""Attend causally over a paged KV cache. The cache is [slots, keys and values, KV heads, head size]."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...hardware.transfers import upload
from ...operations import Heads
from ...quantised import FP8, FP8_MAX
from ...step import PAGE, Step
from ..stage_kernels import Kernel, Kernels

SPAN_TOKENS = 256  # of one chunk, that are attended from together
GROUP_SCORES = 1 << 20  # for each head. These two bound the memory that a step takes.
GROUP_KEYS = 1 << 15


@dataclass(frozen=True, slots=True)
class _Group:
    """Hold spans of like size, padded to one shape. Padding repeats a span's last token, or its last key."""

    tokens: Tensor  # [spans, queries] indices in the step
    slots: Tensor  # [spans, keys]
    query_positions: Tensor  # [spans, queries]
    key_positions: Tensor  # [spans, keys], and for padding beyond every query's


class StepLayout:
    """Hold the latest step as index tensors on the device. A stage's layers share one, to work them out only once."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._step: Step | None = None

    def follow(self, step: Step) -> None:
        if step is not self._step:
            self._step = step
            self.slots = upload(step.slots.astype(np.int64), self.device)
            self.copies = upload(step.copies.astype(np.int64), self.device)
            self._groups: dict[int | None, list[_Group]] = {}

    def groups(self, window: int | None) -> list[_Group]:
        if window not in self._groups:
            assert self._step
            self._groups[window] = [
                self._group(self._step, spans) for spans in _like_spans(self._step, window)
            ]
        return self._groups[window]

    def _group(self, step: Step, spans: np.ndarray) -> _Group:
        keys, count, first, table = spans.T[:, :, None]
        tokens = first + np.minimum(np.arange(count.max()), count - 1)
        positions = step.positions[tokens]
        last = positions[:, -1:]
        padded = last + 1 - keys + np.arange(keys.max())
        seen = np.minimum(padded, last)
        slots = step.pages[table + seen // PAGE].astype(np.int64) * PAGE + seen % PAGE
        queries, others = (upload(one.astype(np.int32), self.device) for one in (positions, padded))
        return _Group(upload(tokens, self.device), upload(slots, self.device), queries, others)


def _like_spans(step: Step, window: int | None) -> list[np.ndarray]:
    """Group a step's spans by size, as [spans, 4]: keys seen, tokens, first token, and where the page table starts."""
    spans = []
    for (begin, end), table in zip(pairwise(step.starts.tolist()), step.page_starts.tolist(), strict=False):
        most = min(max(GROUP_SCORES // (int(step.positions[end - 1]) + 1), 1), SPAN_TOKENS)
        for first in range(begin, end, most):
            count = min(end - first, most)
            before = int(step.positions[first])
            spans.append((count + (min(before, window - 1) if window else before), count, first, table))
    alike: dict[tuple[int, int], list[tuple[int, ...]]] = {}
    for span in spans:
        alike.setdefault((span[0].bit_length(), span[1].bit_length()), []).append(span)
    groups = []
    for members in map(np.array, alike.values()):
        keys, queries = members[:, :2].max(0)
        size = max(min(GROUP_SCORES // (keys * queries), GROUP_KEYS // keys), 1)
        groups += [members[start : start + size] for start in range(0, len(members), size)]
    return groups


class PagedAttention(Kernel):
    """Own one layer's KV cache, and attend over it in float32. Until it is given more, the cache is one page."""

    fits_graphs = False  # its shapes follow the rows' lengths

    def __init__(self, kernels: Kernels, heads: Heads) -> None:
        self.heads = heads
        self._place = kernels.device.place
        self._dtype = FP8 if kernels.precision.fp8_kv_cache else kernels.stored_dtype
        self.page_bytes = PAGE * 2 * heads.keys * heads.size * self._dtype.itemsize
        # Layers with a window may get a step of their own.
        self._layout = kernels.shared.setdefault((StepLayout, heads.window), StepLayout(self._place))
        self._cache: Tensor | None = None

    def allocate(self, pages: int) -> None:
        self._cache = None  # so that the two are never held together
        self.use(torch.empty(pages * self.page_bytes, dtype=torch.uint8, device=self._place))

    def use(self, memory: Tensor | None) -> None:
        """Keep the cache in these bytes. They need not be clean: no slot is read before it is written."""
        shape = (-1, 2, self.heads.keys, self.heads.size)
        self._cache = None if memory is None else memory.view(self._dtype).view(shape)

    @property
    def cache(self) -> Tensor:
        if self._cache is None:
            self.allocate(1)
        assert self._cache is not None
        return self._cache

    @property
    def _slots(self) -> Tensor:
        """View the cache as a row for each slot. FP8 is viewed as integers, since not every torch can index it."""
        rows = self.cache.flatten(1)
        return rows.view(torch.int16) if self._dtype == FP8 else rows

    def _copy_slots(self, copies: Tensor) -> None:
        if len(copies):
            slots = self._slots
            slots[copies[:, 1]] = slots[copies[:, 0]]

    @cached_property
    def _slopes(self) -> Tensor | None:
        return upload(np.array(self.heads.slopes, np.float32), self._place) if self.heads.slopes else None

    @cached_property
    def _sinks(self) -> Tensor | None:
        return upload(np.array(self.heads.sinks, np.float32), self._place) if self.heads.sinks else None

    def __call__(self, qkv: Tensor, step: Any) -> Tensor:
        """Cache a step's keys and attend: from [tokens, (queries + 2 * keys) * size] to [tokens, queries * size]."""
        heads, cache, layout = self.heads, self.cache, self._layout
        layout.follow(step if isinstance(step, Step) else step.source)
        query, written = qkv.tensor_split([heads.queries * heads.size], dim=1)
        if self._dtype == FP8:  # which has no infinity to round to
            written = written.clamp(-FP8_MAX, FP8_MAX)
        self._slots[layout.slots] = written.to(self._dtype).contiguous().view(self._slots.dtype)
        self._copy_slots(layout.copies)
        query = query.reshape(len(qkv), heads.keys, -1, heads.size)
        out = torch.empty_like(query)
        for group in layout.groups(heads.window):
            held = self._slots[group.slots].view(self._dtype)
            keys, values = held.float().unflatten(2, cache.shape[1:]).unbind(2)
            out[group.tokens] = self._attend(query[group.tokens].float(), keys, values, group).to(out.dtype)
        return out.flatten(1)

    def _attend(self, query: Tensor, keys: Tensor, values: Tensor, group: _Group) -> Tensor:
        """Attend for one group. The axes are spans, KV heads, query heads of one, queries, keys and a head's size."""
        heads = self.heads
        scores = torch.einsum("sqhgd,skhd->shgqk", query * heads.scale, keys)
        distance = (group.query_positions[:, :, None] - group.key_positions[:, None, :])[:, None, None]
        if heads.softcap:
            scores = heads.softcap * torch.tanh(scores / heads.softcap)
        if (slopes := self._slopes) is not None:
            scores = scores - slopes.view(heads.keys, -1, 1, 1) * distance
        unseen = (distance < 0) | (distance >= heads.window) if heads.window else distance < 0
        scores = scores.masked_fill(unseen, -torch.inf)
        weights = scores.softmax(-1)
        if (sinks := self._sinks) is not None:  # the share that the keys are left with
            weights *= torch.sigmoid(scores.logsumexp(-1, keepdim=True) - sinks.view(heads.keys, -1, 1, 1))
        return torch.einsum("shgqk,skhd->sqhgd", weights, values)
