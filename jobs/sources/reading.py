"""Read an input file, however it was saved, as a stream of records."""

import gzip
import re
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import IO, TYPE_CHECKING, Protocol, cast

from ...storage.errors import Refused
from ..extras import require
from ..protocol.options import JobOptions
from .formats import csv_files, excel_files, json_files, parquet_files
from .input_file import ENCODING_FLAG, InputFile, suffix_of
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


# The first that recognises a file reads it. JSON takes whatever is left, so it stays last. Parquet and Arrow are not
# here, since all such files of a job are read together, in datasets/table_parts.py.
FORMATS: tuple[InputFormat, ...] = (excel_files, csv_files, json_files)

_GZIP = b"\x1f\x8b"
_ZSTD = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")  # the second opens a file that pzstd wrote
_UNREADABLE = {
    b"PK\x03\x04": "a zip file",
    b"\xd0\xcf\x11\xe0": "an Excel workbook in the old format, or with a password",
    b"%PDF": "a PDF",
    b"FEA1": "a Feather file of version 1",
    b"\xfd7zX": "compressed with xz",
}


def read_records(
    file: IO[bytes],
    name: str,
    options: JobOptions,
    wanted: "WantedColumns | None",
    warnings: Warnings,
    encoding_flag: str = ENCODING_FLAG,
) -> Iterator[Record]:
    """Yield the records of a seekable file in one of FORMATS. A table's header is found by the wanted columns."""
    with opened(file, name, options, wanted, warnings, encoding_flag) as given:
        yield from format_of(given).read(given)


@contextmanager
def opened(
    file: IO[bytes],
    name: str,
    options: JobOptions,
    wanted: "WantedColumns | None",
    warnings: Warnings,
    encoding_flag: str = ENCODING_FLAG,
) -> Iterator[InputFile]:
    """Decompress a seekable file, and turn the errors of its compression and its encoding into refusals."""
    kind, damage = compression_errors(file)
    try:
        file = unpacked(file)
        given = InputFile(name, file, _peek(file, 4096), options, wanted, warnings, encoding_flag)
        try:
            with closing(given):
                yield given
        except UnicodeError as error:
            encoding = getattr(error, "encoding", options.encoding)
            raise Refused(f"{name} is not {encoding} text. {given.encoding_advice}") from None
    except damage as error:
        raise Refused(f"{name} is a damaged {kind} file: {error}") from None


def unpacked(file: IO[bytes]) -> IO[bytes]:
    if _peek(file, 4) in _ZSTD:
        zstd = require("zstd")
        # Data sets are often made with --long=31, whose window of 2 GB zstd refuses by default.
        return zstd.ZstdFile(file, options={zstd.DecompressionParameter.window_log_max: 31})
    is_gzip = _peek(file, len(_GZIP)) == _GZIP
    return cast(IO[bytes], gzip.GzipFile(fileobj=file, mode="rb")) if is_gzip else file


def compression_errors(file: IO[bytes]) -> tuple[str, tuple[type[Exception], ...]]:
    """Return the name of the file's compression, and what reading it raises if it is damaged."""
    if _peek(file, 4) in _ZSTD:
        return "zstd", (require("zstd").ZstdError, EOFError)
    return "gzip", (gzip.BadGzipFile, EOFError, zlib.error)


def table_kind(file: IO[bytes], name: str = "") -> parquet_files.TableKind | None:
    """Say whether a seekable file is Parquet or Arrow, and leave it at its start."""
    _, damage = compression_errors(file)
    try:
        return parquet_files.kind_by_start(unpacked(file).read(8), suffix_of(name))
    except damage:
        return None  # reading it will say what is wrong
    finally:
        file.seek(0)


def load_template(options: JobOptions) -> "Template | None":
    """Compile the job's template, if it has one. Raise Refused if it is not valid."""
    if options.template is None:
        return None
    from .templates import Template  # a job with no template need not wait for Jinja to load

    return Template(options.template, options.system, options.query, options.skip_empty)


def wanted_columns(options: JobOptions) -> "WantedColumns | None":
    """Say which columns the template needs, or the first phase of a pipeline. Any word of a query may be one."""
    if not options.phases:
        return load_template(options)
    from .templates import WantedColumns

    first = options.phases[0]
    if first.kind == "ask":
        return load_template(options.of_phase(first))
    if one := first.chunk or first.reduce:
        return WantedColumns([one.column])
    return WantedColumns((), re.findall(r'"[^"\n]{1,200}"|\w+', options.wording))


def format_of(file: InputFile) -> InputFormat:
    if (kind := _UNREADABLE.get(file.first_bytes[:4])) and not excel_files.recognises(file):
        advice = "Give batchline JSONL, CSV, TSV, Parquet, Arrow or .xlsx, as it is or compressed with gzip or zstd."
        raise Refused(f"{file.name} is {kind}. {advice}")
    return next(known for known in FORMATS if known.recognises(file))


def _peek(file: IO[bytes], size: int) -> bytes:
    start = file.read(size)
    file.seek(0)
    return start
