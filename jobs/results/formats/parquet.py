"""A table of results in Arrow's types. It imports pyarrow, so import it only when it is needed."""

from collections.abc import Iterable, Iterator
from itertools import groupby, islice
from typing import IO, Any

import pyarrow
import pyarrow.parquet

from ...protocol.fields import Field
from ..merging import JobInput, Outcome
from .tables import Table, TableRow, as_text, tabulate

BATCH_ROWS = 8192
_TYPES = {"string": "string", "integer": "int64", "number": "float64", "boolean": "bool"}
_MISFITS = (pyarrow.ArrowException, OverflowError, UnicodeError)


def write(rows: Iterable[Outcome], source: JobInput, file: IO[bytes]) -> None:
    """Every cell is text, unless the job is typed."""
    with tabulate(rows, source.options) as table, source.parquet() as given:
        original = pyarrow.parquet.ParquetFile(given) if given else None
        made = range(len(table.own) if original else 0, len(table.header))
        types = column_types(table, made) if source.options.is_typed else dict.fromkeys(made)
        fields = [
            pyarrow.field(table.header[index], kind or pyarrow.string()) for index, kind in types.items()
        ]
        schema = pyarrow.schema([*(original.schema_arrow if original else ()), *fields])
        kept = _OriginalRows(original) if original else None
        with pyarrow.parquet.ParquetWriter(file, schema) as writer:
            for batch in batches(table):
                own = kept.take([row.line for row in batch]).columns if kept else []
                writer.write_table(pyarrow.table([*own, *arrays(batch, types)], schema=schema))


def batches(table: Table) -> Iterator[list[TableRow]]:
    rows = table.rows()
    while batch := list(islice(rows, BATCH_ROWS)):
        yield batch


def column_types(table: Table, columns: Iterable[int]) -> dict[int, Any]:
    """By the column's index: a type that holds all its values. None where they have to be written as text."""
    declared = [*(None for _ in table.own), *table.added.values()]
    types = {index: _declared_type(declared[index]) for index in columns}
    for batch in batches(table):
        for index, kind in types.items():
            types[index] = None if kind is None else _widened(kind, [row.cells[index] for row in batch])
    # A type may have grown beyond what an earlier batch fits, as integers do floats.
    for batch in batches(table):
        for index, kind in types.items():
            if kind is not None and not _holds(kind, [row.cells[index] for row in batch]):
                types[index] = None
    return {index: None if kind == pyarrow.null() else kind for index, kind in types.items()}


def arrays(batch: list[TableRow], types: dict[int, Any]) -> list[Any]:
    return [
        pyarrow.array([as_text(row.cells[index]) for row in batch], pyarrow.string())
        if kind is None
        else pyarrow.array([row.cells[index] for row in batch], kind)
        for index, kind in types.items()
    ]


def _declared_type(field: Field | None) -> Any:
    if field and field.kind == "array":
        return pyarrow.list_(pyarrow.type_for_alias(_TYPES.get(field.item_kind or "", "null")))
    return pyarrow.type_for_alias(_TYPES.get(field.kind or "", "null") if field else "null")


def _widened(kind: Any, values: list[Any]) -> Any:
    try:
        both = [pyarrow.schema([("cell", one)]) for one in (kind, pyarrow.array(values).type)]
        return pyarrow.unify_schemas(both, promote_options="permissive").types[0]
    except _MISFITS:
        return None


def _holds(kind: Any, values: list[Any]) -> bool:
    """Arrow would take true for 1.0, and Parquet has no object without fields."""
    if "struct<>" in str(kind) or (
        kind == pyarrow.float64() and any(isinstance(one, bool) for one in values)
    ):
        return False
    try:
        pyarrow.array(values, kind)
    except _MISFITS:
        return False
    return True


class _OriginalRows:
    """Reads a job's Parquet input once, from its start to its end."""

    def __init__(self, file: Any) -> None:
        self._batches = file.iter_batches(BATCH_ROWS)
        self._batch: Any = None
        self._lines = range(1, 1)  # of the batch at hand

    def take(self, lines: list[int]) -> Any:
        """They rise, from each call to the next too. Slices work on every type, which Arrow's own `take` does not."""
        slices = []
        for _, run in groupby(enumerate(lines), lambda pair: pair[1] - pair[0]):
            own = [line for _, line in run]
            start, stop = own[0], own[-1] + 1
            while start < stop:
                while start not in self._lines:
                    self._batch = next(self._batches)
                    self._lines = range(self._lines.stop, self._lines.stop + len(self._batch))
                slices.append(self._batch.slice(start - self._lines.start, stop - start))
                start += len(slices[-1])
        return pyarrow.Table.from_batches(slices)
