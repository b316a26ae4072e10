"""The figures of one question of a labelling job, added up row by row in bounded memory."""

from bisect import insort
from collections import Counter
from dataclasses import dataclass

from ..inputs.gold import GoldColumn
from ..protocol.options import JobOptions
from ..protocol.rows import columns_of
from ..results.answers import Labelled, labelled
from ..results.calibration import Calibration
from ..results.evaluation import BINS, Confusion
from ..results.merging import Outcome
from .row_text import prompt_of

LEAST_CONFIDENT = 10
PROMPT_CHARACTERS = 4000  # that are kept of each of those
MOST_COLUMNS = 100  # that are offered as gold
MOST_CLASSES = 100  # in a confusion matrix
GOLD_NAMES = ("gold", "gold_label", "label")


@dataclass(frozen=True)
class DoubtfulRow:
    """One of the rows whose label the model is least sure of."""

    line: int
    prompt: str
    label: str
    confidence: float
    gold: str | None


@dataclass(frozen=True)
class GoldFigures:
    """Of the rows that have both a gold label and an answer."""

    rows: int
    accuracy: float
    confusion: Confusion | None  # None if there are over MOST_CLASSES labels


@dataclass(frozen=True)
class LabelFigures:
    """Of the rows that have been counted."""

    rows: int
    counts: dict[str, int]  # by label, the commonest first
    histogram: list[int]  # the rows whose confidence lies in each tenth of the range
    least_confident: list[DoubtfulRow]
    columns: list[str]  # of the input, any of which may hold gold labels
    gold_column: str | None
    gold: GoldFigures | None


class LabelTally:
    """The sums over the rows that were added. With no gold column named, the first row's columns suggest one."""

    def __init__(
        self, options: JobOptions, question: str, gold: str | None, calibration: Calibration | None
    ) -> None:
        self._options = options
        self._question = question
        self._labels = options.label_sets[question]
        self._calibration = calibration
        self._gold_name = gold
        self._gold: GoldColumn | None = None
        self._columns: list[str] = []
        self._counts = Counter(dict.fromkeys(self._labels, 0))
        self._rows = 0
        self._histogram = [0] * BINS
        self._doubtful: list[DoubtfulRow] = []  # the least confident first
        self._gold_rows = 0
        self._right_rows = 0
        self._classes: set[str] = set()
        self._pairs = Counter[tuple[str, str]]()  # gold, and given

    def add(self, row: Outcome) -> None:
        answer = labelled(row.response(), self._question)
        if not answer or not answer.probabilities:
            return
        if self._calibration:
            probabilities = self._calibration.apply(answer.probabilities)
            answer = Labelled(max(probabilities, key=probabilities.__getitem__), probabilities)
        if not self._rows:
            self._choose_gold(row)
        confidence = answer.confidence or 0.0
        self._rows += 1
        self._counts[answer.label] += 1
        self._histogram[min(int(confidence * BINS), BINS - 1)] += 1
        gold = self._gold.read(row.input_row()) if self._gold else None
        if gold is not None:
            self._add_pair(gold, answer.label)
        if len(self._doubtful) < LEAST_CONFIDENT or confidence < self._doubtful[-1].confidence:
            prompt = prompt_of(row, self._options)[:PROMPT_CHARACTERS]
            doubtful = DoubtfulRow(row.line, prompt, answer.label, confidence, gold)
            insort(self._doubtful, doubtful, key=lambda one: (one.confidence, one.line))
            del self._doubtful[LEAST_CONFIDENT:]

    def figures(self) -> LabelFigures:
        """A copy, which later rows do not change."""
        gold = None
        if self._gold_rows:
            gold = GoldFigures(self._gold_rows, self._right_rows / self._gold_rows, self._confusion())
        return LabelFigures(
            rows=self._rows,
            counts=dict(self._counts.most_common()),
            histogram=list(self._histogram),
            least_confident=list(self._doubtful),
            columns=self._columns,
            gold_column=self._gold_name or None,
            gold=gold,
        )

    def _choose_gold(self, first: Outcome) -> None:
        self._columns = list(columns_of(first.input_row(), self._options))[:MOST_COLUMNS]
        if self._gold_name is None:
            by_folded_name = {name.casefold(): name for name in self._columns}
            likely = (self._options.calibrations.get(self._question), self._question, *GOLD_NAMES)
            found = (by_folded_name.get(name.casefold()) for name in likely if name)
            self._gold_name = next(filter(None, found), None)
        if self._gold_name:
            self._gold = GoldColumn(self._gold_name, self._labels, self._options)

    def _add_pair(self, gold: str, given: str) -> None:
        self._gold_rows += 1
        self._right_rows += gold == given
        if len(self._classes) <= MOST_CLASSES:
            self._classes |= {gold, given}
            self._pairs[gold, given] += 1

    def _confusion(self) -> Confusion | None:
        if len(self._classes) > MOST_CLASSES:
            return None
        names = sorted(self._classes)
        return Confusion(
            labels=names, counts=[[self._pairs[gold, given] for given in names] for gold in names]
        )
