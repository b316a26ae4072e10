"""Hold a job's labels against gold ones, a row at a time. `evaluate` and the web page both count with this."""

import heapq
from collections import Counter
from dataclasses import dataclass
from typing import Any, TypedDict

from sqlalchemy import select

from ...storage.tables import job_models
from ..backend import Backend
from ..places import Place
from ..protocol.parameters import stated, validate
from ..protocol.rows import columns_of
from ..results.kept_input import JobInput
from ..results.outcomes import Outcome
from .calibration import Calibration, Correction
from .gold import GoldColumn, calibrating_columns, listed
from .learning.examples import ExampleFinder
from .questions import Labelled, labelled, likeliest
from .statistics import wilson_interval

BINS = 10
MISTAKES = 10
MAX_CLASSES = 2000


class LabelFigures(TypedDict):
    """Hold one label's figures. A share of no rows is 0, as scikit-learn has it."""

    precision: float
    recall: float
    f1: float
    support: int  # its gold rows


class Confusion(TypedDict):
    """Hold a row for each gold label, and a column for each that was given."""

    labels: list[str]
    counts: list[list[int]]


class Bin(TypedDict):
    """Sum up the rows whose confidence lies in one tenth of the range."""

    rows: int
    confidence: float
    accuracy: float


class CalibrationFigures(TypedDict):
    """Hold the bins and the expected calibration error: the mean gap between a bin's confidence and its accuracy."""

    error: float
    bins: list[Bin]


class Mistake(TypedDict):
    """Describe a row whose label is not its gold one."""

    file: str | None  # in a job of several
    line: int
    gold: str
    label: str
    confidence: float | None
    columns: dict[str, Any]


class Accuracy(TypedDict):
    """Sum up the rows that have both a gold label and an answer."""

    rows: int
    unanswered: int  # that have a gold label, and failed or were skipped
    accuracy: float
    interval: list[float]  # Wilson's, at 95%
    macro_f1: float | None  # this and the next two are None for answers that are too varied to be labels
    labels: dict[str, LabelFigures] | None
    confusion: Confusion | None
    calibration: CalibrationFigures | None  # None for generated text
    mistakes: list[Mistake]  # the most confident first
    warnings: list[str]


@dataclass(frozen=True)
class JudgedRow:
    """Hold one row's gold label and its answers, for one question."""

    line: int
    place: Place
    columns: dict[str, Any]
    gold: str | None
    answer: Labelled | None  # as the results have it
    held_out: Labelled | None  # as it would be, had no calibration been fitted to this row's own gold label
    example_label: str | None = None  # that the job learnt for the row's text, if it was an example
    is_disputed: bool = False  # examples gave its text several labels, so it is none unless it has its own

    @property
    def was_example(self) -> bool:
        return self.example_label is not None


class Judge:
    """Read the answers to one question of one job, and the gold labels beside them, all spelt alike."""

    def __init__(
        self,
        backend: Backend,
        source: JobInput,
        question: str,
        gold: str | None,
        calibration: Calibration | None,
    ) -> None:
        self.labels = source.options.label_sets.get(question) or _unscored_labels(backend, source)
        self.gold = GoldColumn(gold, self.labels, source.options, source.class_names) if gold else None
        self._options = source.options
        self._question = question
        self._calibration = calibration
        self._fitted_to = calibrating_columns(source.options, source.class_names).get(question)
        self._examples = ExampleFinder(source.store, source.job_id, source.options, question)
        taught = source.options.taught.get(question)
        self._taught = taught and GoldColumn(
            taught.gold or "", self.labels, source.options, source.class_names
        )

    def read(self, row: Outcome) -> JudgedRow:
        """Read an outcome that no calibration has been applied to."""
        given = row.input_row()
        answer = held_out = labelled(row.ending, self._question)
        if answer and self._calibration and self._fitted_to:
            is_fitted = self._fitted_to.read(given) in self._fitted_to.labels
            held_out = _corrected(
                answer, self._calibration.without(row.line) if is_fitted else self._calibration.whole
            )
            answer = _corrected(answer, self._calibration.whole)
        gold = self.gold.read(given) if self.gold else None
        columns, labels = columns_of(given, self._options), self._examples.labels_of(given)
        taught = self._example_label(given, labels)
        return JudgedRow(row.line, row.place, columns, gold, answer, held_out, taught, len(labels) > 1)

    def _example_label(self, given: object, labels: list[str]) -> str | None:
        """Return the label that the job learnt for a row, given those that examples gave to its text."""
        if len(labels) > 1:  # they disagree, so only the row's own cell counts
            column = self._taught
        elif self._options.sample and self._fitted_to:
            # A --sample has every row that calibrates it, drawn or not, so there those count as examples.
            column = self._fitted_to
        else:
            return labels[0] if labels else None
        return label if column and (label := column.read(given)) in column.labels else None


