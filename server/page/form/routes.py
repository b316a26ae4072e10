"""Serve the form. Each has an address of its own, and every POST is stored and answered with a redirect.

So Back and reload only ever read, and what was sent is still there.
"""

from typing import Annotated

from fastapi import APIRouter, Form, Path, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import RedirectResponse
from pydantic import BaseModel
from starlette.datastructures import FormData, UploadFile

from ....engine.requests import Refusal
from ....jobs.api.drafts import DRAFT_ID, FILE_SECONDS, form_that_made, jobs_made_by, new_draft_id
from ....jobs.api.uploads import FROM_THE_PAGE, add_upload
from ....jobs.backend import Backend
from ....jobs.protocol.options import JobOptions
from ....jobs.queue.lifecycle import options_of
from ....jobs.queue.names import full_job_id
from ....jobs.watching.overview import latest_jobs
from ....storage.errors import BatchlineError, Refused
from ...options import ServerOptions
from ..access import NEW_JOB
from ..field_names import FIELDS, fields_named
from ..rendering import after_action, page_router, render
from .checking import Checker, ModelLookup, UnknownModel, known_models
from .copying import draft_from
from .drafts import Action, Draft, Outcome, load, outcome_for
from .fields import ENCODINGS, TRIAL_ROWS, JobForm
from .submitting import Submission, submit_form
from .tasks import text_of_files

DraftId = Annotated[str, Path(pattern=DRAFT_ID)]
MOST_FILES = 120  # a task may name a file for each of its questions
TEXT_BYTES = 4 << 20  # of one field, and of a task's files together
# By role, the field that sends a file, and the one that then holds its id.
FILE_FIELDS = {"input": ("file", "upload"), "examples": ("examples", "examples_upload")}


class _Request(BaseModel):
    """Say what the visitor wants done with the form."""

    action: Action = "check"
    insist: bool = False  # on submitting what this server expects to fail


class _Forms:
    """Own the checker, and do what a form's buttons ask for."""

    def __init__(self, backend: Backend, server: ServerOptions) -> None:
        self._backend = backend
        self._server = server
        self._checker = Checker(backend.settings)

    def keep(self, draft_id: str, sent: FormData) -> tuple[Draft, Outcome, bool]:
        """Store the fields and any files. The last value says whether all of those could be taken."""
        draft, last = load(self._backend, draft_id)
        fields = {name: value for name, value in sent.items() if isinstance(value, str)}
        if fields.get("action") == "drop-examples":
            fields["examples_upload"] = ""
        problem = None
        try:
            for role, (name, holder) in FILE_FIELDS.items():
                for file in _files_in(sent, name)[:1]:
                    shown = (file.filename or "")[-255:]
                    fields[holder] = add_upload(
                        self._backend, file.file, shown, FROM_THE_PAGE, FILE_SECONDS
                    ).id
                    encoding, is_new = ENCODINGS[role], role not in draft.files and role not in draft.lacking
                    # The last file's encoding could garble this one, while a missing one is asked for.
                    if not is_new and fields.get(encoding) == getattr(draft.form, encoding):
                        fields[encoding] = ""
            if files := _files_in(sent, "task_files"):
                fields["task"] = _task_in(files)
        except BatchlineError as error:
            problem = str(error)
        form = JobForm.model_validate(fields)
        draft = draft.changed_to(self._backend, form)
        draft.save(self._backend, draft_id)
        if problem:
            Outcome(fingerprint=form.fingerprint, problem=problem).save(self._backend, draft_id)
        return draft, outcome_for(form, last), not problem

    async def act(self, draft_id: str, draft: Draft, last: Outcome, asked: _Request) -> Submission | None:
        """Check or submit, and record what came of it. That goes on even if the browser has left."""
        outcome = Outcome(
            fingerprint=last.fingerprint, report=None if asked.action == "check" else last.report
        )
        begun = outcome.model_copy(update={"doing": asked.action})
        await run_in_threadpool(begun.save, self._backend, draft_id)
        try:
            options = await run_in_threadpool(self._options, draft, asked.action == "try")
            if asked.action != "check":
                return await run_in_threadpool(
                    self._submit, draft_id, draft.form, options, outcome, asked.insist
                )
            outcome.report = await self._checker.check(draft.form.uploads, options)
        except (BatchlineError, Refusal) as error:
            outcome.problem = str(error)
            outcome.may_insist = isinstance(error, UnknownModel)
        finally:
            await run_in_threadpool(outcome.save, self._backend, draft_id)
        return None

    def all_rows(self, trial_id: str) -> Submission:
        """Submit what a trial tried. It is the job that its form's Submit would make, so the two make only one."""
        trial = options_of(self._backend.database, trial_id)
        if not (sent := form_that_made(self._backend.database, trial_id)) or not trial.sample:
            raise Refused(f"{trial_id} is no trial from this page. Copy it to a new job, and submit that.")
        form, examples = JobForm(**sent.fields), trial.examples[0] if sent.examples_id else None
        options = form.options(trial.queue, self._backend.settings.aliases, examples)
        options = options.model_copy(update={"sample": None})
        return submit_form(self._backend, sent.draft_id, form, options, ModelLookup(self._backend, False))

    def _options(self, draft: Draft, is_trial: bool) -> JobOptions:
        if not draft.form.upload:
            raise Refused("choose a “File” first.")
        if gone := draft.form.uploads.keys() - draft.files.keys():
            field = "File" if "input" in gone else "Examples"
            raise Refused(f"the file is no longer kept. Choose it again under “{field}”.")
        examples = draft.files["examples"].name if "examples" in draft.files else None
        return draft.form.options(self._server.queue, self._backend.settings.aliases, examples, is_trial)

    def _submit(
        self, draft_id: str, form: JobForm, options: JobOptions, checked: Outcome, insists: bool
    ) -> Submission:
        if checked.nothing_can_run and not insists:
            raise Refused("no row can run, so the job is not submitted.")
        # A report has already shown any model that cannot be found.
        lookup = ModelLookup(self._backend, is_wanted=not (insists or checked.report))
        return submit_form(self._backend, draft_id, form, options, lookup)


