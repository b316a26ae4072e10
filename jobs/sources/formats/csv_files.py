"""Read CSV and TSV."""

import codecs
import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

from ....engine.requests import Refusal
from ....storage.errors import Refused
from ...protocol.json_codec import MAX_LINE
from ..input_file import InputFile, column_names
from ..records import EmptyLines, Record
from .csv_header import SEPARATORS, WHOLE_LINE, Header, find_header, is_filled

HEADER_SEARCH = 60  # lines
HEADER_SEARCH_CHARACTERS = 1 << 20
MAX_SEPARATORS = 1_000_000  # in a row, within quotation marks too
# Neither matches 1.234 or 1,234, whose mark may stand between thousands.
_DECIMAL_POINT = re.compile(r"[+-]?(0\.\d+|\d+\.(\d\d?|\d{4,}))")
_DECIMAL_COMMA = re.compile(r"[+-]?[\d.]+,\d+")
_FENCE = "```"  # round a table that was copied from Markdown
_NO_QUOTING = "If quotation marks are only text in this file, pass --no-quoting."


@dataclass(frozen=True)
class CsvStyle:
    """Say how to write a CSV for the program that wrote another. It is stored with jobs, so its names must stay."""

    separator: str = ","
    encoding: str = "utf-8"
    has_mark: bool = False  # of byte order
    decimal_mark: str = "."


def recognises(file: InputFile) -> bool:
    """Recognise a CSV by its name or, with a template, as any text that is not JSON."""
    if file.suffix in ("csv", "tsv"):
        return True
    is_json = file.suffix in ("jsonl", "json", "ndjson") or file.first_text.lstrip().startswith(("{", "["))
    return file.wanted is not None and not is_json


def read(file: InputFile) -> Iterator[Record]:
    lines = _bounded_lines(file)
    top = _top_lines(lines)
    header = _header_in(top, file)
    empty = EmptyLines(file.name)
    above = top[: header.line - 1]
    if any(line.strip(SEPARATORS + ' "\r\n') for line in above):
        file.warnings.add(
            header.line, "this line is taken as the header, and the lines above it are left out."
        )
    names = column_names([cell.strip() for cell in header.cells], file.name, file.wanted)
    width = max(position for position, cell in enumerate(header.cells, 1) if cell.strip())

    for line, cells in _RowReader(file, header, chain(top[len(above) :], lines)).rows(empty):
        if isinstance(cells, Refusal):
            yield Record(line, None, cells)
            continue
        if len(header.names) > 1 and _repeats(header, cells):
            file.warnings.add(line, "this line repeats the header, and is left out.")
            empty.add(sum(map(len, cells)))
            continue
        empty.add_row()
        if above and cells == [_FENCE] and above[-1].startswith(_FENCE):
            continue
        columns = dict(zip(names, cells if is_filled(cells[width:]) else cells[:width], strict=False))
        sizes = f"the row has {len(cells):,} cells, and the header has {width:,}."
        if is_filled(cells[len(names) :]):
            advice = f"Put quotes round text that holds {header.separator!r}."
            yield Record(line, columns, Refusal(f"{sizes} {advice}"))
            continue
        if len(cells) < width:
            file.warnings.add(line, f"{sizes} Text that holds a line break needs quotes.", "short row")
        yield Record(line, columns)


def style_of(file: InputFile) -> CsvStyle:
    """Tell from the top of a file how its results should be written."""
    top = _top_lines(_bounded_lines(file))
    separator = _header_in(top, file).separator
    cells = [cell.strip(' "\r\n') for line in top for cell in line.split(";")] if separator == ";" else []
    # Spreadsheets write semicolons where the comma is the decimal mark, and there they read 0.972 as 972.
    has_points = any(map(_DECIMAL_POINT.fullmatch, cells)) and not any(map(_DECIMAL_COMMA.fullmatch, cells))
    decimal_mark = "," if cells and not has_points else "."
    if separator == WHOLE_LINE or (separator == "\t" and file.suffix != "csv"):
        separator = ","
    for encoding in ("utf-8", "utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be"):
        if file.first_bytes.startswith("\ufeff".encode(encoding)):
            return CsvStyle(separator, encoding, True, decimal_mark)
    # An older encoding cannot hold every answer. The mark tells a spreadsheet that the results are not in it.
    is_utf8 = codecs.lookup(file.text.encoding).name in ("utf-8", "ascii")
    return CsvStyle(separator, "utf-8", not is_utf8, decimal_mark)


def _header_in(top: list[str], file: InputFile) -> Header:
    csv.field_size_limit(MAX_LINE)
    return find_header(top, file.options.quoting is not False, file.name, file.table_columns())


def _bounded_lines(file: InputFile) -> Iterator[str]:
    while line := file.text.readline(MAX_LINE + 1):
        if len(line) > MAX_LINE:
            raise Refused(f"{file.name} has a line over the limit of {MAX_LINE:,} characters.")
        if len(line) > MAX_SEPARATORS and max(map(line.count, SEPARATORS)) > MAX_SEPARATORS:
            raise Refused(f"{file.name} has a line over the limit of {MAX_SEPARATORS:,} separators.")
        yield line


