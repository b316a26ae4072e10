"""Read a job's input as the table that its phases begin with."""

import json
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import IO, Any

import numpy as np
import pyarrow

from ....engine.requests import Refusal
from ....storage.errors import Refused
from ...backend import Backend
from ...outputs.formats.cell_types import SeenValues
from ...outputs.formats.parquet import array_of
from ...outputs.formats.tables import as_text
from ...protocol.options import JobOptions
from ...queue.shards import cause_of
from ...results.pieces import KEY, LINE, take
from ...sources.formats import parquet_files
from ...sources.formats.parquet_batches import ParquetTable
from ...sources.input_file import MAX_COLUMNS, InputFile, column_names
from ...sources.reading import format_of, opened
from ...sources.records import Record, Warnings
from ...sources.sampling import Sample
from ...sources.spooling import SpooledInput
from ..filing import PhasePlan, StoredShard, store_window
from ..sharding import WINDOW_ROWS, cut_windows
from ..validation import MAX_BAD_AT_START, MAX_ROWS
from .checking import check_phases
from .writing import TableWriter

BATCH_BYTES = 4 << 20  # of rows as JSON
BATCH_CELLS = 1 << 20


@dataclass(frozen=True)
class InputTable:
    """Hold the input's columns, and its readable rows as record batches. Each row has its line as a column."""

    schema: Any
    batches: Iterator[Any]


def store_input(
    backend: Backend, job_id: str, source: SpooledInput, options: JobOptions, warnings: Warnings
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
        check_phases(table.schema, options, backend.settings)
        pieces = TableWriter(backend.store, job_id).write_whole(table.schema, table.batches, options)
    store_bad()
    failed, good = sum(shard.rows for shard in shards), sum(piece.rows for piece in pieces)
    if not good:
        raise Refused(f"{source.name} has no rows.")
    if failed and options.max_failed is not None and failed >= round(options.max_failed * (failed + good), 6):
        raise Refused(f"{failed:,} rows of {source.name} cannot be read, which reaches --max-failed.")
    return PhasePlan(shards, {"pieces": len(pieces)}, pieces=pieces)


@contextmanager
def read_input(
    source: SpooledInput, options: JobOptions, warnings: Warnings, on_bad: Callable[[Record, Refusal], None]
) -> Iterator[InputTable]:
    """Read the input, or a --sample of it. `on_bad` is given each record that is no row."""
    with opened(source.file, source.name, options, warnings) as file, tempfile.TemporaryFile() as spool:
        if (form := format_of(file)) is parquet_files:
            table = _from_parquet(file)
        else:
            table = _from_records(_readable(form.read(file), file, on_bad), spool)
        if hidden := {LINE, KEY}.intersection(table.schema.names[:-1]):
            raise Refused(
                f"{source.name} has a column called {hidden.pop()}, which batchline needs. Rename it."
            )
        yield _sampled(table, options) if options.sample else table


def _from_parquet(file: InputFile) -> InputTable:
    """Keep a Parquet file's own types."""
    errors = (pyarrow.ArrowException, OSError, ValueError)
    unreadable = f"{file.name} is not a readable Parquet file"
    try:
        table = ParquetTable(file.binary)
    except errors as error:
        raise Refused(f"{unreadable}: {error}") from None
    names = column_names(table.schema.names, file)
    schema = pyarrow.schema([*zip(names, table.schema.types, strict=True), (LINE, pyarrow.int64())])

    def batches() -> Iterator[Any]:
        first = 1
        try:
            for batch in table.batches():
                lines = pyarrow.array(np.arange(first, first := first + len(batch)))
                if first > MAX_ROWS + 1:
                    raise Refused(f"{file.name} has more than {MAX_ROWS:,} rows. Split it.")
                yield pyarrow.record_batch([*batch.columns, lines], schema=schema)
        except errors as error:
            raise Refused(f"{unreadable}: {error}") from None

    return InputTable(schema, batches())


def _readable(
    records: Iterable[Record], file: InputFile, on_bad: Callable[[Record, Refusal], None]
) -> Iterator[Record]:
    first_problem = None
    any_valid = False
    for count, record in enumerate(records, 1):
        if count > MAX_ROWS:
            raise Refused(f"{file.name} has more than {MAX_ROWS:,} rows. Split it.")
        if not record.problem and isinstance(record.value, dict):
            any_valid = True
            yield record
            continue
        problem = record.problem or Refusal("the row is not a JSON object.")
        first_problem = first_problem or f"{file.name}:{record.line}: {problem}"
        if file.options.strict:
            raise Refused(f"{first_problem}\nWithout --strict, this row would fail and the others run.")
        if count >= MAX_BAD_AT_START and not any_valid:
            break
        file.warnings.add(record.line, str(problem), cause_of(str(problem)))
        on_bad(record, problem)
    if not any_valid:
        raise Refused(
            f"{first_problem}\nNo valid row was found." if first_problem else f"{file.name} has no rows."
        )


def _from_records(records: Iterable[Record], spool: IO[bytes]) -> InputTable:
    """Give each column a type that holds all its values. The rows wait on disk until the last has been seen."""
    seen = defaultdict[str, SeenValues](SeenValues)
    for record in records:
        spool.write(json.dumps([record.line, record.value]).encode() + b"\n")
    for rows in _spooled(spool, 1):
        cells = defaultdict[str, list[Any]](list)
        for name, cell in chain.from_iterable(row.items() for _, row in rows):
            cells[name].append(cell)
        if len(seen.keys() | cells.keys()) > MAX_COLUMNS:
            raise Refused(f"the input is over the limit of {MAX_COLUMNS:,} columns.")
        for name, values in cells.items():
            seen[name].add(values)
    kinds = {name: values.arrow_type() for name, values in seen.items()}
    fields = [(as_text(name), pyarrow.string() if kind is None else kind) for name, kind in kinds.items()]
    schema = pyarrow.schema([*fields, (LINE, pyarrow.int64())])

    def batches() -> Iterator[Any]:
        for rows in _spooled(spool, len(kinds)):
            columns = [
                array_of(tuple(row.get(name) for _, row in rows), kind) for name, kind in kinds.items()
            ]
            yield pyarrow.record_batch([*columns, [line for line, _ in rows]], schema=schema)

    return InputTable(schema, batches())


def _spooled(spool: IO[bytes], columns: int) -> Iterator[list[Any]]:
    """Yield the spool's rows from its start, in lists that stay small once each row has so many columns."""
    spool.seek(0)
    most = BATCH_CELLS // max(columns, 1) + 1
    while lines := spool.readlines(BATCH_BYTES):
        for start in range(0, len(lines), most):
            yield json.loads(b"[%b]" % b",".join(lines[start : start + most]))


def _sampled(table: InputTable, options: JobOptions) -> InputTable:
    """Keep the rows whose numbers a sample draws. The batches wait on disk until all have been counted."""

    def batches() -> Iterator[Any]:
        sample = Sample[int](options.sample or 0, options.seed or 0)
        with tempfile.TemporaryFile() as spool:
            with pyarrow.ipc.new_stream(spool, table.schema) as writer:
                for batch in table.batches:
                    writer.write_batch(batch)
                    for _ in range(len(batch)):
                        sample.offer(sample.offered)
            spool.seek(0)
            chosen, first = np.array(sample.items(), np.int64), 0
            for batch in pyarrow.ipc.open_stream(spool):
                own = chosen[chosen.searchsorted(first) : chosen.searchsorted(first + len(batch))] - first
                yield from take(pyarrow.table(batch), own.tolist()).to_batches()
                first += len(batch)

    return InputTable(table.schema, batches())
