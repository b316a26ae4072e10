"""Write shards and parts in the store, and read them.

Both are lines of `row number <tab> line in the input <tab> JSON`. A shard's JSON is the row as it came,
and a part's says how the row ended. jobs/places.py says how the line tells the row's file too.
"""

import hashlib
import re
import secrets
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple, TypedDict

from ...storage.errors import Damaged, Missing
from ...storage.objects import ObjectStore
from ..places import Places, StoredPlaces
from ..protocol.endings import Ending, Failed, Skipped, write_ending

MAX_CAUSES = 20  # remembered for each part


class Entry(NamedTuple):
    """Hold one line of a shard or a part."""

    row: int
    line: int
    json: bytes


class StoredObject(TypedDict):
    """Say where some entries were written, as the database records it."""

    key: str
    sha256: str


class PartRecord(StoredObject):
    """Hold a part's row in the parts table, but for the shard that it belongs to."""

    row_numbers: list[int]
    causes: dict[str, tuple[int, str]] | None  # for each cause of failure: its rows, and one whole message
    succeeded: int
    failed: int
    truncated: int
    reused: int
    repeated: int
    skipped: int
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int


def prefix_of(job_id: str) -> str:
    return f"jobs/{job_id}/"


def places_of(store: ObjectStore, job_id: str) -> Places:
    """Return what names the file and the line of each of a job's rows. It reads nothing until it is asked."""
    return StoredPlaces(store, prefix_of(job_id))


def cause_of(message: str) -> str:
    """Return what the messages of rows that failed for the same reason have in common."""
    return re.sub(r"'[^']*'(?= repeats)|(?<=' repeats ).*(?=:\d+\.$)|\d[\d,]*", "…", message)[:300]


def write_entries(store: ObjectStore, key: str, entries: Iterable[Entry]) -> StoredObject:
    data = b"".join(b"%d\t%d\t%b\n" % entry for entry in entries)
    store.put(key, data)
    return StoredObject(key=key, sha256=hashlib.sha256(data).hexdigest())


def read_checked(store: ObjectStore, key: str, sha256: str) -> bytes:
    """Read an object, or raise Damaged unless it is the one that was recorded."""
    try:
        data = store.get(key)
    except Missing:
        raise Damaged(f"{key} is missing from the store") from None
    if hashlib.sha256(data).hexdigest() != sha256:
        raise Damaged(f"{key} is damaged: its hash is not the one recorded")
    return data


def read_entries(store: ObjectStore, key: str, sha256: str) -> list[Entry]:
    fields = (line.split(b"\t", 2) for line in read_checked(store, key, sha256).splitlines())
    return [Entry(int(row), int(line), text) for row, line, text in fields]


class Part:
    """Collect finished rows on their way to the store. They all succeeded, or they all failed.

    Its key is fixed from the start, so writing and committing it can be tried again.
    """

    def __init__(self, job_id: str) -> None:
        self._job_id = job_id
        self.key = f"{prefix_of(job_id)}parts/{secrets.token_hex(10)}"
        self.entries: list[Entry] = []
        self.size = 0
        self.answers: dict[bytes, bytes] = {}  # to remember for --reuse
        self._counts = Counter[str]()
        self._causes: dict[str, tuple[int, int, str]] = {}  # its rows, and the first's line and message

    def add(self, row: Entry, dialect: str, ending: Ending, **counts: int) -> int:
        """Add how a row of a shard ended, and return the bytes that this takes. `counts` go to the part's counters."""
        stored = write_ending(dialect, ending)
        self.entries.append(Entry(row.row, row.line, stored))
        self.size += len(stored)
        if isinstance(ending, Failed):
            self._note_cause(row.line, ending.error["message"])
            self.count(failed=1, **counts)
        else:
            self.count(succeeded=1, skipped=isinstance(ending, Skipped), **counts)
        return len(stored)

    def count(self, **counts: int) -> None:
        for name, count in counts.items():
            self._counts[name] += count

    def _note_cause(self, line: int, message: str) -> None:
        cause = cause_of(message)
        if cause in self._causes or len(self._causes) < MAX_CAUSES:
            rows, first_line, first_message = self._causes.get(cause, (0, line, message))
            self._causes[cause] = (rows + 1, first_line, first_message)

    def write(self, store: ObjectStore) -> PartRecord:
        places = places_of(store, self._job_id)
        causes = {
            cause: (rows, f"{places.of(line)}: {message}")
            for cause, (rows, line, message) in self._causes.items()
        }
        return PartRecord(
            **write_entries(store, self.key, self.entries),
            row_numbers=[entry.row for entry in self.entries],
            causes=causes or None,
            succeeded=self._counts["succeeded"],
            failed=self._counts["failed"],
            truncated=self._counts["truncated"],
            reused=self._counts["reused"],
            repeated=self._counts["repeated"],
            skipped=self._counts["skipped"],
            prompt_tokens=self._counts["prompt_tokens"],
            cached_tokens=self._counts["cached_tokens"],
            completion_tokens=self._counts["completion_tokens"],
        )
