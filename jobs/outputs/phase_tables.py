"""Give a pipeline's results and failed rows as tables. It imports pyarrow, so import it only when it is needed."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import IO, Any

import pyarrow
from pyarrow import types

from ...storage.errors import Refused
from ..backend import Backend
from ..protocol.endings import Failed
from ..protocol.json_codec import encode
from ..protocol.options import JobOptions
from ..protocol.pipelines import INPUT
from ..queue.lifecycle import read_job
from ..results.merging import outcomes
from ..results.pieces import ROWS_APART, PhaseTable, cells_of, conformed, records_of, visible
from ..sources.formats.parquet_batches import write_batches
from .formats.tables import TableRow, as_text

_TEXT = pyarrow.string()
_ERRORS = pyarrow.schema(
    {
        "phase": _TEXT,
        "source": _TEXT,
        "line": pyarrow.int64(),
        "code": _TEXT,
        "error": _TEXT,
        "row": pyarrow.json_(),
    }
)
_ERRORS_AT_ONCE = 1024


@dataclass(frozen=True)
class TableOutput:
    """Hold a table that is to be written in some format. Its rows can be read more than once."""

    schema: Any
    pieces: Callable[[], Iterator[Any]]  # as Arrow tables
    is_empty: bool = False  # so far: its phase has not come to an end, nor given any row

    @property
    def header(self) -> list[str]:
        return self.schema.names

    def records(self) -> Iterator[dict[str, Any]]:
        for piece in self.pieces():
            yield from records_of(piece)

    def rows(self) -> Iterator[TableRow]:
        """Yield the rows for a spreadsheet, in the types that it has."""
        rows = (row for piece in self.pieces() for row in zip(*map(_typed_cells, piece.columns), strict=True))
        return (TableRow(number, list(cells)) for number, cells in enumerate(rows, 1))

    def write_jsonl(self, file: IO[bytes]) -> None:
        file.writelines(encode(record) + b"\n" for record in self.records())

    def write_parquet(self, file: IO[bytes]) -> None:
        write_batches(file, self.schema, (batch for piece in self.pieces() for batch in piece.to_batches()))


def phase_table(backend: Backend, job_id: str, phase: str | None = None) -> PhaseTable:
    """Find a phase's table, or by default the last phase's."""
    name = phase or JobOptions(**read_job(backend.database, job_id).options).phases[-1].name
    return PhaseTable.of(backend, job_id, name)


def table_of(
    backend: Backend, job_id: str, phase: str | None = None, among: range | None = None
) -> TableOutput:
    """Give a phase's table as far as it has come, or only the pieces `among` these."""
    table = phase_table(backend, job_id, phase)
    numbers = among or range(table.count)
    schema = visible(table.schema)
    is_empty = not table.is_whole and not table.phase.table_rows
    return TableOutput(schema, lambda: (table.piece(one).select(schema.names) for one in numbers), is_empty)


def joined(tables: list[TableOutput]) -> TableOutput:
    """Put the tables of several jobs one after another."""
    try:
        schema = pyarrow.unify_schemas([table.schema for table in tables], promote_options="permissive")
    except pyarrow.ArrowException as error:
        raise Refused(f"the jobs' tables do not go together: {error}. Ask for one job by its id.") from None

    def pieces() -> Iterator[Any]:
        return (conformed(piece, schema) for table in tables for piece in table.pieces())

    return TableOutput(schema, pieces, all(table.is_empty for table in tables))


def errors_of(backend: Backend, job_id: str) -> TableOutput:
    """Give a table of the rows that have failed in any phase, each with where it came from and its columns."""

    def pieces() -> Iterator[Any]:
        rows = failed_rows(backend, job_id)
        while some := list(islice(rows, _ERRORS_AT_ONCE)):
            plain = [{name: as_text(one[name]) for name in one} | {"line": one["line"]} for one in some]
            for row, one in zip(plain, some, strict=True):
                row["row"] = encode(one["row"]).decode(errors="backslashreplace")
            yield pyarrow.Table.from_pylist(plain).select(_ERRORS.names).cast(_ERRORS)

    return TableOutput(_ERRORS, pieces)


def failed_rows(backend: Backend, job_id: str) -> Iterator[dict[str, Any]]:
    """Yield the failed rows, phase by phase. After a query, a row's source is that query's table."""
    job = read_job(backend.database, job_id)
    options = JobOptions(**job.options)
    stated = {phase.name: phase for phase in options.phases}
    for name, table in options.origins.items():
        phase, origin = stated.get(name), job.name if table == INPUT else table
        source = PhaseTable.of(backend, job_id, phase.source if phase else INPUT)
        piece = lru_cache(1)(source.piece)
        for row in outcomes(backend, job_id, True, PhaseTable.of(backend, job_id, name).phase.number):
            assert isinstance(row.ending, Failed)
            if phase and not phase.reduce:
                number, place = divmod(row.given.row, ROWS_APART)
                [columns] = records_of(piece(number).slice(place, 1))
            else:
                columns = row.input_row()["columns"]["by"] if phase else row.input_row()["columns"]
            error = row.ending.error
            where = {"phase": name, "source": row.place.file or origin, "line": row.place.line or None}
            yield where | {"code": error["code"], "error": error["message"], "row": columns}


def _typed_cells(column: Any) -> list[Any]:
    kind = column.type
    if types.is_decimal(kind) or (types.is_temporal(kind) and not getattr(kind, "tz", None)):
        with suppress(ValueError, OverflowError):  # some value is beyond what Python holds
            return column.to_pylist()
    return cells_of(column)
