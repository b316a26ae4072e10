"""Give the user's cells back the types that JSON lacks, from the input that their job has kept."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import IO, Any

from ...places import file_number_of, own_line_of
from ...protocol.options import JobOptions
from ...results.kept_input import JobInput
from ...sources.formats import excel_files
from ...sources.reading import load_template, opened, table_kind
from ...sources.records import Cell, Warnings
from .tables import OwnCells

_DURATION = re.compile(r"(?:(\d+) days?, )?(\d+):(\d+):([\d.]+)")


@contextmanager
def typed_cells(source: JobInput) -> Iterator[OwnCells]:
    """Give a function that makes a `Cell` of each value whose file had types. It must be given the rows in order."""
    with ExitStack() as open_file:
        number: int | None = None
        cells_of: OwnCells | None = None

        def typed(line: int, own: dict[str, Any]) -> dict[str, Any]:
            nonlocal number, cells_of
            if number != file_number_of(line):
                number = file_number_of(line)
                open_file.close()
                kept = open_file.enter_context(source.table(number))
                cells_of = open_file.enter_context(_cells_in(kept, source.options)) if kept else None
            return cells_of(own_line_of(line), own) if cells_of else own

        yield typed


@contextmanager
def _cells_in(kept: IO[bytes], options: JobOptions) -> Iterator[OwnCells]:
    if table_kind(kept):
        parsers = _parsers(kept)
        yield lambda _, own: {name: Cell(_parsed(value, parsers.get(name))) for name, value in own.items()}
        return
    with (
        opened(kept, "the input", options, load_template(options), Warnings("")) as file,
        closing(excel_files.table_rows(file)) as rows,
    ):
        yield lambda line, _: next(cells for number, cells, _ in rows if number == line)


def _parsers(parquet: IO[bytes]) -> dict[str, Callable[[str], Any]]:
    """Return what reads the text of each Parquet column whose type a spreadsheet has too. None has time zones."""
    from pyarrow import types
    from pyarrow.parquet import read_schema

    parsers: dict[str, Callable[[str], Any]] = {}
    for field in read_schema(parquet):
        if types.is_decimal(field.type):
            parsers[field.name] = Decimal
        elif types.is_date(field.type):
            parsers[field.name] = date.fromisoformat
        elif types.is_timestamp(field.type) and not field.type.tz:
            parsers[field.name] = datetime.fromisoformat
        elif types.is_time(field.type):
            parsers[field.name] = time.fromisoformat
        elif types.is_duration(field.type):
            parsers[field.name] = _duration
    return parsers


def _parsed(value: Any, parse: Callable[[str], Any] | None) -> Any:
    if parse and isinstance(value, str):
        with suppress(ValueError, ArithmeticError):  # it is beyond what Python or a spreadsheet holds
            return parse(value)
    return value


def _duration(text: str) -> timedelta:
    if not (match := _DURATION.fullmatch(text)):
        raise ValueError("a spreadsheet cannot show a negative duration")
    days, hours, minutes, seconds = map(float, match.groups("0"))
    return timedelta(days=days, hours=hours, minutes=minutes, seconds=seconds)
