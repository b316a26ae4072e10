"""The inner loop of every matmul and of attention: a few rows times four strips, held in registers.

A strip is 16 columns of the right-hand matrix, stored as one vector for each step along the shared
dimension. A tile's result is TILE_ROWS x TILE_COLUMNS floats at most.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from numba.core import cgutils, types

from .formats import FLOAT, GROUP, GROUP_BYTES, QUAD, emit_factor, emit_multiply_add, emit_read, emit_turns
from .simd import (
    FEATURES,
    FLOATS,
    I32,
    I64,
    INTS,
    LANES,
    LINE,
    emit_fma,
    emit_load,
    emit_prefetch,
    emit_splat,
    emit_store,
    instruction_by_dtype,
)

TILE_ROWS = 6
STRIPS = 4
TILE_COLUMNS = STRIPS * LANES
# Six rows of sums fill 24 of AVX-512's 32 registers with four strips, and 12 of AVX2's 16 with one.
STRIPS_AT_ONCE = 4 if "avx512f" in FEATURES else 1

_INT = types.int64
_MATRIX = types.UniTuple(_INT, 2)  # address, bytes between rows
_STRIPS = types.UniTuple(_INT, STRIPS)  # addresses
_AHEAD = types.UniTuple(_INT, 2)  # what to prefetch meanwhile: address, bytes for each step


class _Sums:
    """The running sums of one pass over a tile. LLVM keeps them in registers."""

    def __init__(self, builder: Any, kind: Any, rows: int, strips: range, out: Any) -> None:
        self.builder = builder
        self.kind = kind
        self.rows = range(rows)
        self.strips = strips
        held = INTS if kind is QUAD else FLOATS
        self.cells = {(r, s): cgutils.alloca_once(builder, held) for r in self.rows for s in strips}
        self.out = {(r, s): self.offset(self.row(out, r), I64(s), LINE) for r, s in self.cells}

    def offset(self, address: Any, index: Any, size: int) -> Any:
        return self.builder.add(address, self.builder.mul(index, I64(size)))

    def row(self, matrix: Any, row: int) -> Any:
        address, stride = cgutils.unpack_tuple(self.builder, matrix)
        return self.offset(address, stride, row)

    @contextmanager
    def added_to_out(self, accumulate: Any) -> Iterator[None]:
        """Start the sums from zero or, with `accumulate`, from what `out` holds, and store them there afterwards."""
        for cell in self.cells.values():
            self.builder.store(FLOATS(None), cell)
        with self.builder.if_then(accumulate):
            for key, cell in self.cells.items():
                self.builder.store(emit_load(self.builder, self.out[key]), cell)
        yield
        for key, cell in self.cells.items():
            emit_store(self.builder, self.out[key], self.builder.load(cell))

    def multiply(self, left: list[Any], strips: list[Any], steps: Any, ahead: list[Any]) -> None:
        """Add `steps` outer products, of each left row from its address on and the strips' vectors."""
        builder = self.builder
        kind = self.kind
        with cgutils.for_range(builder, steps) as loop:
            if self.strips.start == 0 and ahead:
                emit_prefetch(builder, builder.add(ahead[0], builder.mul(loop.index, ahead[1])))
            for as_factor in emit_turns(builder, kind):
                places = {s: self.offset(strips[s], loop.index, LINE) for s in self.strips}
                right = {s: as_factor(emit_read(builder, kind, place)) for s, place in places.items()}
                for r in self.rows:
                    factor = as_factor(emit_factor(builder, kind, self.offset(left[r], loop.index, 4)))
                    for s in self.strips:
                        cell = self.cells[r, s]
                        total = emit_multiply_add(builder, kind, factor, right[s], builder.load(cell))
                        builder.store(total, cell)

    def multiply_groups(
        self, left: list[Any], strips: list[Any], steps: Any, ahead: list[Any], accumulate: Any
    ) -> None:
        """For int8: sum each group exactly, then scale it into the result."""
        builder = self.builder
        group_steps = GROUP // 4
        # A zero that LLVM cannot see keeps it from calling memset, and from unrolling and spilling the sums.
        zero = builder.srem(steps, I64(group_steps))
        with builder.if_then(builder.not_(accumulate)):
            for out in self.out.values():
                emit_store(builder, out, emit_splat(builder, builder.trunc(zero, I32)))
        with cgutils.for_range(builder, builder.sdiv(steps, I64(group_steps))) as loop:
            groups = [self.offset(start, loop.index, GROUP_BYTES) for start in left]
            for (r, _), cell in self.cells.items():
                builder.store(emit_factor(builder, QUAD, builder.add(groups[r], I64(GROUP + 4))), cell)
            moved = [self.offset(strip, loop.index, group_steps * LINE) for strip in strips]
            further = [self.offset(ahead[0], builder.mul(loop.index, ahead[1]), group_steps), ahead[1]]
            self.multiply(groups, moved, builder.add(I64(group_steps), zero), further)
            for (r, s), cell in self.cells.items():
                scale = emit_factor(builder, FLOAT, builder.add(groups[r], I64(GROUP)))
                total = emit_fma(
                    builder,
                    builder.sitofp(builder.load(cell), FLOATS),
                    scale,
                    emit_load(builder, self.out[r, s]),
                )
                emit_store(builder, self.out[r, s], total)


