"""Reading tables of the user's own columns: CSV, TSV and Parquet."""

import csv
import io
import json
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import IO, Any

from ...engine.requests import Refusal
from ...storage.errors import Refused
from ..protocol.json_codec import MAX_LINE, decode
from .records import Record, Warnings
from .templates import Template, simplify

SEPARATORS = ",\t;|"
WHOLE_LINE = "\x1f"  # the separator of a table with one column, where a comma is only a comma
HEADER_SEARCH = 60  # lines


@dataclass(frozen=True)
class _Header:
    skipped: int  # lines above it
    separator: str
    cells: list[str]
    following: list[list[str]]  # a few of the rows below it

    @property
    def named(self) -> list[str]:
        return [cell.strip() for cell in self.cells if cell.strip()]

    @property
    def fit(self) -> float:
        """The share of the rows below that are as wide as it is."""
        fitting = sum(
            len(self.named) <= len(row) <= len(self.cells) + (not row[-1]) for row in self.following
        )
        return fitting / max(len(self.following), 1)


def _candidates(lines: list[str]) -> Iterator[_Header]:
    for skipped in range(len(lines)):
        for separator in SEPARATORS + WHOLE_LINE:
            rows = []
            with suppress(csv.Error):
                rows.extend(
                    islice(csv.reader(lines[skipped:], delimiter=separator, skipinitialspace=True), 12)
                )
            if rows and _filled(rows[0]) and (len(rows[0]) > 1 or separator == WHOLE_LINE):
                yield _Header(skipped, separator, rows[0], [row for row in rows[1:] if _filled(row)])


def _filled(cells: list[str]) -> bool:
    return any(cell.strip() for cell in cells)


def _find_header(lines: list[str], name: str, template: Template) -> _Header:
    """The first line that names the template's columns. Whatever stands above it is a title."""
    candidates = list(_candidates(lines))
    if not candidates:
        raise Refused(f"{name} is empty. Its first line should name its columns.")
    matching = [header for header in candidates if template.missing(header.named) == []]
    if not matching:
        closest = max(
            candidates, key=lambda h: (-len(template.missing(h.named)), len(h.named) > 1 and h.fit >= 0.5)
        )
        raise Refused(f"{name}: {template.explain_missing(closest.named)}")
    # A title may be the very word that names a column.
    return next((header for header in matching if len(header.named) > 1 and header.fit >= 0.5), matching[0])


def _column_names(cells: list[str], name: str, template: Template) -> list[str]:
    names, seen = [], Counter[str]()
    for position, cell in enumerate(cells, 1):
        column = cell.strip() or f"column_{position}"
        seen[column] += 1
        if seen[column] > 1 and simplify(column) in map(simplify, template.columns):
            raise Refused(f"{name} has two columns called {column!r}. Rename one.")
        names.append(column if seen[column] == 1 else f"{column} (column {position})")
    return names


def read_table(text: io.TextIOWrapper, name: str, template: Template, warnings: Warnings) -> Iterator[Record]:
    def bounded_lines() -> Iterator[str]:
        while line := text.readline(MAX_LINE + 1):
            if len(line) > MAX_LINE:
                raise Refused(f"{name} has a line over the limit of {MAX_LINE:,} characters.")
            yield line

    csv.field_size_limit(MAX_LINE)
    lines = bounded_lines()
    top = list(islice(lines, HEADER_SEARCH))
    header = _find_header([line[:100_000] for line in top], name, template)
    if any(line.strip(SEPARATORS + ' "\r\n') for line in top[: header.skipped]):
        warnings.add(
            header.skipped + 1, "this line is taken as the header, and the lines above it are left out."
        )
    spaced = top[header.skipped].count(header.separator + " ") >= max(
        len(header.cells) - 1, 1
    )  # as in "a, b, c"
    reader = csv.reader(
        chain(top[header.skipped :], lines), delimiter=header.separator, skipinitialspace=spaced, strict=True
    )
    names = _column_names(header.cells, name, template)
    width = max(position for position, cell in enumerate(header.cells, 1) if cell.strip())

    while True:
        line = header.skipped + reader.line_num + 1
        try:
            cells = next(reader, None)
        except csv.Error as error:
            problem = f"a quotation mark is not closed, or text follows the closing one ({error})."
            if header.skipped + reader.line_num > line or line == header.skipped + 1:
                raise Refused(f"{name}:{line}: {problem}") from None  # it may have swallowed other rows
            yield Record(line, None, Refusal(problem))
            continue
        if cells is None:
            return
        if line == header.skipped + 1 or not _filled(cells):
            continue
        if cells == header.cells and len(header.named) > 1:
            warnings.add(line, "this line repeats the header, and is left out.")
            continue
        columns = dict(zip(names, cells if _filled(cells[width:]) else cells[:width], strict=False))
        sizes = f"the row has {len(cells)} cells, and the header has {width}."
        if _filled(cells[len(names) :]):
            yield Record(
                line, columns, Refusal(f"{sizes} Put quotes round text that holds {header.separator!r}.")
            )
            continue
        if len(cells) < width:
            warnings.add(line, f"{sizes} Text that holds a line break needs quotes.", "short row")
        yield Record(line, columns)


def read_parquet(file: IO[bytes], name: str) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    def as_text(value: Any) -> str:
        return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)

    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        rows = (row for batch in table.iter_batches(1024) for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            try:
                yield Record(number, decode(json.dumps(row, default=as_text)))
            except Refusal as refusal:
                yield Record(number, None, refusal)
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise Refused(f"{name} is not a readable Parquet file: {error}") from None
