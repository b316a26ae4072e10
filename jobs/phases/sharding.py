"""Cut rows into shards.

Rows are taken a window at a time, which bounds the memory of both submitting and merging results. Within
a window they are sorted by prompt, so that rows which share a prefix meet in one shard, in whatever order
they came.
"""

import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from ...engine.requests import IMAGE_MARK, Input, Refusal, RowError
from ...storage.errors import Refused
from ..protocol.dialects import native
from ..protocol.endings import Answered, Failed, Skipped
from ..protocol.json_codec import DECODER, encode
from ..protocol.options import JobOptions
from ..protocol.rows import Dialect, Row, dialect_of, parse_row
from ..queue.shards import Entry, Part
from ..results.outcomes import Outcome
from ..sources.records import SKIPPED, Record
from .validation import Checked

WINDOW_ROWS = 65_536
WINDOW_BYTES = 24 << 20
SHARD_BYTES = 1 << 20
MAX_MODELS = 1000
URGENT_ROWS = 64  # in a shard at least, since each shard may make another group yield

# A prompt, and then the fields of its Entry. Unlike a named tuple, the garbage collector skips a plain one.
_Sortable = tuple[str, int, int, bytes]


@dataclass(frozen=True)
class Shard:
    """Hold rows that are stored together. Either they are to run on `model`, or `part` says how they all ended."""

    entries: list[Entry]
    model: str | None = None
    part: Part | None = None


def cut_windows(
    job_id: str, checked: Iterable[Checked], resolve: Callable[[str], str], urgent: bool, first_row: int = 0
) -> Iterator[list[Shard]]:
    """Yield the shards of each window in turn. `resolve` turns the name in a row into the model that workers load."""
    window = _Window(job_id, resolve, URGENT_ROWS if urgent else 1)
    for number, (record, row) in enumerate(checked, first_row):
        window.add(number, record, row)
        if window.rows == WINDOW_ROWS or window.size >= WINDOW_BYTES:
            yield window.cut()
    if window.rows:
        yield window.cut()


class _Window:
    """Hold the rows of a job that have been read and are in no shard yet. Cutting it leaves it empty, for the next."""

    def __init__(self, job_id: str, resolve: Callable[[str], str], least_shard_rows: int) -> None:
        self.rows = 0
        self.size = 0  # in bytes
        self._job_id = job_id
        self._resolve = resolve
        self._least_shard_rows = least_shard_rows
        self._runnable: dict[str, list[_Sortable]] = defaultdict(list)  # by model
        self._refused: list[tuple[Entry, RowError]] = []
        self._skipped: list[tuple[Entry, str]] = []
        # These two are of the whole file.
        self._models: dict[str, str] = {}  # by the name that rows give
        self._file_dialect: Dialect | None = None  # its first valid row's

    def add(self, number: int, record: Record, row: Row | Refusal) -> None:
        text = record.json or encode(record.value)
        self.rows += 1
        self.size += len(text)
        if isinstance(row, Refusal):
            entry = Entry(number, record.line, text)
            if row.error["code"] == SKIPPED:
                self._skipped.append((entry, str(row)))
            else:
                self._refused.append((entry, row.error))
            return
        if row.model not in self._models:
            self._add_model(row.model)
        self._runnable[self._models[row.model]].append(
            (_sort_key(row.request.input), number, record.line, text)
        )
        self._file_dialect = self._file_dialect or row.dialect

    def cut(self) -> list[Shard]:
        shards = [
            Shard(entries, model)
            for model, rows in self._runnable.items()
            for entries in _split(rows, self._least_shard_rows)
        ]
        if self._refused:
            shards.append(Shard([entry for entry, _ in self._refused], part=self._answer_refused()))
        if self._skipped:
            shards.append(Shard([entry for entry, _ in self._skipped], part=self._answer_skipped()))
        self._skipped.clear()
        self._runnable.clear()
        self._refused.clear()
        self.rows = 0
        self.size = 0
        return shards

    def _add_model(self, name: str) -> None:
        if len(self._models) == MAX_MODELS:
            advice = "If that field is your own, pass --model."
            raise Refused(f"the file names more than {MAX_MODELS:,} models. {advice}")
        self._models[name] = self._resolve(name)

    def _answer_refused(self) -> Part:
        part = Part(self._job_id)
        for entry, error in self._refused:
            value = DECODER.decode(entry.json.decode())
            # A row in no dialect at all is answered in the file's.
            own = dialect_of(value)
            dialect = self._file_dialect or own if own is native and not native.has_input(value) else own
            part.add(entry, dialect.NAME, Failed(error, ran=own is not native))
        return part

    def _answer_skipped(self) -> Part:
        part = Part(self._job_id)
        for entry, why in self._skipped:
            part.add(entry, native.NAME, Skipped(why))
        return part


def shards_to_run(entries: Iterable[Entry], options: JobOptions) -> list[Shard]:
    """Cut rows that an earlier phase has accepted into shards for the model that these options name."""
    rows = [
        (_sort_key(parse_row(DECODER.decode(text.decode()), options).request.input), row, line, text)
        for row, line, text in entries
    ]
    return [Shard(some, options.model) for some in _split(rows, 1)] if rows else []


def shards_of_ended(rows: Iterable[Outcome], model: str | None) -> list[Shard]:
    """Carry rows into a later phase with the endings that they have. Those that a retry can run go to `model`."""
    shards: dict[tuple[bool, bool], Shard] = {}  # by whether their rows are runnable, and have failed
    for row in rows:
        if (kind := (row.is_runnable, row.failed)) not in shards:
            shards[kind] = Shard([], model if row.is_runnable else None, Part(row.job_id))
        shard = shards[kind]
        assert shard.part
        shard.entries.append(row.given)
        was_cut = isinstance(row.ending, Answered) and "was_cut" in row.ending.result
        shard.part.add(row.given, row.dialect, row.ending, truncated=was_cut)
    return list(shards.values())


def _sort_key(input: Input) -> str:
    if input.messages:
        text = "\n".join(message["content"] for message in input.messages)
        # Rows that have their first image in common meet too.
        return (
            text.replace(IMAGE_MARK, str(zlib.crc32(input.images[0].encode())), 1) if input.images else text
        )
    return str(input.prompts[0])


def _split(rows: list[_Sortable], least_rows: int) -> Iterator[list[Entry]]:
    """Cut shards whose size and number grow together, so that workers share a small job and a large one is cheap."""
    rows.sort()
    shard_count = math.ceil(math.sqrt(len(rows)) / 2)
    most_rows = max(math.ceil(len(rows) / shard_count), least_rows)
    entries: list[Entry] = []
    size = 0
    last_prompt = None
    for prompt, number, line, text in rows:
        # Equal prompts stay together a little longer, so that two workers do not each compute them.
        if len(entries) >= most_rows * (2 if prompt == last_prompt else 1) or size >= SHARD_BYTES:
            yield entries
            entries = []
            size = 0
        entries.append(Entry(number, line, text))
        size += len(text)
        last_prompt = prompt
    if entries:
        yield entries
