"""Sort a step's tokens by expert, and mix the experts' outputs again. Each is one launch, with no atomics."""

# Triton's language and launches do not follow Python's types.
# pyright: reportArgumentType=false, reportAttributeAccessIssue=false, reportCallIssue=false
# pyright: reportOperatorIssue=false, reportIndexIssue=false, reportGeneralTypeIssues=false

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

SORT_BLOCK = 2048  # choices at a time
MIX_BLOCK = 1024  # numbers of a token in one program


@dataclass(frozen=True, slots=True)
class Routing:
    """Hold one row for each of each token's choices, sorted by expert. Every tensor is int32, and stays on the device.

    Expert e's tiles of rows are numbered from starts[e] // height + e. That leaves room for all of them whatever the
    experts before it have, at the price of at most one idle tile each.
    """

    sources: Tensor  # [rows] the token of each
    places: Tensor  # [tokens, k] the row of each choice
    starts: Tensor  # [experts + 1] where each expert's rows begin
    owners: Tensor  # [tiles] the expert of each


@triton.jit(do_not_specialize=["rows", "k", "height"])
def _sort_choices(
    chosen: tl.tensor, sources: tl.tensor, places: tl.tensor, starts: tl.tensor, owners: tl.tensor,
    rows: tl.tensor, k: tl.tensor, height: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Place one expert's rows. It counts the earlier experts' itself, so that no program waits for another."""
    expert = tl.program_id(0)
    lanes = tl.arange(0, BLOCK)
    earlier = tl.zeros([BLOCK], tl.int32)
    for start in range(0, rows, BLOCK):
        earlier += (tl.load(chosen + start + lanes, start + lanes < rows, 1 << 30) < expert).to(tl.int32)
    begin = tl.sum(earlier, 0)
    end = begin
    for start in range(0, rows, BLOCK):
        choice = start + lanes
        own = tl.load(chosen + choice, choice < rows, -1) == expert
        place = end + tl.cumsum(own.to(tl.int32), 0) - 1
        tl.store(places + choice, place, own)
        tl.store(sources + place, choice // k, own)
        end += tl.sum(own.to(tl.int32), 0)
    tl.store(starts, begin, expert == 0)
    tl.store(starts + expert + 1, end)
    last = end // height + expert
    for tile in range(begin // height + expert, last + 1, BLOCK):
        tl.store(owners + tile + lanes, expert, tile + lanes <= last)


@triton.jit(do_not_specialize=["adds"])
def _mix_choices(
    rows: tl.tensor, places: tl.tensor, shares: tl.tensor, out: tl.tensor, adds: tl.tensor, size: tl.tensor,
    K: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    d = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    if adds:
        total = tl.load(out + token * size + d, d < size, 0.0).to(tl.float32)
    for choice in tl.static_range(K):
        place = tl.load(places + token * K + choice).to(tl.int64)
        share = tl.load(shares + token * K + choice).to(tl.float32)
        total += share * tl.load(rows + place * size + d, d < size, 0.0).to(tl.float32)
    tl.store(out + token * size + d, total.to(out.dtype.element_ty), d < size)


def route(chosen: Tensor, experts: int, height: int) -> Routing:
    """Sort the choices [tokens, k], for tiles of `height` rows."""
    rows = chosen.numel()
    sizes = (rows, chosen.shape, experts + 1, rows // height + experts)
    parts = [chosen.new_empty(size, dtype=torch.int32) for size in sizes]
    _sort_choices[(experts,)](
        chosen.contiguous(), *parts, rows, chosen.shape[1], height, SORT_BLOCK, num_warps=8
    )
    return Routing(*parts)


def mix(rows: Tensor, routing: Routing, shares: Tensor, total: Tensor | None = None) -> Tensor:
    """Sum each token's rows by their shares [tokens, k], and add that to `total` if there is one."""
    (tokens, k), size = shares.shape, rows.shape[1]
    out = rows.new_empty(tokens, size) if total is None else total
    _mix_choices[(tokens, triton.cdiv(size, MIX_BLOCK))](
        rows, routing.places, shares.contiguous(), out, int(total is not None), size, k, MIX_BLOCK
    )
    return out
