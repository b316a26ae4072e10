"""How numbers are stored for the kernels, and the instructions that read and write each format.

An array's dtype names its format, so Numba compiles a kernel for a format only when it is used.
"""

from collections.abc import Callable, Iterator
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
    emit_fma,
    emit_load,
    emit_max_lane,
    emit_splat,
    emit_store,
    emit_sum_lanes,
    instruction_by_dtype,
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

_SHORTS = ir.VectorType(ir.IntType(16), LANES)
_WIDE_SHORTS = ir.VectorType(ir.IntType(16), 2 * LANES)


class _BFloat(ir.Type):
    """LLVM has this type, and llvmlite has no name for it."""

    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT = _BFloat()


def _ints(value: int) -> Any:
    return INTS([value] * LANES)


def _to_halves(builder: Any, value: Any) -> Any:
    """Round to the nearest bfloat16."""
    if "avx512bf16" in FEATURES:
        rounded = call(builder, "llvm.x86.avx512bf16.cvtneps2bf16.512", ir.VectorType(_BFLOAT, LANES), value)
        return builder.bitcast(rounded, _SHORTS)
    bits = builder.bitcast(value, INTS)
    odd = builder.and_(builder.lshr(bits, _ints(16)), _ints(1))
    return builder.trunc(builder.lshr(builder.add(builder.add(bits, _ints(0x7FFF)), odd), _ints(16)), _SHORTS)


def emit_pairs(builder: Any, first: Any, second: Any) -> Any:
    """One step of a PAIR strip, from the floats of its two inputs."""
    low, high = (builder.zext(_to_halves(builder, value), INTS) for value in (first, second))
    return builder.or_(low, builder.shl(high, _ints(16)))


def emit_read(builder: Any, kind: Any, address: Any) -> Any:
    return emit_load(builder, address, FLOATS if kind is FLOAT else INTS)


def emit_factor(builder: Any, kind: Any, address: Any) -> Any:
    """One step of one row of the left matrix, in every lane."""
    return emit_splat(builder, emit_load(builder, address, F32 if kind is FLOAT else I32))


def emit_turns(builder: Any, kind: Any) -> Iterator[Callable[[Any], Any]]:
    """For each turn that a step takes, what makes a factor of what was read.

    A processor with no instruction for pairs multiplies their halves as floats, one after the other.
    """
    if kind is not PAIR or "avx512bf16" in FEATURES:
        yield lambda read: read
        return
    yield lambda read: builder.bitcast(builder.shl(read, _ints(16)), FLOATS)
    # This makes LLVM read the pairs again. Keeping them would push the sums out of the registers.
    builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)
    yield lambda read: builder.bitcast(builder.and_(read, _ints(-0x10000)), FLOATS)


def emit_multiply_add(builder: Any, kind: Any, left: Any, right: Any, sums: Any) -> Any:
    """sums + left * right for one turn, with the processor's own instruction for the format if it has one."""
    if kind is PAIR and "avx512bf16" in FEATURES:
        pairs = ir.VectorType(_BFLOAT, 2 * LANES)
        return call(
            builder,
            "llvm.x86.avx512bf16.dpbf16ps.512",
            FLOATS,
            sums,
            builder.bitcast(right, pairs),
            builder.bitcast(left, pairs),
        )
    if kind is QUAD and "avx512vnni" in FEATURES:
        return call(builder, "llvm.x86.avx512.vpdpbusd.512", INTS, sums, right, left)
    if kind is QUAD:  # written so that LLVM finds pmaddwd, which cannot saturate as pmaddubsw would
        wide = ir.VectorType(I32, 2 * LANES)
        eight = _WIDE_SHORTS([8] * 2 * LANES)
        left, right = builder.bitcast(left, _WIDE_SHORTS), builder.bitcast(right, _WIDE_SHORTS)
        for a, b in ((builder.shl(left, eight), builder.shl(right, eight)), (left, right)):
            products = builder.mul(
                builder.sext(builder.ashr(a, eight), wide), builder.sext(builder.lshr(b, eight), wide)
            )
            even, odd = (
                builder.shuffle_vector(products, products, INTS(list(range(first, 2 * LANES, 2))))
                for first in (0, 1)
            )
            sums = builder.add(sums, builder.add(even, odd))
        return sums
    return emit_fma(builder, left, right, sums)


@instruction_by_dtype(types.int64)
def number_bytes(_builder: Any, kind: Any) -> Any:
    """The size of one number as FLOAT or PAIR, as a constant."""
    return I64(4 if kind is FLOAT else 2)


@instruction_by_dtype(types.void, types.int64, vector)
def write(builder: Any, kind: Any, address: Any, value: Any) -> Any:
    """Store 16 numbers of a left matrix's row, as FLOAT or PAIR."""
    emit_store(builder, address, value if kind is FLOAT else _to_halves(builder, value))


@instruction_by_dtype(types.void, types.int64, vector)
def write_column(builder: Any, kind: Any, address: Any, value: Any) -> Any:
    """The same, down one column of a strip."""
    if kind is PAIR:
        value = builder.bitcast(_to_halves(builder, value), ir.VectorType(I32, LANES // 2))
    for lane in range(value.type.count):
        emit_store(builder, builder.add(address, I64(lane * LINE)), builder.extract_element(value, I32(lane)))


@instruction_by_dtype(types.void, types.int64, types.int64, vector)
def write_row(builder: Any, kind: Any, strip: Any, row: Any, value: Any) -> Any:
    """The same, along one row of a strip. Another thread may be writing the row that it is paired with."""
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
            peaks = larger(builder, call(builder, "llvm.fabs.v16f32", FLOATS, value), peaks)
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
    elif kind is PAIR:
        values = [_to_halves(builder, value) for value in values]
    size = {FLOAT: LINE, PAIR: LINE // 2, QUAD: LINE // 4}[kind]
    for index, value in enumerate(values):
        emit_store(builder, builder.add(address, I64(index * size)), value)
    return builder.add(address, I64(GROUP_BYTES if kind is QUAD else len(values) * size))


@instruction_by_dtype(types.int64, types.int64)
def left_bytes(builder: Any, kind: Any, steps: Any) -> Any:
    """How far into a left row a number of steps leads. For QUAD it must be whole groups."""
    return builder.sdiv(builder.mul(steps, I64(GROUP_BYTES if kind is QUAD else GROUP)), I64(GROUP // 4))
