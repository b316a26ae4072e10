"""The same rows through `batchline serve` as a batch and as direct requests, on SQLite and on the servers."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count
from typing import Any

from tests.support.ranks import SMOL, checkpoint
from tests.support.servers import Servers, program, until
from tests.support.serving import Api, batch_rows
from tests.support.site import Site

from ..measuring import Run, interleaved, new_site, speed
from ..tables import Plan, Table
from ..workloads import make_rows

_turns = count(100)


def prepare() -> None:
    checkpoint(SMOL)
    for name in ("postgres", "redis-server", "weed"):
        program(name)


def make_bodies(rows: int) -> list[dict[str, Any]]:
    """Start each call's prompts with another number, so that no run finds the last one's in the prefix cache."""
    turn = next(_turns)
    settings = {"model": SMOL, "temperature": 0}
    return [row | settings | {"prompt": f"{turn} {row['prompt']}"} for row in make_rows("mixed", rows)]


def await_finish(site: Site, job: str, seconds: float = 600) -> None:
    """Wait for a job, and look more often than `Client.wait` does, since the wait is being timed."""
    deadline = time.monotonic() + seconds
    while (status := site.client.status(job)["status"]) != "finished":
        if status in ("failed", "cancelled") or time.monotonic() > deadline:
            raise SystemExit(f"the job did not finish: it is {status}")
        time.sleep(0.03)


def as_batch(api: Api, rows: int) -> Run:
    lines = [line | {"body": body} for line, body in zip(batch_rows(rows), make_bodies(rows), strict=True)]
    began = time.perf_counter()
    batch = api.batch(lines)
    await_finish(api.site, batch.id)
    return Run(time.perf_counter() - began, 0, {"completion": api.ended(batch).usage.output_tokens})


def as_requests(api: Api, rows: int) -> Run:
    """Send every row at once, each from a caller of its own."""
    bodies = make_bodies(rows)
    with ThreadPoolExecutor(rows) as callers:
        began = time.perf_counter()
        answers = list(callers.map(lambda body: api.call("POST", "/v1/completions", body)[1], bodies))
    return Run(
        time.perf_counter() - began,
        0,
        {"completion": sum(answer["usage"]["completion_tokens"] for answer in answers)},
    )


def serve(site: Site) -> Api:
    """Start a server and a worker, and wait until they have answered a row."""
    site.start("worker", "--device", "cpu", "--preload", SMOL)
    api = Api(site)
    until(lambda: api.openai.models.list().data, 600, "the model loading")
    api.openai.completions.create(model=SMOL, prompt="warm", max_tokens=1)
    return api


def measure(plan: Plan) -> Table:
    rows = plan.size(32, smoke=1)
    ways = {"A batch": as_batch, "Direct requests": as_requests}
    with Servers() as servers, new_site() as embedded, new_site(servers) as shared:
        apis = {"SQLite": serve(embedded), "Postgres, Redis and S3": serve(shared)}
        contenders: dict[str, Callable[[], Run]] = {
            f"{way} on {place}": partial(send, api, rows)
            for way, send in ways.items()
            for place, api in apis.items()
        }
        runs = interleaved(contenders, plan.runs)
    base = runs["A batch on SQLite"]
    lines = [[way, *(speed(runs[f"{way} on {place}"], base) for place in apis)] for way in ways]
    return Table([f"{rows} mixed rows", *apis], lines)
