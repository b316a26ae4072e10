"""Run a recurrent layer's convolution and scan. Short chunks go token by token, and prompts many at a time."""

# Triton's language and launches do not follow Python's types.
# pyright: reportArgumentType=false, reportAttributeAccessIssue=false, reportCallIssue=false
# pyright: reportOperatorIssue=false, reportAssignmentType=false
# pyright: reportGeneralTypeIssues=false

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...operations import StateShape
from ..choosing.candidates import Contest, Work
from ..plain import recurrence as plain
from ..stage_kernels import Kernels
from .chunked_scan import Pieces, scan_in_pieces
from .step import DeviceStep

CHANNELS_AT_ONCE = 256
SCAN_REGISTERS = 96  # left to itself, the compiler takes fewer on sm_89, and spills in the loop
STATE_NUMBERS = 4096  # that one program holds
TOKENS_AT_ONCE = 8  # in a convolution
FEWEST_IN_PIECES = 8  # tokens of a chunk
PIECES = (Pieces(32, 32, 8), Pieces(64, 32, 8), Pieces(32, 16, 4))


@triton.jit(do_not_specialize=["tokens"])
def _convolve_all(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor, states: tl.tensor, slots: tl.tensor,
    saves: tl.tensor, tokens: tl.tensor, STRIDE: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr,
    TOKENS: tl.constexpr, BLOCK: tl.constexpr, ACTIVATED: tl.constexpr,
) -> None:  # fmt: skip
    """Convolve some tokens as if the step were one row, which is wrong only where a chunk starts."""
    token = (tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS))[:, None]
    channel = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    real = (tl.load(slots + token, token < tokens, -1) >= 0) & (channel < CHANNELS)
    save = tl.load(saves + token, token < tokens, -1).to(tl.int64)
    total = tl.zeros([TOKENS, BLOCK], tl.float32)
    for tap in tl.static_range(TAPS):
        back = token - (TAPS - 1) + tap
        inputs = tl.load(x + back * CHANNELS + channel, real & (back >= 0), 0.0).to(tl.float32)
        total += inputs * tl.load(weight + tap * CHANNELS + channel, channel < CHANNELS, 0.0).to(tl.float32)
        if tap > 0:
            tl.store(states + save * STRIDE + (tap - 1) * CHANNELS + channel, inputs, real & (save >= 0))
    if bias is not None:
        total += tl.load(bias + channel, channel < CHANNELS, 0.0).to(tl.float32)
    if ACTIVATED:
        total *= tl.sigmoid(total)
    tl.store(out + token * CHANNELS + channel, total.to(out.dtype.element_ty), real)


@triton.jit
def _convolve_ends(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor, states: tl.tensor, chunks: tl.tensor,
    saves: tl.tensor, STRIDE: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr, ACTIVATED: tl.constexpr,
) -> None:  # fmt: skip
    """Convolve the tokens of one chunk that read its state, and its last, after which it writes that."""
    chunk = chunks + tl.program_id(0) * 4
    first, count = tl.load(chunk).to(tl.int64), tl.load(chunk + 1)
    origin, own = tl.load(chunk + 2).to(tl.int64), tl.load(chunk + 3).to(tl.int64)
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    tap = tl.arange(0, ROWS)[:, None]
    real = (tap < TAPS) & (channel < CHANNELS)[None, :]
    weights = tl.load(weight + tap * CHANNELS + channel[None, :], real, 0.0).to(tl.float32)
    for turn in range(tl.minimum(count, TAPS)):
        offset = tl.where(turn < TAPS - 1, turn, count - 1)
        # Each tap's input is a token of the chunk, or else one that the state remembers.
        back = offset - (TAPS - 1) + tap
        given = x + (first + back) * CHANNELS + channel[None, :]
        inputs = tl.load(given, real & (back >= 0), 0.0).to(tl.float32)
        remembered = states + origin * STRIDE + (offset + tap) * CHANNELS + channel[None, :]
        inputs += tl.load(remembered, real & (back < 0) & (origin + 0 * tap >= 0), 0.0)
        total = tl.sum(inputs * weights, 0)
        if bias is not None:
            total += tl.load(bias + channel, channel < CHANNELS, 0.0).to(tl.float32)
        if ACTIVATED:
            total *= tl.sigmoid(total)
        target = out + (first + offset) * CHANNELS + channel
        tl.store(target, total.to(out.dtype.element_ty), channel < CHANNELS)
        kept = states + (tap - 1) * CHANNELS + channel[None, :]
        save = tl.load(saves + first + offset).to(tl.int64)
        if save >= 0:
            tl.store(kept + save * STRIDE, inputs, real & (tap > 0))
        if offset == count - 1:
            tl.debug_barrier()  # other threads may still be reading the state that this replaces
            tl.store(kept + own * STRIDE, inputs, real & (tap > 0))


