"""Draw rows of a job for a person to label: a random sample, or the rows that the model is least sure of."""

import heapq
import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal, TypedDict

from ...storage.errors import Refused
from ...storage.locations import has_content
from ..backend import Backend
from ..labelling.gold import GoldColumn, loosely
from ..labelling.questions import Labelled
from ..protocol.json_codec import digest
from ..protocol.options import OTHER_SHEET_COLUMN, SHEET_COLUMN, SHEET_ID_COLUMN
from ..sources.templates import find_column
from .answers import Answers, JobRow, answers_of
from .marking import column_for
from .sheets.draws import DRAW_COLUMN, Draw, order_of
from .sheets.reading import read_sheet
from .sheets.writing import NewSheet, check_name, write_sheet
from .values import canonical, text_of

MOST_ROWS = 50_000


class Review(TypedDict):
    """Describe the sheet that was written."""

    output: str
    rows: int
    drawn: Literal["random", "unsure"]
    columns: list[str]  # to fill in: one, or one for each field of a schema


@dataclass(frozen=True)
class ReviewWanted:
    """Say which rows a sheet is to have."""

    rows: int
    unsure: bool
    seed: int
    gold: str | None  # the input's column in which some rows have a label already
    question: str | None


def review(
    backend: Backend, job_ids: list[str], output: str | os.PathLike[str], wanted: ReviewWanted
) -> Review:
    """Write a sheet with an empty gold column. It does not show the model's label, which people tend to accept."""
    if not 1 <= wanted.rows <= MOST_ROWS:
        raise Refused(f"a sheet has from 1 to {MOST_ROWS:,} rows.")
    check_name(output := os.fspath(output))
    jobs = answers_of(backend, job_ids, wanted.question, wanted.gold)
    gold = wanted.gold or jobs[0].gold_name
    seed = None if wanted.unsure else wanted.seed
    rows = _least_sure(jobs, wanted.rows, gold) if seed is None else _at_random(jobs, wanted.rows, seed)
    if not rows:
        advice = "Each was an example, was skipped or, for --unsure, has a gold label or no confidence."
        raise Refused(f"no row of {job_ids[0]} can be drawn. {advice}")
    sheet = _lay_out(rows, seed, gold)
    if has_content(output) and not _is_untouched(backend, output, sheet, jobs):
        raise Refused(
            f"{output} is there already, and is not an untouched sheet of this job. Name another file."
        )
    write_sheet(sheet, output, jobs[0].source.csv_style())
    drawn = "unsure" if wanted.unsure else "random"
    return Review(output=output, rows=len(rows), drawn=drawn, columns=sheet.to_fill)


def _is_untouched(backend: Backend, output: str, new: NewSheet, jobs: list[Answers]) -> bool:
    """Say whether a file is a sheet with the new one's columns, in which every cell is still as the job has it."""
    try:
        old = read_sheet(backend, output)
    except Refused:
        return False
    unmet = {row.id: row.cells for row in old.rows}
    if old.header != new.header or old.warnings or len(unmet) < len(old.rows):
        return False

    def plain(cell: Any) -> str:
        return canonical(text_of(cell).lstrip("'"))  # which keeps a spreadsheet from computing a cell

    names = [name for name in new.header if name not in (SHEET_ID_COLUMN, DRAW_COLUMN)]
    for row in _rows_of(jobs):
        written = row.own_columns | dict.fromkeys(new.to_fill)
        cells = unmet.pop(row.id, None)
        if cells and any(plain(cells.get(name)) != plain(written.get(name)) for name in names):
            return False
    return not unmet


def _rows_of(jobs: list[Answers]) -> Iterator[JobRow]:
    return (row for row in chain.from_iterable(job.rows() for job in jobs) if row.is_counted)


