"""How long each page of `batchline serve` takes, beside many jobs and one very large labelling job.

The jobs are written straight into the database and the store, in the shape that workers leave, with no model.
"""

import argparse
import random
import statistics
import time
from dataclasses import dataclass

from sqlalchemy import Connection, insert, select

from batchline.engine.requests import Choice
from batchline.jobs.protocol.endings import Answered
from batchline.jobs.queue.shards import Entry, Part, prefix_of, read_entries, write_entries
from batchline.storage.tables import events, job_models, jobs, parts, phases, shards
from tests.support.serving import Api
from tests.support.site import Site

from .measuring import machine
from .serving import service

LABELS = ["billing", "delivery", "account", "other"]
LARGE = "job_" + "f" * 16
SHARD_ROWS = 512
PART_ROWS = 128
WINDOW_SHARDS = 128
RUNNING_SECONDS = 3600


@dataclass(frozen=True)
class Pattern:
    """A real submission, of which the others are copies."""

    job: dict[str, object]  # its row of the jobs table
    rows: list[bytes]  # as they are stored, one for each gold label


def submit_pattern(site: Site) -> Pattern:
    rows = [{"text": "Where is my parcel? It was due last week. " * 4, "gold": label} for label in LABELS]
    site.submit(rows, model="/model", template="Ticket: {{ text }}", labels=LABELS)
    with site.backend.database.read() as connection:
        job = connection.execute(select(jobs)).one()._asdict()
        shard = connection.execute(select(shards)).one()
    return Pattern(job, [entry.json for entry in read_entries(site.backend.store, shard.key, shard.sha256)])


def add_jobs(connection: Connection, added: list[dict[str, object]], began: float) -> None:
    connection.execute(insert(jobs), added)
    connection.execute(insert(job_models), [{"job_id": job["id"], "model": "/model"} for job in added])
    only_phase = {"number": 0, "kind": "map", "state": "filed", "interim": False}
    counts = [{"job_id": job["id"], "total": job["total"], "succeeded": job["succeeded"]} for job in added]
    connection.execute(insert(phases), [only_phase | own for own in counts])
    history = [
        {"job_id": job["id"], "status": status, "at": began + step}
        for job in added
        for step, status in enumerate(dict.fromkeys(("queued", "model_loaded", job["status"])))
    ]
    connection.execute(insert(events), history)


def add_small_jobs(site: Site, pattern: Pattern, count: int) -> None:
    """One in ten has not ended."""
    began = time.time() - 2 * RUNNING_SECONDS
    ended = {"status": "finished", "ended_at": began + 2, "succeeded": len(LABELS)}
    added = [
        pattern.job
        | {"id": f"job_{index:016x}", "given_name": f"run {index}", "created_at": began + index / count}
        | (ended if index % 10 else {"status": "model_loaded"})
        for index in range(count)
    ]
    with site.backend.database.write() as connection:
        add_jobs(connection, added, began)


def made_up_result(rng: random.Random) -> Answered:
    weights = [rng.random() ** 3 for _ in LABELS]
    probabilities = {label: weight / sum(weights) for label, weight in zip(LABELS, weights, strict=True)}
    label = LABELS[weights.index(max(weights))]
    choice = Choice(text=label, finish_reason="stop", token_ids=[], probabilities=probabilities)
    return Answered("/model", 0, {"id": 0, "choices": [choice]})


def add_large_job(site: Site, pattern: Pattern, rows: int) -> None:
    """It is still running, which is the costlier case: it has one more row to go."""
    store, rng, began = site.backend.store, random.Random(0), time.time() - RUNNING_SECONDS
    results = [made_up_result(rng) for _ in range(1000)]
    job = pattern.job | {"id": LARGE, "status": "model_loaded", "total": rows + 1, "succeeded": rows}
    with site.backend.database.write() as connection:
        add_jobs(connection, [job], began)
    for number, start in enumerate(range(0, rows, SHARD_ROWS)):
        own = range(start, min(start + SHARD_ROWS, rows))
        given = [Entry(row, row + 1, pattern.rows[row % len(LABELS)]) for row in own]
        stored = write_entries(store, f"{prefix_of(LARGE)}shards/{number}", given)
        records = []
        for first in own[::PART_ROWS]:
            part = Part(LARGE)
            for row in range(first, min(first + PART_ROWS, own.stop)):
                part.add(given[row - start], "plain", results[row % len(results)], prompt_tokens=50)
            records.append(part.write(store) | {"saved_at": began + RUNNING_SECONDS * first / rows})
        shard = insert(shards).values(
            **stored, job_id=LARGE, window=number // WINDOW_SHARDS, rows=len(own), saved=len(own), open=False
        )
        with site.backend.database.write() as connection:
            shard_id = connection.scalar(shard.returning(shards.c.id))
            connection.execute(insert(parts), [record | {"shard_id": shard_id} for record in records])


def milliseconds(api: Api, path: str) -> float:
    began = time.perf_counter()
    status, body = api.call("GET", path)
    if status != 200:
        raise SystemExit(f"{path} answered {status}: {body}")
    return (time.perf_counter() - began) * 1000


def time_pages(api: Api, runs: int) -> None:
    """The large job comes first, so that every page is timed while its labels are being counted."""
    job = f"/jobs/{LARGE}"
    paths = [job, f"{job}?before=end", f"{job}?failed=true", "/", "/?page=400", "/?status=active"]
    paths += ["/?search=run+99", "/workers", "/schedules", f"/new/{'0' * 24}", "/api/jobs", f"/api{job}"]
    paths += [f"/api{job}/results?limit=100", f"/api{job}/labels"]
    began = time.perf_counter()
    rounds = [{path: milliseconds(api, path) for path in paths} for _ in range(runs)]
    print("| Page | Median, ms | Slowest, ms |\n|---|---|---|")
    for path in paths:
        times = [one[path] for one in rounds]
        print(
            f"| `{path.replace(LARGE, 'ID')}` | {statistics.median(times):.0f} | {max(times):.0f} |",
            flush=True,
        )
    while not (found := api.call("GET", f"/api{job}/labels")[1])["complete"]:
        if found["problem"]:
            raise SystemExit(found["problem"])
        time.sleep(0.5)
    print(
        f"The labels of {found['figures']['rows']:,} rows were counted in {time.perf_counter() - began:.0f} s."
    )
    print(
        f"After that, the job's page took {max(milliseconds(api, job) for _ in range(runs)):.0f} ms at most."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=10_000)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--service", action="store_true", help="Postgres and S3, not SQLite and a folder.")
    given = parser.parse_args()
    print(machine())
    with service(embedded=not given.service) as site:
        pattern = submit_pattern(site)
        add_small_jobs(site, pattern, given.jobs)
        add_large_job(site, pattern, given.rows)
        api = Api(site)
        api.call("GET", "/healthz")  # it listens a moment before it answers
        time_pages(api, given.runs)


if __name__ == "__main__":
    main()
