"""Choose tokens on the device, with no sort. The same seed draws the same token as it does on a CPU.

top-k and top-p search for the least weight that they keep. The best of each of SHORT lanes of the vocabulary give a
bound on that, so the search itself goes over the short list of tokens that reach the bound.
"""

# Triton's language and launches do not follow Python's types.
# pyright: reportArgumentType=false, reportAttributeAccessIssue=false, reportCallIssue=false
# pyright: reportOperatorIssue=false, reportAssignmentType=false
# pyright: reportReturnType=false

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from ...hardware.transfers import upload
from ...step import RACE_BLOCK
from ..plain import sampling as plain

MASK_BLOCK = 4096
SHORT = 4096  # tokens. If more reach the bound, the search goes over them all


@triton.jit
def _load(row: tl.tensor, at: tl.tensor, size: tl.tensor) -> tl.tensor:
    x = tl.load(row + at, at < size, -float("inf"))
    return tl.where(x == x, x, -float("inf"))


@triton.jit
def _weights(
    row: tl.tensor, at: tl.tensor, peak: tl.tensor, inverse: tl.tensor, floor: tl.tensor, size: tl.tensor
) -> tl.tensor:
    weights = tl.exp((_load(row, at, size) - peak) * inverse)
    return tl.where(weights >= floor, weights, 0.0)


