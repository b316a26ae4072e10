"""Record which workers are alive, and what each says of itself."""

import os
import socket
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any, TypedDict

import psutil
from sqlalchemy import ColumnElement, Connection, Row, delete, exists, select, update

from ...engine.codec import from_json
from ...storage.database import Database, DatabaseRow, timestamp
from ...storage.tables import phases, workers
from ..backend import Backend
from ..leases import UNOWNED, expire_leases, process_id_in, renewal_seconds
from .worker_state import Layers, WorkerState

FORGET_SECONDS = 3600  # a worker that died is shown for this long


class WorkerReport(TypedDict):
    """Hold one entry of `workers --json`."""

    id: str
    alive: bool
    group: str
    role: str
    queues: list[str]
    activity: str
    model: str | None
    models: list[str]
    precision: str | None
    layers: Layers | None
    speeds: list[float] | None
    jobs: list[str]
    tokens_per_second: float
    busy: list[float] | None  # for each stage of the group, and only in its leader's report
    kv_cache_use: float | None  # likewise
    last_heartbeat: str
    silent_seconds: float


@cache
def this_machine() -> list[str | int]:
    """Identify this machine. Containers may share a host name, and a process id means something only within one."""
    machine: list[str | int] = [socket.gethostname()]
    with suppress(OSError):
        machine += [Path("/proc/sys/kernel/random/boot_id").read_text(), os.stat("/proc/self/ns/pid").st_ino]
    return machine


def beat(backend: Backend, state: WorkerState) -> None:
    database = backend.database
    times = {"heartbeat_at": database.now, "alive_until": database.now + backend.settings.lease_seconds}
    upsert = database.upsert(workers, "state", *times)
    database.change(upsert.values(id=state.id, state=asdict(state), **times))


def leave(backend: Backend, worker_id: str) -> None:
    """Take a worker off the roster, and let another have any phase that it was planning."""
    with backend.database.write() as connection:
        connection.execute(update(phases).where(phases.c.owner == worker_id).values(UNOWNED))
        connection.execute(delete(workers).where(workers.c.id == worker_id))


def any_late_here(backend: Backend) -> ColumnElement[bool]:
    """Ask whether a worker that may be on this machine has missed a heartbeat, so `remove_dead` is worth calling."""
    late = workers.c.heartbeat_at < backend.database.now - renewal_seconds(backend.settings.lease_seconds) - 1
    return exists().where(late, workers.c.id.startswith(f"{socket.gethostname()}-", autoescape=True))


def remove_dead(backend: Backend) -> None:
    """End the leases of this machine's dead workers now, and forget workers that are long gone."""
    database = backend.database
    rows = database.rows(select(workers, database.now - workers.c.alive_until))
    for row in rows:
        overdue_seconds = row[-1]
        if overdue_seconds > FORGET_SECONDS or _died_here(_state_of(row)):
            with database.write() as connection:
                expire_leases(connection, row.id)
                connection.execute(delete(workers).where(workers.c.id == row.id))


def _died_here(worker: WorkerState) -> bool:
    if worker.machine != this_machine():
        return False
    try:
        return psutil.Process(process_id_in(worker.id)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def _state_of(row: Row[Any]) -> WorkerState:
    return from_json(WorkerState, row.state | {"id": row.id})


def living(connection: Connection, database: Database) -> list[WorkerState]:
    alive = select(workers).where(workers.c.alive_until > database.now).order_by(workers.c.id)
    return [_state_of(row) for row in connection.execute(alive)]


def serving(connection: Connection, database: Database, job: DatabaseRow) -> list[WorkerState]:
    """List the living workers that would look at a row of the jobs table."""
    return [
        worker
        for worker in living(connection, database)
        if worker.serves(job.queue, job.id, bool(job.run_key))
    ]


def describe_workers(backend: Backend) -> list[WorkerReport]:
    database = backend.database
    rows = database.rows(select(workers).order_by(workers.c.id))
    now = database.clock()
    alive = [_state_of(row) for row in rows if row.alive_until > now]
    leaders = {member: leader for leader in alive for member in leader.layers_of}
    return [_report(row, leaders.get(row.id), now) for row in rows]


def _report(row: Row[Any], leader: WorkerState | None, now: float) -> WorkerReport:
    """Describe a worker. Only a group's leader knows which model and layers its members hold."""
    state = _state_of(row)
    return WorkerReport(
        id=state.id,
        alive=row.alive_until > now,
        group=state.group,
        role=state.role,
        queues=state.queues,
        activity=state.activity,
        model=(leader or state).model,
        models=state.models,
        precision=(leader or state).precision,
        layers=leader.layers_of[state.id] if leader else state.layers,
        speeds=state.speeds,
        jobs=state.jobs,
        tokens_per_second=state.tokens_per_second,
        busy=state.busy,
        kv_cache_use=state.kv_cache_use,
        last_heartbeat=timestamp(row.heartbeat_at),
        silent_seconds=round(now - row.heartbeat_at, 1),
    )
