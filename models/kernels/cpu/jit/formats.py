"""Define how numbers are stored for the kernels, and the instructions that read and write each format.

An array's dtype names its format, so Numba compiles a kernel for a format only when it is used.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types

from .simd import (
    F32,
    FEATURES,
    FLOATS,
    I32,
    I64,
    INTS,
    LANES,
    LINE,
    call,
    emit_exp,
    emit_fma,
    emit_load,
    emit_max_lane,
    emit_rough_exp,
    emit_splat,
    emit_store,
    emit_sum_lanes,
    instruction_by_dtype,
    ints,
    larger,
    vector,
)

FLOAT = np.float32
PAIR = np.uint32  # two bfloat16 along the shared dimension
QUAD = np.int32  # four int8 along it; the weights' are stored with 128 added, as the instruction wants
KINDS = {"float32": FLOAT, "bfloat16": PAIR, "int8": QUAD}

# int8 activations are scaled in groups within a row, so an outlier spoils little and no row affects another.
GROUP = 64
GROUP_BYTES = GROUP + 8  # the values, their scale, and the sum that undoes the weights' 128

MULTIPLIES_PAIRS = "avx512bf16" in FEATURES
# Without VNNI, x86's fastest int8 instruction adds two products in 16 bits. They fit if two neighbouring activations
# together are at most 128 in size, so there a group is scaled by its largest such pair and not its largest number.
_SUMS_IN_SHORTS = "avx2" in FEATURES and "avx512vnni" not in FEATURES

_SHORTS = ir.VectorType(ir.IntType(16), LANES)
_WIDE_SHORTS = ir.VectorType(ir.IntType(16), 2 * LANES)


class _BFloat(ir.Type):
    """Name a type that LLVM has, and llvmlite has no name for."""

    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT = _BFloat()


def _to_halves(builder: Any, value: Any) -> Any:
    """Round to the nearest bfloat16."""
    if MULTIPLIES_PAIRS:
        rounded = call(builder, "llvm.x86.avx512bf16.cvtneps2bf16.512", ir.VectorType(_BFLOAT, LANES), value)
        return builder.bitcast(rounded, _SHORTS)
    bits = builder.bitcast(value, INTS)
    odd = builder.and_(builder.lshr(bits, ints(16)), ints(1))
    return builder.trunc(builder.lshr(builder.add(builder.add(bits, ints(0x7FFF)), odd), ints(16)), _SHORTS)


def emit_pairs(builder: Any, first: Any, second: Any) -> Any:
    """Pack the floats of two inputs into one step of a PAIR strip."""
    low, high = (builder.zext(_to_halves(builder, value), INTS) for value in (first, second))
    return builder.or_(low, builder.shl(high, ints(16)))


def _is_float_on_left(kind: Any) -> bool:
    """Say whether the left matrix stays float32. With no instruction for pairs, rounding it would only cost time."""
    return kind is FLOAT or (kind is PAIR and not MULTIPLIES_PAIRS)


def steps_for(kind: Any, numbers: int) -> int:
    return -(-numbers // {FLOAT: 1, PAIR: 2, QUAD: 4}[kind])


def step_bytes(kind: Any) -> int:
    """Return the bytes of one step along a row of the left matrix."""
    return 8 if kind is PAIR and _is_float_on_left(kind) else 4


def run_bytes(kind: Any) -> int:
    """Return the bytes of 16 steps along a row of the left matrix, which in QUAD are a group."""
    return GROUP_BYTES if kind is QUAD else GROUP // 4 * step_bytes(kind)


def emit_factor(builder: Any, kind: Any, address: Any) -> Any:
    """Load four bytes of a row of the left matrix into every lane."""
    return emit_splat(builder, emit_load(builder, address, F32 if _is_float_on_left(kind) else I32))


def emit_rights(builder: Any, kind: Any, addresses: list[Any]) -> Iterator[list[Any]]:
    """Load one step of some strips, in one turn or, if pairs are multiplied as floats, in a turn for each half."""

    def read() -> list[Any]:
        return [emit_load(builder, address, FLOATS if kind is FLOAT else INTS) for address in addresses]

    if step_bytes(kind) == 4:
        yield read()
        return
    yield [builder.bitcast(builder.shl(pairs, ints(16)), FLOATS) for pairs in read()]
    # This makes LLVM read the pairs again. Keeping them would push the sums out of the registers.
    builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)
    yield [builder.bitcast(builder.and_(pairs, ints(-0x10000)), FLOATS) for pairs in read()]


def emit_multiply_add(builder: Any, kind: Any, left: Any, right: Any, sums: Any) -> Any:
    """Add left * right to the sums for one turn, with the processor's own instruction for the format if it has one."""
    if _is_float_on_left(kind):
        return emit_fma(builder, left, right, sums)
    if kind is PAIR:
        pairs = (builder.bitcast(one, ir.VectorType(_BFLOAT, 2 * LANES)) for one in (right, left))
        return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, sums, *pairs)
    if "avx512vnni" in FEATURES:
        return call(builder, "llvm.x86.avx512.vpdpbusd.512", INTS, sums, right, left)
    if _SUMS_IN_SHORTS:
        return builder.add(sums, _quad_products_in_shorts(builder, left, right))
    wide = ir.VectorType(I32, 2 * LANES)
    eight = _WIDE_SHORTS([8] * 2 * LANES)
    left, right = builder.bitcast(left, _WIDE_SHORTS), builder.bitcast(right, _WIDE_SHORTS)
    for a, b in ((builder.shl(left, eight), builder.shl(right, eight)), (left, right)):
        products = builder.mul(
            builder.sext(builder.ashr(a, eight), wide), builder.sext(builder.lshr(b, eight), wide)
        )
        even, odd = (_lanes(builder, products, range(first, 2 * LANES, 2)) for first in (0, 1))
        sums = builder.add(sums, builder.add(even, odd))
    return sums


