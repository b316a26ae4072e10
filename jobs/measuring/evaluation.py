"""Hold a job's labels against gold ones, and against another job's. The TypedDicts are the commands' JSON."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, TypedDict

from ...storage.errors import Refused
from ..backend import Backend
from ..labelling.calibration import calibrations_of
from ..labelling.gold import listed, loosely
from ..labelling.judging import MAX_CLASSES, Evaluation, GoldTally, Judge, JudgedRow
from ..labelling.statistics import bowker_p_value, mcnemar_p_value, wilson_interval
from ..protocol.options import JobOptions
from ..protocol.parameters import NAMES
from ..results.kept_input import JobInput
from ..results.merging import outcomes

DIFFERENCES = 1000  # that are listed


class Difference(TypedDict):
    """Describe a row to which two jobs gave different labels."""

    file: str | None  # in a job of several
    line: int
    labels: list[str]
    gold: str | None
    columns: dict[str, Any]


class PairedTest(TypedDict):
    """Say whether one job is right more often or, with no gold labels, whether one leans to other labels."""

    name: str
    p_value: float


class Comparison(TypedDict):
    """Sum up the rows that both jobs answered."""

    rows: int
    agreement: float
    interval: list[float]
    accuracies: list[float] | None  # with gold labels
    test: PairedTest
    differing: int
    differences: list[Difference]  # the first of those


@dataclass(frozen=True)
class _Judged:
    """Hold one job's answers to one question."""

    labels: list[str]
    rows: Iterator[JudgedRow]
    answer_columns: set[str]  # of earlier phases, in which the same row may differ from job to job


def _judged(backend: Backend, job_id: str, question: str | None, gold: str | None) -> _Judged:
    source = JobInput.of(backend, job_id)
    if source.options.phases:
        from . import phase_rows  # which loads pyarrow

        phase = phase_rows.choose_phase(job_id, source.options, question)
        found = phase_rows.outcomes_with_columns(backend, job_id, phase)
        answer_columns = phase_rows.answer_columns(backend, job_id, source.options, phase)
        source = replace(source, options=source.options.of_phase(phase))
        question = question if question in source.options.questions else None
        calibrations = phase_rows.calibrations_of_phase(backend, source, phase)
    else:
        found, answer_columns = outcomes(backend, job_id), set[str]()
        calibrations = calibrations_of(backend, job_id)
    question = _choose_question(job_id, source.options, question, gold)
    judge = Judge(backend, source, question, gold, calibrations.get(question))

    def rows() -> Iterator[JudgedRow]:
        yield from map(judge.read, found)
        if judge.gold:
            judge.gold.refuse_if_missing(job_id)

    return _Judged(judge.labels, rows(), answer_columns)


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


def evaluate(backend: Backend, job_ids: list[str], gold: str, question: str | None = None) -> Evaluation:
    """Judge the rows of jobs that differ only in their files."""
    judged = [_judged(backend, job_id, question, gold) for job_id in job_ids]
    labels = judged[0].labels
    tally = GoldTally(labels)
    for row in (row for job in judged for row in job.rows):
        tally.add(row)
        if len(tally.classes) > MAX_CLASSES:
            raise Refused(
                f"{gold} and the answers have over {MAX_CLASSES:,} different values, so they are no labels."
            )
    if not tally.rows:
        raise Refused(f"no row of {job_ids[0]} has both a label in {gold!r} and an answer.")
    found = tally.evaluation()
    if sum(found["labels"][stray]["support"] for stray in tally.strays()) == tally.rows:
        problem = f"{gold!r} holds {listed(tally.strays())}, and the job's labels are {listed(labels)}."
        raise Refused(f"{problem} Name another column, or spell its values as the labels are.")
    return found


def compare(
    backend: Backend, one_id: str, other_id: str, gold: str | None = None, question: str | None = None
) -> Comparison:
    """Compare two jobs' labels. Rows are paired by their lines, so one job may be a sample of the other's file."""
    swaps = Counter[tuple[str, str]]()
    right = Counter[tuple[bool, bool]]()
    differences: list[Difference] = []
    rows = 0
    for one, other in _paired(*(_judged(backend, job_id, question, gold) for job_id in (one_id, other_id))):
        if not (one.answer and one.held_out and other.answer and other.held_out):
            continue
        rows += 1
        if one.gold is not None:
            right[one.held_out.label == one.gold, other.held_out.label == other.gold] += 1
        if loosely(one.answer.label) != loosely(other.answer.label):
            swaps[one.answer.label, other.answer.label] += 1
            if len(differences) < DIFFERENCES:
                labels = [one.answer.label, other.answer.label]
                differences.append(
                    Difference(
                        file=one.place.file,
                        line=one.place.line,
                        labels=labels,
                        gold=one.gold,
                        columns=one.columns,
                    )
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


def _paired(first: _Judged, second: _Judged) -> Iterator[tuple[JudgedRow, JudgedRow]]:
    ones, others = first.rows, second.rows
    may_differ = first.answer_columns.union(second.answer_columns, NAMES)
    one, other = next(ones, None), next(others, None)
    while one and other:
        if one.line < other.line:
            one = next(ones, None)
        elif other.line < one.line:
            other = next(others, None)
        else:
            _insist_on_same_row(one, other, may_differ)
            yield one, other
            one, other = next(ones, None), next(others, None)


def _insist_on_same_row(one: JudgedRow, other: JudgedRow, may_differ: set[str]) -> None:
    """Refuse to pair rows whose own columns differ. Their parameters may, and so may earlier phases' answers."""
    for name in (one.columns.keys() & other.columns.keys()) - may_differ:
        if str(one.columns[name]) != str(other.columns[name]):
            problem = f"the jobs have other values of {name[:60]!r} on {one.place}"
            raise Refused(f"{problem}. Compare jobs whose inputs have the same rows, in the same order.")