def _top_lines(lines: Iterator[str]) -> list[str]:
    top = []
    size = 0
    for line in lines:
        top.append(line)
        size += len(line)
        if len(top) == HEADER_SEARCH or size > HEADER_SEARCH_CHARACTERS:
            break
    return top


def _repeats(header: Header, cells: list[str]) -> bool:
    """Say whether a row repeats the header. Files that were joined have their byte-order marks in the middle, too."""
    return cells[1:] == header.cells[1:] and cells[0].strip('\ufeff"') == header.cells[0].strip('"')


class _RowReader:
    """Read the rows below a header. The lines of the row at hand are kept, to tell if a quotation mark misled us."""

    def __init__(self, file: InputFile, header: Header, lines: Iterator[str]) -> None:
        """Read from `lines`, which start with the header."""
        self._name = file.name
        self._warnings = file.warnings
        self._quoting = file.options.quoting
        self._header = header
        self._lines = lines
        self._header_text = next(lines)
        self._line = header.line  # on which the row at hand starts
        self._held: list[str] = []
        self._held_size = 0
        self._held_separators = 0

    def rows(self, empty: EmptyLines) -> Iterator[tuple[int, list[str] | Refusal]]:
        """Yield the line on which each row starts, and its cells. An empty row is left out, unless it is quoted."""
        header = self._header
        # As in "a, b, c".
        spaced = self._header_text.count(header.separator + " ") >= max(len(header.cells) - 1, 1)
        quoting = csv.QUOTE_NONE if self._quoting is False else csv.QUOTE_MINIMAL
        reader = csv.reader(
            self._holding(), delimiter=header.separator, skipinitialspace=spaced, strict=True, quoting=quoting
        )
        while True:
            self._line += len(self._held)
            self._held = []
            self._held_size = 0
            self._held_separators = 0
            try:
                cells = next(reader, None)
            except csv.Error as error:
                yield self._line, self._badly_quoted(error)
                continue
            if cells is None:
                return
            if self._line == header.line:
                continue
            if len(self._held) > 1 and self._quoting is None:
                self._doubt_joined_lines()
            if is_filled(cells) or '"' in self._held[0]:
                yield self._line, cells
            else:
                empty.add(self._held_size)

    def _holding(self) -> Iterator[str]:
        for line in chain([self._header_text], self._lines):
            self._held.append(line)
            self._held_size += len(line)
            self._held_separators += line.count(self._header.separator)
            if self._held_size > MAX_LINE or self._held_separators > MAX_SEPARATORS:
                limits = f"{MAX_LINE:,} characters or {MAX_SEPARATORS:,} separators"
                problem = f"the row is over the limit of {limits}, or a quotation mark is not closed."
                raise Refused(f"{self._name}:{self._line}: {problem} {_NO_QUOTING}")
            yield line

    def _split_plainly(self) -> list[list[str]]:
        """List the held lines that are as wide as the header, if quotation marks are taken as text."""
        width = len(self._header.cells)
        rows = [line.rstrip("\r\n").split(self._header.separator) for line in self._held]
        return [row[:width] for row in rows if len(row) >= width and not is_filled(row[width:])]

    def _doubt_joined_lines(self) -> None:
        """Look for rows that a quotation mark has joined. Text seldom has tabs, or bare commas in every line."""
        separator = self._header.separator
        rows = self._split_plainly()
        lines = sum(bool(line.strip()) for line in self._held)
        if separator == WHOLE_LINE or self._header_text.startswith('"') or len(rows) < 2:
            return
        patterns = ({re.sub(r"\d+", "0", cell) for cell in column} for column in zip(*rows, strict=True))
        is_numbered = any(len(pattern) == 1 and "0" in min(pattern) for pattern in patterns)
        is_unspaced = len(rows) >= lines and f"{separator} " not in "".join(self._held)
        doubt = (
            f"a quotation mark joins the {len(self._held):,} lines from here into one row, though they look like "
            f"rows of their own. {_NO_QUOTING} If they are one row, pass --quoting."
        )
        if (2 * len(rows) > lines and (separator == "\t" or is_numbered)) or (is_unspaced and lines > 2):
            raise Refused(f"{self._name}:{self._line}: {doubt}")
        if is_unspaced or separator == "\t":
            self._warnings.add(self._line, doubt, "joined lines")

    def _badly_quoted(self, error: csv.Error) -> list[str] | Refusal:
        problem = f"a quotation mark is not closed, or text follows the closing one ({error}). {_NO_QUOTING}"
        if len(self._held) > 1 or self._line == self._header.line:
            raise Refused(f"{self._name}:{self._line}: {problem}")  # it may have swallowed other rows
        # Most programs that write tabs never quote, and none that does would have written this.
        may_be_text = (
            self._header.separator == "\t" and self._quoting is None and '"' not in self._header_text
        )
        if not may_be_text or not (rows := self._split_plainly()):
            return Refusal(problem)
        note = "this row's quotation marks are taken as text, and those round a whole cell elsewhere are not."
        self._warnings.add(self._line, f"{note} {_NO_QUOTING}")
        return rows[0]
