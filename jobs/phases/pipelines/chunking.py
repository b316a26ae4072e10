"""Plan a phase that cuts a column's texts into chunks. Each piece of its source becomes one of its own."""

from collections.abc import Iterator
from typing import Any

import pyarrow

from ....storage.errors import Refused
from ...outputs.formats.tables import as_text
from ...protocol.pipelines import Phase
from ...results.pieces import PhaseTable, cells_of, take, visible
from ...sources.templates import find_column
from ..filing import PhasePlan
from ..phase import DuePhase
from ..texts.cutting import cut
from ..texts.measuring import Ruler
from .answers import free_name
from .writing import TableWriter, with_numbers

PIECES_IN_A_TURN = 4  # after which the job's other phases have theirs


def plan(phase: DuePhase) -> Iterator[PhasePlan]:
    source = PhaseTable.of(phase.backend, phase.job_id, phase.stated.source)
    writer = TableWriter(phase.backend.store, phase.job_id, PhaseTable(phase.backend, phase.row))
    for number in range(writer.count, source.count)[:PIECES_IN_A_TURN]:
        stored = writer.write(chunked(source.piece(number), phase.stated, phase.ruler))
        yield PhasePlan([], {"pieces": writer.count}, pieces=[stored], is_last=False)
    if source.is_whole and writer.count == source.count:
        yield PhasePlan([], {"pieces": writer.count})


def chunked(source: Any, phase: Phase, ruler: Ruler) -> Any:
    """Cut the texts of a table as a phase says."""
    assert phase.chunk
    column = column_called(phase.chunk.column, source.schema)
    texts = [as_text(cell) or "" for cell in cells_of(source[column])]
    return with_chunks(source, phase.name, column, cut(texts, ruler, phase.chunk.tokens, phase.chunk.overlap))


def with_chunks(source: Any, phase: str, column: str, chunks: list[list[str]]) -> Any:
    """Make a row of each chunk, which stands in the place of its text."""
    place = source.column_names.index(column)
    rows = take(source.remove_column(place), [row for row, own in enumerate(chunks) for _ in own])
    rows = rows.add_column(
        place, column, pyarrow.array([one for own in chunks for one in own], pyarrow.string())
    )
    name = free_name("chunk", phase, {one.lower() for one in source.column_names})
    return with_numbers(rows, name, [number for own in chunks for number in range(1, len(own) + 1)])


def column_called(name: str, schema: Any) -> str:
    """Find a column as a template would, or raise Refused."""
    names = visible(schema).names
    if found := find_column(name, names):
        return found
    listed = ", ".join(repr(one[:60]) for one in names[:50])
    raise Refused(f"it needs the column {name[:60]!r}, and the columns are {listed}.")
