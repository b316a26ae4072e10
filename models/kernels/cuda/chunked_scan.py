"""Carry a recurrent layer's state through a prompt a piece at a time, in matmuls, and not token by token.

Within a piece, with g the running sum of the log decays and S the state before it, the tokens write
W = T rate (V - exp(g) K S). T inverts I + A, where A[t, s] = rate[t] exp(g[t] - g[s]) K[t]·K[s] for s < t. Without the
delta rule W is just rate V. The outputs and the next state are then sums over W.
"""

# Triton's language and launches do not follow Python's types.
# pyright: reportArgumentType=false, reportAttributeAccessIssue=false, reportCallIssue=false
# pyright: reportOperatorIssue=false, reportAssignmentType=false

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...operations import StateShape

# So many programs share the chunks between them. One for each would mostly find a decoding row, and end.
LANES = 32


@dataclass(frozen=True)
class Pieces:
    """Hold how many tokens a piece has, how many columns of a head's state one program carries, and its warps."""

    tokens: int
    columns: int
    warps: int

    def __str__(self) -> str:
        return f"Triton, {self.tokens} tokens by {self.columns} columns"


@triton.jit
def _running_logs(decay: tl.tensor, real: tl.tensor) -> tl.tensor:
    logs = tl.log(tl.maximum(tl.load(decay, real, 1.0), 1e-37))
    return tl.cumsum(tl.where(logs == logs, logs, 0.0), 0)


@triton.jit(do_not_specialize=["tokens"])
def _relate(
    query: tl.tensor, key: tl.tensor, decay: tl.tensor, rate: tl.tensor, scores: tl.tensor, inverses: tl.tensor,
    tokens: tl.tensor, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, ROWS: tl.constexpr,
    PIECE: tl.constexpr, LEVELS: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """Find the decayed Q·K and T, for one head and PIECE adjacent tokens of the step, whichever rows they are of.

    Both are triangular, so the block for any run of those tokens is what that run alone would have got.
    """
    head = tl.program_id(1)
    t = tl.arange(0, PIECE)
    token = tl.program_id(0).to(tl.int64) * PIECE + t
    real = token < tokens
    d = tl.arange(0, ROWS)[None, :]
    keyed = (token[:, None] * KEY_HEADS + head // (HEADS // KEY_HEADS)) * KEY_SIZE + d
    paired = (token[:, None] * HEADS + head) * PIECE + t[None, :]
    k = tl.load(key + keyed, real[:, None] & (d < KEY_SIZE), 0.0)
    q = tl.load(query + keyed, real[:, None] & (d < KEY_SIZE), 0.0)
    g = _running_logs(decay + token * HEADS + head, real)
    fading = tl.exp(tl.minimum(g[:, None] - g[None, :], 0.0))
    s = tl.dot(q, tl.trans(k), input_precision=PRECISION) * fading
    # A NaN stays in its own row.
    s = tl.where((t[:, None] >= t[None, :]) & (tl.abs(s) < float("inf")), s, 0.0)
    tl.store(scores + paired, s.to(scores.dtype.element_ty), real[:, None])
    if inverses is not None:
        a = tl.dot(k, tl.trans(k), input_precision=PRECISION) * fading
        a *= tl.load(rate + token * HEADS + head, real, 0.0)[:, None]
        a = tl.where((t[:, None] > t[None, :]) & (tl.abs(a) < float("inf")), a, 0.0)
        # Blocks on the diagonal are joined in pairs. A power series would be shorter, and blow up on repeated keys.
        apart = t[:, None] ^ t[None, :]
        inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -a, 0.0))
        for level in range(1, LEVELS):
            between = tl.dot(inverse, tl.where(apart >> level == 1, a, 0.0), input_precision=PRECISION)
            inverse -= tl.dot(between, inverse, input_precision=PRECISION)
        tl.store(inverses + paired, inverse.to(inverses.dtype.element_ty), real[:, None])


