"""Serve the page's data as JSON under /api/. It only reads."""

from dataclasses import asdict

from fastapi import APIRouter, Response

from ...jobs.backend import Backend
from ...jobs.queue.lifecycle import options_of
from ...jobs.queue.names import full_job_id
from ...jobs.queue.roster import describe_workers
from ...jobs.schedules import definitions
from ...jobs.watching.overview import WatchedJob, job_detail, list_page
from ...jobs.watching.table_pages import read_rows
from ..bodies import JsonResponse
from .labelling import LabellingFigures
from .queries import JobQuery, JobsQuery


def _flat(watched: WatchedJob) -> dict[str, object]:
    """Return what `status --json` prints, with the other fields beside its own."""
    fields = asdict(watched)
    return fields.pop("job") | fields


def routes(backend: Backend, figures: LabellingFigures) -> APIRouter:
    router = APIRouter(prefix="/api", include_in_schema=False)

    @router.get("/jobs")
    def jobs(query: JobsQuery) -> Response:
        found = list_page(backend.database, query.as_filter(), query.page)
        return JsonResponse(vars(found) | {"jobs": [_flat(watched) for watched in found.jobs]})

    @router.get("/jobs/{job}")
    def one_job(job: str) -> Response:
        return JsonResponse(_flat(job_detail(backend.database, full_job_id(backend.database, job))))

    @router.get("/jobs/{job}/results")
    def results(job: str, query: JobQuery) -> Response:
        job_id = full_job_id(backend.database, job)
        options = options_of(backend.database, job_id)
        page = read_rows(backend, job_id, options, query.rows(), figures.calibrations(job_id, options, query))
        return JsonResponse(asdict(page))

    @router.get("/workers")
    def workers() -> Response:
        return JsonResponse({"workers": describe_workers(backend)})

    @router.get("/schedules")
    def schedules() -> Response:
        return JsonResponse({"schedules": definitions.describe(backend)})

    return router
