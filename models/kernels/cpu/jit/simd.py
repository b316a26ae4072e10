"""Define a 16-lane float32 vector for Numba code.

LLVM lowers it to one AVX-512 register, two AVX2 ones or four of SSE or NEON. Memory is named by byte
address, since array views would cost a reference count in the inner loops.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, config, types
from numba.core.codegen import get_host_cpu_features
from numba.core.datamodel.models import PrimitiveModel
from numba.extending import intrinsic, overload, register_model

LANES = 16
LINE = 64  # bytes in a vector, and in a cache line

_flags = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES  # pyright: ignore
FEATURES = frozenset(flag[1:] for flag in _flags.split(",") if flag.startswith("+"))

F32 = ir.FloatType()
I32 = ir.IntType(32)
I64 = ir.IntType(64)
FLOATS = ir.VectorType(F32, LANES)
INTS = ir.VectorType(I32, LANES)

# Numba's own annotations leave out some of their options.
njit: Any = numba.njit
_intrinsic: Any = intrinsic
# For functions that only kernels call. Each is cached inside its kernel, and needs no wrapper for Python.
serial = njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)


class Vector(types.Type):
    """Be the type by which Numba knows a vector."""

    def __init__(self) -> None:
        super().__init__("Vector")


@register_model(Vector)
class _VectorModel(PrimitiveModel):
    """Tell Numba that a vector is a plain LLVM value, which can stay in a register."""

    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOATS)


vector = Vector()


def instruction(result: Any, *arguments: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make a function that writes LLVM IR callable from Numba code, with the given types."""

    def register(emit: Callable[..., Any]) -> Any:
        @functools.wraps(emit)
        def typer(*_: Any) -> Any:
            return result(*arguments), lambda _context, builder, _signature, values: emit(builder, *values)

        return _intrinsic(typer)

    return register


