"""Read a matrix's numbers one turn of a loop at a time, and widen those that are quantised."""

# Triton's language and launches do not follow Python's types.
# pyright: reportArgumentType=false, reportAttributeAccessIssue=false, reportCallIssue=false
# pyright: reportOperatorIssue=false, reportIndexIssue=false, reportGeneralTypeIssues=false

import triton
import triton.language as tl


@triton.jit
def read_turn(
    rows: tl.tensor, turn: tl.tensor, size: tl.tensor, DEPTH: tl.constexpr, RAGGED: tl.constexpr
) -> tl.tensor:
    """Load the next DEPTH numbers of each of `rows` [rows, 1], which have `size`. Only RAGGED ones need a mask."""
    k = turn * DEPTH + tl.arange(0, DEPTH)[None, :]
    return tl.load(rows + k, k < size, 0.0) if RAGGED else tl.load(rows + k)


@triton.jit
def _read_in_words(numbers: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Load numbers by way of the 32-bit words that hold them, since a loop can prefetch nothing narrower."""
    BITS: tl.constexpr = numbers.dtype.element_ty.primitive_bitwidth
    word = tl.load(numbers.to(tl.pointer_type(tl.uint32)) + index // (32 // BITS))
    word >>= (index % (32 // BITS) * BITS).to(tl.uint32)
    if BITS < 32:
        word = word.to(tl.uint16 if BITS == 16 else tl.uint8)
    return word.to(numbers.dtype.element_ty, bitcast=True)


@triton.jit
def _spread(parts: tl.tensor, SPAN: tl.constexpr) -> tl.tensor:
    """Repeat each of a row's numbers SPAN times, unless it has only one."""
    ROWS: tl.constexpr = parts.shape[0]
    PARTS: tl.constexpr = parts.shape[1]
    if PARTS > 1:
        parts = tl.reshape(tl.broadcast_to(parts[:, :, None], [ROWS, PARTS, SPAN]), [ROWS, PARTS * SPAN])
    return parts


@triton.jit
def widen_turn(
    codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor, line: tl.tensor, turn: tl.tensor,
    inputs: tl.tensor, width: tl.tensor, lines: tl.tensor,
    BITS: tl.constexpr, GROUP: tl.constexpr, SPAN: tl.constexpr, DEPTH: tl.constexpr, RAGGED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return the next DEPTH weights of each `line` [lines, 1] in float32. Each SPAN of them lies within one group.

    With no GROUP, one scale serves a whole line, and is left to the caller. The values are then exact in 16 bits.
    """
    stored = read_turn(codes + line.to(tl.int64) * width, turn, width, DEPTH * BITS // 8, RAGGED)
    if BITS == 4:
        stored = tl.interleave(stored & 15, stored >> 4)
    if GROUP:
        group = tl.minimum(turn * DEPTH + tl.arange(0, DEPTH // SPAN) * SPAN, inputs - 1)[None, :] // GROUP
    else:
        group = tl.zeros([1, 1], tl.int32)
    if zeros is not None:
        zero = _read_in_words(zeros, group * BITS // 8 * lines + line).to(tl.int32) >> group * BITS % 8
        # A card converts integers slowly. In the low bits of 2**23 they are floats already.
        zero = (zero & (1 << BITS) - 1 | 0x4B000000).to(tl.float32, bitcast=True)
        values = (stored.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True) - _spread(zero, SPAN)
        unit = 1.0
    else:  # the small floats go by way of float16, which every card can widen
        wide = stored.to(tl.uint16)
        bits = (wide & 7) << 9 | (wide & 8) << 12 if BITS == 4 else (wide & 127) << 7 | (wide & 128) << 8
        values = bits.to(tl.float16, bitcast=True).to(tl.float32)
        unit = 16384.0 if BITS == 4 else 256.0
    if GROUP:
        values *= _spread(_read_in_words(scales, group * lines + line).to(tl.float32) * unit, SPAN)
    else:
        values *= unit
    return values


@triton.jit(do_not_specialize=["first", "count"])
def widen_lines(
    codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor, out: tl.tensor, first: tl.tensor, count: tl.tensor,
    inputs: tl.tensor, width: tl.tensor, lines: tl.tensor,
    BITS: tl.constexpr, GROUP: tl.constexpr, SPAN: tl.constexpr, DEPTH: tl.constexpr, LINES: tl.constexpr,
) -> None:  # fmt: skip
    """Write one tile of `out` [count, inputs], which takes the lines from `first` on."""
    row = (tl.program_id(1) * LINES + tl.arange(0, LINES))[:, None]
    line, turn = first + tl.minimum(row, count - 1), tl.program_id(0)
    values = widen_turn(
        codes, scales, zeros, line, turn, inputs, width, lines, BITS, GROUP, SPAN, DEPTH, True
    )
    if not GROUP:
        values *= tl.load(scales + line).to(tl.float32)
    k = turn * DEPTH + tl.arange(0, DEPTH)[None, :]
    tl.store(out + row * inputs + k, values.to(out.dtype.element_ty), (row < count) & (k < inputs))
