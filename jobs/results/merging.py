"""Merge the parts of one phase of a job into input order, one window at a time."""

import tempfile
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import NamedTuple

from sqlalchemy import ColumnElement, select

from ...engine.requests import RowError
from ...storage.database import DatabaseRow
from ...storage.errors import Damaged, Unavailable
from ...storage.objects import ObjectStore
from ...storage.tables import ENDED, parts, shards
from ..backend import Backend
from ..places import Places
from ..protocol.endings import Failed
from ..protocol.json_codec import DECODER
from ..protocol.rows import dialect_of
from ..queue.lifecycle import find_job
from ..queue.phases import result_phase
from ..queue.shards import Entry, places_of, read_entries
from .outcomes import Outcome, ending_in

READ_AHEAD = 4  # objects, to hide the store's latency


class _Place(NamedTuple):
    """Say where one row's ending waits in the spool, and the part that it came from."""

    offset: int
    size: int
    part: DatabaseRow


def outcomes(
    backend: Backend,
    job_id: str,
    failed: bool | None = None,
    phase: int | None = None,
    among: range | None = None,
) -> Generator[Outcome, None, None]:
    """Yield every row of a job that has ended, or else the rows that are saved so far.

    With `failed`, they are only those that have failed, or only the others. `phase` is by default that of the results.
    With `among`, they are only the rows of those windows.
    """
    for window in windows(backend, job_id, failed, phase, among):
        yield from window


def windows(
    backend: Backend,
    job_id: str,
    failed: bool | None = None,
    phase: int | None = None,
    among: range | None = None,
) -> Iterator[Iterator[Outcome]]:
    """Yield the same outcomes, a window at a time."""
    with backend.database.read() as connection:
        job = find_job(connection, job_id)
        number = connection.scalar(select(result_phase(job_id))) if phase is None else phase
        own = (shards.c.job_id == job_id) & (shards.c.phase == number)
        if among:
            own &= shards.c.window.between(among[0], among[-1])
        found = connection.scalars(
            select(shards.c.window).where(own).distinct().order_by(shards.c.window)
        ).all()
    for window in found:
        yield _explained(job_id, _merge(backend, job, own & (shards.c.window == window), failed))


def _explained(job_id: str, rows: Iterator[Outcome]) -> Iterator[Outcome]:
    try:
        yield from rows
    except Damaged as error:
        remedy = "Submit the job again."
        if "/parts/" in str(error):
            remedy = f"Run `batchline retry {job_id}` to compute its rows again."
        raise Damaged(f"{error}. {remedy}") from None
    except OSError as error:
        raise Unavailable(f"cannot merge results in {tempfile.gettempdir()}: {error.strerror}") from error


def _merge(
    backend: Backend, job: DatabaseRow, in_window: ColumnElement[bool], failed: bool | None
) -> Iterator[Outcome]:
    columns = (parts.c.shard_id, parts.c.key, parts.c.sha256, parts.c.failed, parts.c.holds_lines)
    with backend.database.read() as connection:
        own_shards = connection.execute(select(shards).where(in_window)).all()
        own_parts = connection.execute(select(*columns).join(shards).where(in_window)).all()
        if job.ended_at and find_job(connection, job.id).ended_at != job.ended_at:
            raise Unavailable(f"{job.id} was retried while its results were being read. Ask for them again.")
    # Which rows of these shards never ran can be told only from all of their parts.
    cut_short = {shard.id for shard in own_shards if failed is not False and _is_cut_short(job, shard)}
    own_parts = [
        part for part in own_parts if failed in (None, bool(part.failed)) or part.shard_id in cut_short
    ]
    needed = cut_short | {part.shard_id for part in own_parts}

    input_places = places_of(backend.store, job.id)

    # A window's input is bounded but its output is not, so the endings wait on disk.
    with tempfile.SpooledTemporaryFile(32 << 20) as spool:
        places: dict[int, _Place] = {}  # by row
        for part, entries in _fetch(backend.store, own_parts):
            offset = spool.tell()
            for entry in entries:
                places[entry.row] = _Place(offset, len(entry.json), part)
                offset += len(entry.json)
            spool.write(b"".join(entry.json for entry in entries))
        fetched = _fetch(backend.store, [shard for shard in own_shards if shard.id in needed])
        given = {entry.row: (entry, shard) for shard, entries in fetched for entry in entries}
        for row in sorted(given):
            entry, shard = given[row]
            if (place := places.get(row)) and failed in (None, bool(place.part.failed)):
                spool.seek(place.offset)
                yield Outcome(
                    job.id,
                    entry,
                    *ending_in(spool.read(place.size), place.part.holds_lines),
                    shard.job_model_id is not None,
                    input_places,
                )
            elif not place and shard.id in cut_short:
                yield _never_ran(job, entry, shard.error, input_places)


def _is_cut_short(job: DatabaseRow, shard: DatabaseRow) -> bool:
    """Say whether a shard has rows that are in no part, and will not run."""
    return shard.saved < shard.rows and (job.status in ENDED or bool(shard.error))


def _fetch(store: ObjectStore, stored: Sequence[DatabaseRow]) -> Iterator[tuple[DatabaseRow, list[Entry]]]:
    """Yield each shard or part with its entries, in order."""
    if len(stored) == 1:  # as for a direct request, which should not wait for threads to start
        yield stored[0], read_entries(store, stored[0].key, stored[0].sha256)
        return
    with ThreadPoolExecutor(READ_AHEAD) as pool:
        reads = (pool.submit(read_entries, store, item.key, item.sha256) for item in stored)
        started = deque(islice(reads, READ_AHEAD))
        for item in stored:
            started.extend(islice(reads, 1))
            yield item, started.popleft().result()


def _never_ran(job: DatabaseRow, entry: Entry, error: RowError | None, places: Places) -> Outcome:
    if not error:
        happened = "was cancelled" if job.status == "cancelled" else "failed"
        error = RowError(
            code=f"batch_{job.status}", message=f"the job {happened} before this row ran.", param=None
        )
    dialect = dialect_of(DECODER.decode(entry.json.decode()))
    return Outcome(job.id, entry, dialect.NAME, Failed(error, ran=False), places=places)
