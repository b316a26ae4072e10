"""Attend within each of some whole texts, in float32 and with no KV cache.

A thread takes one head of one text, and lays its keys and values out as strips in a buffer of its own. That stays in
the core's cache, which makes short texts about twice as fast as they are through pages.
"""

import numpy as np
from numba import prange
from numba.core import types

from .formats import write_column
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
from .tile import TILE_COLUMNS, TILE_ROWS, tile

QUERIES = 4 * TILE_ROWS  # that share each pass over the keys and the values
VALUE_BLOCK = 256  # values that those take at a time
AHEAD = 8  # tokens. They lie too far apart for the processor to prefetch them by itself


@serial
def _padded(count: int) -> int:
    return -(-count // LANES) * LANES


@serial
def _multiply(
    work: np.ndarray,
    rows: int,
    left: tuple[int, int],
    right: tuple[int, int, int],
    steps: int,
    out: tuple[int, int],
    add: bool,
) -> None:
    """Multiply some rows by up to four strips. `right` is the first, the bytes between them, and their columns."""
    first, stride, columns = right
    last = first + (columns - 1) // LANES * stride
    strips = (first, min(first + stride, last), min(first + 2 * stride, last), min(first + 3 * stride, last))
    for top in range(0, rows, TILE_ROWS):
        own_left, own_out = (left[0] + top * left[1], left[1]), (out[0] + top * out[1], out[1])
        tile(work, min(TILE_ROWS, rows - top), own_left, strips, steps, own_out, add, (strips, 0))


@serial
def _weigh(work: np.ndarray, line: int, count: int, begin: int, end: int) -> float:
    """Turn the scores from work[line] on into weights, which are 0 outside begin to end. Returns their sum."""
    scores = address(work) + line * 4
    for column in range(begin):
        work[line + column] = -np.inf
    for column in range(end // LANES * LANES, count, LANES):
        store(scores + column * 4, load_first(scores + column * 4, end - column, -np.inf))
    peaks = load(scores)
    for at in range(scores + LINE, scores + count * 4, LINE):
        peaks = maximum(load(at), peaks)
    peak = splat(max_lane(peaks))
    total = splat(0)
    for at in range(scores, scores + count * 4, LINE):
        weight = exp(load(at) - peak)
        store(at, weight)
        total = total + weight
    return sum_lanes(total)


@serial
def _attend(
    work: np.ndarray,
    sources: tuple[int, int, int, int],
    out: tuple[int, int],
    shape: tuple[int, int, int],
    window: tuple[int, int],
    scale: float,
) -> None:
    """Attend with one head of one text. `sources` is its first query, key and value, and the bytes between tokens."""
    query, key, value, stride = sources
    tokens, queries, size = shape
    before, after = window
    # The buffer holds each query's sum of weights, and then its scores, its output, the keys and the values.
    # A line of scores has room for whole tiles, since a tile may store all four strips when it needs only one.
    first_line, line_floats = _padded(QUERIES), -(-tokens // TILE_COLUMNS) * TILE_COLUMNS + LANES
    scores = address(work) + first_line * 4
    sums = scores + QUERIES * line_floats * 4
    keys, key_strip = sums + QUERIES * TILE_COLUMNS * 4, _padded(size) * LINE
    values, value_strip = keys + _padded(tokens) // LANES * key_strip, tokens * LINE
    for token in range(tokens):
        for d in range(0, size, LANES):
            at = token * stride + d * 4
            prefetch(query + at)
            prefetch(key + at + AHEAD * stride)
            prefetch(value + at + AHEAD * stride)
            column = keys + token // LANES * key_strip + d * LINE + token % LANES * 4
            write_column(work, column, load_first(key + at, size - d, 0) * splat(scale))
            store(values + d // LANES * value_strip + token * LINE, load_first(value + at, size - d, 0))

    for top in range(0, queries, QUERIES):
        rows = min(QUERIES, queries - top)
        first = max(top - before, 0) // LANES * LANES
        count = min(top + rows + after, tokens) - first  # keys that any of these rows sees
        for column in range(0, count, TILE_COLUMNS):
            right = (keys + (first + column) // LANES * key_strip, key_strip, count - column)
            target = (scores + column * 4, line_floats * 4)
            _multiply(work, rows, (query + top * stride, stride), right, size, target, False)
        for row in range(rows):
            own = top + row - first
            line = first_line + row * line_floats
            work[row] = _weigh(work, line, count, own - before, min(own + after + 1, count))
        for d in range(0, size, TILE_COLUMNS):
            for start in range(0, count, VALUE_BLOCK):
                right = (values + d // LANES * value_strip + (first + start) * LINE, value_strip, size - d)
                left, steps = (scores + start * 4, line_floats * 4), min(VALUE_BLOCK, count - start)
                _multiply(work, rows, left, right, steps, (sums, TILE_COLUMNS * 4), start > 0)
            for row in range(rows):
                share = splat(1 / work[row])
                for at in range(d, min(d + TILE_COLUMNS, size), LANES):
                    mixed = load(sums + (row * TILE_COLUMNS + at - d) * 4) * share
                    store_first(out[0] + (top + row) * out[1] + at * 4, mixed, size - at)


@serial
def _share(
    qkv: np.ndarray,
    starts: np.ndarray,
    out: np.ndarray,
    shape: tuple[int, int, int, int],
    scale: float,
    work: np.ndarray,
    tickets: np.ndarray,
) -> None:
    """Take one head of one text after another, until none is left."""
    heads, key_heads, before, after = shape
    size = out.shape[1] // heads
    firsts_only = len(out) < len(qkv)
    while True:
        text, head = divmod(take_tickets(address(tickets), 1), heads)
        if text >= len(starts) - 1:
            return
        start, tokens = np.int64(starts[text]), np.int64(starts[text + 1] - starts[text])
        row = address(qkv) + start * qkv.strides[0]
        key = row + (heads + head * key_heads // heads) * size * 4
        sources = (row + head * size * 4, key, key + key_heads * size * 4, qkv.strides[0])
        target = address(out) + (text if firsts_only else start) * out.strides[0] + head * size * 4
        window = (tokens if before < 0 else before, tokens if after < 0 else after)
        _attend(
            work,
            sources,
            (target, out.strides[0]),
            (tokens, 1 if firsts_only else tokens, size),
            window,
            scale,
        )


def kernel(
    qkv: np.ndarray,
    starts: np.ndarray,
    out: np.ndarray,
    shape: tuple[int, int, int, int],
    scale: float,
    work: np.ndarray,
    tickets: np.ndarray,
) -> None:
    """Attend from qkv [tokens, all heads * size] into `out`, which has a row for each token or for each text's first.

    `shape` is the heads of queries and of keys, and how many tokens before and after its own a token sees (-1: all).
    """
    heads, key_heads, before, after = shape  # a parallel loop cannot take the tuple whole
    for thread in prange(len(work)):
        _share(qkv, starts, out, (heads, key_heads, before, after), scale, work[thread], tickets)


def signature(_number: types.Type) -> tuple[types.Type, ...]:
    matrix = types.float32[:, ::1]
    shape = types.UniTuple(types.int64, 4)
    return matrix, types.int32[::1], matrix, shape, types.float64, matrix, types.int64[::1]


def work_floats(longest: int, size: int) -> int:
    """Count the floats that one thread needs for texts of up to so many tokens."""
    tokens, width = (-(-count // LANES) * LANES for count in (longest, size))
    return QUERIES * (tokens + 2 * LANES + 2 * TILE_COLUMNS) + 2 * tokens * width
