"""Matrix multiplication by weights that are packed once, at load, into the order that the tile reads."""

import numpy as np
import torch
from numba import prange
from torch import Tensor, nn

from .memory import aligned, scratch
from .simd import LANES, LINE, address, exp, load, load_first, parallel, serial, splat, store_first
from .tile import STRIPS, TILE_COLUMNS, TILE_ROWS, tile

STORE, ADD, GATE = 0, 1, 2  # what becomes of the product: out = y, out += y, out = silu(gate) * up
PANEL_BYTES = 192 * 1024  # of weights in use; as much again is prefetched, and both stay in L2
BLOCK_ROWS = 86 * TILE_ROWS


@serial
def _finish(sums: int, rows: int, bias: np.ndarray, out: np.ndarray, row: int, panel: int, mode: int) -> None:
    width = out.shape[1]
    offset = address(bias) + panel * STRIPS * LINE
    strips = STRIPS // 2 if mode == GATE else STRIPS
    for r in range(rows):
        for s in range(strips):
            column = (panel * strips + s) * LANES
            target = address(out) + ((row + r) * width + column) * 4
            value = load(sums + (r * STRIPS + s) * LINE) + load(offset + s * LINE)
            if mode == GATE:
                up = load(sums + (r * STRIPS + s + 2) * LINE) + load(offset + (s + 2) * LINE)
                value = value / (splat(1) + exp(splat(0) - value)) * up
            elif mode == ADD:
                value = value + load_first(target, width - column, 0)
            store_first(target, value, width - column)


@serial
def _multiply_share(
    x: np.ndarray,
    weights: np.ndarray,
    bias: np.ndarray,
    out: np.ndarray,
    mode: int,
    sums: int,
    thread: int,
    threads: int,
) -> None:
    panels, _, depth, _ = weights.shape
    strip_bytes = depth * LINE
    cuts = -(-STRIPS * strip_bytes // PANEL_BYTES)
    cut_depth = -(-depth // cuts)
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
                    left = (address(x) + (row * depth + start) * 4, depth * 4)
                    tile(rows, left, strips, steps, (partial, STRIPS * LINE), start > 0, (ahead, pace))
                    if done:
                        _finish(partial, rows, bias, out, row, panel, mode)


@parallel
def _multiply(
    x: np.ndarray, weights: np.ndarray, bias: np.ndarray, out: np.ndarray, mode: int, sums: np.ndarray
) -> None:
    for thread in prange(len(sums)):
        _multiply_share(x, weights, bias, out, mode, address(sums[thread]), np.int64(thread), len(sums))


def _pad_rows(matrix: Tensor, multiple: int) -> Tensor:
    missing = -len(matrix) % multiple
    return torch.cat([matrix, matrix.new_zeros(missing, *matrix.shape[1:])]) if missing else matrix


def _interleave(gate: Tensor, up: Tensor) -> Tensor:
    """Give each panel half gate and half up columns, so that one tile holds both factors."""
    halves = [_pad_rows(part, TILE_COLUMNS // 2).unflatten(0, (-1, TILE_COLUMNS // 2)) for part in (gate, up)]
    return torch.cat(halves, dim=1).flatten(0, 1)


class PackedLinear(nn.Module):
    """`nn.Linear`, or with `gated` the pair silu(gate(x)) * up(x), whose weights come stacked."""

    def __init__(self, weight: Tensor, bias: Tensor | None, gated: bool = False) -> None:
        super().__init__()
        self.gated = gated
        self.in_features = weight.shape[1]
        self.out_features = len(weight) // 2 if gated else len(weight)
        bias = torch.zeros(len(weight)) if bias is None else bias
        if gated:
            weight, bias = _interleave(*weight.chunk(2)), _interleave(*bias.chunk(2))
        self.bias = _pad_rows(bias, TILE_COLUMNS).float().clone().numpy()
        strips = _pad_rows(weight, TILE_COLUMNS).unflatten(0, (-1, STRIPS, LANES)).transpose(2, 3)
        self.packed = aligned(strips.shape)  # [panels, strips, inputs, lanes]
        torch.from_numpy(self.packed).copy_(strips)

    def into(self, x: np.ndarray, out: np.ndarray, add: bool = False) -> np.ndarray:
        """Write or add the product of x [rows, inputs] to out [rows, outputs]."""
        sums = scratch("sums", torch.get_num_threads(), BLOCK_ROWS * TILE_COLUMNS)
        _multiply(x, self.packed, self.bias, out, GATE if self.gated else ADD if add else STORE, sums)
        return out

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, self.in_features).contiguous().numpy()
        out = self.into(rows, self._output(len(rows)))
        return torch.from_numpy(out).view(*x.shape[:-1], self.out_features)

    def _output(self, rows: int) -> np.ndarray:
        return np.empty((rows, self.out_features), np.float32)


class PackedHead(PackedLinear):
    """The output head. Logits are too large to allocate afresh, so each call overwrites the last one's."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        # Pythia's logits lie near 1,000. Summing what they all share apart keeps its rounding out of a softmax.
        sample = weight[:: len(weight) // 1000 + 1].float()
        mean = sample.mean(0)
        lopsided = mean.norm() > (sample - mean).norm(dim=1).mean()
        super().__init__(weight - mean if lopsided else weight, bias)
        self.shared = mean if lopsided else None

    def forward(self, x: Tensor) -> Tensor:
        logits = super().forward(x)
        return logits if self.shared is None else logits.add_((x @ self.shared)[..., None])

    def _output(self, rows: int) -> np.ndarray:
        return scratch("logits", rows, self.out_features)
