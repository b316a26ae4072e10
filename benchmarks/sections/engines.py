"""`run --engine` against a bare asyncio client, on the same server."""

import asyncio
import multiprocessing
import random
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count, cycle
from typing import Any

import aiohttp
from aiohttp import web

from tests.support.engines import as_gguf, llama_server, serving
from tests.support.ranks import SMOL, checkpoint
from tests.support.scripted_server import completion
from tests.support.servers import free_ports, program, until
from tests.support.site import Site

from ..measuring import Run, compute_seconds, interleaved, new_site
from ..tables import Plan, Table, times

CONCURRENCIES = (8, 64)  # of the bare client. Each run takes the next, and the fastest run counts
_WORDS = ("card", "late", "order", "refund", "broken", "fine", "again", "please", "never", "quickly")
_seeds = count()


def prepare() -> None:
    checkpoint(SMOL)
    program("llama-server")


def make_rows(model: str, rows: int) -> list[dict[str, Any]]:
    """Make other rows at each call, so that a server's cache helps neither side."""
    rng = random.Random(next(_seeds))
    prompts = (
        f"Write a long story about these words: {' '.join(rng.choices(_WORDS, k=20))}" for _ in range(rows)
    )
    settings = {"model": model, "max_tokens": 12, "temperature": 0}
    return [{"messages": [{"role": "user", "content": prompt}], **settings} for prompt in prompts]


async def bare_client(url: str, rows: list[dict[str, Any]], concurrency: int) -> Run:
    waiting = iter(rows)

    async def keep_sending(session: aiohttp.ClientSession) -> None:
        for row in waiting:
            async with session.post(f"{url}/chat/completions", json=row, raise_for_status=True) as response:
                await response.json()

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        began = time.perf_counter()
        await asyncio.gather(*(keep_sending(session) for _ in range(concurrency)))
        return Run(time.perf_counter() - began, 0, {})


def compare(site: Site, url: str, model: str, rows: int, runs: int) -> list[str]:
    concurrencies = cycle(CONCURRENCIES)

    def bare() -> Run:
        return asyncio.run(bare_client(url, make_rows(model, rows), next(concurrencies)))

    def ours() -> Run:
        site.cli("run", site.file(make_rows(model, rows)), "-o", "results.jsonl", "--engine", url)
        return Run(compute_seconds(site.client.list(limit=1)[0]), 0, {})

    asyncio.run(bare_client(url, make_rows(model, 2), 1))  # to warm the server up
    run, base = interleaved({"batchline": ours, "the bare client": bare}, runs).values()
    return [f"{rows:,}", f"{rows / run.seconds:,.1f}", times(base.seconds / run.seconds)]


def answer_at_once(port: int) -> None:
    async def answer(request: web.Request) -> web.Response:
        await request.json()
        return web.json_response(completion("an answer"))

    app = web.Application()
    app.router.add_post("/v1/chat/completions", answer)
    web.run_app(app, host="127.0.0.1", port=port, print=None, backlog=2048)


@contextmanager
def instant_server() -> Iterator[str]:
    """Start a server that answers at once, and give its URL."""
    [port] = free_ports(1)
    server = multiprocessing.get_context("spawn").Process(target=answer_at_once, args=[port])

    def is_listening() -> bool:
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True
        return False

    server.start()
    try:
        until(is_listening, what="the server starting")
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        server.kill()


def measure(plan: Plan) -> Table:
    with new_site() as site:
        model = str(as_gguf(checkpoint(SMOL).folder, site.folder / "smol.gguf"))
        with serving(llama_server("-c", 2048), model) as url:
            real = compare(site, url, model, plan.size(24, smoke=2), plan.runs)
        with instant_server() as url:
            instant = compare(site, url, "m", plan.size(10_000, smoke=50), plan.runs)
    titles = ["Server", "Rows", "Rows a second", "Against the bare client's speed"]
    return Table(titles, [["llama.cpp", *real], ["One that answers at once", *instant]])