def _files_in(sent: FormData, name: str) -> list[UploadFile]:
    return [file for file in sent.getlist(name) if isinstance(file, UploadFile) and file.filename]


def _task_in(files: list[UploadFile]) -> str:
    if sum(file.size or 0 for file in files) > TEXT_BYTES:
        raise Refused(
            f"the files for “Task” are over the limit of {TEXT_BYTES:,} bytes. A table belongs under “File”."
        )
    return text_of_files({file.filename or "": file.file.read() for file in files})


def _to_form(draft_id: str, anchor: str = "") -> Response:
    return RedirectResponse(f"{NEW_JOB}/{draft_id}{anchor}", 303)


def _to_job(submission: Submission) -> Response:
    return after_action(
        f"/jobs/{submission.job_id}", "submitted" if submission.is_new else "submitted-before"
    )


def _fields_to_mend(draft: Draft, outcome: Outcome) -> dict[str, str]:
    """Map the id of each field that the page's messages speak of to its name."""
    report = outcome.report or {"problems": [], "warnings": []}
    causes = [problem["message"] for problem in report["problems"]]
    of_files = [file.problem for file in draft.files.values()]
    messages = " ".join(filter(None, [outcome.problem, *causes, *report["warnings"], *of_files]))
    named, embedder = fields_named(messages), draft.form.embedder.strip()
    if "model" in named and embedder and embedder in messages:
        named = {"embedder": FIELDS["embedder"]} | named
    return named


def routes(backend: Backend, server: ServerOptions) -> APIRouter:
    router = page_router()
    forms = _Forms(backend, server)

    @router.get(NEW_JOB)
    def new_form() -> Response:
        return _to_form(new_draft_id())

    @router.post(NEW_JOB)
    def copy_of_a_job(job: Annotated[str, Form()]) -> Response:
        draft_id = new_draft_id()
        draft_from(backend, full_job_id(backend.database, job), server.max_upload).save(backend, draft_id)
        return _to_form(draft_id)

    @router.get(NEW_JOB + "/{draft_id}")
    def show(request: Request, draft_id: DraftId) -> Response:
        draft, last = load(backend, draft_id)
        outcome = outcome_for(draft.form, last)
        return render(
            request,
            "new.html",
            draft=draft,
            form=draft.form,
            outcome=outcome,
            named=_fields_to_mend(draft, outcome),
            made=jobs_made_by(backend.database, draft_id),
            earlier=latest_jobs(backend.database),
            models=known_models(backend),
            max_upload=server.max_upload,
            trial_rows=TRIAL_ROWS,
        )

    @router.post(NEW_JOB + "/{draft_id}")
    async def keep_and_act(request: Request, draft_id: DraftId) -> Response:
        async with request.form(max_files=MOST_FILES, max_fields=40, max_part_size=TEXT_BYTES) as sent:
            asked = _Request.model_validate(dict(sent))
            draft, last, is_whole = await run_in_threadpool(forms.keep, draft_id, sent)
        if is_whole and asked.action not in ("check", "try", "submit"):
            return _to_form(draft_id)
        submission = await forms.act(draft_id, draft, last, asked) if is_whole else None
        return _to_job(submission) if submission else _to_form(draft_id, "#report")

    @router.post("/jobs/{job_id}/all-rows")
    def all_rows(job_id: str) -> Response:
        return _to_job(forms.all_rows(job_id))

    return router
