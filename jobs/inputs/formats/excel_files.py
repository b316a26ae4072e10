"""Reading an .xlsx workbook: the first sheet that has the template's columns."""

import warnings
import zipfile
from collections.abc import Iterator
from datetime import date, datetime, time, timedelta
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

from ....engine.requests import Refusal
from ....storage.errors import BatchlineError, Refused
from ...extras import require
from ..records import InputFile, Record, column_names
from .csv_files import HEADER_SEARCH

if TYPE_CHECKING:
    from ..templates import Template

MAX_UNPACKED = 2 << 30  # bytes


def recognises(file: InputFile) -> bool:
    if not file.first_bytes.startswith(b"PK\x03\x04"):
        return False
    try:
        return "xl/workbook.xml" in zipfile.ZipFile(file.binary).namelist()
    except zipfile.BadZipFile:
        return file.suffix == "xlsx"


def read(file: InputFile) -> Iterator[Record]:
    template = file.table_template()
    require("excel")
    import openpyxl

    try:
        if sum(member.file_size for member in zipfile.ZipFile(file.binary).infolist()) > MAX_UNPACKED:
            raise Refused(
                f"{file.name} unpacks to over the limit of {MAX_UNPACKED >> 30} GiB. Save it as CSV."
            )
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions, which hold no cells
            book = openpyxl.load_workbook(file.binary, read_only=True, data_only=True)
        yield from _records(book, file, template)
    except BatchlineError:
        raise
    except Exception as error:  # the zip file, the XML and openpyxl each have their own
        raise Refused(f"{file.name} is not a readable Excel workbook: {str(error)[:200]}.") from None


def _records(book: Any, file: InputFile, template: "Template") -> Iterator[Record]:
    sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    tops = {sheet: list(islice(_rows(sheet), HEADER_SEARCH)) for sheet in sheets}
    headers = {sheet: header for sheet in sheets if (header := _find_header(tops[sheet], template))}
    if not headers:
        widest = max((cells for _, cells in chain(*tops.values())), key=len, default=[])
        raise Refused(
            f"{file.name}: {template.explain_missing([name for name in _headings(widest) if name])}"
        )
    (sheet, (header_line, header)), *others = headers.items()
    if others:
        file.warnings.add(
            header_line, f"only the sheet {sheet.title!r} is read, and not {others[0][0].title!r}."
        )
    if tops[sheet][0][0] < header_line:
        file.warnings.add(header_line, "this row is taken as the header, and the rows above it are left out.")
    names = column_names(_headings(header), file)
    for line, cells in _rows(sheet):
        if line <= header_line or (len(header) > 1 and cells == header):
            continue
        columns = dict.fromkeys(names) | dict(zip(names, cells, strict=False))
        problem = Refusal("the row has cells beyond the header's last. Give that column a name.")
        yield Record(line, columns, problem if len(cells) > len(names) else None)


def _rows(sheet: Any) -> Iterator[tuple[int, list[Any]]]:
    """Those with something in them, each up to its last such cell."""
    sheet.reset_dimensions()  # some programs state too few rows
    for line, row in enumerate(sheet.iter_rows(min_row=1, min_col=1, values_only=True), 1):
        cells = list(map(_value, row))
        while cells and (cells[-1] is None or not str(cells[-1]).strip()):
            cells.pop()
        if cells:
            yield line, cells


def _find_header(top: list[tuple[int, list[Any]]], template: "Template") -> tuple[int, list[Any]] | None:
    """A title may be the very word that names a column, so a row that names several comes first."""
    found = [(line, cells) for line, cells in top if not template.missing(_headings(cells))]
    return min(found, key=lambda one: sum(map(bool, _headings(one[1]))) < 2, default=None)


def _headings(cells: list[Any]) -> list[str]:
    return ["" if cell is None else str(cell).strip() for cell in cells]


def _value(cell: Any) -> Any:
    if isinstance(cell, datetime) and cell.time() == time():  # Excel has no dates without a time
        return str(cell.date())
    if isinstance(cell, str) and "_x" in cell:
        from openpyxl.utils.escape import unescape

        return unescape(cell)
    return str(cell) if isinstance(cell, date | time | timedelta) else cell
