"""Multiply by packed weights, with a norm before and a gate, a GELU or a residual after."""

from typing import Any

import numpy as np
from numba import prange
from numba.core import types

from .formats import GROUP, left_bytes, write_group
from .simd import (
    LANES,
    LINE,
    address,
    exp,
    fma,
    load,
    load_first,
    maximum,
    serial,
    splat,
    store_first,
    sum_lanes,
    take_tickets,
)
from .tile import RUN, STRIPS, TILE_ROWS, tile
from .widening import UNQUANTISED, Layout, depth_of, widen

# What becomes of the product: out = y, out += y, out = silu(gate) * up, out = gelu(y)
STORE, ADD, GATE, GELU = range(4)
PANEL_BYTES = 192 * 1024  # of weights in use; as much again is prefetched, and both stay in L2
BLOCK_ROWS = 86 * TILE_ROWS


@serial
def rms_factor(source: int, size: int, epsilon: float) -> float:
    squares = splat(0)
    for d in range(0, size, LANES):
        value = load_first(source + d * 4, size - d, 0)
        squares = fma(value, value, squares)
    return 1 / np.sqrt(sum_lanes(squares) / size + epsilon)


@serial
def _scaled(source: int, norm: int, factor: float, at: int, size: int) -> Any:
    value = load_first(source + at * 4, size - at, 0)
    return value * splat(factor) * load_first(norm + at * 4, size - at, 0) if norm else value


@serial
def prepare(weights: np.ndarray, source: int, size: int, norm: int, epsilon: float, target: int) -> None:
    """Put one row into the format that the weights need, after an RMS norm if there is one."""
    factor = rms_factor(source, size, epsilon) if norm else 1.0
    for at in range(0, size, GROUP):
        group = (
            _scaled(source, norm, factor, at, size),
            _scaled(source, norm, factor, at + LANES, size),
            _scaled(source, norm, factor, at + 2 * LANES, size),
            _scaled(source, norm, factor, at + 3 * LANES, size),
        )
        target = write_group(weights, target, group)


@serial
def _gelu(x: Any) -> Any:
    """Compute the exact GELU to within 1e-6, with erfc as formula 7.1.28 of Abramowitz and Stegun has it."""
    positive = maximum(splat(0), x)
    # Minus the size of x. The limit keeps slow denormals out of later sums.
    negative = maximum(fma(positive, splat(-2), x), splat(-8))
    z = negative * splat(-(0.5**0.5))
    series = splat(0.0000430638)
    for factor in (0.0002765672, 0.0001520143, 0.0092705272, 0.0422820123, 0.0705230784, 1.0):
        series = fma(series, z, splat(factor))
    for _ in range(4):
        series = series * series
    return fma(negative / series, splat(0.5), positive)


@serial
def _finish(
    sums: int, rows: int, affine: np.ndarray, out: np.ndarray, row: int, panel: int, mode: int
) -> None:
    """Scale one tile's sums, add their bias, and put them in `out` as `mode` says."""
    width = out.shape[1]
    scale = address(affine) + panel * STRIPS * LINE
    bias = scale + affine.strides[0]
    strips = STRIPS // 2 if mode == GATE else STRIPS
    for r in range(rows):
        for s in range(strips):
            column = (panel * strips + s) * LANES
            target = address(out) + ((row + r) * width + column) * 4
            value = fma(load(sums + (r * STRIPS + s) * LINE), load(scale + s * LINE), load(bias + s * LINE))
            if mode == GATE:
                at = (s + 2) * LINE
                up = fma(load(sums + r * STRIPS * LINE + at), load(scale + at), load(bias + at))
                value = value / (splat(1) + exp(splat(0) - value)) * up
            elif mode == GELU:
                value = _gelu(value)
            elif mode == ADD:
                value = value + load_first(target, width - column, 0)
            store_first(target, value, width - column)


@serial
def strips_from(first: int, stride: int) -> tuple[int, int, int, int]:
    return first, first + stride, first + 2 * stride, first + 3 * stride


