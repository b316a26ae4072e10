"""Read Parquet and Arrow files as the parts of one table. It imports pyarrow, so import it only when it is needed."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import pyarrow

from ....storage.errors import Refused
from ..formats.arrow_batches import ArrowStream
from ..formats.parquet_batches import INT96_UNITS, ParquetTable
from ..reading import compression_errors, table_kind, unpacked
from ..source_file import SourceFile


class TableParts:
    """Hold a schema that has every part's columns. One part is open at a time, and none is ever copied.

    A column that some parts lack is empty there. A file's partition adds text columns.
    """

    def __init__(self, files: Mapping[int, SourceFile]) -> None:
        """Read the schemas of some files, by their numbers, all of which must be Parquet or Arrow."""
        self.files = files
        self._int96_unit: str | None = None
        self.schema, units = self._read_schemas()
        if len(units) > 1:
            self._int96_unit = max(units, key=INT96_UNITS.index)
            self.schema, _ = self._read_schemas()

    def batches(self, number: int) -> Iterator[Any]:
        """Yield the rows of one part, in record batches of a bounded size that have the whole table's schema."""
        file = self.files[number]
        with self._opened(file) as part:
            for batch in part.batches():
                yield batch if batch.schema == self.schema else _in_schema(batch, self.schema, file.partition)

    def _read_schemas(self) -> tuple[Any, set[str]]:
        """Return the table's schema, and the units that its parts need for Spark's timestamps."""
        schema, units = None, set[str]()
        for file in self.files.values():
            with self._opened(file) as part:
                own = part.schema
                if isinstance(part, ParquetTable):
                    units.add(part.int96_unit)
            if len(self.files) == 1 and not file.partition:
                return own, units
            try:
                own = _with_partition(own, file.partition)
                schema = _joined_schema(own if schema is None else schema, own)
            except (pyarrow.ArrowException, ValueError) as error:
                raise Refused(
                    f"{file.name}: its columns do not fit those of the files before it: {error}"
                ) from None
        return schema, units

    @contextmanager
    def _opened(self, file: SourceFile) -> Iterator[ParquetTable | ArrowStream]:
        with file.open() as packed:
            kind = table_kind(packed, file.name)
            _, damage = compression_errors(packed)
            try:
                binary = unpacked(packed)
                yield ArrowStream(binary) if kind == "Arrow" else ParquetTable(binary, self._int96_unit)
            except (pyarrow.ArrowException, OSError, ValueError, *damage) as error:
                raise Refused(f"{file.name} is not a readable {kind} file: {error}") from None


def _with_partition(schema: Any, partition: Mapping[str, str | None]) -> Any:
    added = [(key, pyarrow.string()) for key in partition if key not in schema.names]
    return pyarrow.schema([*(one.with_nullable(True) for one in schema), *added], schema.metadata)


def _joined_schema(earlier: Any, later: Any) -> Any:
    """Return a schema that holds the columns of two, with the metadata that is true of both."""
    lacking = {_likeness(name): name for name in set(earlier.names) - set(later.names)}
    for name in sorted(set(later.names) - set(earlier.names)):
        # As two columns, each would be empty in half of the rows, and a template would read only one.
        if other := lacking.get(_likeness(name)):
            raise ValueError(f"it has {name[:60]!r} where they have {other[:60]!r}. Rename one")
    joined = pyarrow.unify_schemas([earlier, later], promote_options="permissive")
    first, second = earlier.metadata or {}, later.metadata or {}
    metadata = {key: value for key, value in first.items() if second.get(key) == value}
    if pandas := json.loads(first.get(b"pandas", "null")):
        # Each part counts its own rows, and a folder's name or a later part may have changed a column's type.
        pandas["index_columns"] = [one for one in pandas.get("index_columns", ()) if isinstance(one, str)]
        same = {one.name for one in earlier if one.type == joined.field(one.name).type != pyarrow.string()}
        same.update(pandas["index_columns"])
        pandas["columns"] = [one for one in pandas.get("columns", ()) if one.get("field_name") in same]
        metadata[b"pandas"] = json.dumps(pandas)
    return joined.with_metadata(metadata)


def _likeness(column: str) -> str:
    from ..templates import simplify  # which loads Jinja

    return simplify(column) or column


def _in_schema(batch: Any, schema: Any, partition: Mapping[str, str | None]) -> Any:
    present = set(batch.schema.names)
    columns = [
        batch.column(field.name)
        if field.name in present
        else pyarrow.array([partition[field.name]] * len(batch), pyarrow.string())
        if field.name in partition
        else pyarrow.nulls(len(batch), field.type)
        for field in schema
    ]
    return pyarrow.record_batch(columns, names=schema.names).cast(schema)
