"""What a reader makes of a file."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ...engine.requests import Refusal

MAX_WARNINGS = 50


class Record(NamedTuple):
    line: int
    value: Any
    problem: Refusal | None = None
    json: bytes | None = None  # the value as one line, where the file already has it so


class Warnings:
    """Each warning once, with the first line that earned it and how many more did."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._seen: dict[str, tuple[int, int, str]] = {}

    def add(self, line: int, message: str, kind: str | None = None) -> None:
        kind = kind or message
        if kind in self._seen or len(self._seen) < MAX_WARNINGS:
            first, count, shown = self._seen.get(kind, (line, 0, message))
            self._seen[kind] = (first, count + 1, shown)

    def __iter__(self) -> Iterator[str]:
        for line, count, message in self._seen.values():
            yield f"{self._name}:{line}: {message}" + (f" ({count:,} rows like this)" if count > 1 else "")
