"""Find a few of a job's parts, and read each row's result together with its input."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial

from sqlalchemy import ColumnElement, Connection, func, select

from ...storage.objects import ObjectStore
from ...storage.tables import parts, shards
from ..places import Places
from ..queue.phases import result_phase
from ..queue.shards import Entry, places_of, read_entries
from .outcomes import Outcome, ending_in


@dataclass(frozen=True)
class SavedPart:
    """Say where a part and its shard are stored. A job's parts are numbered in the order in which they were saved."""

    id: int
    job_id: str
    phase: int
    rows: int
    holds_lines: bool
    key: str
    sha256: str
    shard_key: str
    shard_sha256: str


def of_job(job_id: str) -> ColumnElement[bool]:
    """Match the parts of a job's results, which must be joined to their shards."""
    return (shards.c.job_id == job_id) & (shards.c.phase == result_phase(job_id))


def count_parts(connection: Connection, which: ColumnElement[bool]) -> int:
    return connection.execute(select(func.count()).select_from(parts).join(shards).where(which)).scalar_one()


def find_parts(
    connection: Connection, which: ColumnElement[bool], limit: int, newest_first: bool = False
) -> list[SavedPart]:
    order = parts.c.id.desc() if newest_first else parts.c.id
    # The ids alone are sorted first, which an index can do without reading every part's row.
    ids = connection.scalars(select(parts.c.id).join(shards).where(which).order_by(order).limit(limit)).all()
    described = select(
        parts.c.id,
        (parts.c.succeeded + parts.c.failed).label("rows"),
        shards.c.job_id,
        shards.c.phase,
        parts.c.holds_lines,
        parts.c.key,
        parts.c.sha256,
        shards.c.key.label("shard_key"),
        shards.c.sha256.label("shard_sha256"),
    )
    found = connection.execute(described.join(shards).where(parts.c.id.in_(ids)).order_by(order))
    return [SavedPart(**row._asdict()) for row in found]


def read_parts(
    store: ObjectStore, some: Iterable[SavedPart]
) -> Iterator[tuple[SavedPart, Iterator[Outcome]]]:
    """Yield each part with its rows in input order. They come shard by shard, so that each shard is read once."""
    shard_key = None
    places_in = cache(partial(places_of, store))
    given: dict[int, Entry] = {}
    for part in sorted(some, key=lambda part: part.shard_key):
        if part.shard_key != shard_key:
            shard_key = part.shard_key
            given = {entry.row: entry for entry in read_entries(store, shard_key, part.shard_sha256)}
        yield part, _outcomes(part, read_entries(store, part.key, part.sha256), given, places_in(part.job_id))


def _outcomes(
    part: SavedPart, entries: list[Entry], given: dict[int, Entry], places: Places
) -> Iterator[Outcome]:
    """Parse each ending only as it is asked for, so that a long count can give way between rows."""
    for entry in sorted(entries):
        yield Outcome(part.job_id, given[entry.row], *ending_in(entry.json, part.holds_lines), places=places)
