"""How a job's labels hold up against gold ones, and against another job's. The TypedDicts are the commands' JSON."""

import heapq
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypedDict

from ...storage.errors import Refused
from ..backend import Backend
from ..inputs.gold import GoldColumn
from ..protocol.labels import LabelMatcher
from ..protocol.options import JobOptions
from ..protocol.parameters import NAMES
from ..protocol.rows import columns_of
from ..queue.lifecycle import find_job
from .answers import labelled
from .calibration import final_outcomes
from .statistics import bowker_p_value, mcnemar_p_value, wilson_interval

BINS = 10
MISTAKES = 10
DIFFERENCES = 1000  # that are listed
MAX_CLASSES = 2000


class LabelFigures(TypedDict):
    """A share of no rows is 0, as scikit-learn has it."""

    precision: float
    recall: float
    f1: float
    support: int  # its gold rows


class Confusion(TypedDict):
    """A row for each gold label, and a column for each that was given."""

    labels: list[str]
    counts: list[list[int]]


class Bin(TypedDict):
    """The rows whose confidence lies in one tenth of the range."""

    rows: int
    confidence: float
    accuracy: float


class CalibrationFigures(TypedDict):
    """`error` is the expected calibration error: the mean gap between a bin's confidence and its accuracy."""

    error: float
    bins: list[Bin]


class Mistake(TypedDict):
    """A row whose label is not its gold one."""

    line: int
    gold: str
    label: str
    confidence: float | None
    columns: dict[str, Any]


class Evaluation(TypedDict):
    """Of the rows that have both a gold label and an answer."""

    rows: int
    unanswered: int  # that have a gold label, and failed or were skipped
    accuracy: float
    interval: list[float]  # Wilson's, at 95%
    macro_f1: float
    labels: dict[str, LabelFigures]
    confusion: Confusion
    calibration: CalibrationFigures | None  # None for generated text
    mistakes: list[Mistake]  # the most confident first
    warnings: list[str]


class Difference(TypedDict):
    """A row to which two jobs gave different labels."""

    line: int
    labels: list[str]
    gold: str | None
    columns: dict[str, Any]


class PairedTest(TypedDict):
    """With gold labels, of whether one job is right more often. Without, of whether one leans to other labels."""

    name: str
    p_value: float


class Comparison(TypedDict):
    """Of the rows that both jobs answered."""

    rows: int
    agreement: float
    interval: list[float]
    accuracies: list[float] | None  # with gold labels
    test: PairedTest
    differing: int
    differences: list[Difference]  # the first of those


@dataclass(frozen=True)
class _Judged:
    """One row, for one question."""

    line: int
    label: str | None
    confidence: float | None
    gold: str | None
    columns: dict[str, Any]


class _Labelling:
    """One question of one job."""

    def __init__(self, backend: Backend, job_id: str, question: str | None, gold: str | None) -> None:
        with backend.database.read() as connection:
            self.options = options = JobOptions(**find_job(connection, job_id).options)
        self.question = _choose_question(job_id, options, question, gold)
        choices = (options.default | options.set).get("guided_choice")
        self.labels = options.label_sets.get(self.question) or [
            *map(str, choices if isinstance(choices, list) else ())
        ]
        self.gold = GoldColumn(gold, self.labels, options) if gold else None
        self._backend = backend
        self._job_id = job_id

    def __iter__(self) -> Iterator[_Judged]:
        for row in final_outcomes(self._backend, self._job_id, with_input=True):
            given = row.input_row()
            answer = labelled(row.response(), self.question)
            gold = self.gold.read(given) if self.gold else None
            if answer and not self.labels:  # the job lists none, so the answer itself says how they are spelt
                gold = LabelMatcher(answer.probabilities or [answer.label]).read(gold)
            label, confidence = (answer.label, answer.confidence) if answer else (None, None)
            yield _Judged(row.line, label, confidence, gold, columns_of(given, self.options))
        if self.gold:
            self.gold.refuse_if_missing(self._job_id)


def _choose_question(job_id: str, options: JobOptions, asked: str | None, gold: str | None) -> str:
    names = list(options.questions)
    if not names:
        return ""
    if asked and asked in names:
        return asked
    if not asked and gold in names:
        return gold or ""
    if not asked and len(likely := list(options.label_sets) or names) == 1:
        return likely[0]
    raise Refused(f"{job_id} has the questions {', '.join(names)}. Name one with --question.")


