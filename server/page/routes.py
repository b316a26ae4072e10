"""Collect the page's routes. None is in the OpenAPI schema, which describes the API that OpenAI's clients call."""

from pathlib import Path

from fastapi import FastAPI
from starlette.staticfiles import StaticFiles

from ...jobs.backend import Backend
from ..options import ServerOptions
from . import fleet_pages, job_pages, json_api, signing_in
from .form import routes as form
from .labelling import LabellingFigures


def add_page(app: FastAPI, backend: Backend, options: ServerOptions) -> None:
    """Add the page's routes. A new path must also be one that `access.is_page` knows."""
    figures = LabellingFigures(backend)
    app.include_router(job_pages.routes(backend, figures))
    app.include_router(fleet_pages.routes(backend))
    app.include_router(form.routes(backend, options))
    app.include_router(signing_in.routes(backend.settings.api_key))
    app.include_router(json_api.routes(backend, figures))
    app.include_router(figures.routes())
    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
