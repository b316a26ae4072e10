"""Fill in a form from an earlier job: with its options, and with its files where those are kept."""

import os
from collections import Counter
from pathlib import PurePosixPath
from typing import Any

from ....jobs.api.drafts import FILE_SECONDS, form_that_made
from ....jobs.api.uploads import FROM_THE_PAGE, add_upload
from ....jobs.backend import Backend
from ....jobs.phases.aliases import resolve_model
from ....jobs.protocol.options import MODEL_OPTIONS, JobOptions
from ....jobs.queue.lifecycle import read_job
from ....jobs.results.kept_input import JobInput
from ....jobs.sources.reading import table_kind
from ..wording import file_name
from .drafts import Draft
from .fields import ONE_LINE, PARAMETERS, QUOTING, SEVERAL_LINES, TICKED, JobForm, written_labels
from .tasks import NOT_FROM_A_FORM, task_of, text_of


def draft_from(backend: Backend, job_id: str, max_upload: int) -> Draft:
    job = read_job(backend.database, job_id)
    options = JobOptions(**job.options)
    if sent := form_that_made(backend.database, job_id):
        form = JobForm(**sent.fields)
        if form.max_tokens.strip():  # which a retry may have changed
            form.max_tokens = str(options.set.get("max_tokens", form.max_tokens))
        return Draft(copied_from=job_id).changed_to(backend, form)
    form = form_of(options, backend.settings.aliases)
    form.upload = _upload_kept_table(backend, job_id, file_name(job.name), max_upload)
    lacking = {"input": not form.upload and job.name, "examples": next(iter(options.example_files), None)}
    draft = Draft(copied_from=job_id, lacking={role: name for role, name in lacking.items() if name})
    return draft.changed_to(backend, form)


def form_of(options: JobOptions, aliases: dict[str, str]) -> JobForm:
    """Make the form that gives these options, but for a sample. What has no field of its own goes into the task."""
    task = task_of(options.stored())
    for name in (*NOT_FROM_A_FORM, "sample"):
        task.pop(name, None)
    # That is found out again, from the model's files.
    if options.labels_by_vectors or options.cascade_learns:
        del task["embedder"]
    for name in options.labels_found:  # and so are these, from whatever examples the copy gets
        own = task["questions"][name] if name else task
        own.pop("labels")
    _lift_model(task)
    alias_of = {resolve_model(name, aliases): name for name in aliases}
    for table in (task, *task.get("phase", ())):
        for name in MODEL_OPTIONS:
            if table.get(name, "").startswith("/"):  # a form reaches a folder only by its alias
                table[name] = alias_of.get(table[name], table[name])
    texts = [name for name in (*ONE_LINE, *SEVERAL_LINES) if _fits_a_field(task.get(name, ""))]
    fields: dict[str, Any] = {name: task.pop(name) for name in texts}
    fields |= {name: "on" for name in TICKED if task.pop(name, False)}
    if labels := task.pop("labels", None):
        fields["labels"] = written_labels(labels if isinstance(labels, dict) else dict.fromkeys(labels, ""))
    quoting = task.pop("quoting", None)
    fields["quoting"] = next((word for word, value in QUOTING.items() if value is quoting), "")
    parameters = task.pop("set", {})
    fields |= {
        name: str(parameters.pop(name)) for name in PARAMETERS if type(parameters.get(name)) in (int, float)
    }
    return JobForm(**fields, task=text_of(task | {"set": parameters} if parameters else task))


def _lift_model(task: dict[str, Any]) -> None:
    """Move the model of most phases to the top of a task, where the form's field can change it."""
    phases = [phase for phase in task.get("phase", ()) if "model" in phase]
    for model, _ in Counter(phase["model"] for phase in phases).most_common(1):
        task["model"] = model
        for phase in phases:
            if phase["model"] == model:
                del phase["model"]


def _fits_a_field(text: str) -> bool:
    """Say whether a browser would send this text back as it is."""
    return bool(text.strip()) and "\r" not in text


def _upload_kept_table(backend: Backend, job_id: str, name: str, max_upload: int) -> str:
    """Make an upload of the one Parquet, Arrow or .xlsx file that any job keeps, or else return nothing."""
    kept = JobInput.of(backend, job_id)
    if kept.first_file_name():
        return ""
    with kept.table() as file:
        if not file or file.seek(0, os.SEEK_END) > max_upload:
            return ""
        file.seek(0)
        name = f"{PurePosixPath(name).stem}.{'parquet' if table_kind(file) else 'xlsx'}"
        return add_upload(backend, file, name, FROM_THE_PAGE, FILE_SECONDS).id
