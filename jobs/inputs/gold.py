"""The columns that hold a job's gold labels."""

from typing import Any

from ...storage.errors import Refused
from ..protocol.labels import LabelMatcher
from ..protocol.options import BLANK, JobOptions
from ..protocol.rows import columns_of
from .records import Record, Warnings

LEAST_GOLD = 2  # rows, to calibrate by


class GoldColumn:
    """Reads one column of a job's rows as labels. It remembers enough to say what is wrong, if none had one."""

    def __init__(self, name: str, labels: list[str], options: JobOptions) -> None:
        self.name = name
        self.labels = LabelMatcher(labels)
        self._options = options
        self._column_among: dict[tuple[str, ...], str | None] = {}

    def read(self, value: Any) -> str | None:
        """From a row as it is stored. None if it has none."""
        from .templates import find_column  # which loads Jinja

        columns = columns_of(value, self._options)
        names = tuple(columns)
        if names not in self._column_among:
            if len(self._column_among) > 1000:
                self._column_among.clear()
            self._column_among[names] = find_column(self.name, names)
        return self.labels.read(columns.get(self._column_among[names] or ""))

    def refuse_if_missing(self, place: str) -> None:
        if self._column_among and not any(self._column_among.values()):
            listed = ", ".join(repr(name[:60]) for name in next(iter(self._column_among))[:50])
            raise Refused(f"{place} has no column {self.name[:60]!r}. Its columns are {listed}.")


def calibrating_columns(options: JobOptions) -> dict[str, GoldColumn]:
    """By the name of their question."""
    return {
        question: GoldColumn(how, options.label_sets[question], options)
        for question, how in options.calibrations.items()
        if how != BLANK
    }


class GoldCheck:
    """Counts the gold labels of a file as it is read, so that one with too few is refused before it runs."""

    def __init__(self, options: JobOptions, name: str) -> None:
        self._name = name
        self._counts = dict.fromkeys(calibrating_columns(options).values(), 0)
        self._strays: dict[GoldColumn, tuple[int, str]] = {}  # the first cell that is no label, with its line

    def count(self, record: Record) -> None:
        for column in self._counts:
            if (gold := column.read(record.value)) in column.labels:
                self._counts[column] += 1
            elif gold:
                self._strays.setdefault(column, (record.line, gold[:60]))

    def finish(self, warnings: Warnings) -> None:
        for column, count in self._counts.items():
            column.refuse_if_missing(self._name)
            line, stray = self._strays.get(column, (0, None))
            if count < LEAST_GOLD:
                example = f" Line {line} has {stray!r}." if stray else ""
                problem = f"fewer than {LEAST_GOLD} rows have one of the labels in {column.name!r}.{example}"
                raise Refused(f"{self._name}: {problem} Fill in some, or use --calibrate blank.")
            if stray:
                warnings.add(line, f"{stray!r} is none of the labels, so rows like this do not calibrate.")
