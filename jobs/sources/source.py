"""Hold a job's input, which is one file or a data set of several, and read it as one stream of records."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from ...storage.errors import Refused
from ..places import ONE_FILE, Places, line_of
from ..protocol.options import JobOptions
from .datasets.documents import COLUMNS, read_document
from .datasets.listing import OTHER_SUFFIXES
from .formats import parquet_files
from .input_file import ENCODING_FLAG, suffix_of
from .reading import load_template, read_records, table_kind, wanted_columns
from .records import Record, Warnings
from .source_file import SourceFile

if TYPE_CHECKING:
    from .datasets.table_parts import TableParts
    from .templates import WantedColumns


@dataclass(frozen=True)
class Source:
    """Hold the files of one job. Each can be read many times, and gives the same bytes or is refused."""

    name: str
    files: Sequence[SourceFile]
    hash: Callable[[], str]  # of all that its rows depend on. It may read every file
    is_dataset: bool = False  # its files are numbered from 1, and errors name them
    is_upload: bool = False  # it came over HTTP
    encoding_flag: str = ENCODING_FLAG  # for messages
    # These go by the names that the job's options give them.
    examples: Mapping[str, "Source"] = field(default_factory=dict)

    @cached_property
    def sha256(self) -> str:
        return self.hash()

    @cached_property
    def places(self) -> Places:
        return Places([file.name for file in self.files]) if self.is_dataset else ONE_FILE

    @cached_property
    def table(self) -> "TableParts | None":
        """Return the table that the Parquet and Arrow files make together, if there are any."""
        parts = {number: file for number, file in self.numbered() if self._is_table_part(file)}
        if not parts:
            return None
        from .datasets.table_parts import TableParts  # slow to import, and most inputs are text

        return TableParts(parts)

    @property
    def whole_table(self) -> "TableParts | None":
        """Return that table if it has all of the rows, so that every column has a type."""
        return self.table if self.table and len(self.table.files) == len(self.files) else None

    def numbered(self) -> Iterator[tuple[int, SourceFile]]:
        return enumerate(self.files, 1 if self.is_dataset else 0)

    @property
    def image_folder(self) -> Path | None:
        """Return the folder that a pipeline's cells name images from: its files' own if they have one, else this."""
        folders = {file.image_folder for file in self.files}
        return folders.pop() if len(folders) == 1 else Path.cwd()

    def new_warnings(self) -> Warnings:
        return Warnings(self.name, self.places)

    def records(self, options: JobOptions, warnings: Warnings, with_table: bool = True) -> Iterator[Record]:
        """Yield every file's records, or only of those that are no part of the table.

        With a template, each comes as the native row made from it.
        """
        template = load_template(options)
        wanted = template or wanted_columns(options)
        if options.documents and template and template.missing(COLUMNS):
            raise Refused(f"with --documents, {template.explain_missing(list(COLUMNS))}")
        for number, file in self.numbered():
            if not with_table and self.table and number in self.table.files:
                continue
            start = line_of(number, 0)
            if wanted:
                wanted.begin_file(file)
            for record in self._records_of(number, file, options, wanted, warnings.from_line(start)):
                record = record._replace(line=start + record.line) if start else record
                yield template.apply(record, warnings) if template else record

    def class_names(self, column: str) -> list[str] | None:
        """Return the names of a ClassLabel column, by their numbers, or None if it is no such column."""
        return parquet_files.class_names(self.whole_table.schema, column) if self.whole_table else None

    def _records_of(
        self,
        number: int,
        file: SourceFile,
        options: JobOptions,
        wanted: "WantedColumns | None",
        warnings: Warnings,
    ) -> Iterator[Record]:
        if options.documents:
            yield read_document(file.name, file.open, options.encoding)
        elif self.table and number in self.table.files:
            yield from parquet_files.records_of(
                self.table.schema, self.table.batches(number), file.name, wanted
            )
        else:
            with file.open() as binary:
                if self.is_dataset and not binary.read(1):
                    warnings.add(0, "the file is empty.")
                    return
                binary.seek(0)
                for record in read_records(binary, file.name, options, wanted, warnings, self.encoding_flag):
                    is_columns = wanted and file.partition and isinstance(record.value, dict)
                    yield _with_partition(record, file) if is_columns else record

    def _is_table_part(self, file: SourceFile) -> bool:
        if self.is_dataset and suffix_of(file.name) in OTHER_SUFFIXES:  # which saves opening each
            return False
        with file.open() as binary:
            kind = table_kind(binary, file.name)
        if kind == "Arrow" and self.is_upload:  # nothing bounds the memory that one of its batches unpacks to
            raise Refused(f"{file.name} is an Arrow file, which cannot be uploaded. Save it as Parquet.")
        return kind is not None


def _with_partition(record: Record, file: SourceFile) -> Record:
    added = {name: value for name, value in file.partition.items() if name not in record.value}
    return Record(record.line, record.value | added, record.problem)
