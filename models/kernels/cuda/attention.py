"""Attend causally over a paged KV cache. The cache is [slots, keys and values, KV heads, head size]."""

# Triton's language and launches do not follow Python's types.
# pyright: reportArgumentType=false, reportAttributeAccessIssue=false, reportCallIssue=false
# pyright: reportOperatorIssue=false, reportAssignmentType=false

from functools import cached_property

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...operations import Heads
from ...step import PAGE
from ..plain import attention as plain
from ..stage_kernels import Kernels
from .step import SPAN_TOKENS, DeviceStep

BUSY_PROGRAMS = 1024  # enough to fill a large card several times over
MAX_SPLITS = 16
SPLIT_KEYS = 256  # the fewest that are worth a program of their own
HEADS_AT_ONCE = 8

# cos and sin [tokens, size]; the weights of q's and k's norms [2, size], if any; epsilon
Rotary = tuple[Tensor, Tensor, Tensor | None, float]


@triton.jit
def _write(
    qkv: tl.tensor, queries: tl.tensor, cache: tl.tensor, slots: tl.tensor, cos: tl.tensor, sin: tl.tensor,
    norms: tl.tensor, epsilon: tl.tensor,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, HEADS: tl.constexpr,
) -> None:  # fmt: skip
    """Norm and rotate a few heads of one token, and put its queries apart, and its keys and values in the cache."""
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None]
    d = tl.arange(0, WIDTH)[None, :]
    real = (head < QUERIES + 2 * KEYS) & (d < SIZE)
    source = qkv + (token * (QUERIES + 2 * KEYS) + head) * SIZE
    x = tl.load(source + d, real, 0.0).to(tl.float32)
    if cos is not None:
        partner = (d + SIZE // 2) % SIZE
        own = x
        other = tl.load(source + partner, real, 0.0).to(tl.float32)
        if norms is not None:
            factor = tl.rsqrt(tl.sum(x * x, 1) / SIZE + epsilon)[:, None]
            weights = norms + tl.where(head < QUERIES, 0, SIZE)
            own = own * factor * tl.load(weights + d, real, 0.0).to(tl.float32)
            other = other * factor * tl.load(weights + partner, real, 0.0).to(tl.float32)
        c = tl.load(cos + token * SIZE + d, d < SIZE, 0.0).to(tl.float32)
        s = tl.load(sin + token * SIZE + d, d < SIZE, 0.0).to(tl.float32)
        x = tl.where(head < QUERIES + KEYS, own * c + other * tl.where(d < SIZE // 2, -s, s), x)
    x = x.to(cache.dtype.element_ty)
    slot = tl.load(slots + token + tl.zeros_like(head)).to(tl.int64)
    tl.store(queries + (token * QUERIES + head) * SIZE + d, x, real & (head < QUERIES))
    tl.store(cache + (slot * 2 * KEYS + head - QUERIES) * SIZE + d, x, real & (head >= QUERIES) & (slot >= 0))


@triton.jit
def _attend(
    queries: tl.tensor, out: tl.tensor, cache: tl.tensor, spans: tl.tensor, pages: tl.tensor,
    slopes: tl.tensor, sinks: tl.tensor, partial: tl.tensor, scale: tl.tensor, softcap: tl.tensor,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, WINDOW: tl.constexpr,
    PAGE: tl.constexpr, TOKENS: tl.constexpr, HEADS: tl.constexpr, BLOCK: tl.constexpr,
    SPLIT_KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Attend from a span's tokens, with some query heads of one KV head, to one split of its keys."""
    GROUP: tl.constexpr = QUERIES // KEYS
    PARTS: tl.constexpr = (GROUP + HEADS - 1) // HEADS
    span = spans + tl.program_id(0) // (KEYS * PARTS) * 4
    first, count, position, table = tl.load(span), tl.load(span + 1), tl.load(span + 2), tl.load(span + 3)
    if count == 0:  # padding
        return
    kv_head = tl.program_id(0) // PARTS % KEYS
    rows = tl.arange(0, TOKENS * HEADS)
    d = tl.arange(0, WIDTH)
    token = rows // HEADS
    member = tl.program_id(0) % PARTS * HEADS + rows % HEADS
    real = (token < count) & (member < GROUP)
    row = (first + token).to(tl.int64) * QUERIES + kv_head * GROUP + member
    cells = real[:, None] & (d < SIZE)[None, :]
    query = tl.load(queries + row[:, None] * SIZE + d[None, :], cells, 0.0)
    if slopes is not None:
        slope = tl.load(slopes + kv_head * GROUP + member, real, 0.0)

    begin, end = position * 0, position + count
    if WINDOW is not None:
        begin = tl.maximum(position - WINDOW + 1, 0) // BLOCK * BLOCK
    if partial is not None:
        share = tl.cdiv(tl.maximum(tl.cdiv(end - begin, tl.num_programs(1)), SPLIT_KEYS), BLOCK) * BLOCK
        begin += tl.program_id(1) * share
        end = tl.minimum(end, begin + share)

    peak = tl.full([TOKENS * HEADS], -1e30, tl.float32)
    total = tl.zeros([TOKENS * HEADS], tl.float32)
    if sinks is not None:  # a sink is a key with no value, which only the first split counts
        counted = real & (tl.zeros_like(rows) + tl.program_id(1) == 0)
        peak = tl.load(sinks + kv_head * GROUP + member, counted, -1e30)
        total = counted.to(tl.float32)
    sums = tl.zeros([TOKENS * HEADS, WIDTH], tl.float32)
    for block in range(begin, end, BLOCK):
        key = block + tl.arange(0, BLOCK)
        slot = tl.load(pages + table + key // PAGE, key < end, 0).to(tl.int64) * PAGE + key % PAGE
        where = cache + (slot[:, None] * 2 * KEYS + kv_head) * SIZE + d[None, :]
        written = (key < end)[:, None] & (d < SIZE)[None, :]
        scores = tl.dot(query, tl.trans(tl.load(where, written, 0.0)), input_precision="ieee") * scale
        if softcap is not None:
            scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)
        distance = (position + token)[:, None] - key[None, :]
        if slopes is not None:
            scores -= slope[:, None] * distance
        seen = (distance >= 0) & (key < end)[None, :]
        if WINDOW is not None:
            seen = seen & (distance < WINDOW)
        scores = tl.where(seen, scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp(scores - higher[:, None])
        shrink = tl.exp(peak - higher)
        values = tl.load(where + KEYS * SIZE, written, 0.0)
        sums = tl.dot(weights.to(values.dtype), values, sums * shrink[:, None], input_precision="ieee")
        peak = higher
        total = total * shrink + tl.sum(weights, 1)

    total = tl.maximum(total, 1e-30)
    sums = sums / total[:, None]
    if partial is not None:
        index = (tl.program_id(0) // (KEYS * PARTS)).to(tl.int64) * QUERIES + kv_head * GROUP + member
        target = partial + (index * tl.num_programs(1) + tl.program_id(1)) * (SIZE + 4)
        tl.store(target[:, None] + d[None, :], sums, cells)
        tl.store(target + SIZE, peak + tl.log(total), real)
    else:
        tl.store(out + row[:, None] * SIZE + d[None, :], sums.to(out.dtype.element_ty), cells)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    partial: tl.tensor, out: tl.tensor, spans: tl.tensor, splits: tl.tensor,
    QUERIES: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, MAX_SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    """Weigh the splits of one head of one token by how much attention each drew."""
    index = tl.program_id(0).to(tl.int64)
    span = spans + index // QUERIES * 4
    if tl.load(span + 1) > 0:
        split = tl.arange(0, MAX_SPLITS)
        d = tl.arange(0, WIDTH)
        source = partial + (index * splits + split) * (SIZE + 4)
        weights = tl.load(source + SIZE, split < splits, -float("inf"))
        weights = tl.exp(weights - tl.max(weights, 0))
        sums = tl.load(source[:, None] + d[None, :], (split < splits)[:, None] & (d < SIZE)[None, :], 0.0)
        merged = tl.sum(sums * weights[:, None], 0) / tl.sum(weights, 0)
        target = out + (tl.load(span).to(tl.int64) * QUERIES + index % QUERIES) * SIZE
        tl.store(target + d, merged.to(out.dtype.element_ty), d < SIZE)


class PagedAttention(plain.PagedAttention):
    """Attend with these kernels, over the plain attention's KV cache."""

    fits_graphs = True

    @classmethod
    def supports(cls, shape: Heads, kernels: Kernels) -> bool:
        return not kernels.precision.fp8_kv_cache

    @cached_property
    def _width(self) -> int:
        return max(triton.next_power_of_2(self.heads.size), 16)

    def __call__(self, qkv: Tensor, step: DeviceStep, rotary: Rotary | None = None) -> Tensor:
        heads, cache = self.heads, self.cache
        queries = cache.new_empty(len(qkv), heads.queries * heads.size)
        grid = (len(qkv), triton.cdiv(heads.queries + 2 * heads.keys, HEADS_AT_ONCE))
        _write[grid](
            qkv, queries, cache, step.slots, *(rotary or (None, None, None, 0.0)),
            heads.queries, heads.keys, heads.size, self._width, HEADS_AT_ONCE,
        )  # fmt: skip
        if len(step.copies):
            cache[step.copies[:, 1]] = cache[step.copies[:, 0]]

        # A program reads only the queries that it answers, so the answers can take their place.
        group = heads.queries // heads.keys
        spans = step.decodes
        if len(step.prefills):
            self._launch(queries, step, step.prefills, tokens=SPAN_TOKENS, members=1)
        if len(spans):
            members = max(min(triton.next_power_of_2(group), 64), 16)  # a tensor core takes 16 rows
            splits = min(BUSY_PROGRAMS // (len(spans) * heads.keys), MAX_SPLITS)
            partial = None
            if splits > 1:
                partial = qkv.new_empty(
                    len(spans) * heads.queries, splits, heads.size + 4, dtype=torch.float32
                )
            self._launch(queries, step, spans, tokens=1, members=members, partial=partial)
            if partial is not None:
                _merge[(len(partial),)](
                    partial, queries, spans, splits, heads.queries, heads.size, self._width, MAX_SPLITS
                )
        return queries

    def _launch(
        self,
        queries: Tensor,
        step: DeviceStep,
        spans: Tensor,
        tokens: int,
        members: int,
        partial: Tensor | None = None,
    ) -> None:
        """Launch programs that each take up to `tokens` of a span, times `members` query heads of one KV head.

        With `partial`, a span's keys are split over several programs, whose results go there for `_merge`.
        """
        heads = self.heads
        row_bytes = self._width * self._dtype.itemsize
        programs = len(spans) * heads.keys * triton.cdiv(heads.queries // heads.keys, members)
        # The blocks of keys and values must fit the shared memory of the smaller cards too.
        block = max(min((16 << 10) // row_bytes, 64), 16)
        _attend[(programs, 1 if partial is None else partial.shape[1])](
            queries, queries, self._cache, spans, step.pages, self._slopes, self._sinks, partial,
            float(heads.scale), float(heads.softcap) if heads.softcap else None,
            heads.queries, heads.keys, heads.size, self._width, heads.window, PAGE, tokens, members, block, SPLIT_KEYS,
            num_warps=8 if self._width > 128 else 4, num_stages=2 if row_bytes <= 512 else 1,
        )  # fmt: skip
