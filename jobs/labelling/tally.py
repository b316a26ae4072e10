"""Add up the figures of one question of a labelling job, row by row and in bounded memory."""

from bisect import insort
from collections import Counter
from dataclasses import dataclass
from itertools import islice
from typing import Any

from ..backend import Backend
from ..results.kept_input import JobInput
from ..results.outcomes import Outcome
from ..results.row_text import ShownInput, input_of, prompt_of
from .calibration import Calibration
from .judging import BINS, Confusion, GoldTally, Judge, bin_of

LEAST_CONFIDENT = 10
PROMPT_CHARACTERS = 4000  # that are kept of each of those
MOST_COLUMNS = 1000  # that are offered as gold
MOST_CLASSES = 100  # in a confusion matrix
GOLD_NAMES = ("gold", "gold_label", "label")


@dataclass(frozen=True)
class UnsureRow:
    """Describe one of the rows whose label the model is least sure of."""

    file: str | None  # in a job of several
    line: int
    prompt: str
    input: ShownInput
    label: str
    confidence: float
    gold: str | None


@dataclass(frozen=True)
class GoldFigures:
    """Sum up the rows that have both a gold label and an answer."""

    rows: int
    accuracy: float
    confusion: Confusion | None  # None if there are over MOST_CLASSES labels
    warnings: list[str]  # as `evaluate` gives them


@dataclass(frozen=True)
class QuestionFigures:
    """Sum up the rows that have been counted."""

    rows: int
    counts: dict[str, int]  # by label, the commonest first
    histogram: list[int]  # the rows whose confidence lies in each tenth of the range
    least_confident: list[UnsureRow]
    columns: list[str]  # of the input, any of which may hold gold labels
    gold_column: str | None
    gold: GoldFigures | None


class LabelTally:
    """Add up a job's rows for its page. With no gold column named, the rows' columns suggest one."""

    def __init__(
        self,
        backend: Backend,
        source: JobInput,
        question: str,
        gold: str | None,
        calibration: Calibration | None,
    ) -> None:
        self._options = source.options
        self._question = question
        self._gold_name = gold
        self._make_judge = lambda: Judge(backend, source, question, self._gold_name, calibration)
        self._judge: Judge | None = None
        self._columns: dict[str, None] = {}  # in the order in which they were met
        labels = source.options.label_sets[question]
        self._counts = Counter(dict.fromkeys(labels, 0))
        self._histogram = [0] * BINS
        self._unsure: list[UnsureRow] = []  # the least confident first
        self._gold = GoldTally(labels)

    def add(self, row: Outcome) -> None:
        self._judge = self._judge or self._make_judge()
        judged = self._judge.read(row)
        if self._note_columns(judged.columns):  # no earlier row had it, so none was judged amiss
            self._judge = self._make_judge()
            judged = self._judge.read(row)
        self._gold.add(judged)
        if not judged.answer or (confidence := judged.answer.confidence) is None:
            return
        self._counts[judged.answer.label] += 1
        self._histogram[bin_of(confidence)] += 1
        if len(self._unsure) < LEAST_CONFIDENT or confidence < self._unsure[-1].confidence:
            prompt = prompt_of(row, self._options)[:PROMPT_CHARACTERS]
            unsure = UnsureRow(
                *row.place, prompt, input_of(row, self._options), judged.answer.label, confidence, judged.gold
            )
            insort(self._unsure, unsure, key=lambda one: (one.confidence, one.file or "", one.line))
            del self._unsure[LEAST_CONFIDENT:]

    def figures(self) -> QuestionFigures:
        """Make a copy of the figures, which later rows do not change."""
        gold = None
        if (tally := self._gold).rows:
            confusion = tally.confusion() if len(tally.classes) <= MOST_CLASSES else None
            gold = GoldFigures(tally.rows, tally.right / tally.rows, confusion, tally.warnings())
        return QuestionFigures(
            rows=sum(self._histogram),
            counts=dict(self._counts.most_common()),
            histogram=list(self._histogram),
            least_confident=list(self._unsure),
            columns=list(self._columns),
            gold_column=self._gold_name or None,
            gold=gold,
        )

    def _note_columns(self, columns: dict[str, Any]) -> bool:
        """Add a row's columns to those on offer, and say whether one of them has just been taken for the gold."""
        if columns.keys() <= self._columns.keys() or len(self._columns) >= MOST_COLUMNS:
            return False
        self._columns |= dict.fromkeys(islice(columns, MOST_COLUMNS))
        if self._gold_name is not None:
            return False
        by_folded_name = {name.casefold(): name for name in columns}
        taught = self._options.taught.get(self._question)
        likely = (
            self._options.calibrations.get(self._question),
            taught and taught.gold,
            self._question,
            *GOLD_NAMES,
        )
        found = (by_folded_name.get(name.casefold()) for name in likely if name)
        self._gold_name = next(filter(None, found), None)
        return self._gold_name is not None
