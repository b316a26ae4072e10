"""Pair the rows of two jobs: by their lines, or by a key column."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from ...storage.errors import Refused, Unavailable
from ..labelling.gold import GoldColumn
from ..places import Place
from ..protocol.parameters import NAMES
from .answers import Answers, JobRow
from .values import text_of


@dataclass(frozen=True)
class FirstRow:
    """Hold what a comparison needs of a row of the first job, all of which can wait on disk."""

    line: int
    place: Place
    columns: dict[str, Any]
    gold_cells: dict[str, Any]
    answer: str | None
    gold: str | None
    is_right: bool


class Pairing:
    """Pair rows by their lines, so one job may be a sample of the other's file. It counts those left over."""

    def __init__(self, first: Answers, second: Answers) -> None:
        self.unpaired = [0, 0]
        self._first = first
        self._second = second

    def pairs(self, ones: Iterator[FirstRow]) -> Iterator[tuple[FirstRow, JobRow]]:
        others = self._second.rows()
        one, other = next(ones, None), next(others, None)
        while one or other:
            if one and other and one.line == other.judged.line:
                self._insist_on_same_row(one, other.judged.columns)
                yield one, other
                one, other = next(ones, None), next(others, None)
            elif one and (not other or one.line < other.judged.line):
                self.unpaired[0] += 1
                one = next(ones, None)
            else:
                self.unpaired[1] += 1
                other = next(others, None)

    def _insist_on_same_row(self, one: FirstRow, columns: dict[str, Any]) -> None:
        """Refuse to pair rows whose own columns differ. Their parameters may, and so may earlier phases' answers."""
        shared = one.columns.keys() & columns.keys()
        for name in shared.difference(self._first.answer_columns, self._second.answer_columns, NAMES):
            if str(one.columns[name]) != str(columns[name]):
                problem = f"the jobs have other values of {name[:60]!r} on {one.place}"
                raise Refused(f"{problem}. If their rows are in another order, pair them with --key COLUMN.")


class KeyPairing(Pairing):
    """Pair rows by a column that names each once. They wait in a temporary database, so millions take no memory."""

    def __init__(self, first: Answers, second: Answers, key: str) -> None:
        super().__init__(first, second)
        self._key = key

    def pairs(self, ones: Iterator[FirstRow]) -> Iterator[tuple[FirstRow, JobRow]]:
        try:
            with (
                closing(_Keys(self._key, self._first)) as firsts,
                closing(_Keys(self._key, self._second)) as seconds,
            ):
                for one in ones:
                    firsts.add(one.columns, one.place, json.dumps(vars(one)))
                    self.unpaired[0] += 1
                firsts.refuse_if_missing()
                for other in self._second.rows():
                    key = seconds.add(other.judged.columns, other.judged.place)
                    if stored := firsts.get(key):
                        self.unpaired[0] -= 1
                        stored["place"] = Place(*stored["place"])
                        yield FirstRow(**stored), other
                    else:
                        self.unpaired[1] += 1
                seconds.refuse_if_missing()
        except sqlite3.OperationalError as error:
            raise Unavailable(f"cannot keep the jobs' keys in the temporary folder: {error}") from error


class _Keys:
    """Remember one job's keys so far, each with its place and whatever is stored with it."""

    def __init__(self, name: str, job: Answers) -> None:
        self._column = GoldColumn(name, [], job.options, lambda _: None)
        self._job_id = job.job_id
        self._database = sqlite3.connect("")
        self._database.execute("CREATE TABLE rows (key TEXT PRIMARY KEY, place TEXT, stored TEXT)")

    def add(self, columns: dict[str, Any], place: Place, stored: str | None = None) -> str | None:
        """Remember a row's key and return it, or None if it is empty. Refuse one that an earlier row has."""
        cell = self._column.cell_in(columns)
        # A column of numbers with gaps is saved as 7.0.
        text = text_of(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)
        text = whole if (whole := text.removesuffix(".0")).isdigit() else text
        if not text:
            return None
        key = json.dumps(text)  # SQLite refuses a lone surrogate
        if not self._database.execute(
            "INSERT OR IGNORE INTO rows VALUES (?, ?, ?)", (key, str(place), stored)
        ).rowcount:
            [first] = self._database.execute("SELECT place FROM rows WHERE key = ?", (key,)).fetchone()
            problem = (
                f"{self._job_id} has {text[:60]!r} in {self._column.name!r} on both {first} and {place}."
            )
            raise Refused(f"{problem} --key needs a column that names each row once.")
        return key

    def get(self, key: str | None) -> dict[str, Any] | None:
        found = self._database.execute("SELECT stored FROM rows WHERE key = ?", (key,)).fetchone()
        return found and json.loads(found[0])

    def refuse_if_missing(self) -> None:
        self._column.refuse_if_missing(self._job_id)

    def close(self) -> None:
        self._database.close()
