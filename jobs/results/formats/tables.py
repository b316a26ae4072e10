"""Results as a table: the user's own columns, and beside them the output."""

import json
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

from ...protocol.fields import Field
from ...protocol.json_codec import DECODER, encode
from ...protocol.options import JobOptions
from ...protocol.rows import columns_of
from ..merging import Outcome
from .columns import AddedColumns


class TableRow(NamedTuple):
    """One cell for each of a table's columns, as JSON has it."""

    line: int  # in the input
    cells: list[Any]


@dataclass(frozen=True)
class Table:
    """The rows wait on disk, and can be read more than once."""

    own: list[str]  # the user's columns, which come first
    added: dict[str, Field | None]  # the others, by their names in the rows, with their kinds if known
    prefix: str  # of all those names in the header, if one of them is also the user's
    _spool: IO[bytes]

    @property
    def header(self) -> list[str]:
        return [*(as_text(name) or "" for name in self.own), *(self.prefix + name for name in self.added)]

    def rows(self) -> Iterator[TableRow]:
        self._spool.seek(0)
        for text in self._spool:
            line, own, added = DECODER.decode(text.decode())
            yield TableRow(line, [*map(own.get, self.own), *map(added.get, self.added)])


@contextmanager
def tabulate(rows: Iterable[Outcome], options: JobOptions) -> Iterator[Table]:
    """Rows need not have the same fields, so the header is known only when all have been seen."""
    columns = AddedColumns(options)
    own_names: dict[str, Any] = {}  # only its keys are used, in the order in which they first came
    added_names = dict(columns.declared)
    with tempfile.TemporaryFile() as spool:
        for row in rows:
            own = columns_of(row.input_row(), options)
            added = columns.of(row.response())
            own_names |= own
            added_names |= dict.fromkeys(name for name in added if name not in added_names)
            spool.write(encode([row.line, own, added]) + b"\n")
        added_names.pop("error", None)
        added_names["error"] = Field((), "string", None)  # always there, and always last
        prefix = ""
        while any(prefix + name in own_names for name in added_names):
            prefix += "batchline_"
        yield Table(list(own_names), added_names, prefix, spool)


def as_text(value: object) -> str | None:
    if value is None:
        return None
    text = json.dumps(value, ensure_ascii=False) if isinstance(value, bool | list | dict) else str(value)
    return text.encode(errors="backslashreplace").decode()
