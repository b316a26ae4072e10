"""Writing results in each format."""

import csv
import io
import json
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import islice
from typing import IO, Any

from ...storage.errors import Refused
from ...storage.locations import open_output
from ..backend import Backend
from ..protocol.json_codec import DECODER, encode
from ..protocol.options import JobOptions
from ..protocol.rows import body_of, is_openai
from ..queue.lifecycle import find_job
from .loom import loom_lines
from .merging import Outcome, outcomes

FORMATS = ("jsonl", "csv", "parquet", "loom")
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r]")
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|\.\d+)([eE][+-]?\d+)?")


def write_results(
    backend: Backend, job_id: str, output: str, errors: str | None = None, form: str | None = None
) -> None:
    """With no format given, an output called .csv or .parquet gets that format."""
    form = form or next(
        (known for known in ("csv", "parquet") if output.lower().endswith(f".{known}")), "jsonl"
    )
    if form not in FORMATS:
        raise Refused(f"there is no format {form!r}. Use one of {', '.join(FORMATS)}.")
    if errors == output:
        raise Refused("the results and the errors cannot go to the same place.")
    with backend.database.read() as connection:
        options = JobOptions(**find_job(connection, job_id).options)
    with ExitStack() as stack:
        file = stack.enter_context(open_output(output))
        rows = outcomes(backend, job_id, with_input=form != "jsonl")
        if errors:
            rows = _divert_failed(rows, stack.enter_context(open_output(errors)))
        if form == "jsonl":
            file.writelines(row.json + b"\n" for row in rows)
        elif form == "loom":
            file.writelines(
                encode(line) + b"\n" for row in rows for line in loom_lines(*_open_up(row), options)
            )
        else:
            names, table = _tabulate(
                rows, bool(options.template), stack.enter_context(tempfile.TemporaryFile())
            )
            (_write_csv if form == "csv" else _write_parquet)(names, table, file)


def _divert_failed(rows: Iterable[Outcome], file: IO[bytes]) -> Iterator[Outcome]:
    for row in rows:
        if row.failed:
            file.write(row.json + b"\n")
        else:
            yield row


def _open_up(row: Outcome) -> tuple[Any, dict[str, Any]]:
    """The row as it came, and its answer without the dialect's wrapping."""
    line = json.loads(row.json)
    answer = {"error": line["error"]} if line.get("error") else line.get("result") or line["response"]["body"]
    return DECODER.decode((row.given or b"null").decode()), answer


def _cell(value: Any) -> str | None:
    if value is None:
        return None
    text = json.dumps(value, ensure_ascii=False) if isinstance(value, bool | list | dict) else str(value)
    return text.encode(errors="backslashreplace").decode()


def _own_columns(given: Any, templated: bool) -> dict[str, Any]:
    if is_openai(given):
        return {"custom_id": given.get("custom_id")}
    columns = given["columns"] if templated else body_of(given)
    return columns if isinstance(columns, dict) else {}


def _answer_columns(answer: dict[str, Any]) -> dict[str, Any]:
    columns = {"error": answer["error"]["message"]} if "error" in answer else {}
    for index, choice in enumerate(answer.get("choices") or answer.get("data") or ()):
        suffix = f"_{index + 1}" if index else ""
        columns[f"output{suffix}"] = (
            choice["message"]["content"]
            if "message" in choice
            else choice.get("text", choice.get("embedding"))
        )
        columns[f"finish_reason{suffix}"] = choice.get("finish_reason")
    return columns


def _tabulate(
    rows: Iterable[Outcome], templated: bool, spool: IO[bytes]
) -> tuple[list[str], Iterator[list[str | None]]]:
    """Rows need not have the same fields, so the header is known only once all of them have been seen."""
    own: dict[str, Any] = {}
    ours: dict[str, Any] = dict.fromkeys(("output", "finish_reason"))
    for row in rows:
        given, answer = _open_up(row)
        sides = [
            {name: _cell(value) for name, value in side.items()}
            for side in (_own_columns(given, templated), _answer_columns(answer))
        ]
        own |= sides[0]
        ours |= sides[1]
        spool.write(encode(sides) + b"\n")
    added = [*(name for name in ours if name != "error"), "error"]
    prefix = ""
    while any(prefix + name in own for name in added):
        prefix += "batchline_"
    spool.seek(0)
    table = ([*map(left.get, own), *map(right.get, added)] for left, right in map(json.loads, spool))
    return [*(_cell(name) or "" for name in own), *(prefix + name for name in added)], table


def _defused(text: str | None) -> str | None:
    """A leading apostrophe makes a spreadsheet take the cell as text."""
    return f"'{text}" if text and _FORMULA.match(text) and not _NUMBER.fullmatch(text.strip(" ")) else text


def _write_csv(names: list[str], table: Iterator[list[str | None]], file: IO[bytes]) -> None:
    text = io.TextIOWrapper(file, "utf-8", newline="")
    try:
        # Every cell is quoted, or a spreadsheet that splits on semicolons would find new cells inside ours.
        writer = csv.writer(text, quoting=csv.QUOTE_ALL)
        writer.writerow(map(_defused, names))
        writer.writerows(map(_defused, cells) for cells in table)
    finally:
        text.detach()


def _write_parquet(names: list[str], table: Iterator[list[str | None]], file: IO[bytes]) -> None:
    import pyarrow
    import pyarrow.parquet

    schema = pyarrow.schema([(name, pyarrow.string()) for name in names])
    with pyarrow.parquet.ParquetWriter(file, schema) as writer:
        while batch := list(islice(table, 8192)):
            writer.write_batch(pyarrow.record_batch(list(zip(*batch, strict=True)), schema=schema))
