"""Free old jobs, and the objects that crashes leave behind.

Only prefixes that this database knows of are touched, so a store that it shares by mistake comes to no harm.
"""

from contextlib import suppress

from sqlalchemy import ColumnElement, delete, exists, select, update

from ..storage.errors import Refused
from ..storage.tables import (
    UPLOAD_IS_HELD,
    batches,
    drafts,
    jobs,
    outputs,
    parts,
    shards,
    unfiled,
    uploads,
    webhooks,
)
from .api.batch_files import delete_result_file, list_result_files
from .api.direct import forget
from .api.drafts import DRAFT_SECONDS
from .api.uploads import delete_upload
from .backend import Backend
from .queue.lifecycle import remove
from .queue.reservations import discard
from .queue.shards import prefix_of
from .webhooks.events import IS_UNSENT, forget_orphans


def delete_older_than(backend: Backend, seconds: float) -> list[str]:
    """Delete old jobs and return their ids. One with an output to write or a webhook to send is spared."""
    database = backend.database
    ended = (
        select(jobs.c.id, jobs.c.ended_at)
        .outerjoin(outputs)
        .where(
            jobs.c.ended_at.is_not(None), jobs.c.expires_at.is_(None), outputs.c.state.is_distinct_from("due")
        )
        .where(~exists().where(webhooks.c.job_id == jobs.c.id, IS_UNSENT))
    )
    found = database.rows(ended)
    cutoff = database.clock() - seconds
    deleted = []
    for job in found:
        if job.ended_at <= cutoff:
            with suppress(Refused):  # it was retried or deleted just now
                remove(backend, job.id)
                deleted.append(job.id)
        else:
            _sweep_parts(backend, job.id, job.ended_at)
    _delete_uploads(backend, uploads.c.created_at <= cutoff)
    with database.write() as connection:
        connection.execute(
            delete(batches).where(batches.c.outcome.is_not(None), batches.c.created_at <= cutoff)
        )
        connection.execute(delete(drafts).where(drafts.c.saved_at <= cutoff))
        forget_orphans(connection, cutoff)
    sweep_unfiled(backend, 2 * backend.settings.lease_seconds)
    return deleted


def _delete_uploads(backend: Backend, condition: ColumnElement[bool]) -> None:
    found = backend.database.column(select(uploads.c.id).where(condition, ~UPLOAD_IS_HELD))
    for upload_id in found:
        with suppress(Refused):
            delete_upload(backend, upload_id)


def sweep_expired(backend: Backend) -> None:
    """Delete the files and the forms whose time is up, and the direct requests of a server that has died."""
    now = backend.database.now
    abandoned = backend.database.column(select(jobs.c.id).where(jobs.c.expires_at < now).limit(1000))
    if abandoned:
        forget(backend, abandoned)
    _delete_uploads(backend, uploads.c.expires_at < now)
    if backend.database.value(select(exists().where(is_old := drafts.c.saved_at < now - DRAFT_SECONDS))):
        backend.database.change(delete(drafts).where(is_old))
    for file in list_result_files(backend, expired=True):
        with suppress(Refused):
            delete_result_file(backend, file)


def _sweep_parts(backend: Backend, job_id: str, ended_at: float) -> None:
    """Delete the parts that were not recorded by the time their job ended, since they never will be."""
    stored = backend.store.keys(f"{prefix_of(job_id)}parts/")
    with backend.database.read() as connection:
        recorded = set(connection.scalars(select(parts.c.key).join(shards).where(shards.c.job_id == job_id)))
        retried = connection.scalar(select(jobs.c.ended_at).where(jobs.c.id == job_id)) != ended_at
    if not retried:
        backend.store.delete([key for key in stored if key not in recorded])


def sweep_unfiled(backend: Backend, idle_seconds: float) -> None:
    """Delete the objects of submissions that died, and of jobs that were deleted."""
    database = backend.database
    idle = unfiled.c.touched_at < database.now - idle_seconds
    found = database.column(select(unfiled.c.job_id).where(idle).limit(1000))
    for job_id in found:
        with database.write() as connection:  # from here on, a submission that was only slow cannot file it
            fenced = connection.execute(
                update(unfiled).where(unfiled.c.job_id == job_id, idle).values(touched_at=0)
            ).rowcount
        if fenced:
            discard(backend, job_id)
