"""Read a review sheet back after people have worked on it."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ....storage.errors import Refused
from ...backend import Backend
from ...inputs import Inputs, open_source
from ...labelling.gold import listed, loosely
from ...protocol.options import SHEET_ID_COLUMN, JobOptions
from ...sources.formats import parquet_files
from ...sources.reading import read_records
from ...sources.records import Record, Warnings
from ...sources.source import Source
from ...sources.templates import WantedColumns, find_column, simplify
from ..values import canonical, text_of
from .draws import DRAW_COLUMN, Draw


@dataclass(frozen=True)
class SheetRow:
    """Hold one row of a sheet."""

    line: int
    id: str
    draw: Draw
    cells: dict[str, Any]

    def shows_another_text(self, columns: dict[str, Any]) -> bool:
        """Hold a row's longest text against the sheet's, by its letters and digits: those of ASCII, if it has any."""
        lengths = {name: len(cell) for name, cell in columns.items() if isinstance(cell, str)}
        name = max(lengths, key=lengths.__getitem__, default="")
        if not name or not (own := find_column(name, self.cells)):
            return False
        shown, true = (loosely(text_of(cell)) for cell in (self.cells[own], columns[name]))
        # An older encoding keeps only ASCII for certain, and puts question marks for what it lacks.
        dropped = r"[^a-z0-9]" if re.search("[a-z]", true) or "??" in shown else r"\W"
        shown, true = (re.sub(dropped, "", text) for text in (shown, true))
        return shown != true and any(map(str.isalpha, true))  # a spreadsheet respells numbers and dates

    def gold_cells(self, gold: str) -> dict[str, Any]:
        """Return what is filled in of the gold column or, if there is none, of its fields' columns."""
        own = find_column(gold, self.cells)
        names = (
            [own] if own else [one for one in self.cells if simplify(one).startswith(f"{simplify(gold)}_")]
        )
        return {name: self.cells[name] for name in names if text_of(self.cells[name])}


@dataclass(frozen=True)
class Sheet:
    """Hold a review sheet as it was read."""

    name: str
    rows: list[SheetRow]
    warnings: list[str]

    @property
    def header(self) -> list[str]:
        return list({name: None for row in self.rows for name in row.cells})

    def filled(self, gold: str) -> dict[str, SheetRow]:
        """Map the id of each row that is filled in to that row. One that stands twice must have the same answer."""
        found: dict[str, SheetRow] = {}
        for row in self.rows:
            if not (cells := row.gold_cells(gold)):
                continue
            if not row.id:
                advice = "Only the rows that `review` drew can be matched to the job's. Remove the others."
                raise Refused(f"{self.name}:{row.line}: the row has no {SHEET_ID_COLUMN}. {advice}")
            first = found.setdefault(row.id, row)
            if canonical(first.gold_cells(gold)) != canonical(cells):
                problem = f"this is the same row as line {first.line}, with another answer in {gold!r}."
                raise Refused(f"{self.name}:{row.line}: {problem} Keep one.")
            if row.draw.is_random:
                found[row.id] = row
        if not found and not find_column(gold, self.header):
            advice = "Name the one that is filled in, as in --sheet FILE --gold COLUMN."
            raise Refused(
                f"{self.name} has no {gold!r} filled in. Its columns are {listed(self.header, 50)}. {advice}"
            )
        if not found:
            raise Refused(f"{self.name} has nothing in its column {gold!r}. Fill it in, and save the file.")
        return found


class _SheetColumns(WantedColumns):
    """Find a sheet's header by the column of ids."""

    def __init__(self) -> None:
        super().__init__([SHEET_ID_COLUMN])

    def explain_missing(self, columns: list[str]) -> str:
        return f"it has no column {SHEET_ID_COLUMN!r}, so it is not a sheet that `batchline review` wrote."


def read_sheet(backend: Backend, location: str | os.PathLike[str], encoding: str | None = None) -> Sheet:
    """Read a sheet in any format that a job's input may have."""
    rows = []
    with open_source(backend, Inputs([os.fspath(location)])) as source:
        warnings = source.new_warnings()
        for record in _records(source, JobOptions(encoding=encoding), warnings):
            if record.problem or not isinstance(cells := record.value, dict):
                raise Refused(
                    f"{source.name}:{record.line}: {record.problem or 'the row is not a JSON object.'}"
                )
            row_id, draw = (cells.get(find_column(name, cells)) for name in (SHEET_ID_COLUMN, DRAW_COLUMN))
            rows.append(SheetRow(record.line, text_of(row_id).casefold(), Draw.read(draw), cells))
    if not any(row.id for row in rows):
        problem = _SheetColumns().explain_missing([]) if rows else "it has no rows."
        raise Refused(f"{source.name}: {problem}")
    return Sheet(source.name, rows, list(warnings))


def _records(source: Source, options: JobOptions, warnings: Warnings) -> Iterator[Record]:
    if source.is_dataset:
        raise Refused(f"{source.name} is several files. Name one sheet.")
    if table := source.table:
        yield from parquet_files.records_of(table.schema, table.batches(0), source.name, _SheetColumns())
        return
    with source.files[0].open() as file:
        yield from read_records(file, source.name, options, _SheetColumns(), warnings)
