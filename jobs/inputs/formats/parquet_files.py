"""Reading Parquet. Values pass through JSON, so a row is what it would be in a JSONL file."""

import json
from collections.abc import Iterator

from ....engine.requests import Refusal
from ....storage.errors import Refused
from ...protocol.json_codec import decode
from ..records import InputFile, Record


def recognises(file: InputFile) -> bool:
    return file.first_bytes.startswith(b"PAR1")


def read(file: InputFile) -> Iterator[Record]:
    import pyarrow  # slow to import, and most files are not Parquet
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(file.binary, buffer_size=1 << 20, pre_buffer=False)
        rows = (row for batch in table.iter_batches(1024) for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            try:
                yield Record(number, decode(json.dumps(row, default=_as_text)))
            except Refusal as refusal:
                yield Record(number, None, refusal)
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise Refused(f"{file.name} is not a readable Parquet file: {error}") from None


def _as_text(value: object) -> str:
    """For the types that JSON lacks, such as dates and decimals."""
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