@triton.jit(do_not_specialize=["chunk_count"])
def _scan_pieces(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, decay: tl.tensor, rate: tl.tensor, scores: tl.tensor,
    inverses: tl.tensor, out: tl.tensor, states: tl.tensor, chunks: tl.tensor, saves: tl.tensor,
    chunk_count: tl.tensor, STRIDE: tl.constexpr, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    PIECE: tl.constexpr, FEWEST: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """Carry some columns of one head's state through each of this lane's chunks that has FEWEST tokens or more."""
    narrow = out.dtype.element_ty  # of the matmuls' factors. The state and all sums are float32
    head = tl.program_id(1)
    t = tl.arange(0, PIECE)
    d = tl.arange(0, ROWS)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    cells = (head * KEY_SIZE + d[:, None]) * VALUE_SIZE + column[None, :]
    in_state = (d < KEY_SIZE)[:, None] & (column < VALUE_SIZE)[None, :]
    for index in range(tl.program_id(2), chunk_count, tl.num_programs(2)):
        chunk = chunks + index * 4
        begin, count = tl.load(chunk), tl.load(chunk + 1)
        if count >= FEWEST:
            end, origin = begin + count, tl.load(chunk + 2).to(tl.int64)
            state = tl.load(states + origin * STRIDE + cells, in_state & (origin + 0 * cells >= 0), 0.0)
            while begin < end:
                # A piece keeps to the tokens that were related together, and ends where a state must be saved.
                base = begin // PIECE * PIECE
                token = base + t
                real = (token >= begin) & (token < end)
                is_saved = tl.load(saves + token, real, -1) >= 0
                stop = tl.min(tl.where(is_saved, token + 1, tl.minimum(end, base + PIECE)), 0)
                real = real & (token < stop)
                own = token * HEADS + head
                keyed = (token[:, None] * KEY_HEADS + head // (HEADS // KEY_HEADS)) * KEY_SIZE + d[None, :]
                valued = own[:, None] * VALUE_SIZE + column[None, :]
                paired = own[:, None] * PIECE + t[None, :]
                has_key = real[:, None] & (d < KEY_SIZE)[None, :]
                has_value = real[:, None] & (column < VALUE_SIZE)[None, :]
                g = _running_logs(decay + own, real)
                before = state.to(narrow)
                mixed = tl.dot(tl.load(query + keyed, has_key, 0.0), before, input_precision=PRECISION)
                k = tl.load(key + keyed, has_key, 0.0)
                written = tl.load(value + valued, has_value, 0.0).to(tl.float32)
                if inverses is not None:
                    written -= tl.exp(g)[:, None] * tl.dot(k, before, input_precision=PRECISION)
                written *= tl.load(rate + own, real, 0.0)[:, None]
                if inverses is not None:
                    inverse = tl.load(inverses + paired, real[:, None], 0.0)
                    written = tl.dot(inverse, written.to(narrow), input_precision=PRECISION)
                within = tl.load(scores + paired, real[:, None], 0.0)
                mixed = tl.dot(
                    within, written.to(narrow), mixed * tl.exp(g)[:, None], input_precision=PRECISION
                )
                tl.store(out + valued, mixed.to(narrow), has_value)
                whole = tl.min(g, 0)  # the last, since no decay is above 1
                written *= tl.exp(whole - g)[:, None]
                state = tl.dot(
                    tl.trans(k), written.to(narrow), state * tl.exp(whole), input_precision=PRECISION
                )
                save = tl.load(saves + stop - 1).to(tl.int64)
                if save >= 0:
                    tl.store(states + save * STRIDE + cells, state, in_state)
                begin = stop
            tl.store(states + tl.load(chunk + 3).to(tl.int64) * STRIDE + cells, state, in_state)


def scan_in_pieces(
    inputs: list[Tensor], out: Tensor, states: Tensor, chunks: Tensor, saves: Tensor,
    shape: StateShape, pieces: Pieces, fewest: int,
) -> None:  # fmt: skip
    """Scan each chunk of at least `fewest` tokens. `inputs` are the query, key, value, decay and rate."""
    query, key, value, decay, rate = inputs
    query, key = query.to(out.dtype), key.to(out.dtype)
    heads = (shape.heads, shape.key_heads, shape.key_size)
    rows = max(triton.next_power_of_2(shape.key_size), 16)
    precision = "tf32x3" if out.dtype == torch.float32 else "tf32"
    scores = out.new_empty(*decay.shape, pieces.tokens)
    inverses = torch.empty_like(scores) if shape.delta else None
    _relate[(triton.cdiv(len(out), pieces.tokens), shape.heads)](
        query, key, decay, rate, scores, inverses, len(out), *heads, rows, pieces.tokens,
        pieces.tokens.bit_length() - 1, precision,
    )  # fmt: skip
    _scan_pieces[(triton.cdiv(shape.value_size, pieces.columns), shape.heads, min(len(chunks), LANES))](
        query, key, value, decay, rate, scores, inverses, out, states, chunks, saves, len(chunks), states.stride(0),
        *heads, shape.value_size, rows, pieces.columns, pieces.tokens, fewest, precision,
        num_warps=pieces.warps, num_stages=1,
    )  # fmt: skip
