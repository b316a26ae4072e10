"""Make one column of those that some files or rows spell differently, as `Question` and `question`.

As two columns of a table, each would be empty in some of the rows, and a template would read only one.
"""

import re
from typing import Any

from ....storage.errors import Refused
from ...sources.templates import simplify


class Spellings:
    """Remember the column that each name stands for, which is called as it was first spelt."""

    def __init__(self, wording: str, columns: list[str]) -> None:
        """`wording` is all the text in which the job can name a column, and `columns` are known already."""
        self._named = set(map(simplify, re.findall(r"\w+", wording))) - {""}
        self._own = set(columns)
        self._first = {self._likeness(name): name for name in columns}
        self._others: dict[str, str] = {}

    def respelt(self, row: dict[str, Any], place: str) -> dict[str, Any]:
        """Return a row under its columns' names. Two names that come together in their first row stay apart."""
        if self._own.issuperset(row):
            return row
        for name in row:
            if name not in self._own and name not in self._others:
                first = self._first.setdefault(self._likeness(name), name)
                if first in row:
                    self._own.add(name)
                else:
                    self._others[name] = first
        found = {self._others.get(name, name): cell for name, cell in row.items()}
        if len(found) < len(row):
            name = next(one for one in row if one in self._others)
            problem = f"some rows spell the column {self._others[name][:60]!r} as {name[:60]!r}, and others have both."
            raise Refused(f"{place}: {problem} Rename one.")
        return found

    def _likeness(self, name: str) -> str:
        return simple if (simple := simplify(name)) in self._named else name.casefold()
