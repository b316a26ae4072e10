"""Which of a file's records are rows that can run."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import IO

from ...engine.requests import Refusal
from ...storage.errors import Refused
from ..protocol import parameters
from ..protocol.options import JobOptions
from ..protocol.rows import EXPECTED, Row, is_openai, parse_row
from ..queue.shards import cause_of
from .reading import read_records
from .records import Record, Warnings

MAX_ROWS = 100_000_000
MAX_BAD_AT_START = 10_000  # a file that opens with this many is in some other format


def screen(
    file: IO[bytes], name: str, options: JobOptions, warnings: Warnings, resolve: Callable[[str], str] = str
) -> Iterator[tuple[Record, Row | Refusal]]:
    """`resolve` may refuse a row for the model that it names."""
    first_problem, any_valid = None, False
    # A temporary database spills to disk, so the ids of millions of rows take no memory.
    with closing(sqlite3.connect("")) as ids:
        ids.execute("CREATE TABLE seen (id BLOB PRIMARY KEY, line INTEGER) WITHOUT ROWID")
        for count, record in enumerate(read_records(file, name, options, warnings), 1):
            if count > MAX_ROWS:
                raise Refused(f"{name} has more than {MAX_ROWS:,} rows. Split it.")
            try:
                row = record.problem or _parse(record, options, ids, warnings)
                if isinstance(row, Row):
                    resolve(row.model)
            except Refusal as refusal:
                row = refusal
            if isinstance(row, Refusal):
                first_problem = first_problem or f"{name}:{record.line}: {row}"
                if options.strict:
                    raise Refused(
                        f"{first_problem}\nWithout --strict, this row would fail and the others run."
                    )
                if count >= MAX_BAD_AT_START and not any_valid:
                    break
            else:
                any_valid = True
            yield record, row
    if not any_valid:
        problem = f"{first_problem}\nNo valid row was found." if first_problem else f"{name} has no rows."
        raise Refused(problem if options.template else f"{problem} {EXPECTED}")


def warn_of_bad(
    screened: Iterator[tuple[Record, Row | Refusal]], warnings: Warnings
) -> Iterator[tuple[Record, Row | Refusal]]:
    for record, row in screened:
        if isinstance(row, Refusal):
            warnings.add(record.line, str(row), cause_of(str(row)))
        yield record, row


def _parse(record: Record, options: JobOptions, ids: sqlite3.Connection, warnings: Warnings) -> Row:
    row = parse_row(record.value, options)
    if is_openai(record.value):
        custom_id = str(record.value["custom_id"])
        key = custom_id.encode(errors="surrogatepass")
        if not ids.execute("INSERT OR IGNORE INTO seen VALUES (?, ?)", (key, record.line)).rowcount:
            (first,) = ids.execute("SELECT line FROM seen WHERE id = ?", (key,)).fetchone()
            raise Refusal(
                f"custom_id {custom_id[:80]!r} repeats line {first}.", "custom_id", "duplicate_custom_id"
            )
    for field in row.own_fields:
        if near := parameters.nearest(field):
            warnings.add(
                record.line,
                f"{field[:60]!r} is kept as a field of your own, with no effect. Did you mean {near}?",
            )
    return row