def _corrected(answer: Labelled, correction: Correction) -> Labelled:
    probabilities = correction.apply(answer.probabilities or {})
    return Labelled(likeliest(probabilities), probabilities)


def _unscored_labels(backend: Backend, source: JobInput) -> list[str]:
    """List what a job with no --labels can answer, if that is known: its choices, or its classifier's classes."""
    grammar = validate(stated(source.options.default) | stated(source.options.set)).grammar()
    if grammar and grammar[0] == "choice":
        return [choice.strip() for choice in grammar[1]]
    each = backend.database.column(select(job_models.c.classes).where(job_models.c.job_id == source.job_id))
    return [name for classes in each if classes for name in classes] if all(each) else []


def bin_of(confidence: float) -> int:
    return min(int(confidence * BINS), BINS - 1)


class GoldTally:
    """Add up the rows that have a gold label, in bounded memory. Past MAX_CLASSES it lists no more classes."""

    def __init__(self, labels: list[str]) -> None:
        self.rows = 0
        self.right = 0
        self.classes: set[str] = set()
        self._labels = labels
        self._unanswered = 0
        self._cross_validated = False
        self._pairs = Counter[tuple[str, str]]()  # gold, and given
        self._bins = [_BinSums() for _ in range(BINS)]
        self._worst: list[tuple[float, int, Mistake]] = []

    def add(self, row: JudgedRow) -> None:
        if row.gold is None or row.held_out is None:
            self._unanswered += row.gold is not None
            return
        label, confidence = row.held_out.label, row.held_out.confidence
        self.rows += 1
        self.right += label == row.gold
        self._cross_validated |= row.held_out != row.answer
        if len(self.classes) <= MAX_CLASSES:
            self.classes |= {row.gold, label}
            self._pairs[row.gold, label] += 1
        if confidence is not None:
            own = self._bins[bin_of(confidence)]
            own.rows += 1
            own.confidence += confidence
            own.right += label == row.gold
        if label != row.gold:
            mistake = Mistake(
                file=row.place.file,
                line=row.place.line,
                gold=row.gold,
                label=label,
                confidence=confidence,
                columns=row.columns,
            )
            keep = heapq.heappush if len(self._worst) < MISTAKES else heapq.heappushpop
            keep(self._worst, (confidence or 0, -self.rows, mistake))

    def strays(self) -> list[str]:
        """List the gold labels that the job could not have given."""
        return sorted({gold for gold, _ in self._pairs} - set(self._labels)) if self._labels else []

    def warnings(self) -> list[str]:
        warnings = []
        if strays := self.strays():
            warnings.append(
                f"some gold labels are none of the job's, so their rows count as wrong: {listed(strays)}."
            )
        if self._unanswered:
            warnings.append(f"{self._unanswered:,} rows with a gold label have no answer, and are left out.")
        if self._cross_validated:
            warnings.append(
                "the job was calibrated on gold rows, so each of those is judged by a fit that leaves it out. "
                "Its label in the results may differ."
            )
        return warnings

    def confusion(self) -> Confusion:
        names = sorted(self.classes)
        return Confusion(
            labels=names, counts=[[self._pairs[gold, given] for given in names] for gold in names]
        )

    def accuracy(self) -> Accuracy:
        figures = self._label_figures() if len(self.classes) <= MAX_CLASSES else None
        return Accuracy(
            rows=self.rows,
            unanswered=self._unanswered,
            accuracy=self.right / self.rows,
            interval=wilson_interval(self.right, self.rows),
            macro_f1=sum(one["f1"] for one in figures.values()) / len(figures) if figures else None,
            labels=figures,
            confusion=self.confusion() if figures else None,
            calibration=self._calibration_figures(),
            mistakes=[mistake for _, _, mistake in sorted(self._worst, reverse=True)],
            warnings=self.warnings(),
        )

    def _label_figures(self) -> dict[str, LabelFigures]:
        gold, given = Counter[str](), Counter[str]()
        for (one, other), count in self._pairs.items():
            gold[one] += count
            given[other] += count
        return {
            name: LabelFigures(
                precision=self._pairs[name, name] / (given[name] or 1),
                recall=self._pairs[name, name] / (gold[name] or 1),
                f1=2 * self._pairs[name, name] / (given[name] + gold[name]),
                support=gold[name],
            )
            for name in sorted(self.classes)
        }

    def _calibration_figures(self) -> CalibrationFigures | None:
        filled = [one for one in self._bins if one.rows]
        if not filled:
            return None
        bins = [
            Bin(rows=one.rows, confidence=one.confidence / one.rows, accuracy=one.right / one.rows)
            for one in filled
        ]
        gaps = sum(abs(one.confidence - one.right) for one in filled)
        return CalibrationFigures(error=gaps / sum(one.rows for one in filled), bins=bins)


@dataclass
class _BinSums:
    """Hold the sums over the rows whose confidence lies in one tenth of the range."""

    rows: int = 0
    confidence: float = 0.0
    right: int = 0
