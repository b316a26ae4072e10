"""Read the tables of a pipeline's phases. It imports pyarrow, so import it only when it is needed.

A table is a run of pieces, each a small Parquet file that is written once. Beside the user's columns, each row has its
line in the source and, where a phase samples, a key from which its seeds are made.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow
import pyarrow.parquet
from sqlalchemy import select

from ...storage.database import DatabaseRow
from ...storage.errors import Damaged, Missing, Refused
from ...storage.tables import phases, pieces
from ..backend import Backend
from ..protocol.json_codec import DECODER
from ..queue.phases import IS_LIVE
from ..sources.formats.arrow_values import values_of
from ..sources.formats.parquet_batches import slices_of

LINE, KEY = "__batchline_line", "__batchline_key"
# The rows of the shards that are made from piece n are numbered from n times this.
ROWS_APART = 2**32


@dataclass(frozen=True)
class PhaseTable:
    """Read one phase's table, as far as it had come at one moment."""

    backend: Backend
    phase: DatabaseRow

    @classmethod
    def of(cls, backend: Backend, job_id: str, name: str) -> "PhaseTable":
        own = (phases.c.job_id == job_id) & IS_LIVE & phases.c.name.is_not(None)
        found = backend.database.rows(select(phases).where(own).order_by(phases.c.number))
        if phase := next((one for one in found if one.name.lower() == name.lower()), None):
            return cls(backend, phase)
        known = f"Its phases are {', '.join(one.name for one in found)}." if found else "Leave --phase out."
        raise Refused(f"{job_id} has no phase {name[:60]!r}. {known}")

    @property
    def is_whole(self) -> bool:
        return self.phase.state == "filed"

    @property
    def count(self) -> int:
        """Return the number of its pieces. A whole table has at least one, which may have no rows."""
        return (self.phase.note or {}).get("pieces", 0)

    @property
    def schema(self) -> Any:
        """Return the columns that its pieces have between them, the hidden ones too."""
        stored = self.phase.table_schema
        return pyarrow.ipc.read_schema(pyarrow.py_buffer(stored)) if stored else pyarrow.schema([])

    def piece(self, number: int) -> Any:
        """Read a piece as an Arrow table, with all of the table's columns."""
        own = (pieces.c.phase_id == self.phase.id) & (pieces.c.number == number)
        if not (found := self.backend.database.rows(select(pieces).where(own))):
            raise Refused(f"{self.phase.job_id} was retried or deleted while its table was being read.")
        [stored] = found
        try:
            data = self.backend.store.get(stored.key)
        except Missing:
            raise Damaged(f"{stored.key} is missing from the store. Submit the job again") from None
        if hashlib.sha256(data).hexdigest() != stored.sha256:
            raise Damaged(f"{stored.key} is damaged: its hash is not the one recorded. Submit the job again")
        piece = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data)).read(use_threads=False)
        return conformed(piece, self.schema)

    def pieces(self) -> Iterator[Any]:
        return map(self.piece, range(self.count))


def conformed(piece: Any, schema: Any) -> Any:
    """Give a piece the columns that only others have, and the types of those in which it has no value."""
    if piece.schema == schema:
        return piece
    own = set(piece.column_names)
    columns = [
        piece[one.name].cast(one.type) if one.name in own else pyarrow.nulls(len(piece), one.type)
        for one in schema
    ]
    return pyarrow.table(columns, schema=schema)


def visible(schema: Any) -> Any:
    """Leave the hidden columns out of a schema."""
    return pyarrow.schema([field for field in schema if field.name not in (LINE, KEY)])


def take(table: Any, rows: list[int]) -> Any:
    """Return these rows of a table, which may repeat."""
    return pyarrow.concat_tables(slices_of(table, rows) or [table.slice(0, 0)]).combine_chunks()


def cells_of(column: Any) -> list[Any]:
    """Turn a table's column into JSON values. A decimal is a number, and JSON is what it spells."""
    values = [value for chunk in column.chunks for value in values_of(chunk)]
    if pyarrow.types.is_decimal(column.type) or getattr(column.type, "extension_name", "") == "arrow.json":
        return [None if value is None else DECODER.decode(value) for value in values]
    return values


def records_of(table: Any, names: list[str] | None = None) -> list[dict[str, Any]]:
    """Turn each row into an object of these columns, which by default are all the visible ones."""
    chosen: list[str] = visible(table.schema).names if names is None else names
    columns = [cells_of(table[name]) for name in chosen]
    rows = zip(*columns, strict=True) if chosen else [()] * len(table)
    return [dict(zip(chosen, cells, strict=True)) for cells in rows]
