"""Make a job of a form's files and options. The same form, files and options always lead to the same job."""

from dataclasses import dataclass

from sqlalchemy import Connection

from ....jobs.api.drafts import SentForm, job_with_key, open_uploads, record_form
from ....jobs.backend import Backend
from ....jobs.phases.submission import submit
from ....jobs.protocol.json_codec import digest
from ....jobs.protocol.options import JobOptions
from ....jobs.queue.waking import wake_workers
from .checking import ModelLookup
from .fields import JobForm


@dataclass(frozen=True)
class Submission:
    """Name the job that a submission led to."""

    job_id: str
    is_new: bool


def submit_form(
    backend: Backend, draft_id: str, form: JobForm, options: JobOptions, lookup: ModelLookup
) -> Submission:
    examples_id = form.examples_upload or None
    is_new = False

    def record(connection: Connection) -> None:
        nonlocal is_new
        record_form(
            connection, key, SentForm(draft_id, form.model_dump(), form.upload, examples_id, list(warnings))
        )
        is_new = True

    with open_uploads(backend, form.upload, examples_id, options) as source:
        warnings = source.new_warnings()
        # By content, since a browser that goes back may send the same file again.
        hashes = [one.sha256 for one in (source, *source.examples.values())]
        key = f"form\n{draft_id}\n{digest([hashes, options.stored()]).hex()}"
        with backend.database.read() as connection:
            job_id = job_with_key(connection, key)
        job_id = job_id or submit(
            backend,
            source,
            lookup.settle(options),
            warnings,
            key,
            resolve=lookup.resolve,
            in_transaction=record,
        )
    wake_workers(backend, job_id)
    return Submission(job_id, is_new)
