"""Jobs that come through the HTTP API.

A batch is recorded at once, and its file is read afterwards, under a lease. So a server that dies while it
reads a large one loses nothing: the next server reads it again.
"""

import re
from collections.abc import Collection
from typing import Any

from sqlalchemy import Connection, insert, select, tuple_, update

from ...storage.errors import Refused, Unknown
from ...storage.tables import BATCH_IS_UNREAD, COUNTERS, batches, jobs
from ..backend import Backend
from ..inputs.aliases import resolve_for_caller
from ..inputs.records import Warnings
from ..inputs.submission import discard, new_job_id, reserve, spooled, submit
from ..protocol.options import JobOptions
from ..queue import lifecycle
from ..queue.leases import Lease, LeaseHolder, is_free
from ..queue.waking import wake_workers
from .uploads import find_upload, read_upload

Batch = dict[str, Any]  # its own columns, and those of its job that are named below

OF_JOB = ("status", "error", "ended_at", "total", *COUNTERS)
WITH_JOBS = select(
    batches, jobs.c.created_at.label("filed_at"), *(jobs.c[name] for name in OF_JOB)
).outerjoin(jobs)


def as_batch(row: Any) -> Batch:
    return row._asdict() | ({} if row.job_id else row.outcome or {"status": "validating"})


def find_batch(connection: Connection, batch_id: str) -> Batch:
    own = WITH_JOBS.where(batches.c.id == batch_id)
    if not (row := re.fullmatch("job_[0-9a-f]{16}", batch_id) and connection.execute(own).first()):
        raise Unknown(f"there is no batch {batch_id[:80]!r}.")
    return as_batch(row)


def get_batch(backend: Backend, batch_id: str) -> Batch:
    with backend.database.read() as connection:
        return find_batch(connection, batch_id)


def list_batches(backend: Backend, after: str | None, limit: int) -> list[Batch]:
    """The newest first."""
    query = WITH_JOBS.order_by(batches.c.created_at.desc(), batches.c.id.desc()).limit(limit)
    with backend.database.read() as connection:
        if after:
            query = query.where(
                tuple_(batches.c.created_at, batches.c.id)
                < (find_batch(connection, after)["created_at"], after)
            )
        return [as_batch(row) for row in connection.execute(query)]


def add_batch(
    backend: Backend, upload_id: str, request: dict[str, Any], options: JobOptions, keep_seconds: int | None
) -> str:
    batch = {
        "id": (batch_id := new_job_id()),
        "upload_id": upload_id,
        "request": request,
        "options": options.stored(),
    }
    with backend.database.write() as connection:
        find_upload(connection, upload_id, lock=True)
        connection.execute(
            insert(batches).values(**batch, created_at=backend.database.now, keep_seconds=keep_seconds)
        )
    return batch_id


def claim_unread(backend: Backend, holder: LeaseHolder, mine: Collection[str], most: int) -> list[Lease]:
    """Take the oldest batches that nobody is reading. `mine` are those that we still are, even if a lease ran out."""
    database = backend.database
    unread = select(batches.c.id).where(
        BATCH_IS_UNREAD, is_free(database, batches), batches.c.id.not_in(mine)
    )
    with database.read() as connection:
        wanted = connection.scalars(unread.order_by(batches.c.created_at).limit(most)).all()
    leases = []
    for batch_id in wanted:
        with database.write() as connection:
            if claimed := holder.claim(connection, batches, BATCH_IS_UNREAD & (batches.c.id == batch_id)):
                reserve(connection, database, batch_id)
                leases.append(claimed[0])
    return leases


def validate(backend: Backend, batch_id: str) -> None:
    """Turn a batch that we have claimed into a job."""

    def filed(connection: Connection) -> None:
        if not _validated(connection, batch_id, job_id=batch_id):
            raise Refused("it was cancelled.")

    try:
        with backend.database.read() as connection:
            batch = find_batch(connection, batch_id)
            upload = find_upload(connection, batch["upload_id"])
        with spooled(upload.name, read_upload(backend, upload.id)) as source:
            options, warnings = JobOptions(**batch["options"]), Warnings(upload.name)
            submit(backend, source, options, warnings, resolve=resolve_for_caller, filed=filed, id=batch_id)
    except Refused as refusal:
        end_unread(backend, batch_id, "failed", str(refusal))
        if not get_batch(backend, batch_id)["job_id"]:
            discard(backend, batch_id)
    else:
        wake_workers(backend, batch_id)


def _validated(connection: Connection, batch_id: str, **values: Any) -> bool:
    change = update(batches).where(batches.c.id == batch_id, BATCH_IS_UNREAD).values(**values)
    return bool(connection.execute(change).rowcount)


def end_unread(backend: Backend, batch_id: str, status: str, error: str | None = None) -> bool:
    """False if its file has been read already."""
    outcome = {"status": status, "error": error, "ended_at": backend.database.clock()}
    with backend.database.write() as connection:
        return _validated(connection, batch_id, outcome=outcome)


def cancel_batch(backend: Backend, batch_id: str) -> None:
    get_batch(backend, batch_id)
    if not end_unread(backend, batch_id, "cancelled"):
        if (batch := get_batch(backend, batch_id))["job_id"]:
            lifecycle.cancel(backend, batch_id)
        elif batch["status"] != "cancelled":
            raise Refused(f"{batch_id} has already {batch['status']}.")
