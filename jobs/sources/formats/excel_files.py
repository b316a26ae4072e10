"""Read the first sheet of an .xlsx workbook that has the template's columns."""

import math
import tempfile
import zipfile
from collections.abc import Generator, Iterator
from datetime import date, datetime, time, timedelta
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

from ....engine.requests import Refusal
from ....storage.errors import BatchlineError, Refused
from ...extras import require
from ..input_file import InputFile, column_names
from ..records import Cell, Record
from .csv_files import HEADER_SEARCH

if TYPE_CHECKING:
    from ..templates import WantedColumns
    from .workbooks import Sheet, Workbook

MAX_UNPACKED = 2 << 30  # bytes
_LONGEST_HEADING = 32_767  # characters, as in any cell of Excel's
_NEAR_COLUMNS = 256  # past these, one with no name is only in the rows that fill it

_Row = tuple[int, dict[str, Cell], Refusal | None]


class _Table(NamedTuple):
    """Say where a sheet has the template's columns."""

    sheet: "Sheet"
    line: int  # of the header
    header: dict[int, str]  # by column
    has_title: bool
    has_rows: bool


def recognises(file: InputFile) -> bool:
    if not file.first_bytes.startswith(b"PK\x03\x04"):
        return False
    try:
        return "xl/workbook.xml" in zipfile.ZipFile(file.binary).namelist()
    except zipfile.BadZipFile:
        return file.suffix == "xlsx"


def read(file: InputFile) -> Iterator[Record]:
    template = file.table_columns()
    for line, cells, problem in table_rows(file):
        for name, cell in cells.items():
            if cell.unsaved_formula:
                missing = f"the formula in {cell.unsaved_formula} has no saved value"
                advice = "Open the workbook in a spreadsheet program, and save it."
                if template.uses(name):
                    problem = problem or Refusal(f"{missing}. {advice}")
                else:
                    file.warnings.add(line, f"{missing}, so that cell is empty. {advice}", "unsaved formula")
            elif cell.is_error and template.uses(name):
                file.warnings.add(
                    line, f"{name} is the error {cell.value[:20]}, and the row runs all the same."
                )
        yield Record(line, {name: _as_json(cell.value) for name, cell in cells.items()}, problem)


def table_rows(file: InputFile) -> Generator[_Row, None, None]:
    """Yield each row below the header: its number, its cells by their columns' names, and any fault in its shape."""
    require("excel")
    from .workbooks import Workbook

    try:
        archive = zipfile.ZipFile(file.binary)
        if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED:
            raise Refused(
                f"{file.name} unpacks to over the limit of {MAX_UNPACKED >> 30} GiB. Save it as CSV."
            )
        with tempfile.SpooledTemporaryFile(32 << 20) as spool:
            yield from _table_rows(Workbook(archive, spool), file)
    except BatchlineError:
        raise
    except Exception as error:  # the zip file, the XML and openpyxl each have their own
        raise Refused(f"{file.name} is not a readable Excel workbook: {str(error)[:200]}.") from None


def _table_rows(book: "Workbook", file: InputFile) -> Iterator[_Row]:
    table = _find_table(book, file)
    header = table.header
    names = column_names(
        [header.get(column, "") for column in range(max(header) + 1)], file.name, file.wanted
    )
    always = {*range(min(len(names), _NEAR_COLUMNS)), *header}
    empty = Cell(None)
    for line, cells in book.rows(table.sheet):
        if line <= table.line:
            continue
        if len(header) > 1 and _headings(cells) == header:
            file.warnings.add(line, "this row repeats the header, and is left out.")
            continue
        problem = None
        if any(column >= len(names) and not cell.is_blank for column, cell in cells.items()):
            problem = Refusal("the row has cells beyond the header's last. Give that column a name.")
        columns = sorted(always.union(column for column in cells if column < len(names)))
        yield line, {names[column]: cells.get(column, empty) for column in columns}, problem


def _find_table(book: "Workbook", file: InputFile) -> _Table:
    """Find the first sheet with the template's columns and rows below them. Refuse a table that spans sheets."""
    template = file.table_columns()
    found: list[_Table] = []
    widest: list[str] = []
    for sheet in book.sheets:
        top = [(line, _headings(cells)) for line, cells in islice(book.rows(sheet), HEADER_SEARCH)]
        widest = max([widest, *(list(row.values()) for _, row in top)], key=len)
        if headers := [(line, row) for line, row in top if not template.missing(row.values())]:
            line, header = min(headers, key=lambda one: _header_rank(one[1], template))
            found.append(_Table(sheet, line, header, has_title=top[0][0] < line, has_rows=top[-1][0] > line))
    if not found:
        raise Refused(f"{file.name}: {template.explain_missing(widest)}")
    table, *others = sorted(found, key=lambda one: (not one.has_rows, _sheet_rank(one.header, template)))
    title = repr(table.sheet.title[:60])
    for other in others:
        other_title = repr(other.sheet.title[:60])
        if other.has_rows and set(other.header.values()) == set(table.header.values()):
            advice = "Move their rows into one sheet, or hide the sheets that should not run."
            raise Refused(
                f"{file.name}: the sheets {title} and {other_title} have the same columns. {advice}"
            )
        file.warnings.add(table.line, f"only the sheet {title} is read, and not {other_title}.")
    if table.has_title:
        file.warnings.add(table.line, "this row is taken as the header, and the rows above it are left out.")
    return table


def _header_rank(row: dict[int, str], wanted: "WantedColumns") -> tuple[bool, bool]:
    """Rank a row as a header. A title may be the very word that names a column, so one that names several is better."""
    return not any(map(wanted.uses, row.values())), len(row) < 2


def _sheet_rank(header: dict[int, str], wanted: "WantedColumns") -> tuple[bool, bool]:
    """Rank a sheet by its header. Where none names a wanted column, one with a lone heading may hold only notes."""
    is_unused, is_lone = _header_rank(header, wanted)
    return is_unused, is_unused and is_lone


def _headings(cells: dict[int, Cell]) -> dict[int, str]:
    return {column: name for column, cell in cells.items() if (name := _heading(cell))}


def _heading(cell: Cell) -> str:
    return "" if cell.value is None else str(_as_json(cell.value)).strip()[:_LONGEST_HEADING]


def _as_json(value: Any) -> Any:
    if isinstance(value, datetime) and value.time() == time():  # Excel has no dates without a time
        return str(value.date())
    is_infinite = isinstance(value, float) and not math.isfinite(value)
    return str(value) if is_infinite or isinstance(value, date | time | timedelta) else value
