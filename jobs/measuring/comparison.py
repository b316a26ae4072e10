"""Hold one job's answers against another's. The TypedDicts are the command's JSON."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, TypedDict

from ...storage.errors import Refused
from ..backend import Backend
from ..labelling.gold import loosely
from ..labelling.statistics import bowker_p_value, mcnemar_p_value, wilson_interval
from .answers import Answers
from .gold_cells import GoldWanted, OwnColumns, open_gold
from .marking import Marked, Marker
from .pairing import FirstRow, KeyPairing, Pairing

DIFFERENCES = 1000  # that are listed
MOST_SWAPS = 100_000  # kinds of them that are counted, which only generated text reaches


class Difference(TypedDict):
    """Describe a row to which two jobs gave different answers, by its place in the first job."""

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
    unpaired: list[int]  # the rows of each job that the other lacks, or whose key is empty
    agreement: float
    interval: list[float]
    accuracies: list[float] | None  # with gold labels
    test: PairedTest
    differing: int
    differences: list[Difference]  # the first of those
    warnings: list[str]


def compare(
    backend: Backend, one_id: str, other_id: str, wanted: GoldWanted, question: str | None, key: str | None
) -> Comparison:
    """Compare two jobs' answers. Any gold ones are those of the first job's rows."""
    first, second = (Answers(backend, job_id, question, wanted.column) for job_id in (one_id, other_id))
    has_gold = bool(wanted.column or wanted.sheet)
    gold = open_gold(backend, wanted, first)
    first_marker, second_marker = gold.marker(first), gold.marker(second, owner=first)
    pairing = KeyPairing(first, second, key) if key else Pairing(first, second)
    tally = _PairTally()
    for one, row in pairing.pairs(_first_rows(first, first_marker, gold if has_gold else None)):
        other = second_marker.mark(row, one.gold_cells)
        tally.add(one, other)
    warnings = gold.finish([first])
    if tally.unusable:
        problem = "no match of --extract, or no valid JSON"
        warnings.append(
            f"in {tally.unusable:,} rows the two answers have {problem}, so they count as differing."
        )
    if has_gold and not tally.right:
        first_marker.column.refuse_if_missing(one_id)
    if not tally.rows or (has_gold and not tally.right):
        with_gold = f", with a label in {gold.column!r}" if has_gold else ""
        raise Refused(f"{one_id} and {other_id} have answered no row in common{with_gold}.")
    return Comparison(
        rows=tally.rows,
        unpaired=pairing.unpaired,
        agreement=1 - tally.differing / tally.rows,
        interval=wilson_interval(tally.rows - tally.differing, tally.rows),
        accuracies=tally.accuracies(),
        test=tally.test(),
        differing=tally.differing,
        differences=tally.differences,
        warnings=warnings,
    )


def _first_rows(answers: Answers, marker: Marker, gold: OwnColumns | None) -> Iterator[FirstRow]:
    for row in answers.rows():
        cells = gold.find(row).cells if gold else {}
        marked, own = marker.mark(row, cells), row.judged
        yield FirstRow(
            own.line, own.place, own.columns, cells, marked.answer, marked.row.gold, marked.is_right
        )


class _PairTally:
    """Add up the pairs of rows that both jobs answered, in bounded memory."""

    def __init__(self) -> None:
        self.rows = 0
        self.differing = 0
        self.unusable = 0  # rows whose answers are alike only in being of no use
        self.differences: list[Difference] = []
        self.right = Counter[tuple[bool, bool]]()  # by whether each job is
        self._swaps = Counter[tuple[int, int]]()  # by the hashes of the two answers, which may be long

    def add(self, one: FirstRow, other: Marked) -> None:
        if one.answer is None or other.answer is None:
            return
        self.rows += 1
        if one.gold is not None:
            self.right[one.is_right, other.is_right] += 1
        swap = hash(loosely(one.answer)), hash(loosely(other.answer))
        if swap[0] == swap[1] and other.is_usable:
            return
        self.differing += 1
        if swap[0] == swap[1]:
            self.unusable += 1
        elif len(self._swaps) < MOST_SWAPS or swap in self._swaps or swap[::-1] in self._swaps:
            self._swaps[swap] += 1
        if len(self.differences) < DIFFERENCES:
            file, line = one.place
            labels = [one.answer, other.answer]
            self.differences.append(
                Difference(file=file, line=line, labels=labels, gold=one.gold, columns=one.columns)
            )

    def accuracies(self) -> list[float] | None:
        right = self.right
        if not right:
            return None
        return [(right[True, True] + right[only]) / right.total() for only in ((True, False), (False, True))]

    def test(self) -> PairedTest:
        if right := self.right:
            return PairedTest(name="McNemar", p_value=mcnemar_p_value(right[True, False], right[False, True]))
        kinds = {(min(swap), max(swap)) for swap in self._swaps}
        both_ways = sorted((self._swaps[one, other], self._swaps[other, one]) for one, other in kinds)
        return PairedTest(name="Bowker", p_value=bowker_p_value(both_ways))
