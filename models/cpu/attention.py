"""Causal attention over a paged KV cache, for prefill and decode in one call.

A page holds, for each KV head, its keys as [head size, 16 tokens] and its values as strips of
[16 tokens, 16 columns], so that both products are the matmul's own tile.
"""

import numpy as np
import torch
from numba import prange

from ..step import PAGE, Step
from .memory import aligned, scratch
from .simd import (
    LANES,
    LINE,
    address,
    exp,
    load,
    load_first,
    max_lane,
    maximum,
    parallel,
    serial,
    splat,
    store,
    store_first,
    sum_lanes,
    take_ticket,
)
from .tile import STRIPS, TILE_COLUMNS, TILE_ROWS, paged_tile, tile

QUERY_TOKENS = 32  # of one chunk that share each pass over its keys
KEY_BLOCK = 256  # keys scored at a time, so that memory does not grow with the context


@serial
def _write(qkv: np.ndarray, slots: np.ndarray, cache: np.ndarray, size: int, token: int) -> None:
    kv_heads = cache.shape[1]
    page, offset = slots[token] // PAGE, slots[token] % PAGE
    for head in range(kv_heads):
        key = qkv.shape[1] - (2 * kv_heads - head) * size
        for d in range(size):
            cache[page, head, 0, d, offset] = qkv[token, key + d]
        value = address(qkv) + (token * qkv.shape[1] + key + kv_heads * size) * 4
        target = address(cache) + page * cache.strides[0] + head * cache.strides[1] + cache.strides[2]
        for d in range(0, size, LANES):
            store(target + (d + offset) * LINE, load_first(value + d * 4, size - d, 0))


@serial
def _soften(scores: int, count: int, state: np.ndarray, row: int, sums: int, width: int) -> None:
    """Turn one row of scores into weights, and rescale its running sums to the new peak."""
    peaks = splat(state[0, row])
    for at in range(scores, scores + count * 4, LINE):
        peaks = maximum(load(at), peaks)
    peak = max_lane(peaks)
    total = splat(0)
    for at in range(scores, scores + count * 4, LINE):
        weight = exp(load(at) - splat(peak))
        store(at, weight)
        total = total + weight
    if peak > state[0, row] and state[1, row] > 0:
        shrink = exp(splat(state[0, row] - peak))
        state[1, row] *= max_lane(shrink)
        for at in range(sums, sums + width * 4, LINE):
            store(at, load(at) * shrink)
    state[0, row] = peak
    state[1, row] += sum_lanes(total)


