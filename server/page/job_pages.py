"""Serve / and /jobs/: the list of jobs, one job, its downloads, and cancelling and retrying it."""

import os
from collections.abc import Iterator
from typing import IO

from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse

from ...jobs.api.uploads import BLOCK
from ...jobs.backend import Backend
from ...jobs.outputs.export import FORMATS
from ...jobs.phases import retrying
from ...jobs.queue import lifecycle
from ...jobs.queue.lifecycle import options_of
from ...jobs.queue.names import full_job_id
from ...jobs.watching.downloads import write_download
from ...jobs.watching.overview import STATUS_FILTERS, job_detail, list_page
from ...jobs.watching.table_pages import read_rows
from ...storage.errors import Damaged, Unavailable
from .labelling import LabellingFigures
from .queries import JobQuery, JobsQuery, PhaseName
from .rendering import after_action, page_router, render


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
        results = None
        unreadable = None
        try:
            results = read_rows(backend, job_id, options, query.rows(), shown["calibrations"])
        except (Damaged, Unavailable) as error:  # the rest of the page needs no store
            unreadable = str(error)
        return render(
            request,
            "job.html",
            detail=detail,
            job=detail.job,
            query=query,
            results=results,
            unreadable=unreadable,
            formats=[form for form in FORMATS if form != "loom" or not options.phases],
            **shown,
        )

    @router.get("/jobs/{job}/download")
    def download(job: str, format: str = "jsonl", phase: PhaseName = "", failed: bool = False) -> Response:
        job_id = full_job_id(backend.database, job)
        form = format or "jsonl"
        file = write_download(backend, job_id, form, phase, failed)
        suffix = "loom.json" if form == "loom" else form
        name = ".".join(filter(None, [job_id, "failed" if failed else phase, suffix]))
        headers = {
            "Content-Disposition": f'attachment; filename="{name}"',
            "Content-Length": str(file.seek(0, os.SEEK_END)),
        }
        return StreamingResponse(_blocks_of(file), 200, headers, "application/octet-stream")

    @router.post("/jobs/{job_id}/cancel")
    def cancel(job_id: str) -> Response:
        lifecycle.cancel(backend, job_id)
        return after_action(f"/jobs/{job_id}", "cancelled")

    @router.post("/jobs/{job_id}/retry")
    def retry(job_id: str) -> Response:
        rows = retrying.retry(backend, job_id, {})
        return after_action(f"/jobs/{job_id}", "retried" if rows else "nothing-to-retry")

    return router
