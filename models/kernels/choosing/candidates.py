"""Say what is chosen by timing, and give a kernel the winner for each step.

A back end decides how weights and caches are stored. Its candidates are ways to compute on that same storage, such as
a library's call or our kernel with some tile. So a step may take any of them, and results differ only by rounding.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

Candidate = Any  # a frozen value that only its back end reads. Its `str` names it, in the cache and to users


class Work(StrEnum):
    """Name a kind of work that is timed apart, by what its size counts."""

    TOKENS = "tokens"
    DECODING = "decoding rows"
    PROMPTS = "prompt tokens"
    SHARED_PREFIX = "rows with one prefix"
    EXPERTS = "tokens an expert"


@dataclass(frozen=True)
class Contest:
    """Hold the candidates for one kind of work at one size. The first is the one to beat, and runs until then."""

    work: Work
    size: int
    candidates: tuple[Candidate, ...]

    def __str__(self) -> str:
        return f"{self.size:,} {self.work}"


class Choice:
    """Own the winners of one back end's contests at one shape.

    Each is looked up when a step first needs it, since a stage's kernels are made before their contests are held.
    """

    def __init__(self, contests: Sequence[Contest], find_winner: Callable[[Contest], Candidate]) -> None:
        self._contests = contests
        self._find_winner = find_winner
        self._winners: dict[tuple[Work, int], Candidate] = {}  # by the work and the size of a step
        self._insisted: dict[Work, Candidate] = {}

    def at(self, size: int, work: Work = Work.TOKENS) -> Candidate:
        """Return the winner of the smallest contest that is at least this size, or else of the largest."""
        if work in self._insisted:
            return self._insisted[work]
        if (work, size) not in self._winners:
            own = sorted((one for one in self._contests if one.work is work), key=lambda one: one.size)
            contest = next((one for one in own if one.size >= size), own[-1])
            self._winners[work, size] = self._find_winner(contest)
        return self._winners[work, size]

    def insist(self, work: Work, candidate: Candidate) -> None:
        """Have one candidate do this work at every size, so that it can be tried."""
        self._insisted[work] = candidate
