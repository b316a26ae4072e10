"""Recognise Parquet and Arrow, and make records of their batches. A row is what it would be in a JSONL file."""

import json
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, Literal

from ....storage.errors import Refused
from ..input_file import column_names
from ..records import Record

if TYPE_CHECKING:
    from ..templates import WantedColumns

PARQUET_START = b"PAR1\x15"
ARROW_FILE_START = b"ARROW1\0\0"
ARROW_STREAM_START = b"\xff\xff\xff\xff"

TableKind = Literal["Parquet", "Arrow"]


def kind_by_start(first_bytes: bytes, suffix: str) -> TableKind | None:
    """Tell a file's format. A CSV may begin with Parquet's four letters, but never with a page's header after them."""
    if first_bytes.startswith((ARROW_FILE_START, ARROW_STREAM_START)):
        return "Arrow"
    return (
        "Parquet" if first_bytes.startswith(PARQUET_START if suffix in ("csv", "tsv") else b"PAR1") else None
    )


def records_of(
    schema: Any, batches: Iterable[Any], name: str, wanted: "WantedColumns | None"
) -> Iterator[Record]:
    """Yield the rows of one file's batches, numbered from 1."""
    import pyarrow  # slow to import, and most files are text

    from .arrow_values import values_of

    names = column_names(schema.names, name, wanted)
    number = 0
    try:
        for batch in batches:
            for cells in zip(*map(values_of, batch.columns), strict=True):
                number += 1
                yield Record(number, dict(zip(names, cells, strict=True)))
    except (pyarrow.ArrowException, ValueError) as error:
        raise Refused(f"{name} has a column that cannot be read: {error}") from None


def class_names(schema: Any, column: str) -> list[str] | None:
    """Return the names that Hugging Face's metadata gives a column's numbers, or None if it is no ClassLabel."""
    from ..templates import find_column

    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return list(map(str, features[find_column(column, features)]["names"]))
    except (ValueError, LookupError, TypeError):
        return None
