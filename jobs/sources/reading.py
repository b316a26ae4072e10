"""Read an input file, however it was saved, as a stream of records."""

import gzip
import re
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, Protocol, cast

from ...storage.errors import Refused
from ..extras import require
from ..protocol.options import JobOptions
from .formats import csv_files, excel_files, json_files, parquet_files
from .input_file import InputFile
from .records import Record, Warnings

if TYPE_CHECKING:
    from .templates import Template, WantedColumns


class InputFormat(Protocol):
    """Say what the module of each input format defines."""

    def recognises(self, file: InputFile) -> bool:
        """Judge from the file's name and first bytes, without reading on."""
        ...

    def read(self, file: InputFile) -> Iterator[Record]:
        """Yield the file's records, or raise Refused if it cannot be read as a whole."""
        ...


# The first that recognises a file reads it. JSON takes whatever is left, so it stays last.
FORMATS: tuple[InputFormat, ...] = (excel_files, parquet_files, csv_files, json_files)

_GZIP = b"\x1f\x8b"
_ZSTD = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")  # the second opens a file that pzstd wrote
_UNREADABLE = {
    b"PK\x03\x04": "a zip file",
    b"\xd0\xcf\x11\xe0": "an Excel workbook in the old format, or with a password",
    b"\xfd7zX": "compressed with xz",
}


def read_records(
    file: IO[bytes], name: str, options: JobOptions, warnings: Warnings, image_folder: Path | None = None
) -> Iterator[Record]:
    """Yield the records of a seekable file. With a template, each comes as the native row made from it."""
    with opened(file, name, options, warnings, image_folder) as given:
        for record in format_of(given).read(given):
            yield given.template.apply(record, warnings) if given.template else record


@contextmanager
def opened(
    file: IO[bytes], name: str, options: JobOptions, warnings: Warnings, image_folder: Path | None = None
) -> Iterator[InputFile]:
    """Decompress a seekable file, and turn the errors of its compression and its encoding into refusals."""
    template = load_template(options, image_folder)
    kind, damage = _compression_errors(file)
    try:
        file = unpacked(file)
        wanted = template or _wanted_by_phases(options)
        with closing(InputFile(name, file, _peek(file, 4096), options, template, wanted, warnings)) as given:
            yield given
    except UnicodeError as error:
        encoding = getattr(error, "encoding", options.encoding)
        advice = "Save it as UTF-8, or name its encoding, as in --encoding cp1252."
        raise Refused(f"{name} is not {encoding} text. {advice}") from None
    except damage as error:
        raise Refused(f"{name} is a damaged {kind} file: {error}") from None


def unpacked(file: IO[bytes]) -> IO[bytes]:
    if _peek(file, 4) in _ZSTD:
        zstd = require("zstd")
        # Data sets are often made with --long=31, whose window of 2 GB zstd refuses by default.
        return zstd.ZstdFile(file, options={zstd.DecompressionParameter.window_log_max: 31})
    is_gzip = _peek(file, len(_GZIP)) == _GZIP
    return cast(IO[bytes], gzip.GzipFile(fileobj=file, mode="rb")) if is_gzip else file


def _compression_errors(file: IO[bytes]) -> tuple[str, tuple[type[Exception], ...]]:
    """Return the name of the file's compression, and what reading it raises if it is damaged."""
    if _peek(file, 4) in _ZSTD:
        return "zstd", (require("zstd").ZstdError, EOFError)
    return "gzip", (gzip.BadGzipFile, EOFError, zlib.error)


def is_parquet(file: IO[bytes]) -> bool:
    _, damage = _compression_errors(file)
    try:
        return unpacked(file).read(4) == b"PAR1"
    except damage:
        return False  # reading it will say what is wrong
    finally:
        file.seek(0)


def class_names(file: IO[bytes], column: str) -> list[str] | None:
    """Return the names of a ClassLabel column in an input file of any format, or None. The file keeps its position."""
    position = file.tell()
    file.seek(0)
    try:
        return parquet_files.class_names(unpacked(file), column) if is_parquet(file) else None
    finally:
        file.seek(position)


def load_template(options: JobOptions, image_folder: Path | None = None) -> "Template | None":
    """Compile the job's template, if it has one. Raise Refused if it is not valid."""
    if options.template is None:
        return None
    from .templates import Template  # a job with no template need not wait for Jinja to load

    return Template(options.template, options.system, options.query, image_folder, options.skip_empty)


def _wanted_by_phases(options: JobOptions) -> "WantedColumns | None":
    """Say which columns the first phase of a pipeline needs. Any word of a query may be one."""
    if not options.phases:
        return None
    from .templates import WantedColumns

    first = options.phases[0]
    if first.kind == "ask":
        return load_template(options.of_phase(first))
    if one := first.chunk or first.reduce:
        return WantedColumns([one.column])
    return WantedColumns((), re.findall(r'"[^"\n]{1,200}"|\w+', options.wording))


def format_of(file: InputFile) -> InputFormat:
    if (kind := _UNREADABLE.get(file.first_bytes[:4])) and not excel_files.recognises(file):
        advice = "Give batchline JSONL, CSV, TSV, Parquet or .xlsx, as it is or compressed with gzip or zstd."
        raise Refused(f"{file.name} is {kind}. {advice}")
    return next(known for known in FORMATS if known.recognises(file))


def _peek(file: IO[bytes], size: int) -> bytes:
    start = file.read(size)
    file.seek(0)
    return start
