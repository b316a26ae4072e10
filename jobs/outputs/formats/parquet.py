"""Write a table of results in Arrow's types. It imports pyarrow, so import it only when it is needed."""

import json
from bisect import bisect_left
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from datetime import date, datetime, time
from functools import partial
from pathlib import Path
from typing import IO, Any

import pyarrow

from ....storage.errors import Damaged
from ...places import file_number_of, line_of
from ...results.kept_input import JobInput
from ...results.outcomes import Outcome
from ...sources.datasets.table_parts import TableParts
from ...sources.formats.parquet_batches import ParquetTable, slices_of, write_batches
from ...sources.reading import table_kind
from ...sources.records import Cell
from ...sources.source_file import SourceFile
from .layouts import Layout
from .own_cells import typed_cells
from .tables import Table, as_text, tabulate

# Those who wrote these would take them for the whole list of columns, and not see ours.
_LISTS_OF_COLUMNS = (
    b"org.apache.spark.",
    b"parquet.avro.",
    b"parquet.proto.",
    b"avro.",
    b"iceberg.",
    b"thrift.",
)
# Unless it is told these, pandas turns a column with an empty cell into floats or objects.
PANDAS_TYPES = {pyarrow.int64(): "Int64", pyarrow.uint64(): "UInt64", pyarrow.bool_(): "boolean"}


class ArrowTable:
    """Hold a table of results, each of whose columns has a type that holds all of its values."""

    def __init__(self, table: Table, layout: Layout | None = None) -> None:
        self._table = table
        self.layout = layout or Layout.of(table)
        self._types = self.layout.types(table.own, table.added)
        kinds = [pyarrow.string() if kind is None else kind for kind in self._types]
        self.schema = pyarrow.schema(zip(table.header, kinds, strict=True))

    def batches(self) -> Iterator[tuple[list[int], Any]]:
        """Yield the rows as record batches, each with its rows' lines in the input."""
        for batch in self._table.batches():
            columns = zip(*(row.cells for row in batch), strict=True)
            arrays = list(map(array_of, columns, self._types))
            yield [row.line for row in batch], pyarrow.record_batch(arrays, schema=self.schema)


def write(rows: Iterable[Outcome], source: JobInput, file: IO[bytes], layout: Layout | None = None) -> Layout:
    """Write a Parquet file and return its layout, which is that of its own rows unless a wider one is given.

    If the job's input was all Parquet or Arrow, the user's columns are copied from that.
    """
    columns = (layout.own, layout.added) if layout else ((), ())
    with source.table() as kept:
        if kept and table_kind(kept):
            original = ParquetTable(kept)
            with tabulate(rows, source.options, lambda *_: {}, original.schema.names, *columns) as table:
                added = ArrowTable(table, layout)
                schema = pyarrow.schema(
                    [*original.schema, *added.schema], _metadata(original.schema, added.schema)
                )
                write_batches(file, schema, _beside(source, original, added, schema))
            return added.layout
    with typed_cells(source) as cells_of:

        def values_of(line: int, own: dict[str, Any]) -> dict[str, Any]:
            cells = cells_of(line, own).items()
            return {name: cell.value if isinstance(cell, Cell) else cell for name, cell in cells}

        with tabulate(rows, source.options, values_of, (), *columns) as table:
            whole = ArrowTable(table, layout)
            schema = whole.schema.with_metadata(_metadata(pyarrow.schema([]), whole.schema))
            write_batches(file, schema, (batch for _, batch in whole.batches()))
            return whole.layout


def join(paths: list[Path], file: IO[bytes]) -> None:
    """Write the rows of several Parquet files as one, which has all of their columns."""
    named = (SourceFile(f"job {place}", partial(open, path, "rb")) for place, path in enumerate(paths, 1))
    parts = TableParts(dict(enumerate(named)))
    write_batches(file, parts.schema, (batch for number in parts.files for batch in parts.batches(number)))


def array_of(cells: tuple[Any, ...], kind: Any) -> Any:
    """Make a column of the type that `SeenValues` chose for it, which is None for text."""
    if kind is None:
        return pyarrow.array(list(map(as_text, cells)), pyarrow.string())
    if pyarrow.types.is_timestamp(kind):
        cells = tuple(datetime.combine(one, time()) if type(one) is date else one for one in cells)
    return pyarrow.array(cells, kind)


def _metadata(original: Any, made: Any) -> dict[bytes, Any]:
    """Return the input's metadata, such as its index and its class names, with pandas' types for the new columns."""
    metadata = {
        key: value
        for key, value in (original.metadata or {}).items()
        if not key.startswith(_LISTS_OF_COLUMNS)
    }
    columns = [
        {"name": one.name, "field_name": one.name, "metadata": None}
        | {"pandas_type": str(one.type), "numpy_type": PANDAS_TYPES[one.type]}
        for one in made
        if one.type in PANDAS_TYPES
    ]
    pandas = {"index_columns": [], "columns": []}
    with suppress(LookupError, ValueError, TypeError):  # there is none, or pandas could not read it either
        pandas |= json.loads(metadata[b"pandas"])
        columns = [*pandas["columns"], *columns]
    # Its headings may have been numbers or tuples, which ours are not.
    return metadata | {b"pandas": json.dumps(pandas | {"columns": columns, "column_indexes": []})}


def _beside(source: JobInput, original: ParquetTable, added: ArrowTable, schema: Any) -> Iterator[Any]:
    """Yield record batches of the added columns, each row behind its own row of the input."""
    batches = _own_batches(source, original, 0)
    own: Any = None
    held = range(1, 1)  # the lines of `own`
    for lines, batch in added.batches():
        start = 0
        while start < len(lines):
            if (number := file_number_of(lines[start])) != file_number_of(held.start):
                batches.close()
                batches = _own_batches(source, original, number)
                held = range(line_of(number, 1), line_of(number, 1))
            while lines[start] not in held:
                own = next(batches)
                held = range(held.stop, held.stop + len(own))
            stop = bisect_left(lines, held.stop, start)
            chosen = _take(own, [line - held.start for line in lines[start:stop]])
            yield pyarrow.record_batch([*chosen, *batch[start:stop].columns], schema=schema)
            start = stop
    batches.close()


def _own_batches(source: JobInput, original: ParquetTable, number: int) -> Generator[Any, None, None]:
    """Yield the rows of one file of the input. A data set's parts are fetched one at a time."""
    if not number:
        yield from original.batches()
        return
    with source.table(number) as kept:
        if not kept:
            raise Damaged(
                f"a part of the input of {source.job_id} is missing from the store. Write .jsonl or .csv."
            )
        yield from ParquetTable(kept).batches()


def _take(batch: Any, rows: list[int]) -> list[Any]:
    """Return the columns of these rising rows."""
    if len(rows) == len(batch):
        return batch.columns
    return [
        pyarrow.concat_arrays(parts)
        for parts in zip(*(one.columns for one in slices_of(batch, rows)), strict=True)
    ]
