"""How long an urgent job of one row (16 tokens in, 1 out) takes while a bulk job runs, by phase.

gpt2 and SmolLM2-135M take each part in turn, so every set-up has the same bulk steps and the same urgent rows.
"""

import argparse
import random
import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from datetime import datetime
from itertools import pairwise

from tests.support.ranks import SMOL
from tests.support.servers import Servers, until
from tests.support.site import Site

from .measuring import machine
from .workloads import prose

MODELS = ("openai-community/gpt2", SMOL)
WORKER = ("worker", "--device", "cpu")
PHASES = ("Submit", "Until claimed", "Bulk step, switch or load", "Compute and save", "Read")


def urgent(site: Site, model: str, rng: random.Random) -> list[float]:
    file = site.file([{"prompt": prose(rng, 16), "max_tokens": 1}])
    began = time.time()
    job = site.client.submit(file, model=model, priority=10)
    while (status := site.client.status(job))["status"] != "finished":
        time.sleep(0.02)
    [_] = site.client.results(job)
    times = [
        began,
        *(datetime.fromisoformat(event["at"]).timestamp() for event in status["history"]),
        time.time(),
    ]
    return [1000 * (end - start) for start, end in pairwise(times)]


def bulk_step(site: Site, model: str, rows: list[dict[str, object]]) -> float:
    site.finish(job := site.submit(rows, model=model, profile="trace"))
    site.await_idle()
    events = site.client.trace(job)["traceEvents"]
    return statistics.median(event["dur"] for event in events if event["name"] == "compute") / 1000


def measure(site: Site, switches: int) -> None:
    rng, waits, steps = random.Random(0), defaultdict(list), []
    rows = [{"prompt": prose(rng, 128), "max_tokens": 1} for _ in range(8000)]
    for busy, other in (MODELS, MODELS[::-1]):
        worker = site.start(*WORKER, "--preload", busy, "--preload", other)
        until(lambda worker=worker: worker.output().count(" loaded ") == 2)
        steps.append(bulk_step(site, busy, rows[-100:]))
        site.await_rows(bulk := site.submit(rows, model=busy))
        for _ in range(switches // 2):
            for name, model in (("Already active", busy), ("From the host cache", other)):
                time.sleep(0.5 + rng.random())
                waits[name].append(urgent(site, model, rng))
        for _ in range(switches // 2):
            worker.kill()
            worker.wait()
            worker = site.start(*WORKER)
            waits["Worker restarted"].append(urgent(site, other, rng))
            # A new one each time, since a job whose workers keep dying before they save a row is failed.
            site.client.cancel(bulk)
            bulk = site.submit(rows[:1000], model=busy)
        site.client.cancel(bulk)
        site.stop(worker)
    print(f"\n{machine()}. Milliseconds; a bulk step takes {statistics.mean(steps):.0f}.\n")
    print("| Model | Mean | Deviation | p95 |", " | ".join(PHASES), "|")
    print("|---" * (4 + len(PHASES)) + "|")
    for name, phases in waits.items():
        totals = list(map(sum, phases))
        spread = statistics.stdev(totals), statistics.quantiles(totals, n=20, method="inclusive")[-1]
        cells = [statistics.mean(totals), *spread, *map(statistics.mean, zip(*phases, strict=True))]
        print(f"| {name} |", " | ".join(f"{cell:,.0f}" for cell in cells), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--switches", type=int, default=30)
    parser.add_argument("--service", action="store_true", help="on Postgres, Redis and S3")
    given = parser.parse_args()
    with ExitStack() as stack:
        servers = stack.enter_context(Servers()) if given.service else None
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        measure(stack.enter_context(Site(folder, servers, lease_seconds=30)), given.switches)


if __name__ == "__main__":
    main()
