"""Turn a template into a response, and errors into pages."""

import json
from collections.abc import Callable, Coroutine
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import jinja2
from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse
from fastapi.routing import APIRoute
from rich.filesize import decimal

from ...jobs.results.row_text import shortened
from ...jobs.watching.pace import seconds_of
from ...storage.tables import ACTIVE
from ..bodies import EXPLAINED, explain
from . import wording
from .access import COOKIE
from .field_names import fields_named, reworded
from .notices import Notice

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_TEMPLATES.filters |= {
    "as_json": partial(json.dumps, ensure_ascii=False),
    "breakable": wording.breakable,
    "clock": wording.clock,
    "counted": wording.counted,
    "duration": wording.duration,
    "fields_named": fields_named,
    "file_name": wording.file_name,
    "from_now": wording.from_now,
    "mix_ups": wording.mix_ups,
    "model_name": wording.model_name,
    "number": wording.number,
    "percent": wording.percent,
    "reworded": reworded,
    "seconds": seconds_of,
    "sentence": wording.sentence,
    "shortened": shortened,
    "size": decimal,
    "status_word": wording.status_word,
}


def render(
    request: Request, template: str, status_code: int = 200, notice: Notice | None = None, **values: Any
) -> Response:
    html = _TEMPLATES.get_template(template).render(
        values,
        ACTIVE=ACTIVE,
        path=request.url.path,
        link=partial(_link, request),
        notice=notice,
        signed_in=COOKIE in request.cookies,
    )
    # A prompt may hold a lone surrogate.
    return Response(html.encode(errors="backslashreplace"), status_code, media_type="text/html")


def after_action(path: str, done: str, **details: str) -> Response:
    """Redirect to a page that says what was done. `notices.py` has the words."""
    return RedirectResponse(f"{path}?{urlencode({'done': done, **details})}", 303)


def _link(request: Request, **changes: object) -> str:
    """Link to this page, with some of its query changed. None takes a parameter out."""
    query = {**request.query_params, "done": None, **changes}
    kept = urlencode({name: value for name, value in query.items() if value is not None})
    return f"{request.url.path}?{kept}" if kept else request.url.path


class _PageRoute(APIRoute):
    """Answer with a page where the server's other routes would answer with an error in JSON."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_or_explain(request: Request) -> Response:
            try:
                return await handle(request)
            except EXPLAINED as raised:
                explained = await explain(request, raised)
                status = explained.status_code
                message = json.loads(bytes(explained.body))["error"]["message"]
                may_pass = status >= 500 and request.method == "GET"
                return render(
                    request,
                    "error.html",
                    status,
                    status=status,
                    message=message,
                    may_pass=may_pass,
                    was_sent=request.method == "POST",
                )

        return handle_or_explain


def page_router() -> APIRouter:
    return APIRouter(route_class=_PageRoute, include_in_schema=False)