@serial
def multiply_panel(
    x: np.ndarray,
    weights: np.ndarray,
    affine: np.ndarray,
    out: np.ndarray,
    mode: int,
    sums: int,
    panels: tuple[int, int],
    span: tuple[int, int, int],
    layout: Layout | None,
    widened: int,
    panel_bytes: int,
) -> None:
    """Multiply some tiles by the first of two `panels`. `span` is the first tile, how many, and how many x has.

    Quantised weights pass through PANEL_BYTES at `widened`. With no `layout`, that is not even compiled.
    """
    panel, next_panel = panels
    first, count, tiles = span
    depth = weights.shape[2] if layout is None else depth_of(weights, layout)
    strip_bytes = weights.shape[2] * LINE
    cuts = -(-STRIPS * depth * LINE // panel_bytes)
    cut_depth = -(-depth // (cuts * LANES)) * LANES
    # Each tile fetches its part of the next weights, so that memory and arithmetic overlap.
    pace = -(-RUN // count)  # lines of each strip, for each run of steps
    for start in range(0, depth, cut_depth):
        steps = min(cut_depth, depth - start)
        here = address(weights) + panel * STRIPS * strip_bytes + start * LINE
        strips = strips_from(here, strip_bytes)
        done = start + steps == depth
        following = address(weights) + next_panel * STRIPS * strip_bytes if done else here + steps * LINE
        if layout is not None and layout[0] != UNQUANTISED:
            room = PANEL_BYTES // STRIPS
            widen(weights, layout, here - start * LINE, start, steps, widened, room)
            strips = strips_from(widened, room)
            following, pace = here - start * LINE, 0  # they are few, and read in order
        for turn in range(count):
            row = len(x) * (first + turn) // tiles
            rows = len(x) * (first + turn + 1) // tiles - row
            lines = max(min(pace, RUN - turn * pace), 0)
            ahead = (strips_from(following + turn * pace * steps * LINE // RUN, strip_bytes), lines)
            partial = sums + (turn * TILE_ROWS * STRIPS * LINE if cuts > 1 else 0)
            left = (address(x) + row * x.strides[0] + left_bytes(weights, start), x.strides[0])
            tile(weights, rows, left, strips, steps, (partial, STRIPS * LINE), start > 0, ahead)
            if done:
                _finish(partial, rows, affine, out, row, panel, mode)


@serial
def _multiply_share(
    x: np.ndarray,
    weights: np.ndarray,
    affine: np.ndarray,
    out: np.ndarray,
    mode: int,
    sums: np.ndarray,
    tickets: np.ndarray,
    thread: int,
    blocking: tuple[int, int],
) -> None:
    """Compute one thread's part of the product.

    Two threads work through one run of tiles from its two ends, until they meet. So a core that is slowed
    holds up no other, and yet each knows which weights to fetch next.
    """
    panels = len(weights)
    block_rows, panel_bytes = blocking
    blocks = max(-(-len(x) // block_rows), 1)
    tiles = -(-len(x) // (blocks * TILE_ROWS))  # in a block
    total = blocks * panels * tiles
    backwards = thread % 2
    pair = thread - backwards
    begin, end = total * pair // len(sums), total * min(pair + 2, len(sums)) // len(sums)
    size = end - begin
    counter = address(tickets[pair])  # of the tiles that the pair has taken
    while begin < end:
        in_panel = (end - 1) % tiles + 1 if backwards else tiles - begin % tiles
        count = min(in_panel, max(size - take_tickets(counter, 0), 0) // 3 + 1)  # fewer as they near
        count = min(count, size - take_tickets(counter, count))
        if count <= 0:
            return
        if backwards:
            first = end = end - count
        else:
            first = begin
            begin += count
        block, panel = divmod(first // tiles, panels)
        order = (panel, panel - 1 if backwards else panel + 1)
        span = (block * tiles + first % tiles, count, blocks * tiles)
        multiply_panel(
            x, weights, affine, out, mode, address(sums[thread]), order, span, None, 0, panel_bytes
        )


def kernel(
    x: np.ndarray,
    norm: np.ndarray,
    epsilon: float,
    weights: np.ndarray,
    affine: np.ndarray,
    out: np.ndarray,
    mode: int,
    left: np.ndarray,
    sums: np.ndarray,
    tickets: np.ndarray,
    block_rows: int,
    panel_bytes: int,
) -> None:
    """Multiply x by packed weights, with each column's scale and bias from `affine`. `tickets` must be zeros.

    `block_rows`, at most BLOCK_ROWS, and `panel_bytes` say how much is worked on at a time. They change no bit.
    """
    for row in prange(len(x)):
        source = address(x[row])
        prepare(weights, source, x.shape[1], address(norm) if len(norm) else 0, epsilon, address(left[row]))
    for thread in prange(len(sums)):
        _multiply_share(
            left, weights, affine, out, mode, sums, tickets, np.int64(thread), (block_rows, panel_bytes)
        )


def signature(number: types.Type) -> tuple[types.Type, ...]:
    matrix = types.float32[:, ::1]
    weights = types.Array(number, 4, "C")
    norm = types.float32[::1]
    tickets = types.int64[:, ::1]
    count = types.int64
    return matrix, norm, types.float64, weights, matrix, matrix, count, matrix, matrix, tickets, count, count
