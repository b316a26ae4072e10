"""Cutting rows into shards.

Rows are taken a window at a time, which bounds the memory of both submitting and merging results. Within
a window they are sorted by prompt, so that rows which share a prefix meet in one shard, in whatever order
they came.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ...engine.requests import Refusal, Request, RowError
from ...storage.errors import Refused
from ..protocol import replies
from ..protocol.json_codec import DECODER, encode
from ..protocol.rows import Row, body_of, is_openai
from ..queue.shards import Entry, Part, row_id
from .records import Record

WINDOW_ROWS = 65_536
WINDOW_BYTES = 24 << 20
SHARD_BYTES = 1 << 20
MAX_MODELS = 1000
URGENT_ROWS = 64  # in a shard at least, since each shard may make another group yield

_Keyed = tuple[
    str, int, int, bytes
]  # a prompt and an entry, as a plain tuple that the garbage collector skips


@dataclass(frozen=True)
class Window:
    number: int
    shards: list[tuple[str | None, list[Entry]]]  # each with its model; None for the rows that cannot run
    refused: Part  # the results of those rows


def cut_windows(
    job_id: str, screened: Iterable[tuple[Record, Row | Refusal]], resolve: Callable[[str], str], urgent: bool
) -> Iterator[Window]:
    models: dict[str, str] = {}
    by_model: dict[str, list[_Keyed]] = defaultdict(list)
    bad: list[tuple[Entry, RowError]] = []
    windows, rows, size, openai = 0, 0, 0, None

    def cut() -> Window:
        shards: list[tuple[str | None, list[Entry]]] = [
            (model, shard) for model, keyed in by_model.items() for shard in _shards(keyed, urgent)
        ]
        if bad:
            shards.append((None, [entry for entry, _ in bad]))
        refused = _refuse(job_id, bad, bool(openai))
        by_model.clear()
        bad.clear()
        return Window(windows, shards, refused)

    for number, (record, row) in enumerate(screened):
        text = record.json or encode(record.value)
        if isinstance(row, Refusal):
            bad.append((Entry(number, record.line, text), row.error))
        else:
            if row.model not in models:
                models[row.model] = resolve(row.model)
            by_model[models[row.model]].append((_prompt_order(row.request), number, record.line, text))
            openai = is_openai(record.value) if openai is None else openai
        rows, size = rows + 1, size + len(text)
        if len(models) > MAX_MODELS:
            raise Refused(
                f"the file names more than {MAX_MODELS:,} models. If that field is your own, pass --model."
            )
        if rows == WINDOW_ROWS or size >= WINDOW_BYTES:
            yield cut()
            windows, rows, size = windows + 1, 0, 0
    if rows:
        yield cut()


def _prompt_order(request: Request) -> str:
    if request.messages:
        return "\n".join(message["content"] for message in request.messages)
    return str(request.prompts[0])


def _shards(keyed: list[_Keyed], urgent: bool) -> Iterator[list[Entry]]:
    """Size and number grow together, so that several workers can share a small job and a large one stays cheap."""
    keyed.sort()
    most = max(math.ceil(len(keyed) / math.ceil(math.sqrt(len(keyed)) / 2)), URGENT_ROWS * urgent)
    shard: list[Entry] = []
    size = 0
    for _, row, line, text in keyed:
        shard.append(Entry(row, line, text))
        size += len(text)
        if len(shard) == most or size >= SHARD_BYTES:
            yield shard
            shard, size = [], 0
    if shard:
        yield shard


def _refuse(job_id: str, bad: list[tuple[Entry, RowError]], openai_file: bool) -> Part:
    part = Part(job_id)
    for entry, error in bad:
        value: Any = DECODER.decode(entry.json.decode())
        # A row in no dialect at all is answered in the file's.
        plain = (
            isinstance(value, dict)
            and not is_openai(value)
            and {"prompt", "messages"} & body_of(value).keys()
        )
        openai = is_openai(value) or (openai_file and not plain)
        reply = replies.failure(
            value, error, entry.line, row_id(job_id, entry.row), openai, ran=is_openai(value)
        )
        part.add_failed(entry._replace(json=encode(reply)), error["message"])
    return part
