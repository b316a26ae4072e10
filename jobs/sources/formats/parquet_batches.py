"""Read and write Parquet in batches of a bounded size. It imports pyarrow, so import it only when it is needed."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import groupby
from typing import IO, Any

import pyarrow
import pyarrow.compute
import pyarrow.parquet

BATCH_BYTES = 8 << 20  # in Arrow's memory
BATCH_ROWS = 1024
GROUP_BYTES = 32 << 20  # of a row group that we write
MAX_ROW_BYTES = 64 << 20
MAX_PACKING = 10_000  # times, for a column chunk of over MAX_ROW_BYTES. Its pages are unpacked whole
INT96_UNITS = ("ns", "us", "ms")  # the finest first
_LARGE_GROUP = 128 << 20  # bytes
_LARGE_GROUP_BATCH_ROWS = 128  # since its long rows may all stand together
_FIRST_ROWS = 4  # which are read to see a group's dictionaries
_COLUMNS_AT_ONCE = 500  # since each takes 50 KB to read so
_ASSUMED_REPEAT = 1 << 20  # bytes, where the file has no dictionary to tell by
_compute: Any = pyarrow.compute  # its functions are made as it is imported


class ParquetTable:
    """Read a seekable Parquet file. Reading it raises Arrow's errors, OSError or ValueError."""

    def __init__(self, file: IO[bytes], int96_unit: str | None = None) -> None:
        """Open a file. Spark's INT96 timestamps get this unit, or else the finest that can hold them all."""
        self._file = file
        self._metadata = pyarrow.parquet.read_metadata(file)
        self._leaves = list(self._metadata.schema)
        self.int96_unit = int96_unit or self._finest_unit()
        self._reader = self._open(coerce_int96_timestamp_unit=self.int96_unit)
        self.schema = self._reader.schema_arrow

    def batches(self) -> Iterator[Any]:
        """Yield every row, in record batches of about BATCH_BYTES at most."""
        for group in range(self._metadata.num_row_groups):
            if self._metadata.row_group(group).num_rows:
                yield from self._reader.iter_batches(self._batch_rows(group), [group], use_threads=False)

    def _open(self, **options: Any) -> Any:
        return pyarrow.parquet.ParquetFile(
            self._file, metadata=self._metadata, buffer_size=1 << 20, pre_buffer=False, **options
        )

    def _finest_unit(self) -> str:
        """Find the unit for INT96 timestamps. Arrow lets one that is past its unit's range wrap round in silence."""
        columns = [leaf.path for leaf in self._leaves if leaf.physical_type == "INT96"]
        if not columns:
            return INT96_UNITS[0]
        *finer, widest = INT96_UNITS
        for unit in finer:
            exact, tried = (
                self._open(coerce_int96_timestamp_unit=one).iter_batches(BATCH_ROWS, columns=columns)
                for one in (widest, unit)
            )
            with suppress(pyarrow.ArrowInvalid):
                for batch, other in zip(exact, tried, strict=True):
                    batch.cast(other.schema)  # unlike reading, this checks the range
                return unit
        return widest

    def _batch_rows(self, group: int) -> int:
        """Choose how many rows of a group to read at once. Its size in the file says little: repeats take no room."""
        stated = self._metadata.row_group(group)
        chunks = [stated.column(index) for index in range(stated.num_columns)]
        size = sum(
            max(chunk.total_uncompressed_size, chunk.num_values * max(leaf.length, 8))
            for chunk, leaf in zip(chunks, self._leaves, strict=True)
        )
        _check_row(size / stated.num_rows)
        for chunk in chunks:
            if chunk.total_uncompressed_size > max(MAX_ROW_BYTES, MAX_PACKING * chunk.total_compressed_size):
                raise ValueError(f"a column unpacks to over the limit of {MAX_PACKING:,} times its size")
        size += sum(chunks[index].num_values * most for index, most in self._longest_repeats(group, chunks))
        most = _LARGE_GROUP_BATCH_ROWS if size > _LARGE_GROUP else BATCH_ROWS
        return min(math.ceil(BATCH_BYTES * stated.num_rows / max(size, 1)), most)

    def _longest_repeats(self, group: int, chunks: list[Any]) -> Iterator[tuple[int, int]]:
        """Yield the index of each chunk of text that can repeat a value for free, and the bytes of its longest."""
        coded = []
        for index, chunk in enumerate(chunks):
            if "DELTA_BYTE_ARRAY" in chunk.encodings:
                yield index, min(chunk.total_uncompressed_size, _ASSUMED_REPEAT)
            elif chunk.physical_type == "BYTE_ARRAY" and any("DICTIONARY" in one for one in chunk.encodings):
                coded.append(index)
        reader = self._open(read_dictionary=coded).reader  # which, unlike its file, takes columns by index
        for start in range(0, len(coded), _COLUMNS_AT_ONCE):
            indices = coded[start : start + _COLUMNS_AT_ONCE]
            first_rows = next(reader.iter_batches(_FIRST_ROWS, [group], indices, use_threads=False))
            leaves = (leaf for column in first_rows.columns for leaf in _leaves_of(column))
            for index, leaf in zip(indices, leaves, strict=True):
                if pyarrow.types.is_dictionary(leaf.type) and len(leaf.dictionary):
                    longest = _compute.max(_compute.binary_length(leaf.dictionary)).as_py()
                    _check_row(longest)
                    yield index, longest
                else:
                    yield index, min(chunks[index].total_uncompressed_size, _ASSUMED_REPEAT)


def _leaves_of(column: Any) -> list[Any]:
    """Return the arrays within a column that Parquet stores, in its order."""
    if isinstance(column, pyarrow.ExtensionArray):
        return _leaves_of(column.storage)
    if pyarrow.types.is_struct(column.type):
        return [leaf for part in column.flatten() for leaf in _leaves_of(part)]
    return _leaves_of(column.values) if pyarrow.types.is_nested(column.type) else [column]


def _check_row(size: float) -> None:
    if size > MAX_ROW_BYTES:
        raise ValueError(f"a row is over the limit of {MAX_ROW_BYTES >> 20} MiB")


def slices_of(data: Any, rows: list[int]) -> list[Any]:
    """Return these rows of a table or a batch, a run at a time. Unlike Arrow's `take`, this works on every type."""
    runs = [[row for _, row in run] for _, run in groupby(enumerate(rows), lambda pair: pair[1] - pair[0])]
    return [data.slice(run[0], len(run)) for run in runs]


def write_batches(file: IO[bytes], schema: Any, batches: Iterable[Any]) -> None:
    """Write record batches as one Parquet file, in row groups of about GROUP_BYTES."""
    with pyarrow.parquet.ParquetWriter(file, schema) as writer:
        group, size = [], 0
        for batch in batches:
            group.append(batch)
            size += batch.nbytes + 500 * batch.num_columns  # even an array of one value takes about that
            if size >= GROUP_BYTES:
                writer.write_table(pyarrow.Table.from_batches(group, schema))
                group, size = [], 0
        if group:
            writer.write_table(pyarrow.Table.from_batches(group, schema))