@triton.jit
def _total(
    row: tl.tensor,
    peak: tl.tensor,
    inverse: tl.tensor,
    floor: tl.tensor,
    size: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    total = tl.zeros([BLOCK], tl.float32)
    for start in range(0, size, BLOCK):
        total += _weights(row, start + tl.arange(0, BLOCK), peak, inverse, floor, size)
    return tl.sum(total, 0)


@triton.jit
def _floor_for(
    row: tl.tensor, peak: tl.tensor, inverse: tl.tensor, floor: tl.tensor, target: tl.tensor,
    by_count: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Find the highest floor that keeps `target`, by weight or by count. Each pass finds four bits of the float."""
    least_worth = tl.where(by_count, 1.0, 0.0)  # no weight is above 1
    found = tl.full([], 0, tl.int32)
    for turn in range(8):
        bits = found + tl.arange(0, 16) * tl.maximum(tl.full([], 1 << 26, tl.int32) >> (4 * turn), 1)
        kept = tl.zeros([16, BLOCK], tl.float32)
        for start in range(0, size, BLOCK):
            weights = _weights(row, start + tl.arange(0, BLOCK), peak, inverse, floor, size)
            worth = tl.where(weights > 0, tl.maximum(weights, least_worth), 0.0)
            kept += tl.where(
                weights.to(tl.int32, bitcast=True)[None, :] >= bits[:, None], worth[None, :], 0.0
            )
        found = tl.max(tl.where((tl.sum(kept, 1) >= target) & (bits <= 0x3F800000), bits, found), 0)
    return tl.maximum(found.to(tl.float32, bitcast=True), floor)


@triton.jit
def _least_kept(
    row: tl.tensor, short: tl.tensor, peak: tl.tensor, inverse: tl.tensor, floor: tl.tensor,
    top_k: tl.tensor, top_p: tl.tensor, SIZE: tl.constexpr, SHORT: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Find the least weight that top-k and then top-p keep. `short` comes with each lane's best logit."""
    by_count = (top_k > 0) & (top_k < SIZE)
    target = top_k
    if not by_count:
        target = top_p * _total(row, peak, inverse, floor, SIZE, SHORT)
    floor = _floor_for(short, peak, inverse, floor, target, by_count, SHORT, BLOCK)
    tl.debug_barrier()
    count = tl.full([], 0, tl.int32)
    for start in range(0, SIZE, SHORT):
        at = start + tl.arange(0, SHORT)
        reaches = (_weights(row, at, peak, inverse, floor, SIZE) > 0).to(tl.int32)
        place = count + tl.cumsum(reaches, 0) - 1
        tl.store(short + place, _load(row, at, SIZE), (reaches > 0) & (place < SHORT))
        count += tl.sum(reaches, 0)
    tl.debug_barrier()
    if count > SHORT:
        short, count = row, tl.full([], SIZE, tl.int32)
    floor = _floor_for(short, peak, inverse, floor, target, by_count, count, BLOCK)
    if by_count & (top_p < 1):
        target = top_p * _total(short, peak, inverse, floor, count, BLOCK)
        floor = _floor_for(short, peak, inverse, floor, target, not by_count, count, BLOCK)
    return floor


@triton.jit
def _arrival(seed: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Draw an exponentially distributed number that depends on the seed and the index alone (SplitMix64)."""
    bits = seed + (index + 1).to(tl.uint64) * tl.full([], 0x9E3779B97F4A7C15, tl.uint64)
    bits = (bits ^ (bits >> 30)) * tl.full([], 0xBF58476D1CE4E5B9, tl.uint64)
    bits = (bits ^ (bits >> 27)) * tl.full([], 0x94D049BB133111EB, tl.uint64)
    return -tl.log(((bits >> 12).to(tl.float64) + 0.5) * 2.0**-52)


@triton.jit
def _choose(
    logits: tl.tensor, settings: tl.tensor, seeds: tl.tensor, shorts: tl.tensor, out: tl.tensor,
    SIZE: tl.constexpr, RACE: tl.constexpr, SHORT: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0).to(tl.int64)
    row = logits + index * SIZE
    own = settings + index * 4
    temperature, top_k, top_p, min_p = tl.load(own), tl.load(own + 1), tl.load(own + 2), tl.load(own + 3)
    peaks = tl.full([SHORT], -float("inf"), tl.float32)
    places = tl.zeros([SHORT], tl.int32)
    for start in range(0, SIZE, SHORT):
        at = start + tl.arange(0, SHORT)
        x = _load(row, at, SIZE)
        peaks, places = tl.maximum(peaks, x), tl.where(x > peaks, at, places)
    peak = tl.max(peaks, 0)
    token = tl.min(tl.where(peaks == peak, places, SIZE), 0)
    if tl.abs(peak) == float("inf"):
        token = token * 0 - 1
    elif temperature >= 1e-6:
        inverse = 1 / temperature
        floor = tl.full([], 1e-30, tl.float32)
        if ((top_k > 0) & (top_k < SIZE)) | (top_p < 1):
            short = shorts + index * SHORT
            tl.store(short + tl.arange(0, SHORT), peaks)
            tl.debug_barrier()
            floor = _least_kept(row, short, peak, inverse, floor, top_k, top_p, SIZE, SHORT, BLOCK)
        floor = tl.maximum(floor, min_p)
        seed = tl.load(seeds + index).to(tl.uint64, bitcast=True)
        # Blocks race by their weight, and then the winner's tokens do.
        speeds = tl.zeros([16], tl.float64)
        winners = tl.zeros([16], tl.int32)
        for base in range(0, SIZE, 16 * RACE):
            blocks = base + tl.arange(0, 16) * RACE
            weights = _weights(row, blocks[:, None] + tl.arange(0, RACE)[None, :], peak, inverse, floor, SIZE)
            speed = tl.sum(weights, 1).to(tl.float64) / _arrival(seed, SIZE + blocks)
            speeds, winners = tl.maximum(speeds, speed), tl.where(speed > speeds, blocks, winners)
        runners = tl.min(tl.where(speeds == tl.max(speeds, 0), winners, SIZE), 0) + tl.arange(0, RACE)
        paces = _weights(row, runners, peak, inverse, floor, SIZE).to(tl.float64) / _arrival(seed, runners)
        token = tl.min(tl.where(paces == tl.max(paces, 0), runners, SIZE), 0)
    tl.store(out + index, token.to(tl.int64))


@triton.jit
def _mask(
    logits: tl.tensor, rows: tl.tensor, allowed: tl.tensor,
    SIZE: tl.constexpr, WORDS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0).to(tl.int64)
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    words = tl.load(allowed + index * WORDS + at // 32, at < SIZE, -1)
    forbidden = ((words >> (at % 32)) & 1) == 0
    row = logits + tl.load(rows + index) * SIZE
    tl.store(row + at, tl.full([BLOCK], -float("inf"), tl.float32), forbidden)


class Sampling(plain.Sampling):
    """Mask logits and draw tokens, each in one launch. The logits that it masks must be contiguous."""

    def mask_logits(self, logits: Tensor, rows: Tensor, allowed: Tensor) -> None:
        size = logits.shape[1]
        grid = (len(rows), triton.cdiv(size, MASK_BLOCK))
        _mask[grid](logits, rows, allowed, size, allowed.shape[1], MASK_BLOCK)

    def choose_tokens(self, logits: Tensor, settings: np.ndarray, seeds: np.ndarray) -> Tensor:
        device = logits.device
        out = torch.empty(len(logits), dtype=torch.int64, device=device)
        _choose[(len(logits),)](
            logits.contiguous(), upload(settings.astype(np.float32), device), upload(seeds.view(np.int64), device),
            logits.new_empty(len(logits), SHORT), out, logits.shape[1], RACE_BLOCK, SHORT, min(SHORT, 1024),
            num_warps=8,
        )  # fmt: skip
        return out
