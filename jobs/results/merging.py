"""Merging a job's parts into input order, one window at a time."""

import tempfile
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from sqlalchemy import func, select

from ...engine.requests import RowError
from ...storage.errors import Damaged, Unavailable
from ...storage.objects import ObjectStore
from ...storage.tables import ENDED, parts, shards
from ..backend import Backend
from ..protocol import replies
from ..protocol.json_codec import DECODER, encode
from ..protocol.rows import is_openai
from ..queue.lifecycle import find_job
from ..queue.shards import Entry, read_entries, row_id


class Outcome(NamedTuple):
    json: bytes  # the row's line in the results
    failed: bool
    given: bytes | None  # the row as it came, if that was asked for


def outcomes(backend: Backend, job_id: str, with_input: bool = False) -> Iterator[Outcome]:
    """Every row of a job that has ended, or else the rows that are saved so far."""
    with backend.database.read() as connection:
        job = find_job(connection, job_id)
        last = connection.scalar(select(func.max(shards.c.window)).where(shards.c.job_id == job_id)) or 0
    try:
        for window in range(last + 1):
            yield from _merge(backend, job, window, with_input)
    except Damaged as error:
        remedy = (
            f"Run `batchline retry {job_id}` to compute its rows again."
            if "/parts/" in str(error)
            else "Submit the job again."
        )
        raise Damaged(f"{error}. {remedy}") from None
    except OSError as error:
        raise Unavailable(f"cannot merge results in {tempfile.gettempdir()}: {error.strerror}") from error


def _merge(backend: Backend, job: Any, window: int, with_input: bool) -> Iterator[Outcome]:
    here = (shards.c.job_id == job.id) & (shards.c.window == window)
    with backend.database.read() as connection:
        own_shards = connection.execute(select(shards).where(here)).all()
        own_parts = connection.execute(
            select(parts.c.key, parts.c.sha256, parts.c.failed).join(shards).where(here)
        ).all()
        if job.ended_at and find_job(connection, job.id).ended_at != job.ended_at:
            raise Unavailable(f"{job.id} was retried while its results were being read. Ask for them again.")
    ended = job.status in ENDED
    # A window's input is bounded but its output is not, so the lines wait on disk.
    with tempfile.SpooledTemporaryFile(32 << 20) as spool:
        places: dict[int, tuple[int, int, bool]] = {}
        given: dict[int, bytes] = {}
        for part, entries in _fetch(backend.store, own_parts):
            at = spool.tell()
            for entry in entries:
                places[entry.row] = (at, len(entry.json), bool(part.failed))
                at += len(entry.json)
            spool.write(b"".join(entry.json for entry in entries))
        needed = [
            shard
            for shard in own_shards
            if with_input or (shard.saved < shard.rows and (ended or shard.error))
        ]
        for shard, entries in _fetch(backend.store, needed):
            for entry in entries:
                if with_input:
                    given[entry.row] = entry.json
                if entry.row not in places and (ended or shard.error):
                    line = _never_ran(job, entry, shard.error)
                    places[entry.row] = (spool.tell(), spool.write(line), True)
        for row in sorted(places):
            at, size, failed = places[row]
            spool.seek(at)
            yield Outcome(spool.read(size), failed, given.get(row))


def _fetch(store: ObjectStore, stored: Sequence[Any]) -> Iterator[tuple[Any, list[Entry]]]:
    """Read a few objects ahead, to hide the store's latency."""
    with ThreadPoolExecutor(4) as pool:
        ahead = deque(pool.submit(read_entries, store, item.key, item.sha256) for item in stored[:4])
        for index, item in enumerate(stored):
            ahead.extend(
                pool.submit(read_entries, store, later.key, later.sha256)
                for later in stored[index + 4 : index + 5]
            )
            yield item, ahead.popleft().result()


def _never_ran(job: Any, entry: Entry, error: RowError | None) -> bytes:
    happened = "was cancelled" if job.status == "cancelled" else "failed"
    error = error or RowError(
        code=f"batch_{job.status}", message=f"the job {happened} before this row ran.", param=None
    )
    value = DECODER.decode(entry.json.decode())
    return encode(
        replies.failure(value, error, entry.line, row_id(job.id, entry.row), is_openai(value), ran=False)
    )
