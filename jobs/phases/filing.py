"""Write shards to the store, and enter them and the rest of a phase's plan in the database."""

import secrets
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import Connection, insert, select, update

from ...storage.database import DatabaseRow
from ...storage.tables import job_models, parts, phases, pieces, shards
from ..backend import Backend
from ..queue.phases import add_counts
from ..queue.repeats import add_repeats
from ..queue.shards import PartRecord, prefix_of, write_entries
from .sharding import Shard


@dataclass(frozen=True)
class StoredShard:
    """Describe a shard that is in the store, and not yet in the database."""

    window: int
    key: str
    sha256: str
    rows: int
    model: str | None  # with neither this nor a part, its rows are only kept for later phases
    part: PartRecord | None  # if its rows have their results already


@dataclass(frozen=True)
class StoredPiece:
    """Describe a piece of a table that is in the store, and not yet in the database."""

    number: int
    key: str
    sha256: str
    rows: int
    schema: bytes  # of the table, with this piece and all before it


@dataclass(frozen=True)
class PhasePlan:
    """Hold what is to be filed for a phase in one transaction."""

    shards: list[StoredShard]
    note: Any = None  # JSON that says what the planner decided, or how far it has come
    supersedes: bool = False  # it holds every row of the job, so the phases before it no longer count
    pieces: list[StoredPiece] = field(default_factory=list)
    repeats: list[int] = field(default_factory=list)  # the hashes of prompts that come more than once
    options: dict[str, Any] = field(default_factory=dict)  # that the planner adds to the phase's own
    is_last: bool = True  # so the phase is filed, and its planner gets no more turns


def store_window(backend: Backend, job_id: str, number: int, window: list[Shard]) -> list[StoredShard]:
    """Write one window's shards, under keys that no other phase has, and no stale planner of the same one."""
    prefix = f"{prefix_of(job_id)}shards/{secrets.token_hex(6)}-{number}"
    store = backend.store

    def write(index: int, shard: Shard) -> StoredShard:
        written = write_entries(store, f"{prefix}-{index}", shard.entries)
        part = shard.part.write(store) if shard.part else None
        return StoredShard(number, written["key"], written["sha256"], len(shard.entries), shard.model, part)

    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(write, range(len(window)), window))


def file_plan(connection: Connection, phase: DatabaseRow, plan: PhasePlan) -> None:
    """Enter a plan in the database. The job must be locked."""
    changes = {"note": plan.note, "state": "filed" if plan.is_last else "waiting"}
    if plan.options:
        changes["options"] = (phase.options or {}) | plan.options
    if plan.pieces:
        columns = ("number", "key", "sha256", "rows")
        rows = [{name: getattr(piece, name) for name in columns} for piece in plan.pieces]
        connection.execute(insert(pieces).values(phase_id=phase.id), rows)
        changes["table_rows"] = phases.c.table_rows + sum(piece.rows for piece in plan.pieces)
        changes["table_schema"] = plan.pieces[-1].schema
    connection.execute(update(phases).where(phases.c.id == phase.id).values(changes))
    if plan.supersedes:
        earlier = (phases.c.job_id == phase.job_id) & (phases.c.number < phase.number)
        connection.execute(update(phases).where(earlier).values(state="superseded"))
    add_repeats(connection, phase.job_id, plan.repeats)
    _file_shards(connection, phase, plan.shards)


def _file_shards(connection: Connection, phase: DatabaseRow, stored: list[StoredShard]) -> None:
    job_id, revision = phase.job_id, (phase.options or {}).get("revision")
    named = connection.execute(select(job_models).where(job_models.c.job_id == job_id))
    model_ids: dict[str | None, int | None] = {None: None} | {row.model: row.id for row in named}
    runnable = []
    for shard in stored:
        if shard.model not in model_ids:
            model = insert(job_models).values(job_id=job_id, model=shard.model, revision=revision)
            model_ids[shard.model] = connection.execute(model.returning(job_models.c.id)).scalar_one()
        row = {
            "job_id": job_id,
            "job_model_id": model_ids[shard.model],
            "phase": phase.number,
            "window": shard.window,
            "key": shard.key,
            "sha256": shard.sha256,
            "rows": shard.rows,
        }
        if shard.part:
            closed = insert(shards).values(**row, open=False, saved=shard.rows)
            shard_id = connection.scalar(closed.returning(shards.c.id))
            connection.execute(insert(parts).values(**shard.part, shard_id=shard_id))
        else:
            runnable.append(row | {"open": shard.model is not None})
    if runnable:
        connection.execute(insert(shards), runnable)
    records = [shard.part for shard in stored if shard.part]
    counts = {
        name: sum(record[name] for record in records)
        for name in ("succeeded", "failed", "skipped", "truncated")
    }
    add_counts(connection, job_id, phase.number, counts | {"total": sum(shard.rows for shard in stored)})