def evaluate(backend: Backend, job_id: str, gold: str, question: str | None = None) -> Evaluation:
    labelling = _Labelling(backend, job_id, question, gold)
    pairs = Counter[tuple[str, str]]()  # gold, and given
    classes: set[str] = set()
    bins = [[0, 0.0, 0] for _ in range(BINS)]  # rows, their confidences' sum, and the right ones
    worst: list[tuple[float, int, Mistake]] = []
    unanswered = 0
    for row in labelling:
        if row.gold is None or row.label is None:
            unanswered += row.gold is not None
            continue
        pairs[row.gold, row.label] += 1
        classes |= {row.gold, row.label}
        if len(classes) > MAX_CLASSES:
            raise Refused(
                f"{gold} and the answers have over {MAX_CLASSES:,} different values, so they are no labels."
            )
        if row.confidence is not None:
            own = bins[min(int(row.confidence * BINS), BINS - 1)]
            own[:] = own[0] + 1, own[1] + row.confidence, own[2] + (row.label == row.gold)
        if row.label != row.gold:
            mistake = Mistake(
                line=row.line, gold=row.gold, label=row.label, confidence=row.confidence, columns=row.columns
            )
            keep = heapq.heappush if len(worst) < MISTAKES else heapq.heappushpop
            keep(worst, (row.confidence or 0, -pairs.total(), mistake))
    if not pairs:
        raise Refused(f"no row of {job_id} has both a label in {gold!r} and an answer.")
    names = sorted(classes)
    figures = _label_figures(names, pairs)
    right = sum(pairs[name, name] for name in names)
    return Evaluation(
        rows=pairs.total(),
        unanswered=unanswered,
        accuracy=right / pairs.total(),
        interval=wilson_interval(right, pairs.total()),
        macro_f1=sum(one["f1"] for one in figures.values()) / len(names),
        labels=figures,
        confusion=Confusion(labels=names, counts=[[pairs[one, other] for other in names] for one in names]),
        calibration=_calibration_figures(bins),
        mistakes=[mistake for _, _, mistake in sorted(worst, reverse=True)],
        warnings=_warnings(labelling, gold, names),
    )


def _label_figures(names: list[str], pairs: Counter[tuple[str, str]]) -> dict[str, LabelFigures]:
    gold, given = Counter[str](), Counter[str]()
    for (one, other), count in pairs.items():
        gold[one] += count
        given[other] += count
    return {
        name: LabelFigures(
            precision=pairs[name, name] / (given[name] or 1),
            recall=pairs[name, name] / (gold[name] or 1),
            f1=2 * pairs[name, name] / (given[name] + gold[name]),
            support=gold[name],
        )
        for name in names
    }


def _calibration_figures(sums: list[list[Any]]) -> CalibrationFigures | None:
    bins = [
        Bin(rows=rows, confidence=total / rows, accuracy=right / rows) for rows, total, right in sums if rows
    ]
    gaps = sum(one["rows"] * abs(one["confidence"] - one["accuracy"]) for one in bins)
    return CalibrationFigures(error=gaps / sum(one["rows"] for one in bins), bins=bins) if bins else None


def _warnings(labelling: _Labelling, gold: str, names: list[str]) -> list[str]:
    warnings = []
    if labelling.labels and (strays := sorted(set(names) - set(labelling.labels))):
        listed = ", ".join(repr(name[:60]) for name in strays[:5])
        warnings.append(f"some gold labels are none of the job's, so their rows count as wrong: {listed}.")
    if labelling.options.calibrations.get(labelling.question, "").casefold() == gold.casefold():
        warnings.append(
            "the job was calibrated on these same rows, so other rows will come out somewhat worse."
        )
    return warnings


def compare(
    backend: Backend, one_id: str, other_id: str, gold: str | None = None, question: str | None = None
) -> Comparison:
    """Rows are paired by their lines, so one job may be a sample of the other's file."""
    swaps = Counter[tuple[str, str]]()
    right = Counter[tuple[bool, bool]]()
    differences: list[Difference] = []
    rows = 0
    jobs = (_Labelling(backend, one_id, question, gold), _Labelling(backend, other_id, question, gold))
    for one, other in _paired(*map(iter, jobs)):
        if one.label is None or other.label is None:
            continue
        rows += 1
        if one.gold is not None:
            right[one.label == one.gold, other.label == other.gold] += 1
        if one.label != other.label:
            swaps[one.label, other.label] += 1
            if len(differences) < DIFFERENCES:
                labels = [one.label, other.label]
                differences.append(
                    Difference(line=one.line, labels=labels, gold=one.gold, columns=one.columns)
                )
    if not rows or (gold and not right):
        with_gold = f", with a label in {gold!r}" if gold else ""
        raise Refused(f"{one_id} and {other_id} have answered no row in common{with_gold}.")
    accuracies = None
    if right:
        test = PairedTest(name="McNemar", p_value=mcnemar_p_value(right[True, False], right[False, True]))
        accuracies = [
            (right[True, True] + right[only]) / right.total() for only in ((True, False), (False, True))
        ]
    else:
        both_ways = [
            (swaps[one, other], swaps[other, one]) for one, other in {tuple(sorted(pair)) for pair in swaps}
        ]
        test = PairedTest(name="Bowker", p_value=bowker_p_value(both_ways))
    return Comparison(
        rows=rows,
        agreement=1 - swaps.total() / rows,
        interval=wilson_interval(rows - swaps.total(), rows),
        accuracies=accuracies,
        test=test,
        differing=swaps.total(),
        differences=differences,
    )


def _paired(ones: Iterator[_Judged], others: Iterator[_Judged]) -> Iterator[tuple[_Judged, _Judged]]:
    one, other = next(ones, None), next(others, None)
    while one and other:
        if one.line < other.line:
            one = next(ones, None)
        elif other.line < one.line:
            other = next(others, None)
        else:
            _insist_on_same_row(one, other)
            yield one, other
            one, other = next(ones, None), next(others, None)


def _insist_on_same_row(one: _Judged, other: _Judged) -> None:
    """A row that is not from a template holds its parameters too, and those may well differ."""
    for name in (one.columns.keys() & other.columns.keys()) - NAMES:
        if str(one.columns[name]) != str(other.columns[name]):
            problem = f"the jobs have other values of {name[:60]!r} on line {one.line}"
            raise Refused(f"{problem}. Compare jobs whose inputs have the same rows, in the same order.")
