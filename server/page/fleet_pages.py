"""Serve /workers and /schedules."""

from typing import Annotated

from fastapi import APIRouter, Form, Request, Response

from ...jobs.backend import Backend
from ...jobs.queue.roster import describe_workers
from ...jobs.schedules import definitions, ticks
from . import notices
from .rendering import after_action, page_router, render


def routes(backend: Backend) -> APIRouter:
    router = page_router()

    @router.get("/workers")
    def workers(request: Request) -> Response:
        return render(request, "workers.html", workers=describe_workers(backend))

    @router.get("/schedules")
    def schedules(request: Request, done: str = "", schedule: str = "", tick: str = "") -> Response:
        seen_at = backend.database.clock()
        found = definitions.describe(backend)
        notice = next(
            (notices.of_schedule(done, one, tick) for one in found if one["name"] == schedule), None
        )
        return render(request, "schedules.html", notice=notice, schedules=found, seen_at=seen_at)

    @router.post("/schedules/{name}/pause")
    def pause(name: str) -> Response:
        definitions.pause(backend, name)
        return after_action("/schedules", "paused", schedule=name)

    @router.post("/schedules/{name}/resume")
    def resume(name: str) -> Response:
        definitions.resume(backend, name)
        return after_action("/schedules", "resumed", schedule=name)

    @router.post("/schedules/{name}/run")
    def run_now(name: str, seen_at: Annotated[float | None, Form(allow_inf_nan=False)] = None) -> Response:
        tick = ticks.fire_now(backend, name, unless_since=seen_at)
        return after_action("/schedules", "fired", schedule=name, tick=tick["due_at"])

    return router