def _for_each_shape(builder: Any, kind: Any, rows: Any, out: Any, emit: Callable[[_Sums], None]) -> None:
    """Write one unrolled copy of the loop for each number of rows, and pick among them at run time."""
    for count in range(1, TILE_ROWS + 1):
        with builder.if_then(builder.icmp_signed("==", rows, I64(count))):
            for first in range(0, STRIPS, STRIPS_AT_ONCE):
                emit(_Sums(builder, kind, count, range(first, first + STRIPS_AT_ONCE), out))


@instruction_by_dtype(types.void, _INT, _MATRIX, _STRIPS, _INT, _MATRIX, types.boolean, _AHEAD)
def tile(
    builder: Any, kind: Any, rows: Any, left: Any, strips: Any, steps: Any, out: Any, add: Any, ahead: Any
) -> Any:
    """out (+)= left[rows, steps] @ strips."""
    strips = cgutils.unpack_tuple(builder, strips)
    ahead = cgutils.unpack_tuple(builder, ahead)

    def emit(sums: _Sums) -> None:
        starts = [sums.row(left, r) for r in sums.rows]
        if kind is QUAD:
            sums.multiply_groups(starts, strips, steps, ahead, add)
        else:
            with sums.added_to_out(add):
                sums.multiply(starts, strips, steps, ahead)

    _for_each_shape(builder, kind, rows, out, emit)


@instruction_by_dtype(types.void, _INT, _MATRIX, _STRIPS, _MATRIX, _INT, _MATRIX)
def paged_tile(
    builder: Any, kind: Any, rows: Any, left: Any, strips: Any, pages: Any, tokens: Any, out: Any
) -> Any:
    """out += left[rows, tokens] @ strips, where each 16 tokens of the strips lie in another page.

    `pages` is the address of the int32 page numbers and the size of a page; `strips` point into page 0.
    """
    table, page_bytes = cgutils.unpack_tuple(builder, pages)
    count = builder.sdiv(builder.add(tokens, I64(LANES - 1)), I64(LANES))
    depth = tokens if kind is FLOAT else builder.lshr(builder.add(tokens, I64(1)), I64(1))
    page_steps = I64(LANES if kind is FLOAT else LANES // 2)

    def emit(sums: _Sums) -> None:
        with sums.added_to_out(cgutils.true_bit), cgutils.for_range(builder, count) as loop:
            page = builder.sext(emit_load(builder, sums.offset(table, loop.index, 4), I32), I64)
            rest = builder.sub(depth, builder.mul(loop.index, page_steps))
            steps = builder.select(builder.icmp_signed("<", rest, page_steps), rest, page_steps)
            moved = [
                builder.add(strip, builder.mul(page, page_bytes))
                for strip in cgutils.unpack_tuple(builder, strips)
            ]
            done = builder.mul(loop.index, page_steps)
            sums.multiply([sums.offset(sums.row(left, r), done, 4) for r in sums.rows], moved, steps, [])

    _for_each_shape(builder, kind, rows, out, emit)
