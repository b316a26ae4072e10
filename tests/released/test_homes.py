"""Whatever a release stored opens whole: on SQLite and a folder, and on Postgres and S3."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import psycopg
import pytest

from tests.released.capture import BATCH_ROWS, REUSED_ROWS
from tests.support.serving import Api
from tests.support.site import Site, read_rows, texts

HOMES = sorted(path.parent for path in Path(__file__).parent.glob("*/*/database.sql"))


def restore(site, home):
    """Put a release's database and objects where the site's settings say, before anything has opened them."""
    script = (home / "database.sql").read_text()
    if site.servers:
        with psycopg.connect(site.backend.settings.database_url) as connection:
            connection.execute(script)
    else:
        site.backend.settings.home.mkdir()
        with closing(sqlite3.connect(site.backend.settings.home / "batchline.db")) as connection:
            connection.executescript(script)
    for key, content in json.loads((home / "store.json").read_text()).items():
        site.backend.store.put(key, content.encode())


def covers(found, released):
    """Whether everything in `released` is in `found`. A later release may add fields."""
    if isinstance(released, dict):
        return all(name in found and covers(found[name], value) for name, value in released.items())
    if isinstance(released, list):
        return len(found) == len(released) and all(map(covers, found, released))
    return found == released


def assert_reads_as_released(site, expected):
    # Why a job waits depends on which workers are alive.
    statuses = [{**status, "waiting": None} for status in expected["statuses"]]
    assert covers([{**status, "waiting": None} for status in site.client.list()], statuses)
    assert {job: list(site.client.results(job)) for job in expected["results"]} == expected["results"]
    assert covers(site.client.schedules(), expected["schedules"])
    assert [worker["alive"] for worker in site.client.workers()] == [False]


def assert_half_done_job_finishes(site, expected):
    job = expected["half_done"]
    saved = expected["results"][job]
    results = site.finish(job)
    assert 0 < len(saved) < len(results)
    assert texts(results) == texts(expected["half_done_when_whole"])
    assert all(row in results for row in saved)
    assert site.client.status(job)["output"]["state"] == "written"


def assert_reuse_is_never_wrong(site, expected):
    def answers(results):
        return [
            (choice["text"], choice["finish_reason"])
            for row in results
            for choice in row["result"]["choices"]
        ]

    released = expected["results"][expected["finished"]][: len(REUSED_ROWS)]
    changed = REUSED_ROWS[0] | {"max_tokens": 1}
    job = site.submit([*REUSED_ROWS, changed], model=expected["model"], reuse=True)
    *results, other = site.finish(job)
    assert answers(results) == answers(released)
    assert other["result"]["usage"]["completion_tokens"] == 1
    # Results have changed, and the key's version with them.
    assert site.client.status(job)["rows"]["reused"] == 0


def assert_uploads_and_batches_open(site, expected):
    api = Api(site)
    assert covers(api.call("GET", f"/v1/batches/{expected['batch']['id']}")[1], expected["batch"])
    assert {name: api.openai.files.content(name).text for name in expected["files"]} == expected["files"]
    # The release's server died while it read this one's file.
    [unread] = (batch for batch in api.openai.batches.list() if batch.id != expected["batch"]["id"])
    output = api.openai.files.content(api.ended(unread).output_file_id).text
    assert [row["custom_id"] for row in read_rows(output)] == [row["custom_id"] for row in BATCH_ROWS]


@pytest.mark.parametrize("home", HOMES, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_a_released_home_opens_whole_and_its_work_goes_on(home, tmp_path, request):
    expected = json.loads((home / "expected.json").read_text())
    servers = request.getfixturevalue("servers") if home.name == "service" else None
    with Site(tmp_path, servers, prepare=lambda site: restore(site, home)) as site:
        assert_reads_as_released(site, expected)
        site.worker()
        assert_half_done_job_finishes(site, expected)
        assert_reuse_is_never_wrong(site, expected)
        assert_uploads_and_batches_open(site, expected)
        site.client.resume_schedule("nightly")
        assert site.client.run_schedule("nightly")["outcome"] == "no_input"
