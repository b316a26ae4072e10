"""Attend causally over a paged KV cache, for prefill and decode in one call.

A page holds, for each KV head, its keys as [head size, 16 tokens] and its values as strips of
[16 tokens, 16 columns], so that both products are the matmul's own tile. In bfloat16, a key's numbers
lie in pairs, and so do the values of adjacent tokens.
"""

import numpy as np
from numba import prange
from numba.core import types

from ....step import PAGE
from .formats import left_number_bytes, number_bytes, softmax_exp, write, write_column, write_row
from .matmul import rms_factor
from .simd import (
    LANES,
    LINE,
    address,
    exp,
    load,
    load_first,
    max_lane,
    maximum,
    prefetch,
    serial,
    splat,
    store,
    store_first,
    sum_lanes,
    take_tickets,
)
from .tile import RUN, STRIPS, TILE_COLUMNS, TILE_ROWS, paged_tile, tile

QUERY_TOKENS = 32  # of one chunk that share each pass over its keys
LONE_TOKENS = 8  # of different chunks with one prefix, that do the same
KEY_BLOCK = 256  # keys scored at a time, so that memory does not grow with the context
# The facts about a token: where its page table starts, its position, whether no other chunk reads its key,
# whether it ends its chunk, and whether its output is wanted.
TABLE, POSITION, PRIVATE, LAST, WANTED = range(5)
PEAK, TOTAL = range(2)  # a row's running softmax: its highest score, and the sum of its weights
# cos and sin [tokens, size], the norms' weights for queries and keys [2, size], and the norms' epsilon
Rotary = tuple[np.ndarray, np.ndarray, np.ndarray, float]


@serial
def _rotate(head: int, size: int, cos: int, sin: int, norm: int, epsilon: float) -> None:
    """Apply the rotary embedding to one head in place, after an RMS norm if there is one."""
    half = size // 2
    factor = splat(rms_factor(head, size, epsilon) if norm else 1.0)
    for d in range(0, half, LANES):
        count = half - d
        low, high = d * 4, (half + d) * 4
        a, b = load_first(head + low, count, 0), load_first(head + high, count, 0)
        if norm:
            a = a * factor * load_first(norm + low, count, 0)
            b = b * factor * load_first(norm + high, count, 0)
        c, s = load_first(cos + low, count, 0), load_first(sin + low, count, 0)
        store_first(head + low, a * c - b * s, count)
        store_first(head + high, b * c + a * s, count)


@serial
def _write(
    qkv: np.ndarray,
    slot: int,
    cache: np.ndarray,
    rotary: Rotary,
    group: int,
    size: int,
    token: int,
    head: int,
    last: bool,
) -> None:
    """Cache one KV head of one token. If there is a rotary table, its key and its queries are rotated first."""
    cos, sin, norms, epsilon = rotary
    kv_heads = cache.shape[1]
    row = address(qkv) + token * qkv.strides[0]
    key = row + (kv_heads * group + head) * size * 4
    if len(cos):
        at = token * cos.strides[0]
        norm = address(norms) if len(norms) else 0
        _rotate(key, size, address(cos) + at, address(sin) + at, norm + size * 4 if norm else 0, epsilon)
        for query in range(head * group, (head + 1) * group):
            _rotate(row + query * size * 4, size, address(cos) + at, address(sin) + at, norm, epsilon)
    keys = address(cache) + slot // PAGE * cache.strides[0] + head * cache.strides[1]
    offset = slot % PAGE
    for d in range(0, size, LANES):
        strip = keys + d * PAGE * number_bytes(cache)
        write_column(cache, strip + offset * 4, load_first(key + d * 4, size - d, 0))
        strip += cache.strides[2]
        write_row(cache, strip, offset, load_first(key + (kv_heads * size + d) * 4, size - d, 0))
        if last and number_bytes(cache) == 2 and offset % 2 == 0:
            # The rest of the pair is read too. Its weight is 0, but an earlier row may have left a NaN there.
            write_row(cache, strip, offset + 1, splat(0))


