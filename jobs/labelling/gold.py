"""Read the columns that hold a job's gold labels, and match their cells to its labels."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

from ...storage.errors import Refused
from ..protocol.options import BLANK, JobOptions
from ..protocol.parameters import MAX_LABEL_LENGTH, MAX_LABELS
from ..protocol.rows import columns_of
from ..sources.records import Record, Warnings

ClassNames = Callable[[str], list[str] | None]  # by column: what its numbers stand for, if its file says
# As databases, spreadsheets and pandas write an empty cell.
NO_VALUE = ("NULL", "\\N", "#N/A", "NaN", "nan", "<NA>")


class LabelMatcher:
    """Read cells as labels, however they are spelt, unless two labels differ only in that way."""

    def __init__(self, labels: Iterable[str]) -> None:
        self._exact = set(labels)
        self._alike = Counter(map(loosely, self._exact))
        self._by_loose_form = {loosely(one): one for one in self._exact if self._alike[loosely(one)] == 1}

    def __contains__(self, label: str | None) -> bool:
        return label in self._exact

    def read(self, cell: Any) -> str | None:
        """Return the label, or else the cell as the first one like it was spelt, or None if it is empty."""
        if isinstance(cell, bool):
            cell = "true" if cell else "false"
        elif isinstance(cell, float) and cell.is_integer():  # as a column of numbers with gaps is saved
            cell = int(cell)
        text = "" if cell is None else str(cell)
        if text in self._exact:
            return text
        text, loose = text.strip(), loosely(text)
        if text in NO_VALUE and loose not in self._alike:
            return None
        if len(self._by_loose_form) < 2 * MAX_LABELS and loose not in self._alike:
            self._by_loose_form.setdefault(loose, text[:MAX_LABEL_LENGTH])
        return self._by_loose_form.get(loose, text) or None


def loosely(text: str) -> str:
    """Spell a label without what does not count: letter case, underscores for spaces, and ways to write a number."""
    text = " ".join(unicodedata.normalize("NFC", text).casefold().replace("_", " ").split())
    number = text.removesuffix(".0").removeprefix("label ")  # a classifier with unnamed classes has LABEL_0
    return number if number.isdigit() else text


class GoldColumn:
    """Read one column of a job's rows as labels. It remembers enough to say what is wrong, if none had one."""

    def __init__(self, name: str, labels: list[str], options: JobOptions, class_names: ClassNames) -> None:
        self.name = name
        self.labels = LabelMatcher(labels)
        self._options = options
        self._class_names = cache(class_names)
        self._column_among: dict[tuple[str, ...], str | None] = {}

    def read(self, value: Any) -> str | None:
        """Read the gold label of a row as it is stored, if it has one."""
        return self.labels.read(self.cell_in(columns_of(value, self._options)))

    def cell_in(self, columns: dict[str, Any]) -> Any:
        """Find the gold cell among a row's columns. A ClassLabel's number becomes its name."""
        from ..sources.templates import find_column  # which loads Jinja

        names = tuple(columns)
        if names not in self._column_among:
            if len(self._column_among) > 1000:
                self._column_among.clear()
            self._column_among[names] = find_column(self.name, names)
        column = self._column_among[names] or ""
        cell = columns.get(column)
        if type(cell) is not int or not (classes := self._class_names(column)):
            return cell
        if not 0 <= cell < len(classes):  # a data set's test split has -1 for no label
            return None
        by_name, by_number = self.labels.read(classes[cell]), self.labels.read(cell)
        return cell if by_number in self.labels and by_name not in self.labels else classes[cell]

    @property
    def is_missing(self) -> bool:
        """Say whether rows have been read, and none had the column."""
        return bool(self._column_among) and not any(self._column_among.values())

    def refuse_if_missing(self, place: str) -> None:
        if self.is_missing:
            columns = next(iter(self._column_among))
            raise Refused(f"{place} has no column {self.name[:60]!r}. Its columns are {listed(columns, 50)}.")


def calibrating_columns(
    options: JobOptions, class_names: ClassNames = lambda _: None
) -> dict[str, GoldColumn]:
    """Map each question that a gold column calibrates to that column."""
    return {
        question: GoldColumn(how, options.label_sets[question], options, class_names)
        for question, how in options.calibrations.items()
        if how != BLANK
    }


def listed(names: Iterable[str], most: int = 5) -> str:
    """Quote the first few of some labels or columns, for a message."""
    names = list(names)
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(repr(name[:60]) for name in names[:most]) + more


class GoldCheck:
    """Note a file's gold labels as it is read, so that a job is refused if one of its labels has no gold row."""

    def __init__(self, options: JobOptions, name: str, class_names: ClassNames) -> None:
        self._name = name
        self._options = options
        self._columns = calibrating_columns(options, class_names)
        self._found = {question: set[str]() for question in self._columns}
        self._strays: dict[str, tuple[int, str]] = {}  # the first cell that is no label, with its line

    def has_gold(self, record: Record) -> bool:
        columns = () if record.problem else self._columns.values()
        return any(column.read(record.value) in column.labels for column in columns)

    def note(self, record: Record) -> None:
        for question, column in self._columns.items():
            if (gold := column.read(record.value)) and gold in column.labels:
                self._found[question].add(gold)
            elif gold:
                self._strays.setdefault(question, (record.line, gold[:60]))

    def finish(self, warnings: Warnings) -> None:
        for question, column in self._columns.items():
            column.refuse_if_missing(self._name)
            line, stray = self._strays.get(question, (0, None))
            if lacking := [
                one for one in self._options.label_sets[question] if one not in self._found[question]
            ]:
                example = (
                    f" {warnings.places.of(line).as_subject()} has {stray!r}, which is no label."
                    if stray
                    else ""
                )
                raise Refused(
                    f"{self._name}: no row has {listed(lacking, 10)} in {column.name!r}, so --calibrate cannot learn "
                    f"how often that is right.{example} Give every label some gold rows, drawn at random."
                )
            if stray:
                warnings.add(line, f"{stray!r} is none of the labels, so rows like this do not calibrate.")
