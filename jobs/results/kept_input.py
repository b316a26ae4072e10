"""Keep what a table of results needs of its job's input: the cells' types, or how a CSV was written."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from typing import IO

from ...storage.errors import Missing
from ...storage.objects import ObjectStore
from ..backend import Backend
from ..protocol.json_codec import encode
from ..protocol.options import JobOptions
from ..queue.lifecycle import options_of
from ..queue.shards import prefix_of
from ..sources.formats import csv_files, excel_files, parquet_files
from ..sources.reading import class_names, format_of, opened
from ..sources.records import Warnings
from ..sources.spooling import SpooledInput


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

    def keep(self, source: SpooledInput) -> None:
        """Store what the other methods read, as the job is submitted."""
        source.file.seek(0)
        with opened(source.file, source.name, self.options, Warnings("")) as file:
            form = format_of(file)
            if form is csv_files:
                self.store.put(self._key("csv-style"), encode(asdict(csv_files.style_of(file))))
            elif form in (parquet_files, excel_files) and not self.options.phases:  # whose tables have types
                file.binary.seek(0)
                self.store.put_file(self._key("table"), file.binary)

    @contextmanager
    def table(self) -> Iterator[IO[bytes] | None]:
        """Give a seekable copy of an input that is Parquet or .xlsx."""
        with tempfile.TemporaryFile() as copy:
            if self.is_alone:
                with suppress(Missing), self.store.reader(self._key("table")) as stored:
                    shutil.copyfileobj(stored, copy)
            is_kept = copy.tell() > 0
            copy.seek(0)
            yield copy if is_kept else None

    def csv_style(self) -> csv_files.CsvStyle:
        """Return how the input was written, if it is a CSV, or else the usual way."""
        try:
            return csv_files.CsvStyle(**json.loads(self.store.get(self._key("csv-style"))))
        except Missing:
            return csv_files.CsvStyle()

    def class_names(self, column: str) -> list[str] | None:
        """Return the names of the input's ClassLabel column, by their numbers, or None if it is no such column."""
        with self.table() as file:
            return class_names(file, column) if file else None

    def _key(self, name: str) -> str:
        return f"{prefix_of(self.job_id)}input/{name}"
