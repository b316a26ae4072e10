"""Round activations to FP8, by token or by group, in the same launch as the norm or the gate that makes them."""

# Triton's language and launches do not follow Python's types.
# pyright: reportArgumentType=false, reportAttributeAccessIssue=false, reportCallIssue=false
# pyright: reportOperatorIssue=false

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...quantised import FP8, FP8_MAX, LEAST_PEAK
from .pointwise import RmsNorm

BLOCK = 4096  # numbers of a token at a time


@dataclass(frozen=True, slots=True)
class Fp8Rows:
    """Hold rounded activations, laid out as cuBLAS wants them. It takes rows in fours, so the last may be unwritten."""

    codes: Tensor  # FP8 [rows, inputs]
    scales: Tensor  # float32 [groups, rows]
    count: int  # of the rows that are real


@triton.jit
def _read(
    row: tl.tensor,
    weight: tl.tensor,
    factor: tl.tensor,
    d: tl.tensor,
    SIZE: tl.constexpr,
    GATED: tl.constexpr,
) -> tl.tensor:
    x = tl.load(row + d, d < SIZE, 0.0).to(tl.float32)
    if GATED:
        x = x * tl.sigmoid(x) * tl.load(row + SIZE + d, d < SIZE, 0.0).to(tl.float32)
    if weight is not None:
        x = x * factor * tl.load(weight + d, d < SIZE, 0.0).to(tl.float32)
    return x


@triton.jit(do_not_specialize=["pitch"])
def _to_fp8(
    x: tl.tensor, weight: tl.tensor, codes: tl.tensor, scales: tl.tensor, pitch: tl.tensor, epsilon: tl.tensor,
    SIZE: tl.constexpr, GATED: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr,
    MOST: tl.constexpr, LEAST: tl.constexpr,
) -> None:  # fmt: skip
    """Round one token. Only the first pass over it reads memory, since the others find it in the cache."""
    token = tl.program_id(0).to(tl.int64)
    row = x + token * (2 * SIZE if GATED else SIZE)
    target = codes + token * SIZE
    lanes = tl.arange(0, BLOCK)
    factor = 1.0
    if weight is not None:
        squares = tl.zeros([BLOCK], tl.float32)
        for start in range(0, SIZE, BLOCK):
            given = tl.load(row + start + lanes, start + lanes < SIZE, 0.0).to(tl.float32)
            squares += given * given
        factor = tl.rsqrt(tl.sum(squares, 0) / SIZE + epsilon)
    if GROUP == SIZE:
        peaks = tl.zeros([BLOCK], tl.float32)
        for start in range(0, SIZE, BLOCK):
            peaks = tl.maximum(peaks, tl.abs(_read(row, weight, factor, start + lanes, SIZE, GATED)))
        scale = tl.maximum(tl.max(peaks, 0), LEAST) / MOST
        tl.store(scales + token, scale)
        for start in range(0, SIZE, BLOCK):
            values = _read(row, weight, factor, start + lanes, SIZE, GATED) / scale
            tl.store(target + start + lanes, values.to(codes.dtype.element_ty), start + lanes < SIZE)
    else:
        for start in range(0, SIZE, BLOCK):
            group = start // GROUP + tl.arange(0, BLOCK // GROUP)
            d = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
            own = _read(row, weight, factor, d, SIZE, GATED)
            own_scales = tl.maximum(tl.max(tl.abs(own), 1), LEAST) / MOST
            tl.store(scales + group * pitch + token, own_scales, group * GROUP < SIZE)
            tl.store(target + d, (own / own_scales[:, None]).to(codes.dtype.element_ty), d < SIZE)


def to_fp8(x: Tensor, group: int, norm: RmsNorm | None = None, gated: bool = False) -> Fp8Rows:
    """Round x [tokens, size], or its norm, or if `gated` silu of its first half times its second."""
    size = x.shape[1] // 2 if gated else x.shape[1]
    rows = len(x) + -len(x) % 4
    codes = x.new_empty(rows, size, dtype=FP8)
    scales = x.new_empty(triton.cdiv(size, group), rows, dtype=torch.float32)
    block = min(triton.next_power_of_2(size), BLOCK)
    _to_fp8[(len(x),)](
        x.contiguous(), norm and norm.weight, codes, scales, rows, norm.epsilon if norm else 0.0,
        size, gated, group, block, FP8_MAX, LEAST_PEAK, num_warps=8 if block > 2048 else 4,
    )  # fmt: skip
    return Fp8Rows(codes, scales, len(x))
