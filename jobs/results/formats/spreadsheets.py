"""A table of results for a spreadsheet: CSV, TSV or .xlsx. No text becomes a formula in any of them."""

import csv
import io
import math
import re
from collections.abc import Iterable
from typing import IO, Any

from ....storage.errors import Refused
from ..merging import JobInput, Outcome
from .tables import as_text, tabulate

# Excel's own limits.
MAX_ROWS = 1_048_575
MAX_COLUMNS = 16_384
MAX_CELL = 32_767  # characters
MAX_EXACT = 10**15
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r]")
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|\.\d+)([eE][+-]?\d+)?")
# What XML cannot hold, and an underscore that would be read as the start of such an escape.
_UNWRITABLE = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def write_csv(rows: Iterable[Outcome], source: JobInput, file: IO[bytes], separator: str = ",") -> None:
    with tabulate(rows, source.options) as table:
        text = io.TextIOWrapper(file, "utf-8", newline="")
        try:
            # Every cell is quoted, or a spreadsheet that splits on semicolons would find new cells inside ours.
            writer = csv.writer(text, delimiter=separator, quoting=csv.QUOTE_ALL)
            writer.writerow(map(_escape_formula, table.header))
            writer.writerows(map(_escape_formula, map(as_text, row.cells)) for row in table.rows())
        finally:
            text.detach()  # the file is the caller's to close


def write_xlsx(rows: Iterable[Outcome], source: JobInput, file: IO[bytes]) -> None:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    book = Workbook(write_only=True)
    sheet: Any = book.create_sheet("Results")

    def cell(value: Any) -> Any:
        if value is None or (
            isinstance(value, int | float) and abs(value) < MAX_EXACT and math.isfinite(value)
        ):
            return value
        text = WriteOnlyCell(
            sheet, _UNWRITABLE.sub(lambda match: f"_x{ord(match[0]):04X}_", as_text(value) or "")
        )
        text.data_type = "s"
        return text

    with tabulate(rows, source.options) as table:
        for count, row in enumerate(table.rows(), 1):
            texts = (_UNWRITABLE.sub("_x0000_", text) for text in map(as_text, row.cells) if text)
            if count > MAX_ROWS or len(row.cells) > MAX_COLUMNS or max(map(len, texts), default=0) > MAX_CELL:
                limits = f"{MAX_ROWS:,} rows, {MAX_COLUMNS:,} columns and {MAX_CELL:,} characters in a cell"
                raise Refused(f"line {row.line} is past Excel's limits of {limits}. Write .parquet or .csv.")
        sheet.append(list(map(cell, table.header)))
        for row in table.rows():
            sheet.append(list(map(cell, row.cells)))
    book.save(file)


def _escape_formula(text: str | None) -> str | None:
    """A leading apostrophe makes a spreadsheet take the cell as text."""
    if text and _FORMULA.match(text) and not _NUMBER.fullmatch(text.strip(" ")):
        return f"'{text}"
    return text
