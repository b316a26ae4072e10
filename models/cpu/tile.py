"""The inner loop of every matmul and of attention: a few rows times four strips, held in registers.

A strip is 16 columns of the right-hand matrix, stored as one vector for each step along the shared
dimension. A tile's result is TILE_ROWS x TILE_COLUMNS floats at most.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from numba.core import cgutils, types

from .simd import (
    F32,
    FEATURES,
    FLOATS,
    I32,
    I64,
    LANES,
    LINE,
    emit_fma,
    emit_load,
    emit_prefetch,
    emit_splat,
    emit_store,
    instruction,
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

    def __init__(self, builder: Any, rows: int, strips: range, out: Any) -> None:
        self.builder, self.rows, self.strips = builder, range(rows), strips
        self.cells = {(r, s): cgutils.alloca_once(builder, FLOATS) for r in self.rows for s in strips}
        self.out = {(r, s): self.offset(self.row(out, r), I64(s), LINE) for r, s in self.cells}

    def offset(self, address: Any, index: Any, size: int) -> Any:
        return self.builder.add(address, self.builder.mul(index, I64(size)))

    def row(self, matrix: Any, row: int) -> Any:
        address, stride = cgutils.unpack_tuple(self.builder, matrix)
        return self.offset(address, stride, row)

    @contextmanager
    def added_to_out(self, accumulate: Any) -> Iterator[None]:
        for cell in self.cells.values():
            self.builder.store(FLOATS(None), cell)
        with self.builder.if_then(accumulate):
            for key, cell in self.cells.items():
                self.builder.store(emit_load(self.builder, self.out[key]), cell)
        yield
        for key, cell in self.cells.items():
            emit_store(self.builder, self.out[key], self.builder.load(cell))

    def multiply(self, left: Any, first: Any, strips: list[Any], steps: Any, ahead: Any) -> None:
        """Add `steps` outer products: left's columns from `first` on, and the strips' vectors."""
        builder = self.builder
        starts = [self.offset(self.row(left, r), first, 4) for r in self.rows]
        ahead_start, ahead_step = cgutils.unpack_tuple(builder, ahead)
        with cgutils.for_range(builder, steps) as loop:
            if self.strips.start == 0:
                step = builder.add(first, loop.index)
                emit_prefetch(builder, builder.add(ahead_start, builder.mul(step, ahead_step)))
            right = {s: emit_load(builder, self.offset(strips[s], loop.index, LINE)) for s in self.strips}
            for r in self.rows:
                factor = emit_splat(builder, emit_load(builder, self.offset(starts[r], loop.index, 4), F32))
                for s in self.strips:
                    cell = self.cells[r, s]
                    builder.store(emit_fma(builder, factor, right[s], builder.load(cell)), cell)


def _for_each_shape(builder: Any, rows: Any, out: Any, emit: Callable[[_Sums], None]) -> None:
    """Write one unrolled copy of the loop for each number of rows, and pick among them at run time."""
    for count in range(1, TILE_ROWS + 1):
        with builder.if_then(builder.icmp_signed("==", rows, I64(count))):
            for first in range(0, STRIPS, STRIPS_AT_ONCE):
                emit(_Sums(builder, count, range(first, first + STRIPS_AT_ONCE), out))


@instruction(types.void, _INT, _MATRIX, _STRIPS, _INT, _MATRIX, types.boolean, _AHEAD)
def tile(builder: Any, rows: Any, left: Any, strips: Any, depth: Any, out: Any, add: Any, ahead: Any) -> Any:
    """out (+)= left[rows, depth] @ strips."""

    def emit(sums: _Sums) -> None:
        with sums.added_to_out(add):
            sums.multiply(left, I64(0), cgutils.unpack_tuple(builder, strips), depth, ahead)

    _for_each_shape(builder, rows, out, emit)


@instruction(types.void, _INT, _MATRIX, _STRIPS, _MATRIX, _INT, _MATRIX)
def paged_tile(builder: Any, rows: Any, left: Any, strips: Any, pages: Any, depth: Any, out: Any) -> Any:
    """out += left[rows, depth] @ strips, where each 16 steps of the strips lie in another page.

    `pages` is the address of the int32 page numbers and the size of a page; `strips` point into page 0.
    """
    table, page_bytes = cgutils.unpack_tuple(builder, pages)
    count = builder.sdiv(builder.add(depth, I64(LANES - 1)), I64(LANES))

    def emit(sums: _Sums) -> None:
        def page_offset(index: Any) -> Any:
            return builder.mul(
                builder.sext(emit_load(builder, sums.offset(table, index, 4), I32), I64), page_bytes
            )

        with sums.added_to_out(cgutils.true_bit), cgutils.for_range(builder, count) as loop:
            offset = page_offset(loop.index)
            first = builder.mul(loop.index, I64(LANES))
            rest = builder.sub(depth, first)
            steps = builder.select(builder.icmp_signed("<", rest, I64(LANES)), rest, I64(LANES))
            moved = [builder.add(strip, offset) for strip in cgutils.unpack_tuple(builder, strips)]
            sums.multiply(left, first, moved, steps, cgutils.pack_array(builder, [table, I64(0)]))

    _for_each_shape(builder, rows, out, emit)
