"""Draw rows of a job for a person to label: a random sample, or the rows that the model is least sure of."""

import heapq
import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import TypedDict

from ...storage.errors import Refused
from ..backend import Backend
from ..labelling.gold import GoldColumn, loosely
from ..labelling.questions import Labelled
from ..protocol.json_codec import digest
from ..protocol.options import OTHER_SHEET_COLUMN, SHEET_COLUMN, SHEET_ID_COLUMN
from ..sources.templates import find_column
from .answers import Answers, JobRow, answers_of
from .marking import column_for
from .sheet_writing import NewSheet, check_name, write_sheet
from .sheets import DRAW_COLUMN, Draw
from .values import text_of

MOST_ROWS = 50_000


class Review(TypedDict):
    """Describe the sheet that was written."""

    output: str
    rows: int
    drawn: str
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
    if wanted.unsure:
        rows, draw = _least_sure(jobs, wanted.rows, gold), Draw(is_random=False)
    else:
        rows, draw = _at_random(jobs, wanted.rows, wanted.seed)
    if not rows:
        advice = "Each was an example, was skipped or, for --unsure, has a gold label or no confidence."
        raise Refused(f"no row of {job_ids[0]} can be drawn. {advice}")
    sheet = _lay_out(rows, draw, gold)
    write_sheet(backend, sheet, output, jobs[0].source.csv_style())
    return Review(output=output, rows=len(rows), drawn=str(draw), columns=sheet.to_fill)


def _rows_of(jobs: list[Answers]) -> Iterator[JobRow]:
    return (row for row in chain.from_iterable(job.rows() for job in jobs) if row.is_counted)


def _at_random(jobs: list[Answers], size: int, seed: int) -> tuple[list[JobRow], Draw]:
    """Draw rows in a random order, so that a sheet which is filled in only partway is still a random sample.

    The hash is not that of --sample or of a cascade, which with the same seed would draw the rows that those did.
    """
    if unfinished := next((job for job in jobs if not job.is_finished), None):
        problem = (
            f"{unfinished.job_id} has not finished, and the rows that run first are no random sample of it."
        )
        raise Refused(f"{problem} Wait for it, or retry it.")
    among = 0

    def drawable() -> Iterator[JobRow]:
        nonlocal among
        for row in _rows_of(jobs):
            if not row.judged.was_example:
                among += 1
                yield row

    rows = heapq.nsmallest(
        size,
        drawable(),
        key=lambda row: digest(["review", seed, row.outcome.given.row, row.answers.position]),
    )
    return rows, Draw(is_random=True, among=None if jobs[0].options.sample else among)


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


def _lay_out(rows: list[JobRow], draw: Draw, gold: str) -> NewSheet:
    """Put the columns to fill in after the rows' own, of which any gold ones are left out."""
    answers = rows[0].answers
    fields = [field for row in rows for field in row.fields or () if field.path]
    column = OTHER_SHEET_COLUMN if answers.prompt_uses(SHEET_COLUMN) else SHEET_COLUMN
    to_fill = list(dict.fromkeys(column_for(column, field) for field in fields)) or [column]
    ours = [*to_fill, SHEET_ID_COLUMN, DRAW_COLUMN]
    if taken := next(filter(answers.prompt_uses, ours), None):
        raise Refused(f"the template uses a column called {taken!r}, which the sheet needs. Rename it.")
    own = [
        name
        for name in dict.fromkeys(name for row in rows for name in row.own_columns)
        if answers.prompt_uses(name)
        or not any(find_column(one, [name]) for one in (SHEET_COLUMN, gold, *ours))
    ]
    cells = [[*map(row.own_columns.get, own), *(None for _ in to_fill), row.id, str(draw)] for row in rows]
    return NewSheet([*own, *ours], cells, to_fill, answers.labels)
