"""Keep the page's form between requests, and the files of the jobs that it has made.

A draft is one form, as it was last sent. It is in the database, so any server can show it.
"""

import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, fields, replace
from pathlib import PureWindowsPath

from sqlalchemy import Connection, insert, select, update

from ...storage.database import Database
from ...storage.errors import Refused
from ...storage.tables import drafts, job_forms, jobs, uploads
from ..backend import Backend
from ..protocol.json_codec import Json, digest
from ..protocol.options import JobOptions
from ..sources.source import Source
from ..sources.spooling import spooled
from .uploads import find_upload, read_upload

DRAFT_ID = "^[0-9a-f]{24}$"
DRAFT_SECONDS = 30 * 86_400  # for which a form is kept after it was last sent
FILE_SECONDS = 86_400  # the same for its files, unless a job holds them


@dataclass(frozen=True)
class StoredDraft:
    """Hold a draft as the page stored it. Both parts are empty for a form that has never been sent."""

    content: Json
    outcome: Json


@dataclass(frozen=True)
class SentForm:
    """Hold a form as it was when it made a job."""

    draft_id: str
    fields: Json
    input_id: str
    examples_id: str | None
    warnings: list[str]  # about its files, as a command would have printed them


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
    save = database.upsert(drafts, "content", "saved_at")
    database.change(save.values(id=draft_id, content=content, saved_at=database.now))
    for upload_id in upload_ids:  # one at a time, so as not to deadlock with a submission that locks both
        expiring = (uploads.c.id == upload_id) & (uploads.c.expires_at < database.now + FILE_SECONDS)
        database.change(update(uploads).where(expiring).values(expires_at=database.now + FILE_SECONDS))


def save_outcome(database: Database, draft_id: str, outcome: Json) -> None:
    database.change(update(drafts).where(drafts.c.id == draft_id).values(outcome=outcome))


@contextmanager
def open_uploads(
    backend: Backend, input_id: str, examples_id: str | None, options: JobOptions
) -> Iterator[Source]:
    """Open a form's input and its examples. The options' names for examples are only matched, and never opened."""
    with backend.database.read() as connection:
        input = find_upload(connection, input_id)
        examples = find_upload(connection, examples_id) if examples_id else None
    for name in options.example_files:
        if not examples or PureWindowsPath(name).name != PureWindowsPath(examples.name).name:
            raise Refused(f"the task names the examples {name[:100]!r}. Choose that file under “Examples”.")
    with ExitStack() as stack:
        source = stack.enter_context(spooled(input.name, read_upload(backend, input.id)))
        if examples:
            table = stack.enter_context(spooled(examples.name, read_upload(backend, examples.id)))
            source = replace(source, examples=dict.fromkeys(options.example_files, table))
        yield source


def job_with_key(connection: Connection, key: str) -> str | None:
    return connection.scalar(select(jobs.c.id).where(jobs.c.key == digest(key).hex()))


def record_form(connection: Connection, key: str, form: SentForm) -> None:
    """Tie a form and its files to the job with this key, in the transaction that makes it."""
    for upload_id in sorted(filter(None, (form.input_id, form.examples_id))):
        find_upload(connection, upload_id, lock=True)
    connection.execute(insert(job_forms).values(job_id=job_with_key(connection, key), **asdict(form)))


def form_that_made(database: Database, job_id: str) -> SentForm | None:
    columns = [job_forms.c[field.name] for field in fields(SentForm)]
    found = database.rows(select(*columns).where(job_forms.c.job_id == job_id))
    return SentForm(*found[0]) if found else None


def jobs_made_by(database: Database, draft_id: str) -> list[MadeJob]:
    """List the latest jobs of a form, the newest first."""
    own = jobs.c.id.in_(select(job_forms.c.job_id).where(job_forms.c.draft_id == draft_id))
    latest = select(jobs.c.id, jobs.c.status, jobs.c.options).where(own).order_by(jobs.c.created_at.desc())
    return [MadeJob(job.id, job.status, job.options.get("sample")) for job in database.rows(latest.limit(10))]
