"""Read an Arrow file or stream in small batches. It imports pyarrow, so import it only when it is needed."""

from collections.abc import Iterator
from typing import IO, Any

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from .parquet_batches import BATCH_BYTES, BATCH_ROWS
from .parquet_files import ARROW_FILE_START


class ArrowStream:
    """Read a seekable Arrow file, once, in types that Parquet has too. It raises as a `ParquetTable` does."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._has_footer = file.read(len(ARROW_FILE_START)) == ARROW_FILE_START
        file.seek(0)
        opener = pyarrow.ipc.open_file if self._has_footer else pyarrow.ipc.open_stream
        self._reader: Any = opener(file, options=pyarrow.ipc.IpcReadOptions(use_threads=False))
        own = self._reader.schema
        self.schema = pyarrow.schema([one.with_type(_type_to_keep(one.type)) for one in own], own.metadata)

    def batches(self) -> Iterator[Any]:
        """Yield every row, in batches of about BATCH_BYTES at most. Each of the file's own is held whole meanwhile."""
        reader = self._reader
        for whole in map(reader.get_batch, range(reader.num_record_batches)) if self._has_footer else reader:
            whole.validate(full=True)  # Arrow trusts the file's offsets, and would crash on damaged ones
            rows = min(BATCH_BYTES * len(whole) // max(whole.get_total_buffer_size(), 1) + 1, BATCH_ROWS)
            for start in range(0, len(whole), rows):
                columns = map(_in_type, whole.slice(start, rows).columns, self.schema.types)
                yield pyarrow.record_batch(list(columns), schema=self.schema)
        if not self._has_footer and self._file.read(1):
            raise ValueError("more follows the end of its stream. If files were joined, give each on its own")


def _type_to_keep(kind: Any) -> Any:
    """Return the type in which a column is read: its own, or its values', or else text, as for a union."""
    if pyarrow.types.is_run_end_encoded(kind):
        return _type_to_keep(kind.value_type)
    # Polars writes text so. Other parts' text cannot be joined with it.
    if pyarrow.types.is_string_view(kind):
        return pyarrow.large_string()
    try:
        pyarrow.parquet.ParquetWriter(pyarrow.MockOutputStream(), pyarrow.schema([("column", kind)])).close()
    except pyarrow.ArrowException:
        return pyarrow.large_string()
    return kind


def _in_type(column: Any, kind: Any) -> Any:
    if column.type == kind:
        return column
    values = column.to_pylist()
    if kind == pyarrow.large_string():
        values = [None if value is None else str(value) for value in values]
    return pyarrow.array(values, kind)
