"""How shards and result parts are written in the store.

Both are lines of `row number <tab> line in the input <tab> JSON`. A shard's JSON is the row as it came,
and a part's is the row's line in the results.
"""

import hashlib
import re
import secrets
from collections.abc import Iterable
from typing import Any, NamedTuple

from ...storage.errors import Damaged, Missing
from ...storage.objects import ObjectStore
from ...storage.tables import COUNTERS

MAX_CAUSES = 20  # remembered for each part


class Entry(NamedTuple):
    row: int
    line: int
    json: bytes


def prefix_of(job_id: str) -> str:
    return f"jobs/{job_id}/"


def row_id(job_id: str, row: int) -> str:
    return f"{job_id.removeprefix('job_')}_{row}"


def cause_of(message: str) -> str:
    """What the messages of rows that failed for the same reason have in common."""
    return re.sub(r"'[^']*'(?= repeats)|\d[\d,]*", "…", message)[:300]


def write_entries(store: ObjectStore, key: str, entries: Iterable[Entry]) -> dict[str, Any]:
    data = b"".join(b"%d\t%d\t%b\n" % entry for entry in entries)
    store.put(key, data)
    return {"key": key, "sha256": hashlib.sha256(data).hexdigest()}


def read_entries(store: ObjectStore, key: str, sha256: str) -> list[Entry]:
    try:
        data = store.get(key)
    except Missing:
        raise Damaged(f"{key} is missing from the store") from None
    if hashlib.sha256(data).hexdigest() != sha256:
        raise Damaged(f"{key} is damaged: its hash is not the one recorded")
    fields = (line.split(b"\t", 2) for line in data.splitlines())
    return [Entry(int(row), int(line), text) for row, line, text in fields]


class Part:
    """Finished rows on their way to the store. They all succeeded, or they all failed."""

    def __init__(self, job_id: str) -> None:
        self.key = f"{prefix_of(job_id)}parts/{secrets.token_hex(10)}"
        self.entries: list[Entry] = []
        self.size = 0
        self.counts: dict[str, int] = dict.fromkeys(COUNTERS, 0)
        self.answers: dict[bytes, bytes] = {}  # to remember for --reuse
        self.causes: dict[str, list[Any]] = {}

    def add(self, entry: Entry, **counts: int) -> None:
        self.entries.append(entry)
        self.size += len(entry.json)
        for name, count in counts.items():
            self.counts[name] += count

    def add_failed(self, entry: Entry, message: str) -> None:
        self.add(entry, failed=1)
        cause = cause_of(message)
        if cause in self.causes or len(self.causes) < MAX_CAUSES:
            self.causes.setdefault(cause, [0, f"line {entry.line}: {message}"])[0] += 1

    def write(self, store: ObjectStore) -> dict[str, Any]:
        """Returns its row for the parts table."""
        rows = [entry.row for entry in self.entries]
        return (
            write_entries(store, self.key, self.entries)
            | self.counts
            | {"bytes": self.size + len(rows), "row_numbers": rows, "causes": self.causes or None}
        )
