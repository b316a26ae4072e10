"""Count what the estimate of each label's share needs, and say when no estimate can be given."""

from collections import Counter
from typing import TypedDict

from ..labelling.judging import MAX_CLASSES, JudgedRow
from .prediction_powered import Stratum, estimate_share
from .sheets.draws import DRAW_COLUMN

DRAW_ONE = "Draw a random sample with `batchline review`."
NEARLY_ALL = 0.9  # of the gold rows


class Share(TypedDict):
    """Hold one label's share of all rows."""

    estimate: float
    interval: list[float]  # at 95%
    counted: float  # by the job's own labels, with whatever bias they have


class ShareTally:
    """Add up a job's rows by their labels, in bounded memory.

    A row is an example, whose label is known and which no sample may hold, or else one that could be drawn.
    """

    def __init__(self, labels: list[str], is_whole: bool) -> None:
        """Unless `is_whole`, the job's rows are a random sample of its input."""
        self.drawable = 0
        self.sampled = 0
        self.is_too_varied = False
        self._labels = labels
        self._is_whole = is_whole
        self._given = Counter[str | None]()  # in the rows that could be drawn. None is for one that failed
        self._sample = Counter[tuple[str, str | None]]()  # by the gold label, and the given one
        self._known = Counter[str]()  # the examples, by their own labels
        self._known_given = Counter[str | None]()
        self._left_out = 0  # examples
        self._gold_examples = 0  # gold rows that have an example's text
        self._gold_others = 0  # and the random ones that have none, but one of the job's labels
        self._last_sampled = 0  # its place among the rows that could be drawn

    def add(self, row: JudgedRow, is_random: bool) -> None:
        self.is_too_varied |= not self._labels and len(self._given) + len(self._sample) > MAX_CLASSES
        if self.is_too_varied:
            return
        given = row.held_out.label if row.held_out else None
        if row.was_example or row.is_disputed:
            self._gold_examples += row.gold is not None
        else:
            self._gold_others += is_random and row.gold in self._labels
        if row.was_example:
            self._add_example(row, given)
            return
        self.drawable += 1
        self._given[given] += 1
        if row.gold is not None and is_random:
            self.sampled += 1
            self._sample[row.gold, given] += 1
            self._last_sampled = self.drawable

    def _add_example(self, row: JudgedRow, given: str | None) -> None:
        # Examples may have joined a --sample that did not draw them, so there they would weigh too much.
        if self._is_whole and (known := row.gold or row.example_label):
            self._known[known] += 1
            self._known_given[given] += 1
        else:
            self._left_out += 1

    @property
    def gold_labels(self) -> set[str]:
        return {gold for gold, _ in self._sample} | set(self._known)

    @property
    def is_the_top(self) -> bool:
        """Say whether the sample is just the first rows."""
        return self._last_sampled == self.sampled < self.drawable

    def why_none(self) -> str | None:
        """Say why there is no sample, if there is none."""
        if self.sampled and self.sampled == self.drawable:
            return None
        # Rows that were offered as examples and left out, such as those of other labels, are no sample either.
        if self._gold_examples > NEARLY_ALL * (self._gold_examples + self._gold_others):
            return (
                f"The gold rows were the job's examples, so they are no random sample of its rows. {DRAW_ONE}"
            )
        if self.sampled:
            return None
        causes = f"They came from --unsure, or their sheet has lost its column {DRAW_COLUMN}."
        return f"The gold rows were not drawn at random, as far as is known. {causes} {DRAW_ONE}"

    def describe(self, is_drawn: bool) -> str:
        """Say what the shares are of, and what they rest on. `is_drawn` says that the sample is known to be random."""
        rows = self.drawable + self._known.total()
        whole = (
            f"Shares of {rows:,} rows"
            if self._is_whole
            else f"Shares of the input that these {rows:,} rows sample"
        )
        if self.sampled == self.drawable:
            note = f"{whole}, counted from their gold labels."
        elif is_drawn:
            note = f"{whole}, corrected by {self.sampled:,} gold rows drawn at random."
        else:
            note = f"{whole}, corrected by {self.sampled:,} gold rows. They hold only if those were drawn at random."
        if self._known:
            note += f" The {self._known.total():,} examples count under their own labels."
        return f"{note} The {self._left_out:,} examples are left out." if self._left_out else note

    def shares(self) -> dict[str, Share]:
        gold, given = Counter[str](), Counter[str | None]()
        for (one, other), count in self._sample.items():
            gold[one] += count
            given[other] += count
        rows = self.drawable + self._known.total()
        accuracy = sum(self._sample[label, label] for label in gold) / self.sampled
        found = {}
        for label in sorted({*self._labels, *self.gold_labels}):
            own = Stratum(self._given[label], given[label], self._sample[label, label])
            others = Stratum(self.drawable - own.rows, self.sampled - own.sampled, gold[label] - own.gold)
            drawn = estimate_share(own, others, accuracy, self._is_whole)
            share, low, high = (
                (self._known[label] + self.drawable * one) / rows
                for one in (drawn.share, drawn.low, drawn.high)
            )
            counted = (self._given[label] + self._known_given[label]) / rows
            found[label] = Share(estimate=share, interval=[low, high], counted=counted)
        return found
