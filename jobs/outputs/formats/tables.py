"""Lay out results as a table: the user's own columns, and beside them the output."""

import json
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import IO, Any, NamedTuple

from ...protocol.fields import Field
from ...protocol.json_codec import DECODER
from ...protocol.options import JobOptions
from ...protocol.rows import columns_of
from ...results.outcomes import Outcome
from ...sources.records import Cell
from .columns import AddedColumns, Column

BATCH_BYTES = 4 << 20  # as the rows are spooled. They take several times that in memory

# Given a row's line in the input and its own columns as JSON has them, it returns them as a format wants them.
OwnCells = Callable[[int, dict[str, Any]], dict[str, Any]]


class TableRow(NamedTuple):
    """Hold one cell for each of a table's columns."""

    line: int  # in the input
    cells: list[Any]


@dataclass(frozen=True)
class Table:
    """Hold the columns of a job's results. The rows wait on disk, and can be read more than once."""

    header: list[str]
    own: list[str]  # the user's columns, which come first
    added: dict[Column, Field | None]  # the others, with their kinds if those are known
    _spool: IO[bytes]
    _numbered: list[Column]  # the added columns, by the numbers that the spool has for them

    def batches(self) -> Iterator[list[TableRow]]:
        """Yield every row, about BATCH_BYTES of them at a time."""
        end = self._spool.seek(0, 2)
        self._spool.seek(0)
        while (start := self._spool.tell()) < end:
            batch = []
            while self._spool.tell() < min(end, start + BATCH_BYTES - 8 * len(self.header) * len(batch)):
                line, own, added = json.loads(self._spool.readline())
                own = {name: _unpacked(cell) for name, cell in own.items()}
                added = {self._numbered[number]: cell for number, cell in added}
                batch.append(TableRow(line, [*map(own.get, self.own), *map(added.get, self.added)]))
            yield batch

    def rows(self) -> Iterator[TableRow]:
        for batch in self.batches():
            yield from batch


@contextmanager
def tabulate(
    rows: Iterable[Outcome],
    options: JobOptions,
    own_cells: OwnCells | None = None,
    taken: Iterable[str] = (),
    own: Iterable[str] = (),
    added: Iterable[Column] = (),
) -> Iterator[Table]:
    """Make a table of all the rows, which need not have the same columns. No added one gets a name that is `taken`.

    It has the columns `own` and `added`, in that order, whether or not these rows do.
    """
    columns = AddedColumns(options)
    columns.expect(added)
    own_names: dict[str, Any] = dict.fromkeys(own)  # only its keys are used, in the order in which they came
    numbers: dict[Column, int] = {}
    with tempfile.TemporaryFile() as spool:
        for row in rows:
            value = row.input_row()
            cells = columns_of(value, options)
            cells = own_cells(row.line, cells) if own_cells else cells
            own_names |= cells
            answers = columns.of(value, row)
            numbered = [(numbers.setdefault(column, len(numbers)), cell) for column, cell in answers.items()]
            packed = {name: _packed(cell) for name, cell in cells.items()}
            spool.write(json.dumps([row.line, packed, numbered]).encode() + b"\n")
        header = [as_text(name) or "" for name in [*own_names, *columns.names({*own_names, *taken})]]
        yield Table(header, list(own_names), columns.kinds(), spool, list(numbers))


_UNPACKERS: dict[str, Callable[[Any], Any]] = {
    "list": list,
    "float": DECODER.decode,  # which keeps it as it was typed
    "Cell": lambda parts: Cell(_unpacked(parts[0]), *parts[1:]),
    "Decimal": Decimal,
    "timedelta": lambda parts: timedelta(*parts),
    **{kind.__name__: kind.fromisoformat for kind in (date, datetime, time)},
}


def _packed(value: Any) -> Any:
    """Spell a cell for the spool. One that JSON would change becomes a list of its type's name and its parts."""
    match value:
        case Cell():
            return ["Cell", [_packed(value.value), *value[1:]]]
        case timedelta():
            return ["timedelta", [value.days, value.seconds, value.microseconds]]
        case Decimal() | date() | time():
            return [type(value).__name__, str(value)]
        case float() if str(value) != float.__repr__(value):
            return ["float", str(value)]
        case list():
            return ["list", value]
    return value


def _unpacked(packed: Any) -> Any:
    return _UNPACKERS[packed[0]](packed[1]) if type(packed) is list else packed


def as_text(value: object) -> str | None:
    if value is None:
        return None
    if isinstance(value, Decimal):
        return format(value, "f")
    text = json.dumps(value, ensure_ascii=False) if isinstance(value, bool | list | dict) else str(value)
    return text.encode(errors="backslashreplace").decode()