@triton.jit
def _scan(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, decay: tl.tensor, rate: tl.tensor, out: tl.tensor,
    states: tl.tensor, chunks: tl.tensor, saves: tl.tensor, STRIDE: tl.constexpr, HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, DELTA: tl.constexpr, FEWEST_IN_PIECES: tl.constexpr,
) -> None:  # fmt: skip
    """Carry some columns of one head's state through one short chunk, in registers."""
    chunk = chunks + tl.program_id(0) * 4
    first, count = tl.load(chunk).to(tl.int64), tl.load(chunk + 1)
    origin, own = tl.load(chunk + 2).to(tl.int64), tl.load(chunk + 3).to(tl.int64)
    if count == 0 or count >= FEWEST_IN_PIECES:  # the former is padding
        return
    head = tl.program_id(1)
    row = tl.arange(0, ROWS)
    column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    cells = states + (head * KEY_SIZE + row[:, None]) * VALUE_SIZE + column[None, :]
    real = (row < KEY_SIZE)[:, None] & (column < VALUE_SIZE)[None, :]
    state = tl.load(cells + origin * STRIDE, real & (origin + 0 * row[:, None] >= 0), 0.0)
    for offset in range(count):
        token = first + offset
        keyed = (token * KEY_HEADS + head // (HEADS // KEY_HEADS)) * KEY_SIZE + row
        valued = (token * HEADS + head) * VALUE_SIZE + column
        k = tl.load(key + keyed, row < KEY_SIZE, 0.0).to(tl.float32)[:, None]
        q = tl.load(query + keyed, row < KEY_SIZE, 0.0).to(tl.float32)[:, None]
        written = tl.load(value + valued, column < VALUE_SIZE, 0.0).to(tl.float32)
        state *= tl.load(decay + token * HEADS + head)
        if DELTA:
            written -= tl.sum(k * state, 0)
        state += k * (tl.load(rate + token * HEADS + head) * written)[None, :]
        tl.store(out + valued, tl.sum(q * state, 0).to(out.dtype.element_ty), column < VALUE_SIZE)
        save = tl.load(saves + token).to(tl.int64)
        if save >= 0:
            tl.store(cells + save * STRIDE, state, real)
    tl.store(cells + own * STRIDE, state, real)


class Recurrence(plain.Recurrence):
    """Run these kernels on the plain one's states. Their outputs start as zeros, which is what padding keeps."""

    fits_graphs = True

    @classmethod
    def contests(cls, shape: StateShape, kernels: Kernels) -> list[Contest]:
        return [Contest(Work.PROMPTS, size, PIECES) for size in (1024, 8192)] if shape.heads else []

    def __init__(self, kernels: Kernels, shape: StateShape) -> None:
        super().__init__(kernels, shape)
        self._choice = kernels.choice(self, shape)

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, step: DeviceStep) -> Tensor:
        shape = self.shape
        assert step.state_chunks is not None
        out = x.new_zeros(x.shape)
        given = (x.contiguous(), weight, bias, out, self.states()[0])
        sizes = (self.state_bytes // 4, shape.channels, shape.taps)
        blocks = triton.cdiv(shape.channels, CHANNELS_AT_ONCE)
        if len(step.prefills):
            _convolve_all[(triton.cdiv(len(x), TOKENS_AT_ONCE), blocks)](
                *given,
                step.slots,
                step.saves,
                len(x),
                *sizes,
                TOKENS_AT_ONCE,
                CHANNELS_AT_ONCE,
                shape.activated,
            )
        _convolve_ends[(len(step.state_chunks), blocks)](
            *given, step.state_chunks, step.saves, *sizes, triton.next_power_of_2(shape.taps), CHANNELS_AT_ONCE,
            shape.activated,
        )  # fmt: skip
        return out

    def scan(
        self, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, rate: Tensor, step: DeviceStep
    ) -> Tensor:
        shape = self.shape
        assert step.state_chunks is not None
        rows = triton.next_power_of_2(shape.key_size)
        columns = min(triton.next_power_of_2(shape.value_size), max(STATE_NUMBERS // rows, 1))
        out = torch.zeros(value.shape, dtype=value.dtype, device=value.device)
        inputs = [one.contiguous() for one in (query, key, value, decay, rate)]
        places = (self.states()[1], step.state_chunks, step.saves)
        _scan[(len(step.state_chunks), shape.heads, triton.cdiv(shape.value_size, columns))](
            *inputs, out, *places, self.state_bytes // 4, shape.heads, shape.key_heads, shape.key_size,
            shape.value_size, rows, columns, shape.delta, FEWEST_IN_PIECES, maxnreg=SCAN_REGISTERS,
        )  # fmt: skip
        if len(step.prefills):
            pieces = self._choice.at(len(out), Work.PROMPTS)
            scan_in_pieces(inputs, out, *places, shape, pieces, FEWEST_IN_PIECES)
        return out
