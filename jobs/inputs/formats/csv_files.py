"""Reading CSV and TSV. The header and the separator are found by looking for the template's columns."""

import csv
import io
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import TYPE_CHECKING

from ....engine.requests import Refusal
from ....storage.errors import Refused
from ...protocol.json_codec import MAX_LINE
from ..records import InputFile, Record

if TYPE_CHECKING:
    from ..templates import Template

SEPARATORS = ",\t;|"
WHOLE_LINE = "\x1f"  # the separator of a table with one column, where a comma is only a comma
HEADER_SEARCH = 60  # lines
SAMPLE_ROWS = 12  # by which a possible header is judged, itself included


@dataclass(frozen=True)
class _Header:
    """One way to read the top of a file: this line is its header, with this separator."""

    line: int
    separator: str
    cells: list[str]
    following: list[list[str]]  # a few of the rows below it

    @property
    def names(self) -> list[str]:
        return [cell.strip() for cell in self.cells if cell.strip()]

    @property
    def heads_a_table(self) -> bool:
        """It names several columns, and at least half of the rows below are as wide as it is."""
        fitting = sum(map(self._fits, self.following))
        return len(self.names) > 1 and 2 * fitting >= max(len(self.following), 1)

    def _fits(self, row: list[str]) -> bool:
        widest = len(self.cells) if row[-1] else len(self.cells) + 1  # a row may end with a separator
        return len(self.names) <= len(row) <= widest


def recognises(file: InputFile) -> bool:
    """By its name. With a template, also any text that is not JSON."""
    if file.suffix in ("csv", "tsv"):
        return True
    is_json = file.suffix in ("jsonl", "json", "ndjson") or file.first_text.lstrip().startswith(("{", "["))
    return file.template is not None and not is_json


def read(file: InputFile) -> Iterator[Record]:
    text = file.text
    if not file.template:
        advice = "Say how its columns make a prompt, as in --template 'Classify: {{ text }}'."
        raise Refused(f"{file.name} is a table. {advice}")
    csv.field_size_limit(MAX_LINE)
    lines = _bounded_lines(text, file.name)
    top = list(islice(lines, HEADER_SEARCH))
    header = _find_header([line[:100_000] for line in top], file.name, file.template)
    above = top[: header.line - 1]
    if any(line.strip(SEPARATORS + ' "\r\n') for line in above):
        file.warnings.add(
            header.line, "this line is taken as the header, and the lines above it are left out."
        )
    names = _column_names(header.cells, file.name, file.template)
    width = max(position for position, cell in enumerate(header.cells, 1) if cell.strip())

    for line, cells in _rows_below(header, chain(top[len(above) :], lines), file.name):
        if isinstance(cells, Refusal):
            yield Record(line, None, cells)
            continue
        if cells == header.cells and len(header.names) > 1:
            file.warnings.add(line, "this line repeats the header, and is left out.")
            continue
        columns = dict(zip(names, cells if _filled(cells[width:]) else cells[:width], strict=False))
        sizes = f"the row has {len(cells)} cells, and the header has {width}."
        if _filled(cells[len(names) :]):
            advice = f"Put quotes round text that holds {header.separator!r}."
            yield Record(line, columns, Refusal(f"{sizes} {advice}"))
            continue
        if len(cells) < width:
            file.warnings.add(line, f"{sizes} Text that holds a line break needs quotes.", "short row")
        yield Record(line, columns)


def _bounded_lines(text: io.TextIOWrapper, name: str) -> Iterator[str]:
    while line := text.readline(MAX_LINE + 1):
        if len(line) > MAX_LINE:
            raise Refused(f"{name} has a line over the limit of {MAX_LINE:,} characters.")
        yield line


def _rows_below(
    header: _Header, lines: Iterator[str], name: str
) -> Iterator[tuple[int, list[str] | Refusal]]:
    """The line on which each row starts, and its cells. `lines` start with the header. Empty rows are left out."""
    header_text = next(lines)
    # As in "a, b, c".
    spaced = header_text.count(header.separator + " ") >= max(len(header.cells) - 1, 1)
    reader = csv.reader(
        chain([header_text], lines), delimiter=header.separator, skipinitialspace=spaced, strict=True
    )
    while True:
        line = header.line + reader.line_num
        try:
            cells = next(reader, None)
        except csv.Error as error:
            problem = f"a quotation mark is not closed, or text follows the closing one ({error})."
            last_line = header.line + reader.line_num - 1
            if last_line > line or line == header.line:
                raise Refused(f"{name}:{line}: {problem}") from None  # it may have swallowed other rows
            yield line, Refusal(problem)
            continue
        if cells is None:
            return
        if line != header.line and _filled(cells):
            yield line, cells


def _find_header(lines: list[str], name: str, template: "Template") -> _Header:
    """The first line that names the template's columns. Whatever stands above it is a title."""
    candidates = list(_possible_headers(lines))
    if not candidates:
        raise Refused(f"{name} is empty. Its first line should name its columns.")
    matching = [header for header in candidates if not template.missing(header.names)]
    if not matching:
        closest = max(
            candidates, key=lambda header: (-len(template.missing(header.names)), header.heads_a_table)
        )
        raise Refused(f"{name}: {template.explain_missing(closest.names)}")
    # A title may be the very word that names a column.
    return next((header for header in matching if header.heads_a_table), matching[0])


def _possible_headers(lines: list[str]) -> Iterator[_Header]:
    for index in range(len(lines)):
        for separator in SEPARATORS + WHOLE_LINE:
            reader = csv.reader(lines[index:], delimiter=separator, skipinitialspace=True)
            rows: list[list[str]] = []
            with suppress(csv.Error):  # the rows before the error are kept
                rows.extend(islice(reader, SAMPLE_ROWS))
            if rows and _filled(rows[0]) and (len(rows[0]) > 1 or separator == WHOLE_LINE):
                yield _Header(index + 1, separator, rows[0], [row for row in rows[1:] if _filled(row)])


def _column_names(cells: list[str], name: str, template: "Template") -> list[str]:
    """A name of its own for each cell of the header, the empty and the repeated ones too."""
    names = []
    seen = Counter[str]()
    for position, cell in enumerate(cells, 1):
        column = cell.strip() or f"column_{position}"
        seen[column] += 1
        if seen[column] > 1 and template.uses(column):
            raise Refused(f"{name} has two columns called {column!r}. Rename one.")
        names.append(column if seen[column] == 1 else f"{column} (column {position})")
    return names


def _filled(cells: Iterable[str]) -> bool:
    return any(cell.strip() for cell in cells)
