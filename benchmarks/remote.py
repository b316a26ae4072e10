"""`run --engine` against a bare asyncio client, on the same server. The client gets the better of two concurrencies."""

import asyncio
import multiprocessing
import random
import shlex
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import aiohttp
from aiohttp import web

from tests.support.engines import TRANSFORMERS_SERVE, as_gguf, llama_server
from tests.support.ranks import SMOL, checkpoint
from tests.support.scripted_server import completion
from tests.support.servers import free_ports
from tests.support.site import Site

from .measuring import choose, compute_seconds

_WORDS = ("card", "late", "order", "refund", "broken", "fine", "again", "please", "never", "quickly")
_seeds = count()


def make_rows(model: str, rows: int) -> list[dict[str, Any]]:
    """No two calls give the same, so that a server's cache helps neither side."""
    rng = random.Random(next(_seeds))
    prompts = (
        f"Write a long story about these words: {' '.join(rng.choices(_WORDS, k=20))}" for _ in range(rows)
    )
    settings = {"model": model, "max_tokens": 12, "temperature": 0}
    return [{"messages": [{"role": "user", "content": prompt}], **settings} for prompt in prompts]


async def bare_client(url: str, rows: list[dict[str, Any]], concurrency: int) -> float:
    """Rows a second."""
    waiting = iter(rows)

    async def keep_sending(session: aiohttp.ClientSession) -> None:
        for row in waiting:
            async with session.post(f"{url}/chat/completions", json=row, raise_for_status=True) as response:
                await response.json()

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        began = time.perf_counter()
        await asyncio.gather(*(keep_sending(session) for _ in range(concurrency)))
        return len(rows) / (time.perf_counter() - began)


def compare(name: str, port: int, model: str, rows: int, runs: int) -> None:
    url = f"http://127.0.0.1:{port}/v1"
    for _ in range(600):
        try:
            asyncio.run(bare_client(url, make_rows(model, 2), 1))
            break
        except aiohttp.ClientError:
            time.sleep(0.5)
    rates: dict[int | str, list[float]] = {"batchline": [], 8: [], 64: []}
    with tempfile.TemporaryDirectory() as folder, Site(folder, lease_seconds=30) as site:
        for _ in range(runs):
            for concurrency in (8, 64):
                rates[concurrency].append(asyncio.run(bare_client(url, make_rows(model, rows), concurrency)))
            site.cli("run", site.file(make_rows(model, rows)), "-o", "results.jsonl", "--engine", url)
            rates["batchline"].append(rows / compute_seconds(site.client.list(limit=1)[0]))
    ours, *bare = map(statistics.median, rates.values())
    print(
        f"{name}: {ours:,.2f} rows/s, and the bare client {max(bare):,.2f}: {ours / max(bare):.1%}",
        flush=True,
    )


@contextmanager
def serving(command: str, model: str) -> Iterator[int]:
    [port] = free_ports(1)
    arguments = [word.format(port=port, model=model) for word in shlex.split(command)]
    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            yield port
        finally:
            server.kill()


def answer_at_once(port: int) -> None:
    async def answer(request: web.Request) -> web.Response:
        await request.json()
        return web.json_response(completion("an answer"))

    app = web.Application()
    app.router.add_post("/v1/chat/completions", answer)
    web.run_app(app, host="127.0.0.1", port=port, print=None, backlog=2048)


def instant(runs: int) -> None:
    [port] = free_ports(1)
    server = multiprocessing.get_context("spawn").Process(target=answer_at_once, args=[port], daemon=True)
    server.start()
    compare("a server that answers at once", port, "m", 20_000, runs)
    server.kill()


def llama_cpp(runs: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        model = str(as_gguf(checkpoint(SMOL).folder, Path(folder, "smol.gguf")))
        with serving(llama_server("-c", 2048), model) as port:
            compare("llama.cpp", port, model, 32, runs)


def transformers_serve(runs: int) -> None:
    model = str(checkpoint(SMOL).folder)
    with serving(TRANSFORMERS_SERVE, model) as port:
        compare("transformers serve", port, model, 20, runs)


if __name__ == "__main__":
    choose(__doc__, [instant, llama_cpp, transformers_serve])
