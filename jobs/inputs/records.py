"""What a format's reader is given, and what it makes of it."""

import io
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import IO, TYPE_CHECKING, Any, NamedTuple

from ...engine.requests import Refusal
from ...storage.errors import Refused
from ..protocol.options import JobOptions

if TYPE_CHECKING:
    from .templates import Template

MAX_WARNINGS = 50
SKIPPED = "skipped"  # the code of a record's problem that is no failure


class Record(NamedTuple):
    """One row of a file, read but not yet checked. One that has a problem fails, and the others run."""

    line: int
    value: Any
    problem: Refusal | None = None
    json: bytes | None = None  # the value as one line, where the file already has it so


@dataclass
class _Warning:
    """The first row that earned a kind of warning, and how many have in all."""

    line: int
    message: str
    rows: int = 1


class Warnings:
    """The warnings about one file. Each kind is kept once, and at most MAX_WARNINGS kinds are."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._by_kind: dict[str, _Warning] = {}

    def add(self, line: int, message: str, kind: str | None = None) -> None:
        kind = kind or message
        if kind in self._by_kind:
            self._by_kind[kind].rows += 1
        elif len(self._by_kind) < MAX_WARNINGS:
            self._by_kind[kind] = _Warning(line, message)

    def __iter__(self) -> Iterator[str]:
        for warning in self._by_kind.values():
            others = f" ({warning.rows:,} rows like this)" if warning.rows > 1 else ""
            yield f"{self._name}:{warning.line}: {warning.message}{others}"


@dataclass(frozen=True)
class InputFile:
    """A file that is decompressed and not yet read. A reader takes either `binary` or `text`, never both."""

    name: str
    binary: IO[bytes]
    first_bytes: bytes  # enough to tell its format by
    options: JobOptions
    template: "Template | None"
    warnings: Warnings

    @property
    def suffix(self) -> str:
        return (
            self.name.lower()
            .removesuffix(".gz")
            .removesuffix(".zst")
            .removesuffix(".zstd")
            .rpartition(".")[2]
        )

    def table_template(self) -> "Template":
        """For a format that can hold only a table."""
        if not self.template:
            advice = "Say how its columns make a prompt, as in --template 'Classify: {{ text }}'."
            raise Refused(f"{self.name} is a table. {advice}")
        return self.template

    @cached_property
    def text(self) -> io.TextIOWrapper:
        try:
            return io.TextIOWrapper(
                self.binary, self.options.encoding or json.detect_encoding(self.first_bytes), newline=""
            )
        except LookupError:
            raise Refused(f"--encoding {self.options.encoding} is not a text encoding.") from None

    @property
    def first_text(self) -> str:
        return self.first_bytes.decode(self.text.encoding, "ignore")


def column_names(headings: list[str], file: InputFile) -> list[str]:
    """A name of its own for each column of a table, the empty and the repeated ones too."""
    names = []
    taken = set(headings)
    seen = Counter[str]()
    for position, heading in enumerate(headings, 1):
        seen[heading] += 1
        if heading and seen[heading] == 1:
            names.append(heading)
            continue
        if heading and (not file.template or file.template.uses(heading)):
            raise Refused(f"{file.name} has two columns called {heading[:60]!r}. Rename one.")
        name = f"{heading} (column {position})" if heading else f"column_{position}"
        while name in taken:
            name += "_"
        names.append(name)
    return names