@serial
def _attend(
    qkv: np.ndarray,
    out: np.ndarray,
    cache: np.ndarray,
    pages: np.ndarray,
    span: tuple[int, int, int, int],
    shape: tuple[int, int, int],
    scale: float,
    softcap: float,
    work: np.ndarray,
) -> None:
    """One KV head for a few adjacent tokens. A row is one query head of one token."""
    token, tokens, position, head = span
    group, size, window = shape
    rows, width = tokens * group, -(-size // TILE_COLUMNS) * TILE_COLUMNS
    scores = work[: TILE_ROWS * KEY_BLOCK].reshape(TILE_ROWS, KEY_BLOCK)
    queries = address(work) + scores.size * 4
    sums = queries + rows * width * 4
    state = work[len(work) - 2 * rows :].reshape(2, rows)  # each row's peak score and total weight
    for row in range(rows):
        source = (
            address(qkv) + ((token + row // group) * qkv.shape[1] + (head * group + row % group) * size) * 4
        )
        for d in range(0, width, LANES):
            store(queries + (row * width + d) * 4, load_first(source + d * 4, size - d, 0) * splat(scale))
            store(sums + (row * width + d) * 4, splat(0))
        state[0, row], state[1, row] = -1e30, 0

    page_bytes = cache.strides[0]
    keys = address(cache) + head * cache.strides[1]
    values, last_strip = keys + cache.strides[2], cache.shape[3] - LANES
    for block in range(max(position - window + 1, 0) // KEY_BLOCK * KEY_BLOCK, position + tokens, KEY_BLOCK):
        for top in range(0, rows, TILE_ROWS):
            height = min(TILE_ROWS, rows - top)
            begin = max(block, (position + top // group - window + 1) // PAGE * PAGE)
            end = min(block + KEY_BLOCK, position + (top + height - 1) // group + 1)
            if begin >= end:
                continue
            first, last = begin // PAGE, (end - 1) // PAGE
            for page in range(first, last + 1, STRIPS):
                strips = (
                    keys + pages[page] * page_bytes,
                    keys + pages[min(page + 1, last)] * page_bytes,
                    keys + pages[min(page + 2, last)] * page_bytes,
                    keys + pages[min(page + 3, last)] * page_bytes,
                )
                target = (address(scores) + (page - first) * LINE, KEY_BLOCK * 4)
                ahead = (strips[0] + cache.strides[2], LINE)
                tile(height, (queries + top * width * 4, width * 4), strips, size, target, False, ahead)
            count = (last + 1 - first) * PAGE
            for r in range(height):
                line = address(scores) + r * KEY_BLOCK * 4
                if softcap > 0:
                    for at in range(line, line + count * 4, LINE):
                        grown = exp(load(at) * splat(2 / softcap))
                        store(at, splat(softcap) * (grown - splat(1)) / (grown + splat(1)))
                seen = position + (top + r) // group + 1 - begin
                for column in range(max(seen, 0), count):
                    scores[r, column] = -np.inf
                for column in range(min(seen - window, count)):
                    scores[r, column] = -np.inf
                _soften(line, count, state, top + r, sums + (top + r) * width * 4, width)
            for d in range(0, size, TILE_COLUMNS):
                strips = (
                    values + d * LINE,
                    values + min(d + LANES, last_strip) * LINE,
                    values + min(d + 2 * LANES, last_strip) * LINE,
                    values + min(d + 3 * LANES, last_strip) * LINE,
                )
                table = (address(pages) + first * 4, page_bytes)
                target = (sums + (top * width + d) * 4, width * 4)
                paged_tile(height, (address(scores), KEY_BLOCK * 4), strips, table, end - begin, target)

    for row in range(rows):
        result = (
            address(out) + ((token + row // group) * out.shape[1] + (head * group + row % group) * size) * 4
        )
        share = splat(1 / state[1, row])
        for d in range(0, size, LANES):
            store_first(result + d * 4, load(sums + (row * width + d) * 4) * share, size - d)


@serial
def _spans(starts: np.ndarray, page_starts: np.ndarray) -> np.ndarray:
    """Cut the chunks into [page table, first token, tokens], the latest and so dearest first."""
    spans = np.empty((len(starts) + starts[-1] // QUERY_TOKENS, 3), np.int64)
    count = 0
    for chunk in range(len(starts) - 2, -1, -1):
        for end in range(starts[chunk + 1], starts[chunk], -QUERY_TOKENS):
            begin = max(end - QUERY_TOKENS, starts[chunk])
            spans[count, 0], spans[count, 1], spans[count, 2] = page_starts[chunk], begin, end - begin
            count += 1
    return spans[:count]


@serial
def _attend_share(
    qkv: np.ndarray,
    out: np.ndarray,
    cache: np.ndarray,
    spans: np.ndarray,
    positions: np.ndarray,
    pages: np.ndarray,
    shape: tuple[int, int, int],
    scale: float,
    softcap: float,
    work: np.ndarray,
    tickets: np.ndarray,
) -> None:
    while True:
        head, index = divmod(take_ticket(address(tickets)), len(spans))
        if head >= cache.shape[1]:
            return
        table, token, tokens = spans[index]
        span = (token, tokens, np.int64(positions[token]), head)
        _attend(qkv, out, cache, pages[table:], span, shape, scale, softcap, work)


@parallel
def _attention(
    qkv: np.ndarray,
    out: np.ndarray,
    cache: np.ndarray,
    layout: tuple[np.ndarray, ...],
    shape: tuple[int, int, int],
    scale: float,
    softcap: float,
    work: np.ndarray,
    tickets: np.ndarray,
) -> None:
    positions, slots, starts, pages, page_starts = layout
    group, size, window = shape
    # Every key is written before any is read: a chunk may share pages that another fills in this step.
    for token in prange(len(qkv)):
        _write(qkv, slots, cache, size, np.int64(token))
    spans = _spans(starts, page_starts)
    for thread in prange(len(work)):
        _attend_share(
            qkv,
            out,
            cache,
            spans,
            positions,
            pages,
            (group, size, window),
            scale,
            softcap,
            work[thread],
            tickets,
        )


class PagedAttention:
    """One layer's KV cache, and attention over it."""

    def __init__(
        self, heads: int, kv_heads: int, size: int, scale: float, window: int | None, softcap: float | None
    ) -> None:
        self.heads, self.kv_heads, self.size = heads, kv_heads, size
        self.scale, self.window, self.softcap = float(scale), window or 2**31, float(softcap or 0)
        self.allocate(1)

    def allocate(self, pages: int) -> None:
        self.cache = aligned([pages, self.kv_heads, 2, -(-self.size // LANES) * LANES, PAGE])

    @property
    def page_bytes(self) -> int:
        return self.cache[0].nbytes

    def __call__(self, qkv: np.ndarray, step: Step, out: np.ndarray) -> np.ndarray:
        """qkv is [tokens, (heads + 2 * kv_heads) * size], and out [tokens, heads * size]."""
        group = self.heads // self.kv_heads
        floats = TILE_ROWS * KEY_BLOCK + QUERY_TOKENS * group * 2 * (
            -(-self.size // TILE_COLUMNS) * TILE_COLUMNS + 1
        )
        work = scratch("attention", torch.get_num_threads(), floats)
        layout = (step.positions, step.slots, step.starts, step.pages, step.page_starts)
        shape = (group, self.size, self.window)
        _attention(qkv, out, self.cache, layout, shape, self.scale, self.softcap, work, np.zeros(1, np.int64))
        return out
