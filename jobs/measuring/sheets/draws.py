"""Say how a sheet's rows were drawn, and check that those which are filled in are a random sample of a job.

A seed puts all rows of an input in a random order, by their ids, and a sheet has the first of them. So it is a sample
of any job of which no other row comes as early in that order.
"""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

from ...protocol.json_codec import digest
from ..values import text_of

DRAW_COLUMN = "review_draw"
MOST_PASSED_OVER = 0.25  # of the rows up to the last that is filled in
MOST_SEEDS = 20  # of sheets that were joined into one
_DRAW = re.compile(
    r"(?:random (\d{1,9}) of seed (-?\d{1,30})|unsure)(?: for (.+))?", re.IGNORECASE | re.DOTALL
)


@dataclass(frozen=True)
class Draw:
    """Say how a row came to be in a sheet."""

    seed: int | None = None  # None if it was not drawn at random
    rank: int = 0  # its place in the random order, from 1
    question: str | None = None  # if its job has several

    @property
    def is_random(self) -> bool:
        return self.seed is not None

    def __str__(self) -> str:
        how = f"random {self.rank} of seed {self.seed}" if self.is_random else "unsure"
        return f"{how} for {self.question}" if self.question else how

    @classmethod
    def read(cls, cell: Any) -> "Draw":
        if not (match := _DRAW.fullmatch(text_of(cell))):
            return cls()
        rank, seed, question = match.groups()
        return cls(int(seed), int(rank), question) if rank else cls(question=question)


def order_of(row_id: str, seed: int) -> bytes:
    """Give a row its place in a seed's order. It is not that of --sample or of a cascade with the same seed."""
    return digest(["review", seed, row_id])


@dataclass
class _Stretch:
    """Describe one seed's order, up to the last row that is filled in."""

    last: bytes
    passed_over: int  # rows that were drawn, and are empty or were deleted
    unfilled: int = 0  # of the job's rows so far


class SampleCheck:
    """Count the rows of a job that come early enough to be in a sheet, and have no gold label there."""

    def __init__(self, drawn: Iterable[tuple[str, Draw]], filled: Collection[str]) -> None:
        """Take the id and the draw of each row of the sheet, and the ids of those that are filled in."""
        ranks: dict[int, dict[str, int]] = {}  # by seed, and by id
        for row_id, draw in drawn:
            if draw.seed is not None and row_id in filled:
                ranks.setdefault(draw.seed, {})[row_id] = draw.rank
        self._filled = {row_id for own in ranks.values() for row_id in own}
        self._has_too_many_seeds = len(ranks) > MOST_SEEDS
        self._stretches = {
            seed: _Stretch(max(order_of(one, seed) for one in own), max(0, max(own.values()) - len(own)))
            for seed, own in ({} if self._has_too_many_seeds else ranks).items()
        }

    def add(self, row_id: str) -> None:
        """Note a row of the job that could be drawn."""
        if row_id not in self._filled:
            for seed, stretch in self._stretches.items():
                stretch.unfilled += order_of(row_id, seed) < stretch.last

    @property
    def passed_over(self) -> int:
        return sum(stretch.passed_over for stretch in self._stretches.values())

    def problem(self) -> str | None:
        """Say why the rows are no random sample, once all of the job's have been added. It follows the sheet's name."""
        if self._has_too_many_seeds:
            return f"joins sheets of over {MOST_SEEDS} seeds."
        if any(stretch.unfilled > stretch.passed_over for stretch in self._stretches.values()):
            return (
                "is no sample of this job, which has rows that could not be drawn then: "
                "new ones, former examples, or those outside a --sample."
            )
        if self.passed_over > MOST_PASSED_OVER * (self.passed_over + len(self._filled)):
            return (
                f"passes over {self.passed_over:,} of the rows that were drawn, which are empty or deleted. "
                f"Rows must be filled in by their numbers in {DRAW_COLUMN}."
            )
        return None
