"""Serve the figures of a labelling job, on its page and at /api/jobs/JOB/labels."""

from dataclasses import asdict
from typing import Any

from fastapi import APIRouter, Response

from ...jobs.backend import Backend
from ...jobs.labelling.calibration import Calibration
from ...jobs.labelling.counting import LabelCounter, Subject
from ...jobs.labelling.gold import calibrating_columns
from ...jobs.protocol.options import JobOptions
from ...jobs.queue.lifecycle import options_of
from ...jobs.queue.names import full_job_id
from ...storage.errors import Refused
from ..bodies import JsonResponse
from .queries import JobQuery


class LabellingFigures:
    """Own the counter that keeps the figures of the jobs that are being looked at."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._counter = LabelCounter(backend)

    def for_page(self, job_id: str, options: JobOptions, query: JobQuery) -> dict[str, Any]:
        """Collect what job.html needs to show a job's labels, and the calibrations with which to show its rows."""
        subject = _subject(job_id, options, query) if options.label_sets else None
        report = self._counter.report(subject, options) if subject else None
        shown = {"questions": list(options.label_sets), "subject": subject, "labels": report}
        return shown | {"calibrations": report.calibrations if report else {}}

    def calibrations(self, job_id: str, options: JobOptions, query: JobQuery) -> dict[str, Calibration]:
        """Return those that have been fitted so far, with which to show the job's rows."""
        if not calibrating_columns(options):
            return {}
        return self._counter.report(_subject(job_id, options, query), options).calibrations

    def routes(self) -> APIRouter:
        router = APIRouter(prefix="/api", include_in_schema=False)

        @router.get("/jobs/{job}/labels")
        def labels(job: str, query: JobQuery) -> Response:
            job_id = full_job_id(self._backend.database, job)
            options = options_of(self._backend.database, job_id)
            subject = _subject(job_id, options, query)
            report = self._counter.report(subject, options)
            state = {
                "question": subject.question or None,
                "complete": report.complete,
                "problem": report.problem,
            }
            return JsonResponse(state | {"figures": report.figures and asdict(report.figures)})

        return router


def _subject(job_id: str, options: JobOptions, query: JobQuery) -> Subject:
    """Choose the first question with labels, unless the query names another."""
    if options.phases:
        raise Refused("the page counts no labels of a job of phases. Use `batchline evaluate`, or a query.")
    if not (names := list(options.label_sets)):
        raise Refused("the job has no labels. Submit one with --labels, or with a task that has some.")
    if query.question and query.question not in names:
        raise Refused(f"the job has no question {query.question[:60]!r} with labels.")
    return Subject(job_id, query.question or names[0], query.gold)
