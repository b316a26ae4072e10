"""Read a job's input as the table that its phases begin with."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from heapq import merge
from itertools import chain
from typing import Any

import numpy as np
import pyarrow

from ....engine.requests import Refusal
from ....storage.errors import Refused
from ...backend import Backend
from ...outputs.formats.cell_types import SeenValues
from ...outputs.formats.parquet import array_of
from ...outputs.formats.tables import as_text
from ...places import file_number_of, line_of
from ...protocol.json_codec import encode
from ...protocol.options import JobOptions
from ...queue.lifecycle import too_many_failed
from ...queue.shards import cause_of
from ...results.pieces import KEY, LINE, take
from ...sources.datasets.table_parts import TableParts
from ...sources.formats.arrow_values import values_of
from ...sources.input_file import MAX_COLUMNS, column_names
from ...sources.reading import wanted_columns
from ...sources.records import Record, Warnings
from ...sources.sampling import Sample
from ...sources.source import Source
from ..filing import PhasePlan, StoredShard, store_window
from ..sharding import WINDOW_ROWS, cut_windows
from ..validation import MAX_BAD_AT_START, MAX_ROWS
from .checking import check_phases
from .empty_cells import warning_of_empty
from .spellings import Spellings
from .writing import TableWriter

BATCH_BYTES = 4 << 20  # of rows as JSON
BATCH_CELLS = 1 << 20


@dataclass(frozen=True)
class InputTable:
    """Hold the input's columns, and its readable rows as record batches. Each row has its line as a column."""

    schema: Any
    batches: Iterator[Any]


def store_input(
    backend: Backend, job_id: str, source: Source, options: JobOptions, warnings: Warnings
) -> PhasePlan:
    """Check the phases against the input's columns, and store its table. Its unreadable rows have failed."""
    shards: list[StoredShard] = []
    bad: list[tuple[Record, Refusal]] = []

    def store_bad() -> None:
        for window in cut_windows(job_id, bad, str, False, sum(shard.rows for shard in shards)):
            shards.extend(store_window(backend, job_id, len(shards), window))
        bad.clear()

    def add_bad(record: Record, problem: Refusal) -> None:
        bad.append((Record(record.line, {"columns": record.value}), problem))
        if len(bad) == WINDOW_ROWS // 64:
            store_bad()

    with read_input(source, options, warnings, add_bad) as table:
        check_phases(table.schema, options, backend.settings, warnings)
        batches = warning_of_empty(table.batches, table.schema.names, options, warnings)
        pieces = TableWriter(backend.store, job_id).write_whole(table.schema, batches, options)
    store_bad()
    failed, good = sum(shard.rows for shard in shards), sum(piece.rows for piece in pieces)
    if not good:
        raise Refused(f"{source.name} has no rows.")
    if too_many_failed(failed, failed + good, options.max_failed):
        raise Refused(f"{failed:,} rows of {source.name} cannot be read, which reaches --max-failed.")
    return PhasePlan(shards, {"pieces": len(pieces)}, pieces=pieces)


@contextmanager
def read_input(
    source: Source, options: JobOptions, warnings: Warnings, on_bad: Callable[[Record, Refusal], None]
) -> Iterator[InputTable]:
    """Read the input, or a --sample of it. `on_bad` is given each record that is no row."""
    reader = _InputReader(source, options, warnings, on_bad)
    if hidden := {LINE, KEY}.intersection(reader.schema.names[:-1]):
        raise Refused(f"{source.name} has a column called {hidden.pop()}, which batchline needs. Rename it.")
    yield InputTable(reader.schema, _sampled(reader, options) if options.sample else reader.batches())


