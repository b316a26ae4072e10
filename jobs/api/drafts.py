"""Keep the page's form between requests, and the files of the jobs that it has made.

A draft is one form, as it was last sent. It is in the database, so any server can show it.
"""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass

from sqlalchemy import Connection, insert, select, update

from ...storage.database import Database
from ...storage.tables import drafts, job_uploads, jobs, uploads
from ..protocol.json_codec import Json, digest
from .uploads import find_upload

DRAFT_ID = "^[0-9a-f]{24}$"
DRAFT_SECONDS = 30 * 86_400  # for which a form is kept after it was last sent
FILE_SECONDS = 86_400  # the same for its files, unless a job holds them


@dataclass(frozen=True)
class StoredDraft:
    """Hold a draft as the page stored it. Both parts are empty for a form that has never been sent."""

    content: Json
    outcome: Json


@dataclass(frozen=True)
class JobUploads:
    """Say which form made a job, and of which files."""

    draft_id: str
    by_role: dict[str, str]  # the uploads' ids


@dataclass(frozen=True)
class MadeJob:
    """Name a job that a form has made."""

    id: str
    status: str
    sample: int | None  # its rows, if it is a trial


def new_draft_id() -> str:
    return secrets.token_hex(12)


def read_draft(database: Database, draft_id: str) -> StoredDraft:
    found = database.rows(select(drafts).where(drafts.c.id == draft_id))
    return StoredDraft(found[0].content, found[0].outcome or {}) if found else StoredDraft({}, {})


def save_draft(database: Database, draft_id: str, content: Json, upload_ids: list[str]) -> None:
    """Store a draft, and keep its files for FILE_SECONDS from now."""
    expiring = uploads.c.id.in_(upload_ids) & (uploads.c.expires_at < database.now + FILE_SECONDS)
    save = database.upsert(drafts, "content", "saved_at")
    with database.write() as connection:
        connection.execute(save.values(id=draft_id, content=content, saved_at=database.now))
        connection.execute(update(uploads).where(expiring).values(expires_at=database.now + FILE_SECONDS))


def save_outcome(database: Database, draft_id: str, outcome: Json) -> None:
    database.change(update(drafts).where(drafts.c.id == draft_id).values(outcome=outcome))


def hold_uploads(connection: Connection, key: str, draft_id: str, by_role: Mapping[str, str]) -> None:
    """Tie some uploads to the job with this key, in the transaction that makes it."""
    job_id = connection.scalar(select(jobs.c.id).where(jobs.c.key == digest(key).hex()))
    for role, upload_id in by_role.items():
        find_upload(connection, upload_id, lock=True)
        connection.execute(
            insert(job_uploads).values(job_id=job_id, role=role, upload_id=upload_id, draft_id=draft_id)
        )


def uploads_of(database: Database, job_id: str) -> JobUploads | None:
    """Find a job's files, or return None unless a form made it."""
    found = database.rows(select(job_uploads).where(job_uploads.c.job_id == job_id))
    return JobUploads(found[0].draft_id, {row.role: row.upload_id for row in found}) if found else None


def jobs_made_by(database: Database, draft_id: str) -> list[MadeJob]:
    """List the latest jobs of a form, the newest first."""
    own = jobs.c.id.in_(select(job_uploads.c.job_id).where(job_uploads.c.draft_id == draft_id))
    latest = select(jobs.c.id, jobs.c.status, jobs.c.options).where(own).order_by(jobs.c.created_at.desc())
    return [MadeJob(job.id, job.status, job.options.get("sample")) for job in database.rows(latest.limit(10))]
