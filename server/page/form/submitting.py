"""Make a job of a form's files and options. The same form, files and options always lead to the same job."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

from sqlalchemy import Connection

from ....jobs.api.drafts import JobUploads, hold_uploads, uploads_of
from ....jobs.api.uploads import find_upload, read_upload
from ....jobs.backend import Backend
from ....jobs.phases.aliases import resolve_for_caller
from ....jobs.phases.submission import submit
from ....jobs.protocol.json_codec import digest
from ....jobs.protocol.options import JobOptions
from ....jobs.queue.lifecycle import options_of
from ....jobs.queue.waking import wake_workers
from ....jobs.sources.spooling import spooled
from ....storage.errors import Refused


@dataclass(frozen=True)
class Submission:
    """Name the job that a submission led to."""

    job_id: str
    is_new: bool


def submit_uploads(
    backend: Backend,
    files: JobUploads,
    options: JobOptions,
    resolve: Callable[[str, dict[str, str]], str] = resolve_for_caller,
) -> Submission:
    with backend.database.read() as connection:
        uploads = {role: find_upload(connection, one) for role, one in files.by_role.items()}
    is_new = False

    def hold(connection: Connection) -> None:
        nonlocal is_new
        hold_uploads(connection, key, files.draft_id, files.by_role)
        is_new = True

    with ExitStack() as stack:
        sources = {
            role: stack.enter_context(spooled(upload.name, read_upload(backend, upload.id)))
            for role, upload in uploads.items()
        }
        # By content, since a browser that goes back may send the same file again.
        hashes = {role: sources[role].sha256 for role in sorted(sources)}
        key = f"form\n{files.draft_id}\n{digest([hashes, options.stored()]).hex()}"
        source = sources["input"]
        job_id = submit(
            backend, source, options, source.new_warnings(), key, resolve=resolve, in_transaction=hold
        )
    wake_workers(backend, job_id)
    return Submission(job_id, is_new)


def submit_all_rows(backend: Backend, trial_id: str) -> Submission:
    """Submit what a trial tried. It is the job that its form's Submit would make, so the two cannot both make one."""
    options = options_of(backend.database, trial_id)
    if not (files := uploads_of(backend.database, trial_id)) or not options.sample:
        raise Refused(f"{trial_id} is no trial from this page. Copy it to a new job, and submit that.")
    return submit_uploads(backend, files, options.model_copy(update={"sample": None}))