def _lanes(builder: Any, value: Any, lanes: range, more: Any = None) -> Any:
    """Pick some lanes of a vector, or of two end to end."""
    return builder.shuffle_vector(value, more or value, ir.VectorType(I32, len(lanes))(list(lanes)))


def _quad_products_in_shorts(builder: Any, left: Any, right: Any) -> Any:
    """Sum each lane's four products. The first instruction adds them in twos, in 16 bits."""
    is_whole = "avx512bw" in FEATURES
    lanes = LANES if is_whole else LANES // 2
    names = (
        ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512")
        if is_whole
        else ("avx2.pmadd.ub.sw", "avx2.pmadd.wd")
    )
    shorts = ir.VectorType(ir.IntType(16), 2 * lanes)
    parts = []
    for first in range(0, LANES, lanes):
        factors = (_lanes(builder, one, range(first, first + lanes)) for one in (right, left))
        as_bytes = (builder.bitcast(one, ir.VectorType(ir.IntType(8), 4 * lanes)) for one in factors)
        twos = call(builder, f"llvm.x86.{names[0]}", shorts, *as_bytes)
        parts.append(
            call(builder, f"llvm.x86.{names[1]}", ir.VectorType(I32, lanes), twos, shorts([1] * 2 * lanes))
        )
    return _lanes(builder, parts[0], range(LANES), parts[-1])


@instruction_by_dtype(types.int64)
def number_bytes(_builder: Any, kind: Any) -> Any:
    """Return the size of one number as FLOAT or PAIR, as a constant."""
    return I64(4 if kind is FLOAT else 2)


@instruction_by_dtype(types.int64)
def left_number_bytes(_builder: Any, kind: Any) -> Any:
    """Return the size of one number of a left matrix, as a constant."""
    return I64(4 if _is_float_on_left(kind) else 2)


@instruction_by_dtype(vector, vector)
def softmax_exp(builder: Any, kind: Any, x: Any) -> Any:
    """Compute e**x for x <= 0, as finely as FLOAT or PAIR needs. bfloat16 itself rounds by one part in 256."""
    return (emit_exp if kind is FLOAT else emit_rough_exp)(builder, x)


