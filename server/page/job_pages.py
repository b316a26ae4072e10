"""Serve / and /jobs/: the list of jobs, one job, its downloads, and cancelling and retrying it."""

import math
import os
import re
from collections.abc import Iterator
from typing import IO, Annotated
from urllib.parse import quote

from fastapi import APIRouter, Form, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field

from ...jobs.api.drafts import form_that_made
from ...jobs.api.uploads import BLOCK
from ...jobs.backend import Backend
from ...jobs.outputs.export import FORMATS
from ...jobs.phases import retrying
from ...jobs.queue import lifecycle
from ...jobs.queue.lifecycle import options_of
from ...jobs.queue.names import full_job_id
from ...jobs.watching.downloads import download_name, usual_format, write_download
from ...jobs.watching.overview import STATUS_FILTERS, job_detail, list_page
from ...jobs.watching.status import job_status
from ...jobs.watching.table_pages import read_rows
from ...storage.errors import Damaged, Refused, Unavailable, Unknown
from ...storage.tables import ACTIVE
from . import notices
from .labelling import LabellingFigures
from .queries import JobQuery, JobsQuery, PhaseName
from .rendering import after_action, page_router, render


class _Retry(BaseModel):
    """Hold the fields of the Retry button's form."""

    seen: int | None = None  # the length of the job's history, as the page showed it
    max_tokens: int | None = Field(None, ge=1, le=10**9)


def _retry_once(backend: Backend, job_id: str, asked: _Retry) -> bool:
    """Retry a job, unless that has been done since the page showed it. Say whether any row has been queued."""

    def has_moved_on() -> bool:
        job = job_status(backend.database, job_id)
        return job["status"] in ACTIVE or len(job["history"]) > (asked.seen or math.inf)

    parameters = {"max_tokens": asked.max_tokens} if asked.max_tokens else {}
    try:
        return has_moved_on() or bool(retrying.retry(backend, job_id, parameters))
    except Refused:
        if has_moved_on():  # the same click was quicker in another request
            return True
        raise


def _blocks_of(file: IO[bytes]) -> Iterator[bytes]:
    with file:
        file.seek(0)
        while block := file.read(BLOCK):
            yield block


def routes(backend: Backend, figures: LabellingFigures) -> APIRouter:
    router = page_router()

    @router.get("/")
    def jobs(request: Request, query: JobsQuery) -> Response:
        found = list_page(backend.database, query.as_filter(), query.page)
        return render(request, "jobs.html", found=found, query=query, statuses=STATUS_FILTERS)

    @router.get("/jobs/{job}")
    def one_job(request: Request, job: str, query: JobQuery) -> Response:
        job_id = full_job_id(backend.database, job)
        options = options_of(backend.database, job_id)
        detail = job_detail(backend.database, job_id)
        shown = figures.for_page(job_id, options, query)
        sent = form_that_made(backend.database, job_id)
        results = None
        unreadable = None
        try:
            results = read_rows(backend, job_id, options, query.rows(), shown["calibrations"])
        except (Damaged, Unavailable) as error:  # the rest of the page needs no store
            unreadable = str(error)
        return render(
            request,
            "job.html",
            notice=notices.of_job(request.query_params.get("done", ""), detail.job),
            detail=detail,
            has_files=bool(sent),
            warnings=sent.warnings if sent else [],
            usual_format=usual_format(backend, detail.job),
            job=detail.job,
            query=query,
            results=results,
            unreadable=unreadable,
            formats=[form for form in FORMATS if form != "loom" or not options.phases],
            **shown,
        )

    @router.get("/jobs/{job}/download")
    def download(job: str, format: str = "", phase: PhaseName = "", failed: bool = False) -> Response:
        job_id = full_job_id(backend.database, job)
        status = job_status(backend.database, job_id)
        form = format or usual_format(backend, status)
        file = write_download(backend, job_id, form, phase, failed)
        name = download_name(status, form, "failed" if failed else phase)
        plain_name = re.sub(r"[^\w .-]", "_", name, flags=re.ASCII)
        headers = {
            "Content-Disposition": f"attachment; filename=\"{plain_name}\"; filename*=UTF-8''{quote(name)}",
            "Content-Length": str(file.seek(0, os.SEEK_END)),
        }
        return StreamingResponse(_blocks_of(file), 200, headers, "application/octet-stream")

    @router.post("/jobs/{job_id}/cancel")
    def cancel(job_id: str) -> Response:
        try:
            lifecycle.cancel(backend, job_id)
        except Unknown:
            raise
        except Refused:
            return after_action(f"/jobs/{job_id}", "too-late")
        return after_action(f"/jobs/{job_id}", "cancelled")

    @router.post("/jobs/{job_id}/retry")
    def retry(job_id: str, asked: Annotated[_Retry, Form()]) -> Response:
        return after_action(
            f"/jobs/{job_id}", "retried" if _retry_once(backend, job_id, asked) else "nothing-to-retry"
        )

    return router