@serial
def _copy(cache: np.ndarray, copies: np.ndarray) -> None:
    """Copy keys and values from slot to slot."""
    paired = 4 // number_bytes(cache)
    for source, target in copies:
        was, now = source % PAGE, target % PAGE
        for head in range(cache.shape[1]):
            old, new = cache[source // PAGE, head], cache[target // PAGE, head]
            for line in range(cache.shape[3]):  # assigning a slice would compile Numba's error messages too
                new[0, line, now] = old[0, line, was]
            old_values, new_values = old[1].view(np.uint16), new[1].view(np.uint16)
            for strip in range(0, cache.shape[3], PAGE // paired):
                for at in range(0, 2 * LANES, paired):
                    new_values[strip + now // paired, at + now % paired] = old_values[
                        strip + was // paired, at + was % paired
                    ]


@serial
def _softmax(
    cache: np.ndarray, scores: int, count: int, state: np.ndarray, row: int, sums: int, width: int
) -> None:
    """Turn one row of scores into weights of the cache's type, and rescale its running sums to the new peak."""
    peaks = splat(state[PEAK, row])
    for at in range(scores, scores + count * 4, LINE):
        peaks = maximum(load(at), peaks)
    peak = max_lane(peaks)
    total = splat(0)
    for column in range(0, count, LANES):
        weight = softmax_exp(cache, load(scores + column * 4) - splat(peak))
        write(cache, scores + column * left_number_bytes(cache), weight)
        total = total + weight
    if peak > state[PEAK, row] and state[TOTAL, row] > 0:
        shrink = exp(splat(state[PEAK, row] - peak))
        state[TOTAL, row] *= max_lane(shrink)
        for at in range(sums, sums + width * 4, LINE):
            store(at, load(at) * shrink)
    state[PEAK, row] = peak
    state[TOTAL, row] += sum_lanes(total)


@serial
def _same_block(pages: np.ndarray, one: np.ndarray, other: np.ndarray, block: int) -> bool:
    """Say whether two tokens find a block of keys in the same pages."""
    if one[TABLE] == other[TABLE]:
        return True
    if min(one[POSITION], other[POSITION]) < block + KEY_BLOCK:
        return False
    same = True
    for page in range(block // PAGE, (block + KEY_BLOCK) // PAGE):
        same &= pages[one[TABLE] + page] == pages[other[TABLE] + page]
    return same


@serial
def _attend(
    qkv: np.ndarray,
    out: np.ndarray,
    cache: np.ndarray,
    tables: np.ndarray,
    facts: np.ndarray,
    span: tuple[int, int, int],
    shape: tuple[int, int, int],
    scoring: np.ndarray,
    work: np.ndarray,
) -> None:
    """Attend with one KV head from a few adjacent tokens. A row is one query head of one token."""
    token, tokens, head = span
    group, size, window = shape
    scale, softcap = scoring[0], scoring[1]
    rows = tokens * group
    width = -(-size // TILE_COLUMNS) * TILE_COLUMNS
    scores = work[: TILE_ROWS * KEY_BLOCK].reshape(TILE_ROWS, KEY_BLOCK)
    queries = address(work) + scores.size * 4
    sums = queries + rows * width * 4
    state = work[len(work) - 2 * rows :].reshape(2, rows)
    for row in range(rows):
        source = (
            address(qkv) + ((token + row // group) * qkv.shape[1] + (head * group + row % group) * size) * 4
        )
        for d in range(0, width, LANES):
            query = load_first(source + d * 4, size - d, 0) * splat(scale)
            write(cache, queries + row * width * 4 + d * left_number_bytes(cache), query)
            store(sums + (row * width + d) * 4, splat(0))
        state[PEAK, row] = -1e30
        state[TOTAL, row] = 0

    page_bytes = cache.strides[0]
    column_bytes = PAGE * number_bytes(cache)
    depth = -(-size * number_bytes(cache) // 4)
    keys = address(cache) + head * cache.strides[1]
    values = keys + cache.strides[2]
    last_strip = (size - 1) // LANES * LANES
    positions = facts[token : token + tokens, POSITION]
    earliest = max(positions.min() - window + 1, 0) // KEY_BLOCK * KEY_BLOCK
    for block in range(earliest, positions.max() + 1, KEY_BLOCK):
        top = height = 0
        while (top := top + height) < rows:
            # A tile takes the next rows that find this block in the same pages.
            leader = facts[token + top // group]
            height = 1
            lowest = highest = leader[POSITION]
            while height < min(TILE_ROWS, rows - top):
                other = facts[token + (top + height) // group]
                if not _same_block(tables, leader, other, block):
                    break
                lowest, highest = min(lowest, other[POSITION]), max(highest, other[POSITION])
                height += 1
            pages = tables[leader[TABLE] :]
            begin = max(block, (lowest - window + 1) // PAGE * PAGE)
            end = min(block + KEY_BLOCK, highest + 1)
            if begin >= end:
                continue
            # scores = queries @ keys
            first, last = begin // PAGE, (end - 1) // PAGE
            is_unread = top == 0 or not _same_block(tables, leader, facts[token + (top - 1) // group], block)
            for page in range(first, last + 1, STRIPS):
                strips = (
                    keys + pages[page] * page_bytes,
                    keys + pages[min(page + 1, last)] * page_bytes,
                    keys + pages[min(page + 2, last)] * page_bytes,
                    keys + pages[min(page + 3, last)] * page_bytes,
                )
                target = (address(scores) + (page - first) * LINE, KEY_BLOCK * 4)
                apart = values - keys
                their_values = (strips[0] + apart, strips[1] + apart, strips[2] + apart, strips[3] + apart)
                ahead = (their_values, RUN if is_unread else 0)
                tile(
                    cache, height, (queries + top * width * 4, width * 4), strips, depth, target, False, ahead
                )
            # Cap, bias and mask the scores, and turn them into weights.
            count = (last + 1 - first) * PAGE
            for r in range(height):
                line = address(scores) + r * KEY_BLOCK * 4
                if softcap > 0:
                    for at in range(line, line + count * 4, LINE):
                        grown = exp(load(at) * splat(2 / softcap))
                        store(at, splat(softcap) * (grown - splat(1)) / (grown + splat(1)))
                seen = positions[(top + r) // group] + 1 - begin
                slope = scoring[2 + head * group + (top + r) % group]
                if slope != 0:
                    for column in range(count):
                        scores[r, column] += slope * (column + 1 - seen)
                for column in range(max(seen, 0), count):
                    scores[r, column] = -np.inf
                for column in range(min(seen - window, count)):
                    scores[r, column] = -np.inf
                _softmax(cache, line, count, state, top + r, sums + (top + r) * width * 4, width)
            # sums += weights @ values
            for d in range(0, size, TILE_COLUMNS):
                strips = (
                    values + d * column_bytes,
                    values + min(d + LANES, last_strip) * column_bytes,
                    values + min(d + 2 * LANES, last_strip) * column_bytes,
                    values + min(d + 3 * LANES, last_strip) * column_bytes,
                )
                table = (address(pages) + first * 4, page_bytes)
                target = (sums + (top * width + d) * 4, width * 4)
                weights = (address(scores), KEY_BLOCK * 4)
                paged_tile(cache, height, weights, strips, table, end - begin, target)

    for row in range(rows):
        result = (
            address(out) + ((token + row // group) * out.shape[1] + (head * group + row % group) * size) * 4
        )
        sink = scoring[2 + (cache.shape[1] + head) * group + row % group]
        share = splat(1 / (state[TOTAL, row] + max_lane(exp(splat(sink - state[PEAK, row])))))
        for d in range(0, size, LANES):
            store_first(result + d * 4, load(sums + (row * width + d) * 4) * share, size - d)


@serial
def _spans(layout: tuple[np.ndarray, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Work out the facts about each token, and spans of [first token, tokens], the latest and so slowest first.

    A private token is a lone one that does not fill its page, so no other chunk reads its key.
    """
    positions, slots, starts, pages, page_starts, wanted = layout
    facts = np.zeros((len(positions), 5), np.int64)
    for token in wanted:
        facts[token, WANTED] = 1
    spans = np.empty((len(starts) + starts[-1] // QUERY_TOKENS, 2), np.int64)
    count = 0
    joinable = False
    for chunk in range(len(starts) - 2, -1, -1):
        first = starts[chunk]
        lone = starts[chunk + 1] - first == 1
        for token in range(first, starts[chunk + 1]):
            facts[token, TABLE] = page_starts[chunk]
            facts[token, POSITION] = positions[token]
            facts[token, PRIVATE] = lone and slots[token] % PAGE < PAGE - 1
            facts[token, LAST] = token == starts[chunk + 1] - 1
        if lone and joinable and _same_block(pages, facts[first], facts[first + 1], 0):
            spans[count - 1, 0], spans[count - 1, 1] = first, spans[count - 1, 1] + 1
        else:
            for end in range(starts[chunk + 1], first, -QUERY_TOKENS):
                begin = max(end - QUERY_TOKENS, first)
                spans[count, 0], spans[count, 1] = begin, end - begin
                count += 1
        joinable = lone and spans[count - 1, 1] < LONE_TOKENS
    return facts, spans[:count]


@serial
def _share(
    qkv: np.ndarray,
    out: np.ndarray,
    cache: np.ndarray,
    plan: tuple[np.ndarray, ...],
    rotary: Rotary,
    shape: tuple[int, int, int],
    scoring: np.ndarray,
    work: np.ndarray,
    tickets: np.ndarray,
    attend: bool,
) -> None:
    """Do one thread's part of writing the keys that others may read or, with `attend`, of all the rest."""
    slots, pages, facts, spans = plan
    group, size, _ = shape
    # With many spans each ticket is for all the heads, whose pages lie together.
    heads = cache.shape[1] if len(spans) >= 32 else 1
    while True:
        index, first = divmod(take_tickets(address(tickets) + attend * LINE, 1) * heads, cache.shape[1])
        if index >= len(spans):
            return
        token, tokens = spans[index]
        unwanted = 0
        while unwanted < tokens and not facts[token + unwanted, WANTED]:
            unwanted += 1
        for head in range(first, first + heads):
            for one in range(token, token + tokens):
                if facts[one, PRIVATE] == attend:
                    if one == token or slots[one] // PAGE != slots[one - 1] // PAGE:
                        # Scattered stores would wait for their lines one after another.
                        start = (
                            address(cache) + slots[one] // PAGE * cache.strides[0] + head * cache.strides[1]
                        )
                        for at in range(start, start + cache.strides[1], LINE):
                            prefetch(at)
                    _write(qkv, slots[one], cache, rotary, group, size, one, head, facts[one, LAST])
            if attend and unwanted < tokens:
                span = (token + unwanted, tokens - unwanted, head)
                _attend(qkv, out, cache, pages, facts, span, shape, scoring, work)


def kernel(
    qkv: np.ndarray,
    out: np.ndarray,
    cache: np.ndarray,
    layout: tuple[np.ndarray, ...],
    copies: np.ndarray,
    rotary: Rotary,
    shape: tuple[int, int, int],
    scoring: np.ndarray,
    work: np.ndarray,
    tickets: np.ndarray,
) -> None:
    _, slots, _, pages, _, _ = layout
    # A parallel loop cannot take these tuples whole.
    group, size, window = shape
    cos, sin, norms, epsilon = rotary
    facts, spans = _spans(layout)
    # Every key is written before any is read: a chunk may share pages that another fills in this step.
    for phase in range(2):
        if phase:
            _copy(cache, copies)
        for thread in prange(len(work)):
            plan = (slots, pages, facts, spans)
            its_rotary, its_shape = (cos, sin, norms, epsilon), (group, size, window)
            _share(qkv, out, cache, plan, its_rotary, its_shape, scoring, work[thread], tickets, phase == 1)


def signature(number: types.Type) -> tuple[types.Type, ...]:
    matrix = types.float32[:, ::1]
    cache = types.Array(number, 5, "C")
    layout = types.UniTuple(types.int32[::1], 6)
    copies = types.int32[:, ::1]
    rotary = types.Tuple([matrix, matrix, matrix, types.float64])
    shape = types.UniTuple(types.int64, 3)
    return matrix, matrix, cache, layout, copies, rotary, shape, types.float64[::1], matrix, types.int64[::1]


def work_floats(group: int, size: int) -> int:
    """Count the floats that one thread needs: a tile's scores, and each row's query, sums, peak and total weight."""
    width = -(-size // TILE_COLUMNS) * TILE_COLUMNS
    return TILE_ROWS * KEY_BLOCK + QUERY_TOKENS * group * 2 * (width + 1)