@instruction_by_dtype(types.void, types.int64, vector)
def write(builder: Any, kind: Any, address: Any, value: Any) -> Any:
    """Store 16 numbers of a left matrix's row, as FLOAT or PAIR."""
    emit_store(builder, address, value if _is_float_on_left(kind) else _to_halves(builder, value))


@instruction_by_dtype(types.void, types.int64, vector)
def write_column(builder: Any, kind: Any, address: Any, value: Any) -> Any:
    """Store 16 numbers down one column of a strip, as FLOAT or PAIR."""
    if kind is PAIR:
        value = builder.bitcast(_to_halves(builder, value), ir.VectorType(I32, LANES // 2))
    for lane in range(value.type.count):
        emit_store(builder, builder.add(address, I64(lane * LINE)), builder.extract_element(value, I32(lane)))


@instruction_by_dtype(types.void, types.int64, types.int64, vector)
def write_row(builder: Any, kind: Any, strip: Any, row: Any, value: Any) -> Any:
    """Store 16 numbers along one row of a strip. Another thread may be writing the row that it is paired with."""
    if kind is FLOAT:
        return emit_store(builder, builder.add(strip, builder.mul(row, I64(LINE))), value)
    line = builder.mul(builder.lshr(row, I64(1)), I64(LINE))
    odd = builder.and_(row, I64(1))
    address = builder.add(builder.add(strip, line), builder.add(odd, odd))
    spread = builder.bitcast(builder.zext(_to_halves(builder, value), INTS), _WIDE_SHORTS)
    pointer = builder.inttoptr(address, _WIDE_SHORTS.as_pointer())
    mask = ir.VectorType(ir.IntType(1), 2 * LANES)([1, 0] * LANES)
    call(builder, "llvm.masked.store.v32i16.p0", ir.VoidType(), spread, pointer, I32(2), mask)


@instruction_by_dtype(types.int64, types.int64, types.UniTuple(vector, GROUP // LANES))
def write_group(builder: Any, kind: Any, address: Any, group: Any) -> Any:
    """Store a group of a left matrix's row, to suit weights of this kind. Returns where the next one goes."""
    values = [builder.extract_value(group, index) for index in range(GROUP // LANES)]
    if kind is QUAD:
        peaks = FLOATS([1e-30] * LANES)
        for value in values:
            sizes = call(builder, "llvm.fabs.v16f32", FLOATS, value)
            if _SUMS_IN_SHORTS:
                neighbours = builder.shuffle_vector(sizes, sizes, INTS([lane ^ 1 for lane in range(LANES)]))
                sizes = builder.fadd(sizes, neighbours)
            peaks = larger(builder, sizes, peaks)
        scale = builder.fdiv(emit_max_lane(builder, peaks), F32(127))
        inverse = emit_splat(builder, builder.fdiv(F32(1), scale))
        rounded = [
            call(builder, "llvm.rint.v16f32", FLOATS, builder.fmul(value, inverse)) for value in values
        ]
        total = emit_sum_lanes(builder, builder.fadd(builder.fadd(*rounded[:2]), builder.fadd(*rounded[2:])))
        emit_store(builder, builder.add(address, I64(GROUP)), scale)
        emit_store(
            builder, builder.add(address, I64(GROUP + 4)), builder.fptosi(builder.fmul(total, F32(-128)), I32)
        )
        values = [
            builder.trunc(builder.fptosi(value, INTS), ir.VectorType(ir.IntType(8), LANES))
            for value in rounded
        ]
    elif not _is_float_on_left(kind):
        values = [_to_halves(builder, value) for value in values]
    size = steps_for(kind, LANES) * step_bytes(kind)
    for index, value in enumerate(values):
        emit_store(builder, builder.add(address, I64(index * size)), value)
    return builder.add(address, I64(GROUP_BYTES if kind is QUAD else len(values) * size))


@instruction_by_dtype(types.int64, types.int64)
def left_bytes(builder: Any, kind: Any, steps: Any) -> Any:
    """Return how many bytes into a left row a number of steps leads. For QUAD they must be whole groups."""
    return builder.sdiv(builder.mul(steps, I64(run_bytes(kind))), I64(GROUP // 4))
