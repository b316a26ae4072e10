"""Whether cost grows faster than the work, on Postgres and Redis.

No model runs, and the store is a folder. Their costs are the same for each row, and would only hide the database's.
"""

import json
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from batchline.jobs.leases import LeaseHolder
from batchline.jobs.protocol.endings import Answered
from batchline.jobs.queue.offers import Offers
from batchline.jobs.queue.shards import Part, read_entries
from batchline.jobs.queue.work import LeasedShard, Pin, Queue
from tests.support.servers import Servers, program
from tests.support.site import Site

from ..measuring import new_site, peak_memory
from ..tables import Plan, Table, times


@dataclass(frozen=True)
class Cost:
    """What one step of a job costs."""

    seconds: float  # for each row
    peak: int  # bytes

    def __str__(self) -> str:
        return f"{self.seconds * 1e6:,.0f} µs, {self.peak / 1e6:,.0f} MB"


def prepare() -> None:
    for name in ("postgres", "redis-server", "weed"):
        program(name)


def write_job(path: Path, rows: int) -> Path:
    with path.open("w") as file:
        for row in range(rows):
            body = f'{{"model": "m", "prompt": "row {row * 7919 % rows}", "max_tokens": 1}}'
            file.write(f'{{"custom_id": "request-{row}", "url": "/v1/completions", "body": {body}}}\n')
    return path


def command(site: Site, rows: int, *arguments: object) -> Cost:
    began = time.perf_counter()
    process = site.start(*arguments)
    peak = peak_memory(process, every=0.25)
    if process.returncode:
        raise SystemExit(process.output())
    return Cost((time.perf_counter() - began) / rows, peak)


def commit_all(site: Site, rows: int) -> Cost:
    """Look, claim, read, write and commit as a worker does. Each row's answer is made up."""
    backend = site.backend
    offers = Offers(backend.database, "committer", ["default"])
    queue = Queue(backend, LeaseHolder(backend, "committer"))
    process = psutil.Process()
    answer = Answered("m", 0, {"id": 0, "choices": [{"text": "a", "finish_reason": "stop", "token_ids": []}]})
    peak = 0
    began = time.perf_counter()
    while found := offers.look():
        shard = queue.claim(found[0], Pin(None, "weights", "float32"))
        assert isinstance(shard, LeasedShard)
        part = Part(shard.offer.job_id)
        for entry in read_entries(backend.store, shard.key, shard.sha256):
            part.add(entry, "plain", answer)
        queue.commit(shard, part.write(backend.store))
        peak = max(peak, process.memory_info().rss)
    return Cost((time.perf_counter() - began) / rows, peak)


def one_large_job(servers: Servers, rows: int) -> dict[str, Cost]:
    with new_site(servers, store_url=None) as site:
        path = write_job(site.folder / "job.jsonl", rows)
        costs = {
            "`submit`": command(site, rows, "submit", path),
            "A worker's claims and commits": commit_all(site, rows),
        }
        [job] = site.client.list("finished")
        costs["`results`"] = command(site, rows, "results", job["id"], "-o", "results.jsonl")
        with path.open() as given, (site.folder / "results.jsonl").open() as found:
            if any(
                json.loads(row) != json.loads(line)["request"] for row, line in zip(given, found, strict=True)
            ):
                raise SystemExit("the rows did not all come back, once and in order")
    return costs


def measure(plan: Plan) -> Table:
    small, large = plan.size(20_000, smoke=100), plan.size(200_000, smoke=1000)
    with Servers() as servers:
        few, many = one_large_job(servers, small), one_large_job(servers, large)
    lines = [
        [step, str(few[step]), str(many[step]), times(many[step].seconds / few[step].seconds)] for step in few
    ]
    return Table(
        ["Time per row, peak memory", f"{small:,} rows", f"{large:,} rows", "Ratio"],
        lines,
    )
