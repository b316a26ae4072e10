"""Matrix multiplication by packed weights, with a norm before it and a gate or a residual after it."""

from typing import Any

import numpy as np
from numba import prange

from .formats import GROUP, left_bytes, write_group
from .simd import (
    LANES,
    LINE,
    address,
    exp,
    fma,
    load,
    load_first,
    parallel,
    serial,
    splat,
    store_first,
    sum_lanes,
)
from .tile import STRIPS, TILE_ROWS, tile

STORE, ADD, GATE = 0, 1, 2  # what becomes of the product: out = y, out += y, out = silu(gate) * up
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
def _prepare(weights: np.ndarray, source: int, size: int, norm: int, epsilon: float, target: int) -> None:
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
def _finish(
    sums: int, rows: int, affine: np.ndarray, out: np.ndarray, row: int, panel: int, mode: int
) -> None:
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
            elif mode == ADD:
                value = value + load_first(target, width - column, 0)
            store_first(target, value, width - column)


@serial
def _multiply_share(
    x: np.ndarray,
    weights: np.ndarray,
    affine: np.ndarray,
    out: np.ndarray,
    mode: int,
    sums: int,
    thread: int,
    threads: int,
) -> None:
    panels, _, depth, _ = weights.shape
    strip_bytes = depth * LINE
    cuts = -(-STRIPS * strip_bytes // PANEL_BYTES)
    cut_depth = -(-depth // (cuts * LANES)) * LANES
    blocks = -(-len(x) // BLOCK_ROWS)
    for block in range(blocks):
        top = len(x) * block // blocks
        height = len(x) * (block + 1) // blocks - top
        tiles = -(-height // TILE_ROWS)
        # Threads split tiles, not whole panels, so that nine panels keep two threads equally busy.
        begin, end = panels * tiles * thread // threads, panels * tiles * (thread + 1) // threads
        for panel in range(begin // tiles, -(-end // tiles)):
            first, last = max(begin - panel * tiles, 0), min(end - panel * tiles, tiles)
            for start in range(0, depth, cut_depth):
                steps = min(cut_depth, depth - start)
                here = address(weights) + panel * STRIPS * strip_bytes + start * LINE
                strips = (here, here + strip_bytes, here + 2 * strip_bytes, here + 3 * strip_bytes)
                done = start + steps == depth
                following = here + (STRIPS * strip_bytes - start * LINE if done else steps * LINE)
                # Each tile fetches its part of the next weights, so that memory and arithmetic overlap.
                shares = max((last - first) // STRIPS, 1)
                pace = -(-LINE // shares)
                for index in range(first, last):
                    row = top + height * index // tiles
                    rows = top + height * (index + 1) // tiles - row
                    turn = index - first
                    ahead = following + turn % STRIPS * strip_bytes + turn // STRIPS * pace * steps
                    partial = sums + (turn * TILE_ROWS * STRIPS * LINE if cuts > 1 else 0)
                    left = (address(x) + row * x.strides[0] + left_bytes(weights, start), x.strides[0])
                    tile(
                        weights, rows, left, strips, steps, (partial, STRIPS * LINE), start > 0, (ahead, pace)
                    )
                    if done:
                        _finish(partial, rows, affine, out, row, panel, mode)


@parallel
def multiply(
    x: np.ndarray,
    norm: np.ndarray,
    epsilon: float,
    weights: np.ndarray,
    affine: np.ndarray,
    out: np.ndarray,
    mode: int,
    left: np.ndarray,
    sums: np.ndarray,
) -> None:
    """`affine` is each column's scale and bias. `left` and `sums` are room to work in."""
    for row in prange(len(x)):
        _prepare(
            weights,
            address(x[row]),
            x.shape[1],
            address(norm) if len(norm) else 0,
            epsilon,
            address(left[row]),
        )
    for thread in prange(len(sums)):
        _multiply_share(left, weights, affine, out, mode, address(sums[thread]), np.int64(thread), len(sums))
