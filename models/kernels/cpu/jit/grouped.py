"""Multiply rows that are grouped by the matrix that they take, whether the matrices are quantised or not.

A mixture of experts has a matrix for each expert, and a quantised linear layer has just one.
"""

import numpy as np
from numba import prange
from numba.core import types

from .matmul import PANEL_BYTES, multiply_panel, prepare
from .simd import address, serial, take_tickets
from .tile import TILE_ROWS
from .widening import Layout


@serial
def _multiply_share(
    x: np.ndarray,
    weights: np.ndarray,
    affine: np.ndarray,
    out: np.ndarray,
    mode: int,
    blocks: np.ndarray,
    layout: Layout,
    sums: np.ndarray,
    widened: np.ndarray,
    tickets: np.ndarray,
) -> None:
    """Multiply one thread's share. A ticket is one panel for one block, taken early so that it can be prefetched."""
    panels = weights.shape[1]
    total = len(blocks) * panels
    ticket = take_tickets(address(tickets), 1)
    while ticket < total:
        following = take_tickets(address(tickets), 1)
        block, panel = divmod(ticket, panels)
        matrix, begin, end = blocks[block, 0], blocks[block, 1], blocks[block, 2]
        next_block, next_panel = divmod(min(following, total - 1), panels)
        order = (panel, (blocks[next_block, 0] - matrix) * panels + next_panel)
        tiles = -(-(end - begin) // TILE_ROWS)
        multiply_panel(
            x[begin:end],
            weights[matrix],
            affine[matrix],
            out[begin:end],
            mode,
            address(sums),
            order,
            (np.int64(0), tiles, tiles),
            layout,
            address(widened),
            PANEL_BYTES,
        )
        ticket = following


def kernel(
    x: np.ndarray,
    sources: np.ndarray,
    norm: np.ndarray,
    epsilon: float,
    weights: np.ndarray,
    layout: Layout,
    affine: np.ndarray,
    blocks: np.ndarray,
    out: np.ndarray,
    mode: int,
    left: np.ndarray,
    sums: np.ndarray,
    widened: np.ndarray,
    tickets: np.ndarray,
) -> None:
    """Multiply row sources[i] of x into row i of `out`. Each of `blocks` is a matrix, its first row and its end.

    The other arguments are as for the plain matmul, with an axis of matrices in front of `weights` and `affine`.
    """
    code, scale_kind, inputs, group_words, scales, zeros = layout  # a parallel loop cannot take it whole
    for row in prange(len(sources)):
        source = address(x[sources[row]])
        prepare(weights, source, x.shape[1], address(norm) if len(norm) else 0, epsilon, address(left[row]))
    for thread in prange(len(sums)):
        own = (code, scale_kind, inputs, group_words, scales, zeros)
        _multiply_share(left, weights, affine, out, mode, blocks, own, sums[thread], widened[thread], tickets)


def signature(number: types.Type) -> tuple[types.Type, ...]:
    matrix = types.float32[:, ::1]
    integers = types.int64[::1]
    weights = (types.Array(number, 5, "C"), types.UniTuple(types.int64, 6), types.float32[:, :, ::1])
    rows = (matrix, integers, types.float32[::1], types.float64)
    return *rows, *weights, types.int64[:, ::1], matrix, types.int64, matrix, matrix, matrix, integers
