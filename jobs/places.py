"""Say where a row came from: its line and, in a job of several files, its file.

Shards and parts store one number for both, which the code calls a row's `line`. Its high bits number the file, from 1,
and are 0 in a job of one file. So lines are unique within a job, and rise in input order. Users are shown a `Place`.
"""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from ..storage.errors import Damaged, Missing
from ..storage.objects import ObjectStore

LINE_BITS = 40
NAMES_IN_AN_OBJECT = 4096


def line_of(file_number: int, own_line: int) -> int:
    """Return the number that a job stores for a line of one of its files."""
    return (file_number << LINE_BITS) + own_line


def file_number_of(line: int) -> int:
    return line >> LINE_BITS


def own_line_of(line: int) -> int:
    """Return a stored line's number within its own file."""
    return line & ((1 << LINE_BITS) - 1)


class Place(NamedTuple):
    """Hold a row's file, which is None in a job of one file, and its line there, which is 0 for a whole file."""

    file: str | None
    line: int

    def __str__(self) -> str:
        if self.file is None:
            return f"line {self.line}"
        return f"{self.file}:{self.line}" if self.line else self.file

    def as_subject(self) -> str:
        """Spell the place for the start of a sentence."""
        return str(self) if self.file else f"Line {self.line}"

    def as_cell(self) -> str:
        """Spell the place for a column of lines."""
        return str(self) if self.file else str(self.line)


class Places:
    """Hold the names of a job's files, by which its lines become places. A job of one file has none."""

    def __init__(self, names: Sequence[str] = ()) -> None:
        self._names = names

    def of(self, line: int) -> Place:
        number = file_number_of(line)
        return Place(self._name_at(number - 1) if number else None, own_line_of(line))

    def spell(self, line: int, input_name: str) -> str:
        """Spell a line as `file:line`, with the input's own name in a job of one file."""
        place = self.of(line)
        return str(Place(place.file or input_name, place.line))

    def store(self, store: ObjectStore, job_prefix: str) -> None:
        """Write the names for `StoredPlaces` to read."""
        for page, start in enumerate(range(0, len(self._names), NAMES_IN_AN_OBJECT)):
            store.put(
                _key(job_prefix, page), json.dumps(self._names[start : start + NAMES_IN_AN_OBJECT]).encode()
            )

    def _name_at(self, index: int) -> str:
        return self._names[index]


class StoredPlaces(Places):
    """Read the names of a job's files from the store, a few thousand at a time, and only when one is wanted."""

    def __init__(self, store: ObjectStore, job_prefix: str) -> None:
        super().__init__()
        self._page = lru_cache(4)(lambda page: json.loads(store.get(_key(job_prefix, page))))

    def _name_at(self, index: int) -> str:
        page, position = divmod(index, NAMES_IN_AN_OBJECT)
        try:
            return self._page(page)[position]
        except (Missing, ValueError):
            raise Damaged("the names of the job's files are missing from the store, or damaged") from None


ONE_FILE = Places()


def _key(job_prefix: str, page: int) -> str:
    return f"{job_prefix}input/names-{page}"
