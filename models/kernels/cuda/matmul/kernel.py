"""Multiply on the tensor cores: by floats, by FP8, or by quantised weights that are widened as they are read."""

# Triton's language and launches do not follow Python's types.
# pyright: reportArgumentType=false, reportAttributeAccessIssue=false, reportCallIssue=false
# pyright: reportOperatorIssue=false, reportIndexIssue=false, reportGeneralTypeIssues=false

import triton
import triton.language as tl

from .widening import read_turn, widen_turn


@triton.jit
def _place_in_band(
    program: tl.tensor, down: tl.tensor, across: tl.tensor, BAND: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Find a program's tile among `down` by `across`. Each BAND tiles of rows go through the columns together."""
    first, within = program // (BAND * across) * BAND, program % (BAND * across)
    height = tl.minimum(down - first, BAND)
    return first + within % height, within // height


@triton.jit
def _store(
    out: tl.tensor, sums: tl.tensor, row: tl.tensor, column: tl.tensor, end: tl.tensor, size: tl.tensor,
    adds: tl.tensor,
) -> None:  # fmt: skip
    target = out + row[:, None].to(tl.int64) * size + column[None, :]
    inside = (row < end)[:, None] & (column < size)[None, :]
    if adds:
        sums += tl.load(target, inside, 0.0).to(tl.float32)
    tl.store(target, sums.to(out.dtype.element_ty), inside)


# Sizes, and whatever acts only outside the loop, are not constants. So one compilation serves a model's matrices.
@triton.jit(do_not_specialize=["rows", "pitch", "gathers", "adds"])
def multiply_tile(
    x: tl.tensor, x_scales: tl.tensor, numbers: tl.tensor, scales: tl.tensor, zeros: tl.tensor, orders: tl.tensor,
    bias: tl.tensor, sources: tl.tensor, starts: tl.tensor, owners: tl.tensor, out: tl.tensor,
    rows: tl.tensor, pitch: tl.tensor, gathers: tl.tensor, adds: tl.tensor, units: tl.tensor,
    outputs: tl.tensor, inputs: tl.tensor, width: tl.tensor, lines: tl.tensor,
    BITS: tl.constexpr, GROUP: tl.constexpr, SPAN: tl.constexpr, RAGGED: tl.constexpr, SWAPPED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, BAND: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Compute one tile of `out`. With `starts` it is one expert's, as `Routing` says, and with `units` it is gated.

    A line is one output's weights, `width` long. BITS is 0 unless they must be widened, and GROUP is 0 unless a line
    has several scales. If SWAPPED, the tile is computed transposed: an H100 takes only its left operand from
    registers, where widened weights are, and only its right one with fewer than 64 rows.
    """
    program, across = tl.program_id(0), tl.cdiv(outputs, COLUMNS)
    matrix, begin, end = 0, 0, rows
    if starts is not None:
        matrix = tl.load(owners + program // across)
        begin, end = tl.load(starts + matrix), tl.load(starts + matrix + 1)
        program -= (begin // ROWS + matrix) * across
        if program >= tl.cdiv(end - begin, ROWS) * across:
            return
    down, along = _place_in_band(program, tl.cdiv(end - begin, ROWS), across, BAND)
    row, column = begin + down * ROWS + tl.arange(0, ROWS), along * COLUMNS + tl.arange(0, COLUMNS)
    # Beyond the edge a tile reads real rows again, which spares the loop its masks.
    source, line = tl.minimum(row, end - 1), column % outputs
    if starts is not None:
        source = tl.where(gathers != 0, tl.load(sources + source), source)
        # Each gate goes beside what it gates, so that one tile holds both.
        line = matrix * outputs + tl.where(units > 0, line // 2 + line % 2 * units, line)
    tokens = x + source[:, None].to(tl.int64) * inputs

    sums = tl.zeros([COLUMNS, ROWS], tl.float32) if SWAPPED else tl.zeros([ROWS, COLUMNS], tl.float32)
    # Unless the loop is told its stages, it prefetches only the operands, and each turn waits for its scales.
    for turn in tl.range(tl.cdiv(inputs, DEPTH), num_stages=STAGES):
        if orders is None:
            a = read_turn(tokens, turn, inputs, DEPTH, RAGGED)
        else:
            k = turn * DEPTH + tl.arange(0, DEPTH)[None, :]
            a = tl.load(tokens + tl.load(orders + matrix * inputs + k, k < inputs, 0), k < inputs, 0.0)
        if BITS:
            b = widen_turn(
                numbers, scales, zeros, line[:, None], turn, inputs, width, lines, BITS, GROUP, SPAN, DEPTH, RAGGED
            ).to(a.dtype)  # fmt: skip
        else:
            b = read_turn(numbers + line[:, None].to(tl.int64) * width, turn, inputs, DEPTH, RAGGED)
        if SWAPPED:
            a, b = b, a
        if x_scales is not None and GROUP:  # each turn is one group
            a_scales, b_scales = (
                tl.load(x_scales + turn * pitch + source),
                tl.load(scales + turn * lines + line),
            )
            if SWAPPED:
                a_scales, b_scales = b_scales, a_scales
            sums += tl.dot(a, tl.trans(b)) * a_scales[:, None] * b_scales[None, :]
        else:
            sums = tl.dot(a, tl.trans(b), sums, input_precision="ieee")
    if SWAPPED:
        sums = tl.trans(sums)

    if x_scales is not None and not GROUP:
        sums *= tl.load(x_scales + source)[:, None]
    if scales is not None and not GROUP:
        sums *= tl.load(scales + line).to(tl.float32)[None, :]
    if bias is not None:
        sums += tl.load(bias + line).to(tl.float32)[None, :]
    if starts is None:
        _store(out, sums, row, column, end, outputs, adds)
    elif units > 0:
        gate, up = tl.split(tl.reshape(sums, [ROWS, COLUMNS // 2, 2]))
        unit = along * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)
        _store(out, gate * tl.sigmoid(gate) * up, row, unit, end, units, False)
    else:
        _store(out, sums, row, column, end, outputs, False)
