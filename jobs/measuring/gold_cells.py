"""Find each row's gold cells: among its own columns, or in a review sheet."""

import os
from dataclasses import dataclass

from ...storage.errors import Refused
from ..backend import Backend
from ..labelling.gold import loosely
from ..protocol.options import OTHER_SHEET_COLUMN, SHEET_COLUMN
from ..sources.input_file import suffix_of
from .answers import Answers, JobRow
from .marking import Cells, Marker
from .sheets.draws import SampleCheck

SHEET_SUFFIXES = ("xlsx", "csv", "tsv", "jsonl", "parquet", "xls", "ods", "txt")

Location = str | os.PathLike[str]


@dataclass(frozen=True)
class GoldWanted:
    """Say where the user has the gold answers, and what part of an answer is to be judged."""

    column: str | None = None
    sheet: Location | None = None
    encoding: str | None = None  # of the sheet
    extract: str | None = None

    @classmethod
    def of(
        cls, gold: Location | None, sheet: Location | None, encoding: str | None, extract: str | None
    ) -> "GoldWanted":
        """Take `gold` for a sheet if it is named as a table's file is, and otherwise for a column."""
        if not all(isinstance(one, str | os.PathLike | None) for one in (gold, sheet)):
            raise Refused(
                "gold names a column or a file, and sheet a file. Save a table first, and give its path."
            )
        if gold is None or (isinstance(gold, str) and suffix_of(gold) not in SHEET_SUFFIXES):
            return cls(gold, sheet, encoding, extract)
        if sheet:
            raise Refused("--gold and --sheet both name a file. With --sheet, --gold names its column.")
        return cls(None, gold, encoding, extract)


@dataclass(frozen=True)
class Found:
    """Hold the cells among which a row's gold answer is, if it has one."""

    cells: Cells
    is_random: bool = True  # as far as is known


class OwnColumns:
    """Give each row's own columns. Those rows that have a gold label there are taken to be a random sample."""

    is_drawn = False  # by `review`, so that it is known whether its rows are random

    def __init__(self, column: str, extract: str | None) -> None:
        self.column = column
        self._extract = extract

    def marker(self, answers: Answers, owner: Answers | None = None) -> Marker:
        """Make the marker for a job's rows, against the gold cells of its own rows or of `owner`'s."""
        return Marker(answers, self.column, self._extract, (owner or answers).source.class_names)

    def find(self, row: JobRow) -> Found:
        return Found(row.judged.columns)

    def finish(self, jobs: list[Answers]) -> list[str]:
        """Check the whole once every row has been looked for, and return any warnings."""
        return []

    def why_not_random(self) -> str | None:
        """Say why the random rows are no sample of the job, once every row has been looked for."""
        return None


class SheetColumns(OwnColumns):
    """Give the cells that a sheet has for each row. It owns the sheet's rows that have not met theirs yet."""

    is_drawn = True

    def __init__(self, backend: Backend, location: Location, wanted: GoldWanted, answers: Answers) -> None:
        from ..sources.templates import find_column  # these load Jinja
        from .sheets.reading import read_sheet

        self._sheet = sheet = read_sheet(backend, location, wanted.encoding)
        usual = (OTHER_SHEET_COLUMN, SHEET_COLUMN, answers.gold_name)
        found = next((name for name in usual if find_column(name, sheet.header)), SHEET_COLUMN)
        super().__init__(wanted.column or found, wanted.extract)
        self._filled = sheet.filled(self.column)
        self._unmet = dict(self._filled)
        self._changed: list[int] = []  # the lines whose text is not their row's
        self._other_answers = 0  # rows in which the sheet shows another job's earlier answers
        self._sample = SampleCheck(((row.id, row.draw) for row in sheet.rows), self._filled)
        meant = {loosely(row.draw.question or answers.name) for row in self._filled.values()}
        others = [name for name in answers.names if loosely(name) in meant and name != answers.name]
        if others and not wanted.column:
            advice = (
                "Name that with --question, or else the sheet's column, as in --sheet FILE --gold COLUMN."
            )
            raise Refused(
                f"{sheet.name} was drawn for the question {others[0]}, and not {answers.name}. {advice}"
            )

    def find(self, row: JobRow) -> Found:
        if row.is_counted and not row.judged.was_example:
            self._sample.add(row.id)
        if not (own := self._unmet.pop(row.id, None)):
            return Found({})
        if own.shows_another_text(row.input_columns):
            self._changed.append(own.line)
        earlier = row.own_columns.keys() & row.answers.answer_columns
        self._other_answers += any(own.shows_another_text({name: row.own_columns[name]}) for name in earlier)
        return Found(own.gold_cells(self.column), own.draw.is_random)

    def finish(self, jobs: list[Answers]) -> list[str]:
        sheet, warnings = self._sheet, list(self._sheet.warnings)
        if first := next(iter(self._unmet.values()), None):
            has_all = all(job.is_finished and not job.options.sample for job in jobs)
            if has_all or len(self._unmet) == len(self._filled):
                problem = f"{sheet.name}:{first.line}: {first.id[:40]!r} is no row of {jobs[0].job_id}."
                raise Refused(
                    f"{problem} The sheet was drawn from another input, or its rows or their order have changed."
                )
            warnings.append(
                f"{len(self._unmet):,} rows of {sheet.name} are not among the job's, and are left out."
            )
        if self._changed:
            problem = f"{sheet.name}:{min(self._changed)}: the text is not that of the row that its id names."
            if 2 * len(self._changed) > len(self._filled):
                raise Refused(
                    f"{problem} Most are not, so some columns may have been sorted without the others."
                )
            warnings.append(f"{problem} {len(self._changed):,} rows are like this, and count all the same.")
        if self._other_answers:
            warnings.append(
                f"in {self._other_answers:,} rows, {sheet.name} shows other answers of an earlier phase than this "
                "job's. If its labels are about those, draw a sheet from this job."
            )
        if passed_over := self._sample.passed_over:
            warnings.append(
                f"{passed_over:,} rows of {sheet.name} are empty or deleted, though later ones are filled in. "
                "If they were passed over for being hard, the figures are biased."
            )
        if chosen := sum(not row.draw.is_random for row in self._filled.values()):
            warnings.append(
                f"{chosen:,} rows were not drawn at random, so the accuracy is not the whole job's."
            )
        return warnings

    def why_not_random(self) -> str | None:
        problem = self._sample.problem()
        return problem and f"{self._sheet.name} {problem}"


def open_gold(backend: Backend, wanted: GoldWanted, answers: Answers) -> OwnColumns:
    if wanted.sheet:
        return SheetColumns(backend, wanted.sheet, wanted, answers)
    return OwnColumns(wanted.column or answers.gold_name, wanted.extract)
