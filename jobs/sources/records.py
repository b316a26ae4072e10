"""Hold what a format's reader makes of a file: its records, and warnings about them."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

from ...engine.requests import Refusal
from ...storage.errors import Refused
from ..places import ONE_FILE, Places

MAX_WARNINGS = 50
MAX_EMPTY_LINES = 2_000_000  # which is twice the rows of a sheet
_EMPTY_LINES_FOR_A_ROW = 10
_EMPTY_LINE_LENGTH = 128  # characters. A longer one counts as several
SKIPPED = "skipped"  # the code of a record's problem that is no failure


class Record(NamedTuple):
    """Hold one row of a file, read but not yet checked. One that has a problem fails, and the others run."""

    line: int
    value: Any
    problem: Refusal | None = None
    json: bytes | None = None  # the value as one line, where the file already has it so


class Cell(NamedTuple):
    """Hold a value of the user's table, in a type that JSON may lack, and what a spreadsheet knows of it beside."""

    value: Any
    number_format: str | None = None
    is_error: bool = False  # such as #N/A
    unsaved_formula: str = ""  # its place and text, if the cell has a formula and no value

    @property
    def is_blank(self) -> bool:
        return not self.unsaved_formula and isinstance(self.value, str) and not self.value.strip()


class EmptyLines:
    """Count a file's lines that hold no row. Compressed, billions of them take no room."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._left = MAX_EMPTY_LINES

    def add_row(self) -> None:
        self._left += _EMPTY_LINES_FOR_A_ROW

    def add(self, length: int) -> None:
        """Count a line of so many characters, and refuse the file if it has too many."""
        self._left -= 1 + length // _EMPTY_LINE_LENGTH
        if self._left < 0:
            raise Refused(f"{self._name} is over the limit of {MAX_EMPTY_LINES:,} empty lines. Remove them.")


@dataclass
class _Warning:
    """Hold the first row that earned a kind of warning, and how many have in all."""

    line: int
    message: str
    rows: int = 1


class Warnings:
    """Collect the warnings about one input. Each kind is kept once, and at most MAX_WARNINGS kinds are."""

    def __init__(self, name: str, places: Places = ONE_FILE) -> None:
        self.places = places
        self._name = name
        self._start = 0
        self._by_kind: dict[str, _Warning] = {}
        self._others: list[Iterable[str]] = []  # that are about no row of this input

    def about(self, name: str, places: Places) -> "Warnings":
        """Return the warnings about another file of the same job, which are listed with these."""
        self._others.append(own := Warnings(name, places))
        return own

    def add_whole(self, message: str) -> None:
        """Add a warning that says for itself what it is about."""
        self._others.append([message])

    def from_line(self, start: int) -> "Warnings":
        """Return a view for the reader of one file, whose own lines count from this line of the job."""
        view = copy.copy(self)
        view._start = start
        return view

    def add(self, line: int, message: str, kind: str | None = None) -> None:
        kind = kind or message
        if kind in self._by_kind:
            self._by_kind[kind].rows += 1
        elif len(self._by_kind) < MAX_WARNINGS:
            self._by_kind[kind] = _Warning(self._start + line, message)

    def __iter__(self) -> Iterator[str]:
        yield from chain(*self._others)
        for warning in self._by_kind.values():
            others = f" ({warning.rows:,} rows like this)" if warning.rows > 1 else ""
            yield f"{self.places.spell(warning.line, self._name)}: {warning.message}{others}"
