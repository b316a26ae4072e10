"""Record what a release stores and offers, for test_homes.py and test_surface.py to hold later code to.

Run it once for each release, in a clone of that release, and commit the folder that it fills:

    .venv/bin/python -m tests.released.capture FOLDER

It runs the release's own commands, and records no path of the machine. Give it a neutral host name, as with
`unshare --uts`, since workers put theirs in their ids.
"""

import json
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing, suppress
from pathlib import Path

import openai

from tests.released.surface import describe_surface
from tests.support.servers import Servers, program, until
from tests.support.serving import Api
from tests.support.site import Site, write_rows

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REUSED_ROWS = [
    {"prompt": "The capital of France is", "max_tokens": 4, "logprobs": 1},
    {"messages": [{"role": "user", "content": "Name a colour."}], "max_tokens": 4},
    {"prompt": "Once upon a time", "max_tokens": 4, "temperature": 1, "seed": 7},
    {"prompt": "Is water wet? Answer:", "guided_choice": [" yes", " no"]},
]
# The first rows end long before the last, so that the worker can be killed between them.
HALF_DONE_ROWS = [
    {"prompt": f"Count on from {index}:", "max_tokens": 2 if index < 6 else 40, "ignore_eos": True}
    for index in range(12)
]
BATCH_ROWS = [
    {
        "custom_id": f"r{index}",
        "method": "POST",
        "url": "/v1/completions",
        "body": {"model": MODEL, "prompt": f"{index} plus one is", "max_tokens": 3, "temperature": 0},
    }
    for index in range(3)
]


def submit(site, name, rows, *flags):
    write_rows(site.folder / name, rows)
    return site.cli("submit", name, "--model", MODEL, "--seed", 1, *flags).stdout.strip()


def fill_home(site):
    """Returns what the release itself says of everything in the home."""
    data = "s3://tests/released-data" if site.servers else "/data"
    output = f"{data}/half-done.jsonl" if site.servers else "/dev/null"
    site.cli(
        *("schedule", "add", "nightly", f"{data}/in/*.jsonl", "--cron", "0 2 * * *", "--tz", "Europe/Berlin"),
        *("--output", f"{data}/out/{{date}}/{{name}}.jsonl", "--model", MODEL, "--max-failed", "5%"),
    )
    site.cli("schedule", "run", "nightly", code=1)
    site.cli("schedule", "pause", "nightly")

    api = Api(site)
    worker = site.worker()
    finished = submit(site, "finished.jsonl", [*REUSED_ROWS, "not json"], "--reuse", "--key", "released")
    site.finish(finished)
    batch = api.ended(api.batch(BATCH_ROWS, metadata={"team": "support"}))
    files = {file.id: api.openai.files.content(file.id).text for file in api.openai.files.list()}
    batch = api.call("GET", f"/v1/batches/{batch.id}")[1]
    site.stop(api.process)

    undisturbed = submit(site, "half-done.jsonl", HALF_DONE_ROWS)
    whole = site.finish(undisturbed)
    site.client.delete(undisturbed)
    site.stop(worker)
    worker = site.worker(faults={"slow": 0.3})
    half_done = submit(site, "half-done.jsonl", HALF_DONE_ROWS, "--output", output)
    site.await_rows(half_done, 6)
    worker.kill()
    worker.wait()

    dying = Api(site, faults={"before_filing": True})
    with suppress(openai.APIConnectionError):
        dying.batch(BATCH_ROWS)
    until(lambda: dying.process.poll() is not None)

    return {
        "model": MODEL,
        "finished": finished,
        "half_done": half_done,
        "half_done_when_whole": whole,
        "statuses": site.client.list(),
        "results": {job["id"]: list(site.client.results(job["id"])) for job in site.client.list()},
        "schedules": site.client.schedules(),
        "batch": batch,
        "files": files,
    }


def dump_database(site):
    if site.servers:
        command = [program("postgres").with_name("pg_dump"), "--inserts", "--no-owner", "--no-comments"]
        dump = subprocess.check_output([*command, site.backend.settings.database_url], text=True)
        # Comments, psql's own commands and the session's settings belong to one version of Postgres.
        lines = [line for line in dump.splitlines() if line and not line.startswith(("--", "\\", "SET "))]
    else:
        with closing(sqlite3.connect(site.folder / "home" / "batchline.db")) as connection:
            lines = list(connection.iterdump())
    return "\n".join(lines) + "\n"


def capture_home(servers, target):
    with tempfile.TemporaryDirectory() as folder, Site(folder, servers) as site:
        expected = fill_home(site)
        store = site.backend.store
        objects = {key: store.get(key).decode() for key in store.keys("jobs/")}
        shutil.rmtree(target, ignore_errors=True)
        target.mkdir(parents=True)
        (target / "database.sql").write_text(dump_database(site))
        write_json(target / "store.json", objects)
        write_json(target / "expected.json", expected)


def write_json(path, value):
    path.write_text(json.dumps(value, indent=1) + "\n")


def main(target):
    capture_home(None, target / "embedded")
    with Servers() as servers:
        capture_home(servers, target / "service")
    with tempfile.TemporaryDirectory() as folder, Site(folder) as site:
        write_json(target / "surface.json", sorted(describe_surface(site)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
