"""Write a phase's table to the store, a piece at a time."""

import hashlib
import secrets
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import chain
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet

from ....storage.errors import Unavailable
from ....storage.objects import ObjectStore
from ...protocol.json_codec import encode
from ...protocol.options import JobOptions
from ...queue.shards import prefix_of
from ...results.pieces import KEY, LINE, PhaseTable, records_of
from ..filing import StoredPiece
from .definition import needs_seeds

# Each piece is as large as all before it, so that a later phase can begin early in a job of any size.
FEWEST_ROWS = 32
MOST_ROWS = 8192
MOST_BYTES = 8 << 20
_ODD = 0x9E3779B97F4A7C15  # multiplying by it spreads keys, and loses none


class TableWriter:
    """Own the pieces that one planner adds to a table, and the schema that they have between them."""

    def __init__(self, store: ObjectStore, job_id: str, so_far: PhaseTable | None = None) -> None:
        self.count = so_far.count if so_far else 0
        self._schema = so_far.schema if so_far else pyarrow.schema([])
        self._store = store
        self._prefix = f"{prefix_of(job_id)}tables/{secrets.token_hex(6)}"  # which no stale planner has

    def write(self, piece: Any) -> StoredPiece:
        sink = pyarrow.BufferOutputStream()
        pyarrow.parquet.write_table(piece, sink, compression="zstd", write_statistics=False)
        data = sink.getvalue().to_pybytes()
        as_read = pyarrow.parquet.read_schema(pyarrow.BufferReader(data)).remove_metadata()
        # Its own order comes first, since an earlier piece may lack its source's columns.
        if as_read != self._schema:
            self._schema = pyarrow.unify_schemas([as_read, self._schema], promote_options="permissive")
        key = f"{self._prefix}-{self.count}.parquet"
        self._store.put(key, data)
        self.count += 1
        schema = self._schema.serialize().to_pybytes()
        return StoredPiece(self.count - 1, key, hashlib.sha256(data).hexdigest(), len(piece), schema)

    def write_whole(self, schema: Any, batches: Iterable[Any], options: JobOptions) -> list[StoredPiece]:
        """Write a table that is made in one go. Unless its rows have lines, they are numbered from 1."""
        return [self.write(piece) for piece in with_keys(_numbered(_cut(schema, batches)), options)]


def with_keys(pieces: Iterator[Any], options: JobOptions) -> Iterator[Any]:
    """Give a table's rows the keys that their seeds come from, if any phase of the job samples."""
    return _keyed(pieces) if any(map(needs_seeds, options.asking)) else pieces


def with_numbers(rows: Any, name: str, numbers: list[int]) -> Any:
    """Number the rows that have come from one, as its samples or its chunks, and give each a key of its own."""
    if KEY in rows.column_names:
        keys = rows[KEY].to_numpy() * np.uint64(_ODD) + np.array(numbers, np.uint64)
        rows = rows.set_column(rows.column_names.index(KEY), KEY, pyarrow.array(keys))
    return rows.append_column(name, pyarrow.array(numbers, pyarrow.int64()))


def _cut(schema: Any, batches: Iterable[Any]) -> Iterator[Any]:
    """Yield the rows as tables of the pieces' sizes, and at least one."""
    held: list[Any] = []
    rows = size = before = 0
    for batch in batches:
        row_bytes = batch.nbytes // max(len(batch), 1) + 1
        while len(batch):
            most_rows = min(max(before, FEWEST_ROWS), MOST_ROWS)
            some = batch.slice(0, min(most_rows - rows, (MOST_BYTES - size) // row_bytes + 1))
            batch = batch.slice(len(some))
            held.append(some)
            rows, size = rows + len(some), size + len(some) * row_bytes
            if rows == most_rows or size >= MOST_BYTES:
                yield pyarrow.Table.from_batches(held, schema)
                held, before, rows, size = [], before + rows, 0, 0
    if held or not before:
        yield pyarrow.Table.from_batches(held, schema)


def _numbered(pieces: Iterable[Any]) -> Iterator[Any]:
    first = 1
    for piece in pieces:
        if LINE not in piece.column_names:
            piece = piece.append_column(LINE, pyarrow.array(np.arange(first, first + len(piece))))
        first += len(piece)
        yield piece


def _keyed(pieces: Iterable[Any]) -> Iterator[Any]:
    """Give each row a key from its content. Equal rows are counted on disk, so that each has a key of its own."""
    count = "INSERT INTO seen VALUES (?, 0) ON CONFLICT DO UPDATE SET times = times + 1 RETURNING times"
    with closing(sqlite3.connect("")) as seen:
        seen.execute("CREATE TABLE seen (hash BLOB PRIMARY KEY, times INTEGER) WITHOUT ROWID")
        for piece in pieces:
            hashes = [
                hashlib.blake2b(encode(sorted(row.items())), digest_size=8).digest()
                for row in records_of(piece)
            ]
            try:
                times = list(chain.from_iterable(seen.execute(count, (one,)).fetchone() for one in hashes))
            except sqlite3.OperationalError as error:
                raise Unavailable(f"cannot keep the rows' hashes in the temporary folder: {error}") from error
            keys = np.frombuffer(b"".join(hashes), "<u8") + np.array(times, np.uint64) * np.uint64(_ODD)
            yield piece.append_column(KEY, pyarrow.array(keys))
