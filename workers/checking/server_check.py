"""Find out what another engine's server is, and what it does differently from our own engine."""

import itertools
import json
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace

from ...engine.requests import Refusal, Request, Result
from ...jobs.http_client import wait_for
from ...jobs.protocol.options import JobOptions
from ...jobs.settings import Settings
from ...models.checkpoints.files import Checkpoint
from ...models.errors import ModelError
from ..engine_client import EngineClient
from ..remote.connection import Connection
from ..remote.engine import RemoteEngine
from ..remote.fetching import EngineFetcher
from ..remote.options import RemoteOptions
from ..remote.routes import Route
from ..remote.sending.verdicts import FORBIDDEN, KEY_IS_WRONG
from .conformance import Case, Cases, completion, first_choice, run_cases
from .doctor import Finding

DOWN_SECONDS = 15
ROWS_SECONDS = 35  # for all of them
_OTHER_TASKS = [
    Case("continues prompts", "", [completion()]),
    Case("embeds", "", [{"custom_id": "a", "url": "/v1/embeddings", "body": {"input": "a"}}]),
    Case("classifies", "", [{"custom_id": "a", "url": "/v1/classify", "body": {"input": "a"}}]),
    Case("scores pairs", "", [{"text_1": "a", "text_2": "b"}]),
]


class TimedRows:
    """Own the time that is left for one model's rows on an engine. A row that is not answered in it fails."""

    def __init__(self, engine: EngineClient, model: Checkpoint, seconds: float) -> None:
        self._engine = engine
        self._model = model
        self._deadline = time.monotonic() + seconds
        self._ids = itertools.count()

    def __call__(self, requests: list[Request]) -> list[Result]:
        """Return each request's result, in order. Raises Unloadable."""
        requests = [replace(request, id=next(self._ids)) for request in requests]
        self._engine.add(self._model, requests)
        results: dict[int, Result] = {}
        while len(results) < len(requests) and time.monotonic() < self._deadline:
            results |= {result["id"]: result for result in self._engine.poll(0.01)}
        self._engine.abort([request.id for request in requests if request.id not in results])
        late = Refusal("the engine did not answer in time.", code="timeout")
        return [results.get(request.id) or late.result(request.id) for request in requests]


def check_server(options: RemoteOptions, settings: Settings, model: str | None) -> Iterator[Finding]:
    """Try a model on the server at a URL, or else the first that it lists."""
    listed = wait_for(_first_model(options, bool(model)))
    if isinstance(listed, Finding):
        yield listed
        return
    if not (model := model or listed):
        detail = f"{options.identity} answers, and lists no models. Pass --model to try some rows on it"
        yield Finding("engine", detail, is_note=True)
        return
    with closing(RemoteEngine(replace(options, down_seconds=DOWN_SECONDS))) as engine:
        try:
            checkpoint = EngineFetcher(engine, settings).describe(model, JobOptions())
            route = engine.meet(checkpoint, insists=True)
            assert route
            yield Finding("engine", f"{options.identity} is {route.server.name}")
            yield _how_rows_go(route)
            yield from _try_rows(route, model, TimedRows(engine, checkpoint, ROWS_SECONDS))
        except ModelError as error:
            remedy = "Correct --model, --engine or the setting engine_api_key, or see the server's log."
            yield Finding("rows", f"{model} cannot run: {error}", remedy)


async def _first_model(options: RemoteOptions, has_model: bool) -> Finding | str | None:
    """Name the first model that a server lists, or find that it cannot be asked."""
    connection = Connection(options.url or "", options)
    try:
        reply = await connection.request("/models", None, DOWN_SECONDS)
    finally:
        await connection.close()
    cause = connection.describe(reply)
    if reply.status in (*KEY_IS_WRONG, FORBIDDEN):
        problem = "refuses the key" if options.key else "wants a key"
        remedy = "Put the right one in BATCHLINE_ENGINE_API_KEY, or in the setting engine_api_key."
        return Finding("engine", f"{options.identity} {problem}: {cause}", remedy)
    if not reply.status:
        remedy = "Start it, or correct --engine. Most URLs end in /v1."
        return Finding("engine", f"{options.identity} does not answer: {cause}", remedy)
    with suppress(ValueError, LookupError, TypeError):
        return str(json.loads(reply.body)["data"][0]["id"])
    if reply.status == 200 or has_model:
        return None
    remedy = "Correct --engine, which mostly ends in /v1. If the server has no such list, pass --model."
    return Finding("engine", f"{options.identity} does not list its models: {cause}", remedy)


def _how_rows_go(route: Route) -> Finding:
    if route.by_tokens:
        return Finding("prompts", f"rows for {route.model} go as token ids, made and read by batchline")
    why = route.why_text or "only vLLM and SGLang are known to take token ids"
    detail = (
        f"rows for {route.model} go as text, since {why}. The server's own chat template and parsers apply"
    )
    return Finding("prompts", detail, is_note=True)


def _try_rows(route: Route, model: str, run: TimedRows) -> Iterator[Finding]:
    suite = Cases(route.server.takes_template_options)
    [opening] = run_cases([suite.opening], model, run)
    if problem := suite.opening.difference(opening):
        yield _without_chats(problem, model, run)
        return
    if not first_choice(opening[0])["text"]:
        detail = (
            "a short chat gets no text, as from a model that always thinks first, so nothing more was tried"
        )
        yield Finding("rows", detail, is_note=True)
        return
    cases = suite.after(opening)
    alike, late = [], []
    for case, results in zip(cases, run_cases(cases, model, run), strict=True):
        if any("error" in result and result["error"]["code"] == "timeout" for result in results):
            late.append(case.name)
        elif difference := case.difference(results):
            yield Finding(case.name, difference, is_note=True)
        else:
            alike.append(case.name)
    if late:
        yield Finding("rows", f"not answered within {ROWS_SECONDS} s: {', '.join(late)}", is_note=True)
    if judged := len(cases) - len(late):
        yield Finding("rows", f"{len(alike)} of {judged} cases work as on batchline's own engine")


def _without_chats(problem: str, model: str, run: TimedRows) -> Finding:
    """Find what a model does, given that it answers no chat."""
    tried = zip(_OTHER_TASKS, run_cases(_OTHER_TASKS, model, run), strict=True)
    if done := [case.name for case, results in tried if not case.difference(results)]:
        return Finding("rows", f"{model} {' and '.join(done)}. As for chats, {problem}", is_note=True)
    remedy = "See the server's log, or try another model with --model."
    return Finding("rows", f"{model} answers no kind of row. As for chats, {problem}", remedy)
