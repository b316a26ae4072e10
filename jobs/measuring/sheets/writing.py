"""Write a review sheet."""

import io
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

from ....storage.errors import Refused
from ....storage.locations import check_output, is_read_only, open_output
from ...extras import require
from ...outputs.formats.spreadsheets import write_csv_sheet, write_xlsx_sheet
from ...outputs.formats.tables import TableRow
from ...sources.formats.csv_files import CsvStyle
from ..values import text_of

SUFFIXES = ("xlsx", "csv", "tsv", "jsonl")
WIDTHS = range(12, 81)  # of a workbook's columns, in characters


@dataclass(frozen=True)
class NewSheet:
    """Hold a sheet that is to be written."""

    header: list[str]
    cells: list[list[Any]]
    to_fill: list[str]  # its empty columns
    labels: list[str]  # to choose from

    def rows(self) -> Iterator[TableRow]:
        return (TableRow(line, cells) for line, cells in enumerate(self.cells, 2))


def check_name(output: str) -> None:
    """Refuse now what would otherwise be refused only after the job has been read."""
    if _suffix(output) not in SUFFIXES or is_read_only(output):
        raise Refused(
            f"cannot write a sheet to {output}. Name a file that ends in .xlsx, .csv, .tsv or .jsonl."
        )
    check_output(output, "-")
    if _suffix(output) == "xlsx":
        require("excel")


def write_sheet(sheet: NewSheet, output: str, style: CsvStyle) -> None:
    with open_output(output) as file:
        match _suffix(output):
            case "xlsx":
                _write_workbook(sheet, file)
            case "jsonl":
                lines = (json.dumps(dict(zip(sheet.header, cells, strict=True))) for cells in sheet.cells)
                file.writelines(f"{line}\n".encode() for line in lines)
            case suffix:
                write_csv_sheet(sheet, style, file, "\t" if suffix == "tsv" else None)


def _suffix(output: str) -> str:
    return output.rpartition(".")[2].lower()


def _write_workbook(sheet: NewSheet, file: IO[bytes]) -> None:
    """Write the cells as a job's results are written, and then make the workbook easy to read and to fill in."""
    from openpyxl import load_workbook
    from openpyxl.styles import Alignment, Font
    from openpyxl.utils import get_column_letter

    write_xlsx_sheet(sheet, plain := io.BytesIO())
    book = load_workbook(plain)
    page = book.worksheets[0]
    page.title = "Review"
    page.freeze_panes = "A2"
    wrapped = Alignment(wrap_text=True, vertical="top")
    for name, (heading, *cells) in zip(sheet.header, page.iter_cols(), strict=True):
        letter = get_column_letter(sheet.header.index(name) + 1)
        texts = [name, *(sheet.labels if name in sheet.to_fill else (text_of(cell.value) for cell in cells))]
        page.column_dimensions[letter].width = min(
            max(WIDTHS[0], *(len(text) + 2 for text in texts)), WIDTHS[-1]
        )
        heading.font = Font(bold=True)
        for cell in cells:
            cell.alignment = wrapped
            if name in sheet.to_fill:
                cell.number_format = "@"  # text, or 1/2 would become a date as it is typed
        if name in sheet.to_fill and sheet.labels:
            _offer_labels(book, sheet.labels, f"{letter}2:{letter}{len(cells) + 1}")
    book.save(file)


def _offer_labels(book: Any, labels: list[str], cells: str) -> None:
    """Give some cells a drop-down, which also takes other text. A list in a hidden sheet has no limit on its length."""
    from openpyxl.worksheet.datavalidation import DataValidation

    hidden = book.create_sheet("Labels")
    hidden.sheet_state = "hidden"
    for number, label in enumerate(labels, 1):
        hidden.cell(number, 1, "".join(filter(str.isprintable, label))).data_type = "s"  # and so no formula
    choices = DataValidation(
        type="list", formula1=f"Labels!$A$1:$A${len(labels)}", allow_blank=True, sqref=cells
    )
    book.worksheets[0].add_data_validation(choices)
