"""Results as CSV, TSV or Parquet: the user's own columns, and beside them the output. Every cell is text."""

import csv
import io
import json
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import IO, Any

from ...protocol.json_codec import encode
from ...protocol.options import JobOptions
from ...protocol.responses import text_of
from ...protocol.rows import dialect_of
from ...protocol.shapes import ChatChoice, ClassifiedText, Embedding, ResponseOrError, ScoredPair, TextChoice
from ..merging import Outcome

PARQUET_BATCH_ROWS = 8192
_EXTRA_COLUMNS = ("logprobs", "prompt_logprobs", "reasoning_content", "tool_calls")
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r]")
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|\.\d+)([eE][+-]?\d+)?")


@dataclass(frozen=True)
class _Table:
    """Every row has one cell for each name in the header. The rows can be read once."""

    header: list[str]
    rows: Iterator[list[str | None]]


def write_csv(rows: Iterable[Outcome], options: JobOptions, file: IO[bytes], separator: str = ",") -> None:
    with _tabulate(rows, options) as table:
        text = io.TextIOWrapper(file, "utf-8", newline="")
        try:
            # Every cell is quoted, or a spreadsheet that splits on semicolons would find new cells inside ours.
            writer = csv.writer(text, delimiter=separator, quoting=csv.QUOTE_ALL)
            writer.writerow(map(_escape_formula, table.header))
            writer.writerows(map(_escape_formula, cells) for cells in table.rows)
        finally:
            text.detach()  # the file is the caller's to close


def write_parquet(rows: Iterable[Outcome], options: JobOptions, file: IO[bytes]) -> None:
    import pyarrow  # slow to import, and most outputs are not Parquet
    import pyarrow.parquet

    with _tabulate(rows, options) as table:
        schema = pyarrow.schema([(name, pyarrow.string()) for name in table.header])
        with pyarrow.parquet.ParquetWriter(file, schema) as writer:
            while batch := list(islice(table.rows, PARQUET_BATCH_ROWS)):
                writer.write_batch(pyarrow.record_batch(list(zip(*batch, strict=True)), schema=schema))


@contextmanager
def _tabulate(rows: Iterable[Outcome], options: JobOptions) -> Iterator[_Table]:
    """Rows need not have the same fields, so they wait on disk until all have been seen and the header is known."""
    # Only the keys of these two are used: they are the names, in the order in which they first came.
    own_names: dict[str, str | None] = {}
    added_names: dict[str, str | None] = dict.fromkeys(("output", "finish_reason"))
    with tempfile.TemporaryFile() as spool:
        for row in rows:
            own = _cells(_own_columns(row.input_row(), options))
            added = _cells(_added_columns(row.response()))
            own_names |= own
            added_names |= added
            spool.write(encode([own, added]) + b"\n")
        added_names.pop("error", None)
        added_names["error"] = None  # always there, and always last

        prefix = ""
        while any(prefix + name in own_names for name in added_names):
            prefix += "batchline_"
        header = [*(_cell(name) or "" for name in own_names), *(prefix + name for name in added_names)]
        spool.seek(0)
        spooled = map(json.loads, spool)
        yield _Table(
            header, ([*map(own.get, own_names), *map(added.get, added_names)] for own, added in spooled)
        )


def _own_columns(value: Any, options: JobOptions) -> dict[str, Any]:
    if options.template:
        return value["columns"] if isinstance(value["columns"], dict) else {}
    return dialect_of(value).own_columns(value)


def _added_columns(response: ResponseOrError) -> dict[str, object]:
    if "error" in response:
        return {"error": response["error"]["message"]}
    if "results" in response:
        return {"output": response["results"]}
    if "choices" in response:
        outputs = list(map(_choice_columns, response["choices"]))
        if "prompt_logprobs" in response:
            outputs[0]["prompt_logprobs"] = response["prompt_logprobs"]
    else:
        outputs = list(map(_pooled_columns, response["data"]))
    return {
        f"{name}_{number}" if number > 1 else name: value
        for number, output in enumerate(outputs, 1)
        for name, value in output.items()
    }


def _choice_columns(choice: TextChoice | ChatChoice) -> dict[str, object]:
    fields: dict[str, object] = {**choice, **choice["message"]} if "message" in choice else {**choice}
    extras = {name: fields[name] for name in _EXTRA_COLUMNS if fields.get(name)}
    return {"output": text_of(choice), "finish_reason": choice["finish_reason"]} | extras


def _pooled_columns(item: Embedding | ClassifiedText | ScoredPair) -> dict[str, object]:
    if "embedding" in item:
        return {"output": item["embedding"], "finish_reason": None}
    if "score" in item:
        return {"output": item["score"]}
    if item["num_classes"] == 1:  # its one label says nothing
        return {"output": item["probs"][0]}
    return {"output": item["label"], "score": max(item["probs"]), "probs": item["probs"]}


def _cells(columns: dict[str, object]) -> dict[str, str | None]:
    return {name: _cell(value) for name, value in columns.items()}


def _cell(value: object) -> str | None:
    if value is None:
        return None
    text = json.dumps(value, ensure_ascii=False) if isinstance(value, bool | list | dict) else str(value)
    return text.encode(errors="backslashreplace").decode()


def _escape_formula(text: str | None) -> str | None:
    """A leading apostrophe makes a spreadsheet take the cell as text."""
    if text and _FORMULA.match(text) and not _NUMBER.fullmatch(text.strip(" ")):
        return f"'{text}"
    return text
