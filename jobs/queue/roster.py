"""Which workers are alive, and what each says of itself."""

import os
import socket
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import psutil
from sqlalchemy import Connection, delete, exists, select, update

from ...storage.database import Database
from ...storage.tables import shards, workers
from ..backend import Backend

FORGET_SECONDS = 3600  # a worker that died is shown for this long


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def this_process() -> dict[str, Any]:
    """Machines and containers may share a host name, and a process id means something only within one."""
    machine: list[Any] = [socket.gethostname()]
    with suppress(OSError):
        machine += [Path("/proc/sys/kernel/random/boot_id").read_text(), os.stat("/proc/self/ns/pid").st_ino]
    return {"machine": machine, "pid": os.getpid()}


def beat(backend: Backend, worker_id: str, state: dict[str, Any]) -> None:
    database = backend.database
    times = {"heartbeat_at": database.now, "alive_until": database.now + backend.settings.lease_seconds}
    with database.write() as connection:
        connection.execute(
            database.upsert(workers, "state", *times).values(id=worker_id, state=state, **times)
        )


def leave(backend: Backend, worker_id: str) -> None:
    with backend.database.write() as connection:
        connection.execute(delete(workers).where(workers.c.id == worker_id))


def bury(backend: Backend) -> None:
    """End the leases of this machine's dead workers now, and forget workers that are long gone."""
    database, machine = backend.database, this_process()["machine"]
    with database.read() as connection:
        known = connection.execute(
            select(workers, (database.now - workers.c.alive_until).label("silent"))
        ).all()
    for worker in known:
        if worker.silent > FORGET_SECONDS or (
            worker.state["machine"] == machine and _dead(worker.state["pid"])
        ):
            with database.write() as connection:
                connection.execute(
                    update(shards).where(shards.c.owner == worker.id, shards.c.open).values(lease_until=0)
                )
                connection.execute(delete(workers).where(workers.c.id == worker.id))


def _dead(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def living(connection: Connection, database: Database) -> list[dict[str, Any]]:
    rows = connection.execute(
        select(workers).where(workers.c.alive_until > database.now).order_by(workers.c.id)
    )
    return [row.state | {"id": row.id} for row in rows]


def is_gone(database: Database, owner: Any) -> Any:
    """In SQL: the column names no worker that is alive."""
    return ~exists().where(workers.c.id == owner, workers.c.alive_until > database.now)


def serves(worker: dict[str, Any], queue: str, job_id: str) -> bool:
    """Whether it would look at a job."""
    return worker["role"] not in ("member", "spare") and (
        worker["only"] == job_id if worker["only"] else queue in worker["queues"]
    )


def serving(connection: Connection, database: Database, queue: str, job_id: str) -> list[dict[str, Any]]:
    return [worker for worker in living(connection, database) if serves(worker, queue, job_id)]


def describe_workers(backend: Backend) -> list[dict[str, Any]]:
    database = backend.database
    shown = (
        "group",
        "role",
        "queues",
        "activity",
        "model",
        "models",
        "precision",
        "layers",
        "speeds",
        "jobs",
        "tokens_per_second",
    )
    with database.read() as connection:
        rows = connection.execute(select(workers, database.now.label("now")).order_by(workers.c.id)).all()
    # Only a group's leader knows what its members hold.
    led = {
        member: {"layers": layers, "model": row.state["model"], "precision": row.state["precision"]}
        for row in rows
        for member, layers in row.state.get("layers_of", {}).items()
        if row.alive_until > row.now
    }
    return [
        {"id": row.id, "alive": row.alive_until > row.now, **{name: row.state.get(name) for name in shown}}
        | led.get(row.id, {})
        | {
            "last_heartbeat": timestamp(row.heartbeat_at),
            "silent_seconds": round(row.now - row.heartbeat_at, 1),
        }
        for row in rows
    ]
