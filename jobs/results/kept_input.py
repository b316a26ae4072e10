"""Keep what a table of results needs of its job's input: the cells' types, or how a CSV was written."""

import json
import shutil
import tempfile
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from typing import IO, Any

from ...storage.errors import Damaged, Missing, Unavailable
from ...storage.objects import ObjectStore
from ..backend import Backend
from ..places import Places, line_of
from ..protocol.json_codec import encode
from ..protocol.options import JobOptions
from ..queue.lifecycle import options_of
from ..queue.shards import places_of, prefix_of
from ..sources.formats import csv_files, excel_files, parquet_files
from ..sources.reading import format_of, opened, table_kind, unpacked, wanted_columns
from ..sources.records import Warnings
from ..sources.source import Source
from ..sources.source_file import SourceFile


@dataclass(frozen=True)
class JobInput:
    """Give what may be needed of a job beside its outcomes. Jobs of older releases may have kept nothing."""

    options: JobOptions
    store: ObjectStore
    job_id: str
    is_alone: bool = True  # its rows are not joined with other jobs', so a line says which row is meant

    @classmethod
    def of(cls, backend: Backend, job_id: str) -> "JobInput":
        return cls(options_of(backend.database, job_id), backend.store, job_id)

    @property
    def places(self) -> Places:
        return places_of(self.store, self.job_id)

    def keep(self, source: Source, used: Container[int]) -> None:
        """Store what the other methods read, as the job is submitted. `used` numbers the files that gave it rows."""
        if self.options.documents:
            return
        self.keep_style(source)
        if source.is_dataset and source.whole_table:
            self._keep_batches(0, source.whole_table.schema, [])
        for number, file in source.numbered():
            if number not in used:
                continue
            if not source.table or number not in source.table.files:
                self._keep_if_workbook(number, file)
            elif source.is_dataset or not self._keep_if_parquet(file):
                self._keep_batches(number, source.table.schema, source.table.batches(number))

    def keep_style(self, source: Source) -> None:
        """Store how the input's first CSV was written. A job of phases needs no more, since its tables have types."""
        if self.options.documents or not (wanted := wanted_columns(self.options)):
            return
        for number, file in source.numbered():
            if source.table and number in source.table.files:
                continue
            wanted.begin_file(file)
            with (
                file.open() as binary,
                opened(binary, file.name, self.options, wanted, Warnings("")) as given,
            ):
                if given.first_bytes and format_of(given) is csv_files:
                    self.store.put(self._key("csv-style"), encode(asdict(csv_files.style_of(given))))
                    return

    def _keep_if_parquet(self, file: SourceFile) -> bool:
        with file.open() as binary:
            if is_parquet := table_kind(binary) == "Parquet":
                self.store.put_file(self._table_key(0), unpacked(binary))
        return is_parquet

    def _keep_batches(self, number: int, schema: Any, batches: Iterable[Any]) -> None:
        from ..sources.formats.parquet_batches import write_batches  # slow to import

        try:
            with tempfile.TemporaryFile() as copy:
                write_batches(copy, schema, batches)
                copy.seek(0)
                self.store.put_file(self._table_key(number), copy)
        except OSError as error:
            raise Unavailable(f"cannot copy a table to {tempfile.gettempdir()}: {error.strerror}") from error

    def _keep_if_workbook(self, number: int, file: SourceFile) -> None:
        with file.open() as binary, opened(binary, file.name, self.options, None, Warnings("")) as given:
            if excel_files.recognises(given):
                given.binary.seek(0)
                self.store.put_file(self._table_key(number), given.binary)

    @contextmanager
    def table(self, number: int = 0) -> Iterator[IO[bytes] | None]:
        """Give a seekable copy of one file of the input, if it was .xlsx, Parquet or Arrow, which is kept as Parquet.

        A data set's files count from 1. If they are all the parts of one table, its file 0 has the schema and no rows.
        """
        with tempfile.TemporaryFile() as copy:
            if self.is_alone and not self.options.documents:
                with suppress(Missing), self.store.reader(self._table_key(number)) as stored:
                    shutil.copyfileobj(stored, copy)
            is_kept = copy.tell() > 0
            copy.seek(0)
            yield copy if is_kept else None

    def first_file_name(self) -> str | None:
        """Return the name of the first of several files, or None if the input was one file."""
        with suppress(Damaged):
            return self.places.of(line_of(1, 0)).file
        return None

    def csv_style(self) -> csv_files.CsvStyle:
        """Return how the input was written, if it is or has a CSV, or else the usual way."""
        try:
            return csv_files.CsvStyle(**json.loads(self.store.get(self._key("csv-style"))))
        except Missing:
            return csv_files.CsvStyle()

    def class_names(self, column: str) -> list[str] | None:
        """Return the names of the input's ClassLabel column, by their numbers, or None if it is no such column."""
        with self.table() as file:
            if not (file and table_kind(file)):
                return None
            from pyarrow.parquet import read_schema  # slow to import

            return parquet_files.class_names(read_schema(file), column)

    def _table_key(self, number: int) -> str:
        return self._key(f"table-{number}" if number else "table")

    def _key(self, name: str) -> str:
        return f"{prefix_of(self.job_id)}input/{name}"
