"""Write a table of results for a spreadsheet: CSV, TSV or .xlsx. No text becomes a formula in any of them."""

import re
from collections.abc import Iterable, Iterator
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from itertools import chain
from typing import IO, Any, Protocol

from ....storage.errors import Refused
from ...results.kept_input import JobInput
from ...results.outcomes import Outcome
from ...sources.formats.csv_files import CsvStyle
from ...sources.records import Cell
from .own_cells import typed_cells
from .tables import TableRow, as_text, tabulate

# Excel's own limits.
MAX_ROWS = 1_048_575
MAX_COLUMNS = 16_384
MAX_CELL = 32_767  # characters
MAX_DIGITS = 15
FIRST_YEAR = 1900
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r]")
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|\.\d+)([eE][+-]?\d+)?")
# What XML cannot hold, and an underscore that would be read as the start of such an escape.
_CONTROLS = r"\x00-\x08\x0b-\x1f\ufffe\uffff"
_UNWRITABLE = re.compile(rf"[{_CONTROLS}]|_(?=x[0-9A-Fa-f]{{4}}[_{_CONTROLS}])")


class Sheet(Protocol):
    """Say what a spreadsheet is written from."""

    @property
    def header(self) -> list[str]: ...

    def rows(self) -> Iterator[TableRow]: ...


def write_csv(
    rows: Iterable[Outcome], source: JobInput, file: IO[bytes], separator: str | None = None
) -> None:
    """Write a CSV in the style of the job's input, with its separator unless another is given."""
    with tabulate(rows, source.options) as table:
        write_csv_sheet(table, source.csv_style(), file, separator)


def write_csv_sheet(table: Sheet, style: CsvStyle, file: IO[bytes], separator: str | None = None) -> None:
    decimal_mark = "." if separator else style.decimal_mark

    def quoted(value: Any) -> str:
        """Quote every value, or a spreadsheet that splits on semicolons would find new cells inside ours."""
        text = str(value).replace(".", decimal_mark) if isinstance(value, float) else as_text(value)
        return "" if text is None else '"' + _escape_formula(text).replace('"', '""') + '"'

    file.write("\ufeff".encode(style.encoding) if style.has_mark else b"")
    for cells in chain([table.header], (row.cells for row in table.rows())):
        line = (separator or style.separator).join(map(quoted, cells))
        file.write(f"{line}\r\n".encode(style.encoding))


def write_xlsx(rows: Iterable[Outcome], source: JobInput, file: IO[bytes]) -> None:
    with typed_cells(source) as own_cells, tabulate(rows, source.options, own_cells) as table:
        write_xlsx_sheet(table, file)


def write_xlsx_sheet(table: Sheet, file: IO[bytes]) -> None:
    """Write a workbook of one sheet. A value has its own type where Excel has that, and is text otherwise."""
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    book = Workbook(write_only=True)
    sheet: Any = book.create_sheet("Results")

    def written(given: Any) -> Any:
        cell = given if isinstance(given, Cell) else Cell(given)
        if cell.value is None:
            return None
        value, kind = _for_excel(cell.value)
        made = WriteOnlyCell(sheet, value)
        made.data_type = "e" if cell.is_error and made.data_type == "e" else kind
        if (number_format := cell.number_format or _places_of(cell.value)) not in (None, "General"):
            made.number_format = number_format
        return made

    _check_limits(table)
    sheet.append(list(map(written, table.header)))
    for row in table.rows():
        sheet.append(list(map(written, row.cells)))
    book.save(file)


def _check_limits(table: Sheet) -> None:
    for count, row in enumerate(chain([TableRow(1, table.header)], table.rows())):
        values = (_for_excel(cell.value if isinstance(cell, Cell) else cell) for cell in row.cells)
        longest = max((len(value) for value, kind in values if kind == "s"), default=0)
        if count > MAX_ROWS or len(row.cells) > MAX_COLUMNS or longest > MAX_CELL:
            limits = f"{MAX_ROWS:,} rows, {MAX_COLUMNS:,} columns and {MAX_CELL:,} characters in a cell"
            raise Refused(
                f"row {count:,} of the results is past Excel's limits of {limits}. Write .parquet or .csv."
            )


def _for_excel(value: Any) -> tuple[Any, str]:
    """Return a value as openpyxl should be given it, and its letter for the type of the cell."""
    match value:
        case bool():
            return value, "b"
        case float():
            return repr(value), "n"  # openpyxl would drop its 17th digit
        case int() if abs(value) < 10**MAX_DIGITS:
            return value, "n"
        case Decimal() if len(value.as_tuple().digits) <= MAX_DIGITS:
            return format(value, "f"), "n"
        case date() if value.year < FIRST_YEAR:
            pass
        case datetime() | time():  # rounded, it might pass into the next day
            return value.replace(microsecond=value.microsecond // 1000 * 1000), "d"
        case date() | timedelta():
            return value, "d"
    return _UNWRITABLE.sub(lambda match: f"_x{ord(match[0]):04X}_", as_text(value) or ""), "s"


def _places_of(value: Any) -> str | None:
    """Return the number format that shows a decimal's last zeros, as in 1.50."""
    places = len(format(value, "f").partition(".")[2]) if isinstance(value, Decimal) else 0
    return f"0.{'0' * places}" if 0 < places <= MAX_DIGITS else None


def _escape_formula(text: str) -> str:
    """Put an apostrophe before a text that a spreadsheet would take for a formula."""
    if _FORMULA.match(text) and not _NUMBER.fullmatch(text.strip(" ")):
        return f"'{text}"
    return text
