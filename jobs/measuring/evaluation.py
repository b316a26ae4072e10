"""Hold a job's answers against gold ones. The TypedDicts are the command's JSON."""

from collections import Counter
from typing import Literal, TypedDict

from ...storage.errors import Refused
from ..backend import Backend
from ..labelling.gold import listed
from ..labelling.judging import MAX_CLASSES, Accuracy, GoldTally
from ..labelling.statistics import pass_at_k, wilson_interval
from .answers import Answers, JobRow, answers_of
from .gold_cells import Found, GoldWanted, OwnColumns, open_gold
from .marking import NO_MATCH, Marked
from .shares import DRAW_ONE, Share, ShareTally

FEW_VALUES = 12  # of generated text, which is then counted as labels are
MOST_LOST = 0.01  # of a phase's rows, to failures in earlier phases, for it to have shares

Kind = Literal["labels", "text", "fields"]  # of a job's answers


class FieldFigures(TypedDict):
    """Sum up the rows that have a gold value for one field of a schema."""

    rows: int
    accuracy: float
    interval: list[float]


class Evaluation(Accuracy):
    """Hold all that `evaluate` finds."""

    gold: str  # the name of the column
    kind: Kind
    shares: dict[str, Share] | None
    shares_note: str  # what they rest on, or why there are none
    fields: dict[str, FieldFigures] | None
    pass_at_k: dict[str, float] | None  # by k, if the rows have several samples
    unmatched: int  # answers in which --extract found nothing, which count as wrong


def evaluate(backend: Backend, job_ids: list[str], wanted: GoldWanted, question: str | None) -> Evaluation:
    """Judge the rows of jobs that differ only in their files."""
    jobs = answers_of(backend, job_ids, question, wanted.column)
    gold = open_gold(backend, wanted, jobs[0])
    markers = [gold.marker(job) for job in jobs]
    tallies = _Tallies(jobs, markers[0].labels, gold)
    for job, marker in zip(jobs, markers, strict=True):
        before = tallies.with_gold
        for row in job.rows():
            found = gold.find(row)
            tallies.add(row, found, marker.mark(row, found.cells))
        if tallies.with_gold == before and not gold.is_drawn:
            marker.column.refuse_if_missing(job.job_id)
    return tallies.evaluation()


class _Tallies:
    """Add up every figure of an evaluation, in bounded memory."""

    def __init__(self, jobs: list[Answers], labels: list[str], gold: OwnColumns) -> None:
        self.with_gold = 0
        self._jobs = jobs
        self._labels = labels
        self._gold = gold
        self._accuracy = GoldTally(labels)
        self._shares = ShareTally(labels, is_whole=not jobs[0].options.sample)
        self._samples = Counter[tuple[int, int]]()  # rows, by their samples and the right ones of those
        self._field_rows = Counter[str]()
        self._field_right = Counter[str]()
        self._unmatched = 0
        self._unread = 0
        self._lost = sum(job.lost_earlier for job in jobs)

    def add(self, row: JobRow, found: Found, marked: Marked) -> None:
        self._accuracy.add(marked.row)
        if self._labels and len(self._accuracy.classes) > MAX_CLASSES:
            problem = f"{self._gold.column} and the answers have over {MAX_CLASSES:,} different values"
            raise Refused(f"{problem}, so they are no labels.")
        if row.is_counted:
            self._shares.add(marked.row, found.is_random)
        self._unread += marked.has_unread_gold
        if marked.row.gold is None:
            return
        self.with_gold += 1
        self._unmatched += marked.answer == NO_MATCH
        if marked.samples:
            self._samples[len(marked.samples), sum(marked.samples)] += 1
        for name, is_right in (marked.fields or {}).items():
            self._field_rows[name] += 1
            self._field_right[name] += is_right

    def evaluation(self) -> Evaluation:
        warnings = self._gold.finish(self._jobs)
        found = self._checked_accuracy()
        if (kind := self._kind_of(found)) == "fields":
            found.update(macro_f1=None, labels=None, confusion=None)
        if self._unmatched:
            warnings.append(f"--extract finds nothing in {self._unmatched:,} answers, which count as wrong.")
        if self._unread:
            warnings.append(
                f"{self._unread:,} cells of {self._gold.column!r} are not valid JSON, or have keys that the schema "
                "lacks. What cannot be read is not judged."
            )
        why_none = self._why_no_shares(kind)
        if not why_none and self._lost:
            warnings.append(f"the shares leave out {self._lost:,} rows that failed in earlier phases.")
        if not why_none and not self._gold.is_drawn and self._shares.is_the_top:
            warnings.append(
                f"the gold rows are the input's first, so the shares hold only if it is shuffled. {DRAW_ONE}"
            )
        found["warnings"] += warnings
        return Evaluation(
            **found,
            gold=self._gold.column,
            kind=kind,
            shares=None if why_none else self._shares.shares(),
            shares_note=why_none or self._shares.describe(self._gold.is_drawn),
            fields=self._field_figures(),
            pass_at_k=self._pass_at_k(),
            unmatched=self._unmatched,
        )

    def _checked_accuracy(self) -> Accuracy:
        tally, column = self._accuracy, self._gold.column
        if not tally.rows:
            raise Refused(
                f"no row of {self._jobs[0].job_id} has both a gold label in {column!r} and an answer."
            )
        found = tally.accuracy()
        figures = found["labels"] or {}
        if sum(figures[stray]["support"] for stray in tally.strays()) == tally.rows:
            problem = (
                f"{column!r} holds {listed(tally.strays())}, and the job's labels are {listed(self._labels)}."
            )
            raise Refused(f"{problem} Name another column, or spell its values as the labels are.")
        return found

    def _kind_of(self, found: Accuracy) -> Kind:
        if self._field_rows:
            return "fields"
        most = MAX_CLASSES if self._labels or found["calibration"] else FEW_VALUES
        return "labels" if len(self._accuracy.classes) <= most else "text"

    def _why_no_shares(self, kind: Kind) -> str | None:
        if kind != "labels" or self._shares.is_too_varied:
            return "The answers are not labels."
        if not all(job.is_finished for job in self._jobs):
            return "The job has not finished, and the rows that run first are no random sample of it."
        if self._lost > MOST_LOST * self._shares.drawable:
            return f"{self._lost:,} rows failed in earlier phases, so the others may not be typical. Retry the job."
        problem = self._gold.why_not_random()
        return self._shares.why_none() or (problem and f"{problem} {DRAW_ONE}")

    def _field_figures(self) -> dict[str, FieldFigures] | None:
        figures = {}
        for name, rows in self._field_rows.items():
            right = self._field_right[name]
            figures[name] = FieldFigures(
                rows=rows, accuracy=right / rows, interval=wilson_interval(right, rows)
            )
        return figures or None

    def _pass_at_k(self) -> dict[str, float] | None:
        """Give every k for which all rows have enough samples."""
        counts = [samples for samples, _ in self._samples]
        if max(counts, default=1) == 1:
            return None
        return {
            str(k): sum(rows * pass_at_k(*own, k) for own, rows in self._samples.items())
            / self._samples.total()
            for k in range(1, min(counts) + 1)
        }