def instruction_by_dtype(result: Any, *arguments: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make an instruction as `instruction` does, with an array in front, of which `emit` is given only the dtype."""

    def register(emit: Callable[..., Any]) -> Any:
        @functools.wraps(emit)
        def typer(_context: Any, array: Any, *_: Any) -> Any:
            kind = np.dtype(str(array.dtype)).type
            return result(array, *arguments), lambda _c, builder, _s, values: emit(builder, kind, *values[1:])

        return _intrinsic(typer)

    return register


def call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def emit_load(builder: Any, address: Any, kind: Any = FLOATS) -> Any:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)


def emit_store(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=1)


def emit_splat(builder: Any, value: Any) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, LANES)(ir.Undefined), value, I32(0))
    return builder.shuffle_vector(first, first, INTS([0] * LANES))


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call(builder, "llvm.fmuladd.v16f32", FLOATS, a, b, c)


def emit_prefetch(builder: Any, address: Any) -> None:
    pointer = builder.inttoptr(address, ir.IntType(8).as_pointer())
    call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(2), I32(1))  # read, into L2


def _constant(value: float) -> Any:
    return FLOATS([value] * LANES)


def ints(value: int) -> Any:
    return INTS([value] * LANES)


def larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _fold(builder: Any, value: Any, combine: Callable[[Any, Any], Any]) -> Any:
    """Combine all the lanes into one number, in a fixed order."""
    for half in (8, 4, 2, 1):
        swapped = builder.shuffle_vector(value, value, INTS([lane ^ half for lane in range(LANES)]))
        value = combine(value, swapped)
    return builder.extract_element(value, I32(0))


def emit_sum_lanes(builder: Any, value: Any) -> Any:
    return _fold(builder, value, builder.fadd)


def emit_max_lane(builder: Any, value: Any) -> Any:
    return _fold(builder, value, functools.partial(larger, builder))


sum_lanes = instruction(types.float32, vector)(emit_sum_lanes)
max_lane = instruction(types.float32, vector)(emit_max_lane)
prefetch = instruction(types.void, types.int64)(emit_prefetch)
store = instruction(types.void, types.int64, vector)(emit_store)
splat = instruction(vector, types.float32)(emit_splat)
fma = instruction(vector, vector, vector, vector)(emit_fma)
maximum = instruction(vector, vector, vector)(larger)


@instruction(vector, types.int64)
def load(builder: Any, address: Any) -> Any:
    return emit_load(builder, address)


def _first_lanes(builder: Any, count: Any) -> Any:
    return builder.icmp_signed("<", INTS(list(range(LANES))), emit_splat(builder, builder.trunc(count, I32)))


@instruction(types.void, types.int64, vector, types.int64)
def store_first(builder: Any, address: Any, value: Any, count: Any) -> Any:
    """Store the first `count` lanes, and touch no memory beyond them."""
    # On AMD's processors before Zen 4, a masked store takes ten times as long as a whole one.
    with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, partial):
        with whole:
            emit_store(builder, address, value)
        with partial:
            pointer = builder.inttoptr(address, FLOATS.as_pointer())
            mask = _first_lanes(builder, count)
            call(builder, "llvm.masked.store.v16f32.p0", ir.VoidType(), value, pointer, I32(4), mask)


@instruction(vector, types.int64, types.int64, types.float32)
def load_first(builder: Any, address: Any, count: Any, fill: Any) -> Any:
    """Load the first `count` lanes, and touch no memory beyond them."""
    mask = _first_lanes(builder, count)
    pointer = builder.inttoptr(address, FLOATS.as_pointer())
    fills = emit_splat(builder, fill)
    return call(builder, "llvm.masked.load.v16f32.p0", FLOATS, pointer, I32(4), mask, fills)


@instruction(vector, vector, vector, vector)
def where_at_least(builder: Any, value: Any, floor: Any, chosen: Any) -> Any:
    """Keep `chosen` in the lanes where value >= floor, and put zero in the others."""
    return builder.select(builder.fcmp_ordered(">=", value, floor), chosen, _constant(0))


@instruction(vector, types.int64, vector, vector)
def where_bits(builder: Any, bits: Any, chosen: Any, other: Any) -> Any:
    """Take `chosen` in the lanes whose bit is set, and `other` in the rest."""
    lane_bits = INTS([1 << lane for lane in range(LANES)])
    own = builder.and_(emit_splat(builder, builder.trunc(bits, I32)), lane_bits)
    return builder.select(builder.icmp_signed("!=", own, INTS(None)), chosen, other)


def emit_exp(builder: Any, x: Any) -> Any:
    """Compute e**x to float32 precision, and exactly zero below -80, which keeps slow denormals out of later sums."""
    x = builder.select(builder.fcmp_ordered(">", x, _constant(80)), _constant(80), x)
    # Adding 1.5 * 2**23 rounds to an integer, and leaves it in the low bits.
    shifted = emit_fma(builder, x, _constant(1 / math.log(2)), _constant(1.5 * 2**23))
    power = builder.fsub(shifted, _constant(1.5 * 2**23))
    short_log2 = 355 / 512  # few enough bits that power * short_log2 is exact
    rest = emit_fma(builder, power, _constant(-short_log2), x)
    rest = emit_fma(builder, power, _constant(short_log2 - math.log(2)), rest)
    series = _constant(1 / math.factorial(7))
    for degree in range(6, -1, -1):
        series = emit_fma(builder, series, rest, _constant(1 / math.factorial(degree)))
    return _finish_exp(builder, x, shifted, series)


def emit_rough_exp(builder: Any, x: Any) -> Any:
    """Compute e**x for x <= 0 as `emit_exp` does, but to one part in 9,000 and in fewer steps."""
    shifted = emit_fma(builder, x, _constant(1 / math.log(2)), _constant(1.5 * 2**23))
    rest = emit_fma(builder, x, _constant(1 / math.log(2)), builder.fsub(_constant(1.5 * 2**23), shifted))
    series = _constant(0.0550087)
    for factor in (0.2422111, 0.693283, 1.0):  # of the cubic that is nearest to 2**rest, from -0.5 to 0.5
        series = emit_fma(builder, series, rest, _constant(factor))
    return _finish_exp(builder, x, shifted, series)


def _finish_exp(builder: Any, x: Any, shifted: Any, series: Any) -> Any:
    """Multiply `series` by 2 to the integer in the low bits of `shifted`, or give zero where x is below -80."""
    exponent = builder.add(builder.bitcast(shifted, INTS), ints(127))
    scale = builder.bitcast(builder.shl(exponent, ints(23)), FLOATS)
    return builder.select(
        builder.fcmp_ordered("<", x, _constant(-80)), _constant(0), builder.fmul(series, scale)
    )


exp = instruction(vector, vector)(emit_exp)


@instruction(types.int64, types.int64, types.int64)
def take_tickets(builder: Any, counter: Any, count: Any) -> Any:
    """Raise the int64 at an address atomically, and return its old value."""
    return builder.atomic_rmw("add", builder.inttoptr(counter, I64.as_pointer()), count, "monotonic")


@_intrinsic
def address(_context: Any, array: Any) -> Any:
    """Return where an array starts. Numba frees an array after its last use by name, so the caller must own it."""

    def codegen(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return builder.ptrtoint(context.make_array(array)(context, builder, values[0]).data, I64)

    return types.int64(array), codegen


def _arithmetic(operation: Any, opcode: str) -> None:
    """Let Numba code use a Python operator on two vectors."""
    apply = instruction(vector, vector, vector)(lambda builder, a, b: getattr(builder, opcode)(a, b))
    overload(operation)(lambda a, b: (lambda a, b: apply(a, b)) if a == b == vector else None)


_arithmetic(operator.add, "fadd")
_arithmetic(operator.sub, "fsub")
_arithmetic(operator.mul, "fmul")
_arithmetic(operator.truediv, "fdiv")
