"""A million rows through the service, and many claimers on Postgres. The model is tiny: it is not the subject."""

import argparse
import gc
import json
import multiprocessing
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import psutil
import transformers

from batchline.jobs import Client
from batchline.jobs.queue.leases import LeaseHolder
from batchline.jobs.queue.offers import Offers
from batchline.jobs.queue.work import Queue
from batchline.storage.tables import COUNTERS
from tests.support.servers import Servers
from tests.support.site import Site
from tests.support.tiny import make_tiny

from .measuring import machine, peak_memory


def write_job(path: Path, model: Path, rows: int) -> Path:
    with path.open("w") as file:
        for row in range(rows):
            body = {
                "model": str(model),
                "prompt": f"row {row * 7919 % rows}",
                "max_tokens": 1,
                "temperature": 0,
            }
            file.write(
                json.dumps(
                    {"custom_id": f"request-{row}", "method": "POST", "url": "/v1/completions", "body": body}
                )
                + "\n"
            )
    return path


def command(site: Site, rows: int, *arguments: object) -> str:
    began = time.perf_counter()
    peak = peak_memory(process := site.start(*arguments))
    seconds = time.perf_counter() - began
    if process.returncode:
        raise SystemExit(process.output())
    print(f"{arguments[0]}: {seconds:.1f} s, {rows / seconds:,.0f} rows/s, {peak / 1e6:.0f} MB", flush=True)
    return process.output().strip()


def work(site: Site, job: str, rows: int) -> None:
    worker, began = site.worker("--kv-cache", "64MB", "--max-batch-tokens", 2048), time.perf_counter()
    for mark in (rows // 10, rows // 2, rows):
        while site.saved(job) < mark and worker.poll() is None:
            time.sleep(1)
        sizes = [
            f"{one.memory_info().rss / 1e6:.0f} MB" for one in (psutil.Process(worker.pid), *worker.ranks())
        ]
        print(
            f"worker and rank at {mark:,} rows, {time.perf_counter() - began:.0f} s: {' and '.join(sizes)}",
            flush=True,
        )
    site.stop(worker)


def many_rows(site: Site, rows: int, reuse: bool) -> None:
    model = make_tiny(site.folder / "model", num_hidden_layers=1)
    path = write_job(site.folder / "job.jsonl", model, rows)
    for _ in range(1 + reuse):
        job = command(site, rows, "submit", path, *["--reuse"] * reuse)
        work(site, job, rows)
        print(site.client.status(job)["rows"])
    began = time.perf_counter()
    site.cli("status", job)
    print(f"status: {time.perf_counter() - began:.2f} s")
    command(site, rows, "results", job, "-o", "results.jsonl")
    with (site.folder / "results.jsonl").open() as lines:
        in_order = sum(json.loads(line)["custom_id"] == f"request-{row}" for row, line in enumerate(lines))
    if in_order != rows:
        raise SystemExit(f"only {in_order:,} rows came back in their places")


def _claim_all(settings: dict[str, Any], sizes: dict[int, int], name: str, start: Any, claimed: Any) -> None:
    backend = Client(**settings)._backend
    queue = Queue(backend, LeaseHolder(backend, name))
    [offer] = Offers(backend.database, ["default"]).look()
    mine = []
    start.wait()
    while shard := queue.claim(offer):
        shard_id = int(shard.lease.key)
        counts = dict.fromkeys(COUNTERS, 0) | {"succeeded": sizes[shard_id]}
        part = {"key": f"{name}/{shard_id}", "sha256": "", "row_numbers": list(range(sizes[shard_id]))}
        mine.append((shard_id, queue.commit(shard, part | counts)))
    claimed.put(mine)


def many_claimers(site: Site, claimers: int) -> None:
    job = site.client.submit(write_job(site.folder / "job.jsonl", Path("/model"), 500_000))
    with site.backend.database.read() as connection:
        sizes = dict(connection.exec_driver_sql("SELECT id, rows FROM shards WHERE open").all())
    site.backend.database.close()
    gc.freeze()  # or each claimer's first collection would copy all of this process
    context = multiprocessing.get_context("fork")
    start, claimed = context.Barrier(claimers + 1), context.Queue()
    settings = site.backend.settings.model_dump()
    for index in range(claimers):
        context.Process(
            target=_claim_all, args=[settings, sizes, f"w{index}", start, claimed], daemon=True
        ).start()
    start.wait()
    began = time.perf_counter()
    claims = [claim for _ in range(claimers) for claim in claimed.get()]
    seconds = time.perf_counter() - began
    if (
        Counter(claims) != Counter((shard, True) for shard in sizes)
        or site.client.status(job)["status"] != "finished"
    ):
        raise SystemExit("a shard was held twice, or never")
    print(
        f"{claimers} claimers: each of {len(sizes):,} shards held once; "
        f"{len(claims) / seconds:,.0f} claims and as many commits a second"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--claimers", type=int, default=64)
    parser.add_argument("--reuse", action="store_true", help="run the job with --reuse, twice")
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    print(machine())
    with Servers() as servers:
        if arguments.claimers:
            with tempfile.TemporaryDirectory() as folder, Site(folder, servers, lease_seconds=300) as site:
                many_claimers(site, arguments.claimers)
        if arguments.rows:
            with tempfile.TemporaryDirectory() as folder, Site(folder, servers, lease_seconds=30) as site:
                many_rows(site, arguments.rows, arguments.reuse)


if __name__ == "__main__":
    main()