def _at_random(jobs: list[Answers], size: int, seed: int) -> list[JobRow]:
    """Draw rows in a random order, so that a sheet which is filled in only partway is still a random sample."""
    if unfinished := next((job for job in jobs if not job.is_finished), None):
        problem = (
            f"{unfinished.job_id} has not finished, and the rows that run first are no random sample of it."
        )
        raise Refused(f"{problem} Wait for it, or retry it.")
    drawable = (row for row in _rows_of(jobs) if not row.judged.was_example)
    return heapq.nsmallest(size, drawable, key=lambda row: order_of(row.id, seed))


def _least_sure(jobs: list[Answers], size: int, gold: str) -> list[JobRow]:
    """Choose the texts with the smallest margins, and none that is labelled in any of its rows."""
    labelled = set[bytes]()
    rows = _smallest_margins(jobs, size, gold, labelled)
    if labelled.isdisjoint(map(_text_hash, rows)):
        return rows
    return _smallest_margins(jobs, size, gold, labelled)  # a text's label came after another row of it


def _smallest_margins(jobs: list[Answers], size: int, gold: str, labelled: set[bytes]) -> list[JobRow]:
    """Go through the rows once, and add the texts that are labelled to `labelled`."""
    kept: dict[bytes, JobRow] = {}

    def best() -> list[tuple[bytes, JobRow]]:
        return heapq.nsmallest(size, kept.items(), key=lambda item: _margin(item[1].judged.answer))

    columns = [GoldColumn(gold, [], job.options, job.source.class_names) for job in jobs]
    for row in _rows_of(jobs):
        text, own = _text_hash(row), row.judged
        has_gold = not row.answers.prompt_uses(gold) and text_of(
            columns[row.answers.position].cell_in(own.columns)
        )
        if own.was_example or has_gold:
            labelled.add(text)
        elif own.answer and own.answer.probabilities and text not in labelled:
            kept.setdefault(text, row)
            if len(kept) > 2 * size:
                kept = dict(best())
    return [row for _, row in best()]


def _margin(answer: Labelled | None) -> float:
    """Measure the gap between the two likeliest labels. Of a classifier's, only the first is known."""
    first, *others = heapq.nlargest(2, ((answer and answer.probabilities) or {}).values())
    return first - (others[0] if others else 1 - first)


def _text_hash(row: JobRow) -> bytes:
    """Hash what the model saw of a row, without letter case and spacing."""
    used = [cell for name, cell in sorted(row.own_columns.items()) if row.answers.prompt_uses(name)]
    return digest([loosely(text_of(cell)) for cell in used or [row.own_columns.get("prompt")]])


def _lay_out(rows: list[JobRow], seed: int | None, gold: str) -> NewSheet:
    """Put the columns to fill in after the rows' own. Gold and earlier answers show only if the prompt has them."""
    answers = rows[0].answers
    fields = [field for row in rows for field in row.fields or () if field.path]
    column = OTHER_SHEET_COLUMN if answers.prompt_uses(SHEET_COLUMN) else SHEET_COLUMN
    to_fill = list(dict.fromkeys(column_for(column, field) for field in fields)) or [column]
    ours = [*to_fill, SHEET_ID_COLUMN, DRAW_COLUMN]
    if taken := next(filter(answers.prompt_uses, ours), None):
        raise Refused(f"the template uses a column called {taken!r}, which the sheet needs. Rename it.")
    hidden = {
        SHEET_COLUMN,
        gold,
        *ours,
        *(column_for(gold, field) for field in fields),
        *answers.answer_columns,
    }
    own = [
        name
        for name in dict.fromkeys(name for row in rows for name in row.own_columns)
        if answers.prompt_uses(name) or not any(find_column(one, [name]) for one in hidden)
    ]
    question = answers.name if len(answers.names) > 1 else None
    cells = [
        [*map(row.own_columns.get, own), *(None for _ in to_fill), row.id, str(Draw(seed, rank, question))]
        for rank, row in enumerate(rows, 1)
    ]
    return NewSheet([*own, *ours], cells, to_fill, answers.labels)
