"""An input file, however it was saved, as a stream of records."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from typing import IO

from ...storage.errors import Refused
from ..protocol.options import JobOptions
from .json_files import read_documents, read_lines
from .records import Record, Warnings
from .spreadsheets import read_parquet, read_table
from .templates import Template

_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip file or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zX": "compressed with xz",
}
_DOCUMENT = re.compile(r"\s*(\[\s*[{\]]|\{[ \t]*\r?\n)")  # an array of rows, or rows that span lines


def read_records(file: IO[bytes], name: str, options: JobOptions, warnings: Warnings) -> Iterator[Record]:
    """The file must be seekable. With a template, each record comes as the plain row made from it."""
    template = None if options.template is None else Template(options.template, options.system)
    try:
        for record in _records(file, name, options.encoding, template, warnings):
            yield template.apply(record, warnings) if template else record
    except UnicodeError as error:
        advice = "Save it as UTF-8, or name its encoding, as in --encoding cp1252."
        raise Refused(
            f"{name} is not {getattr(error, 'encoding', options.encoding)} text. {advice}"
        ) from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise Refused(f"{name} is a damaged gzip file: {error}") from None


def _peek(file: IO[bytes], size: int) -> bytes:
    start = file.read(size)
    file.seek(0)
    return start


def _records(
    file: IO[bytes], name: str, encoding: str | None, template: Template | None, warnings: Warnings
) -> Iterator[Record]:
    if _peek(file, 2) == b"\x1f\x8b":
        file = gzip.GzipFile(fileobj=file, mode="rb")  # pyright: ignore[reportAssignmentType]
    start = _peek(file, 4096)
    if kind := _OTHER_FORMATS.get(start[:4]):
        raise Refused(f"{name} is {kind}. Give batchline JSONL, CSV, TSV or Parquet, as it is or gzipped.")
    if start.startswith(b"PAR1"):
        yield from read_parquet(file, name)
        return

    try:
        text = io.TextIOWrapper(file, encoding or json.detect_encoding(start), newline="")
    except LookupError:
        raise Refused(f"--encoding {encoding} is not a text encoding.") from None
    opening = start.decode(text.encoding, "ignore")
    suffix = name.lower().removesuffix(".gz").rpartition(".")[2]
    is_json = suffix in ("jsonl", "json", "ndjson") or opening.lstrip().startswith(("{", "["))
    if suffix in ("csv", "tsv") or (template and not is_json):
        if not template:
            raise Refused(
                f"{name} is a table. Say how its columns make a prompt, as in --template 'Classify: {{{{ text }}}}'."
            )
        yield from read_table(text, name, template, warnings)
    elif _DOCUMENT.match(opening):
        yield from read_documents(text, name)
    else:
        yield from read_lines(text)
