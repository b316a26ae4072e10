"""Read the table of a job's phase a page at a time. Only that page's pieces are read."""

from dataclasses import dataclass
from itertools import groupby
from typing import Any

from sqlalchemy import select

from ...storage.tables import pieces
from ..backend import Backend
from ..labelling.calibration import Calibration
from ..protocol.options import JobOptions
from .result_pages import ResultPage, RowsWanted, read_page


@dataclass(frozen=True)
class TableRow:
    """Hold one row of a phase's table."""

    cursor: str
    cells: dict[str, Any]  # JSON values, by column


@dataclass(frozen=True)
class TablePage:
    """Hold adjacent rows of a phase's table, and whether there are others on either side of them just now."""

    phase: str
    columns: list[str]
    rows: list[TableRow]
    has_earlier: bool
    has_later: bool
    is_whole: bool  # its phase has finished


def read_rows(
    backend: Backend,
    job_id: str,
    options: JobOptions,
    wanted: RowsWanted,
    calibrations: dict[str, Calibration],
) -> ResultPage | TablePage:
    """Read a page of any job's results. Those of a job of phases are a table, by default the last phase's."""
    if options.phases and not wanted.only_failed:
        return _read_table(backend, job_id, wanted.phase or options.phases[-1].name, wanted)
    return read_page(backend, job_id, options, wanted, calibrations)


def _read_table(backend: Backend, job_id: str, name: str, wanted: RowsWanted) -> TablePage:
    from ..results.pieces import PhaseTable, records_of, visible  # which loads pyarrow

    table = PhaseTable.of(backend, job_id, name)
    number = pieces.c.number
    own = (pieces.c.phase_id == table.phase.id) & (number < table.count) & (pieces.c.rows > 0)
    nearest = select(number, pieces.c.rows).where(own, wanted.reaches(number)).limit(wanted.most_parts)
    found = backend.database.rows(nearest.order_by(number.desc() if wanted.backwards else number))
    span = wanted.span_in({piece.number: piece.rows for piece in found})
    rows: list[TableRow] = []
    for piece, in_piece in groupby(span.cursors, lambda cursor: cursor.part):
        cursors = list(in_piece)
        records = records_of(table.piece(piece).slice(cursors[0].position, len(cursors)))
        rows += map(TableRow, map(str, cursors), records)
    columns = visible(table.schema).names
    return TablePage(table.phase.name, columns, rows, span.has_earlier, span.has_later, table.is_whole)
