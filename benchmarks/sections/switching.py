"""How long an urgent job of one row (16 tokens in, 1 out) takes while a bulk job keeps the worker busy."""

import random
import statistics
import time
from collections import defaultdict

from tests.support.ranks import SMOL, checkpoint
from tests.support.servers import until
from tests.support.site import Site

from ..measuring import await_finish, new_site
from ..tables import Plan, Table
from ..workloads import prose

OTHER = "openai-community/gpt2"
CASES = {"The bulk job's": SMOL, "Another (gpt2), from the model cache": OTHER}


def prepare() -> None:
    checkpoint(SMOL)
    checkpoint(OTHER)


def urgent_seconds(site: Site, model: str, prompt: str) -> float:
    """Time a row from submitting it to reading its result."""
    file = site.file([{"prompt": prompt, "max_tokens": 1}])
    began = time.perf_counter()
    job = site.client.submit(file, model=model, priority=10)
    await_finish(site, job)
    [_] = site.client.results(job)
    return time.perf_counter() - began


def measure(plan: Plan) -> Table:
    rng, waits, tries = random.Random(0), defaultdict(list), plan.size(10, smoke=1)
    with new_site() as site:
        worker = site.start("worker", "--device", "cpu", "--preload", SMOL, "--preload", OTHER)
        until(lambda: worker.output().count(" loaded ") == 2, 600, "both models loading")
        bulk = site.submit([{"prompt": prose(rng, 128), "max_tokens": 1} for _ in range(8000)], model=SMOL)
        site.await_rows(bulk)
        for _ in range(tries):
            for case, model in CASES.items():
                time.sleep(0.3 + 0.4 * rng.random())  # so that it arrives at any point of a bulk step
                waits[case].append(urgent_seconds(site, model, prose(rng, 16)))
        if site.client.status(bulk)["status"] == "finished":
            raise SystemExit("the bulk job ended before the urgent ones did")
    lines = [
        [case, f"{statistics.median(own) * 1000:,.0f}", f"{max(own) * 1000:,.0f}"]
        for case, own in waits.items()
    ]
    return Table(["The urgent row's model", f"Median of {tries}, ms", "Slowest, ms"], lines)