class _InputReader:
    """Hold a type for each of the input's columns. Rows are read again when they are wanted, so none waits on disk.

    Parquet and Arrow keep their own types. Any other column gets one that holds all its values, or else is text.
    """

    def __init__(
        self,
        source: Source,
        options: JobOptions,
        warnings: Warnings,
        on_bad: Callable[[Record, Refusal], None],
    ) -> None:
        self._source = source
        self._options = options
        self._table = None if options.documents else source.table
        self._has_records = not (self._table and source.whole_table)
        # By column, with None for one whose values are written as text.
        self._kinds: dict[str, Any] = {}
        if self._table:
            names = column_names(self._table.schema.names, source.name, wanted_columns(options))
            self._kinds = dict(zip(names, self._table.schema.types, strict=True))
        self._table_columns = list(self._kinds)
        self._spellings = Spellings(options.wording, self._table_columns)
        if self._has_records:
            records = self._records(warnings)
            self._add_columns(_readable(records, source, options, warnings, on_bad, bool(self._table)))
        fields = [
            (as_text(name), pyarrow.string() if kind is None else kind) for name, kind in self._kinds.items()
        ]
        self.schema = pyarrow.schema([*fields, (LINE, pyarrow.int64())])

    def batches(self) -> Iterator[Any]:
        """Yield the readable rows in input order."""
        rows = 0
        from_table = self._table_batches(self._table) if self._table else ()
        from_records = self._record_batches() if self._has_records else ()
        try:
            for batch in merge(from_table, from_records, key=lambda batch: batch[LINE][0].as_py()):
                if (rows := rows + len(batch)) > MAX_ROWS:
                    raise Refused(f"{self._source.name} has more than {MAX_ROWS:,} rows. Split it.")
                yield batch
        except pyarrow.ArrowException as error:
            raise Refused(f"the files of {self._source.name} do not make one table: {error}") from None

    def _records(self, warnings: Warnings) -> Iterator[Record]:
        for record in self._source.records(self._options, warnings, with_table=not self._table):
            if not record.problem and isinstance(record.value, dict):
                row = self._spellings.respelt(record.value, self._source.name)
                yield record if row is record.value else Record(record.line, row)
            else:
                yield record

    def _add_columns(self, records: Iterable[Record]) -> None:
        seen = defaultdict[str, SeenValues](SeenValues)
        filled = set[str]()
        for some in _in_lists(records, 1):
            cells = defaultdict[str, list[Any]](list)
            for name, cell in chain.from_iterable(record.value.items() for record in some):
                cells[name].append(cell)
            if len(seen.keys() | cells.keys()) > MAX_COLUMNS:
                raise Refused(f"the input is over the limit of {MAX_COLUMNS:,} columns.")
            for name, values in cells.items():
                seen[name].add(values)
                if name in self._kinds and any(value is not None for value in values):
                    filled.add(name)
        for name, values in seen.items():
            if name in filled:
                self._kinds[name] = _type_of_both(self._kinds[name], values.arrow_type())
            else:
                self._kinds.setdefault(name, values.arrow_type())

    def _record_batches(self) -> Iterator[Any]:
        rows = (one for one in self._records(Warnings("")) if not one.problem and isinstance(one.value, dict))
        for some in _in_lists(rows, len(self._kinds)):
            columns = [
                array_of(tuple(record.value.get(name) for record in some), kind)
                for name, kind in self._kinds.items()
            ]
            yield pyarrow.record_batch([*columns, [record.line for record in some]], schema=self.schema)

    def _table_batches(self, table: TableParts) -> Iterator[Any]:
        for number in table.files:
            first = line_of(number, 1)
            for batch in table.batches(number):
                own = dict(zip(self._table_columns, batch.columns, strict=True))
                columns = [_in_type(own.get(name), kind, len(batch)) for name, kind in self._kinds.items()]
                lines = pyarrow.array(np.arange(first, first := first + len(batch)))
                yield pyarrow.record_batch([*columns, lines], schema=self.schema)


def _readable(
    records: Iterable[Record],
    source: Source,
    options: JobOptions,
    warnings: Warnings,
    on_bad: Callable[[Record, Refusal], None],
    any_valid: bool,
) -> Iterator[Record]:
    """Yield the records that are rows. `any_valid` says whether the input has others beside these."""
    first_problem = None
    for count, record in enumerate(records, 1):
        if count > MAX_ROWS:
            raise Refused(f"{source.name} has more than {MAX_ROWS:,} rows. Split it.")
        if not record.problem and isinstance(record.value, dict):
            any_valid = True
            yield record
            continue
        problem = record.problem or Refusal("the row is not a JSON object.")
        first_problem = first_problem or f"{source.places.spell(record.line, source.name)}: {problem}"
        if options.strict:
            raise Refused(f"{first_problem}\nWithout --strict, this row would fail and the others run.")
        if count >= MAX_BAD_AT_START and not any_valid:
            break
        warnings.add(record.line, str(problem), cause_of(str(problem)))
        on_bad(record, problem)
    if not any_valid:
        raise Refused(
            f"{first_problem}\nNo valid row was found." if first_problem else f"{source.name} has no rows."
        )


def _in_lists(records: Iterable[Record], columns: int) -> Iterator[list[Record]]:
    """Yield lists of adjacent records that stay small once every row has so many columns."""
    most = BATCH_CELLS // max(columns, 1) + 1
    some: list[Record] = []
    size = 0
    for record in records:
        if some and (len(some) == most or size > BATCH_BYTES or _are_apart(some[-1], record)):
            yield some
            some, size = [], 0
        some.append(record)
        size += len(record.json or encode(record.value))
    if some:
        yield some


def _are_apart(earlier: Record, later: Record) -> bool:
    """Say whether a part of the table may lie between two records, which it may if they are not of adjacent files."""
    return file_number_of(later.line) > file_number_of(earlier.line) + 1


def _type_of_both(stated: Any, found: Any) -> Any:
    """Return a type for a column of the table and for other files' values, or None if only text holds both."""
    if found is not None and not pyarrow.types.is_decimal(stated):
        with suppress(pyarrow.ArrowException):
            both = [pyarrow.schema([("column", one)]) for one in (stated, found)]
            return pyarrow.unify_schemas(both, promote_options="permissive").types[0]
    return None


def _in_type(column: Any, kind: Any, rows: int) -> Any:
    if column is None:
        return pyarrow.nulls(rows, pyarrow.string() if kind is None else kind)
    return array_of(tuple(values_of(column)), None) if kind is None else column.cast(kind)


def _sampled(reader: _InputReader, options: JobOptions) -> Iterator[Any]:
    """Yield the rows whose numbers a sample draws, once all have been counted."""
    sample = Sample[int](options.sample or 0, options.seed or 0)
    for number in range(sum(map(len, reader.batches()))):
        sample.offer(number)
    chosen, first = np.array(sample.items(), np.int64), 0
    for batch in reader.batches():
        own = chosen[chosen.searchsorted(first) : chosen.searchsorted(first + len(batch))] - first
        yield from take(pyarrow.table(batch), own.tolist()).to_batches()
        first += len(batch)
