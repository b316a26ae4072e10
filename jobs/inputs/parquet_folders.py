"""A folder of Parquet parts, as Spark, DuckDB and Hugging Face's datasets write one, joined into one file."""

import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import IO, Any
from urllib.parse import unquote

from ...storage.errors import Refused, Unavailable
from ...storage.locations import files_under, open_input
from .formats.parquet_files import BATCH_ROWS

_PART_SUFFIXES = ("", ".parquet", ".parq", ".pq")
_NOTE_SUFFIXES = (".md", ".txt", ".json", ".crc")  # that describe a data set, and hold none of its rows
_TABLE_LOGS = ("_delta_log", ".hoodie")  # such a table keeps the parts of rows that have been deleted
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"


def joined_blocks(folder: str) -> Iterator[bytes]:
    """The bytes of one Parquet file with every part's rows, in the order of their names.

    A column that some parts lack is empty there. A subfolder called year=2026 gives its parts a text column `year`.
    """
    import pyarrow  # slow to import, and most inputs are not Parquet
    import pyarrow.parquet

    parts = _parts_in(folder)
    name = parts[0]
    try:
        schemas = []
        for name in parts:
            with _opened(folder, name) as part:
                added = [
                    (key, pyarrow.string()) for key in _partition(name) if key not in part.schema_arrow.names
                ]
                schemas.append(
                    pyarrow.schema([*(one.with_nullable(True) for one in part.schema_arrow), *added])
                )
        name = "their columns"
        schema = pyarrow.unify_schemas(schemas, promote_options="permissive")
        with tempfile.TemporaryFile() as joined:
            with pyarrow.parquet.ParquetWriter(joined, schema) as writer:
                for name in parts:
                    with _opened(folder, name) as part:
                        for batch in part.iter_batches(BATCH_ROWS):
                            writer.write_batch(_in_schema(batch, schema, _partition(name)))
            joined.seek(0)
            yield from iter(lambda: joined.read(1 << 20), b"")
    except (pyarrow.ArrowException, ValueError) as error:
        raise Refused(f"the Parquet parts in {folder} cannot be joined: {name}: {error}") from None
    except OSError as error:  # Arrow raises this for a damaged file too, and then without a number
        kind = Unavailable if error.errno else Refused
        raise kind(f"the Parquet parts in {folder} cannot be joined: {name}: {error}") from None


def _parts_in(folder: str) -> list[str]:
    parts = []
    for name in files_under(folder):
        path = PurePosixPath(name)
        if path.parts[0] in _TABLE_LOGS:
            raise Refused(
                f"{folder} is a table with a log ({path.parts[0]}), which batchline cannot read. Export it to Parquet."
            )
        is_hidden = any(step.startswith((".", "_")) and "=" not in step for step in path.parts)
        if is_hidden or path.suffix.lower() in _NOTE_SUFFIXES:
            continue
        if path.suffix.lower() not in _PART_SUFFIXES:
            raise Refused(f"{folder} is a folder, and its {name} is not a Parquet part. Name one file.")
        parts.append(name)
    if not parts:
        raise Refused(f"{folder} is a folder with no Parquet parts in it. Name a file.")
    # So that part-2 comes before part-10.
    return sorted(parts, key=lambda name: re.sub(r"\d+", lambda number: number[0].zfill(20), name))


def _partition(name: str) -> dict[str, str | None]:
    pairs = (step.split("=", 1) for step in PurePosixPath(name).parent.parts if "=" in step)
    return {unquote(key): None if value == _NO_VALUE else unquote(value) for key, value in pairs}


@contextmanager
def _opened(folder: str, name: str) -> Iterator[Any]:
    import pyarrow.parquet

    with open_input(f"{folder.rstrip('/')}/{name}") as file, _seekable(file) as own:
        yield pyarrow.parquet.ParquetFile(own, buffer_size=1 << 20, pre_buffer=False)


@contextmanager
def _seekable(file: IO[bytes]) -> Iterator[IO[bytes]]:
    if file.seekable():
        yield file
        return
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(file, copy)
        yield copy


def _in_schema(batch: Any, schema: Any, partition: dict[str, str | None]) -> Any:
    import pyarrow

    columns = [
        batch.column(field.name)
        if field.name in batch.schema.names
        else pyarrow.array(
            [partition.get(field.name)] * len(batch),
            pyarrow.string() if field.name in partition else field.type,
        )
        for field in schema
    ]
    return pyarrow.record_batch(columns, names=schema.names).cast(schema)
