"""Whatever a release stored opens whole: on SQLite and a folder, and on Postgres and S3."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import psycopg
import pyarrow.parquet
import pytest
from sqlalchemy import update

from batchline.storage.tables import schedules
from tests.released import capture
from tests.released.capture import BATCH_ROWS, REUSED_ROWS
from tests.support.receiver import Receiver, allow
from tests.support.serving import Api
from tests.support.site import Site, read_rows, texts

HOMES = sorted(path.parent for path in Path(__file__).parent.glob("*/*/database.sql"))


def restore(site, home, receiver):
    """Put a release's database and objects where the site's settings say, before anything has opened them."""
    script = (home / "database.sql").read_text().replace(capture.RECEIVER, receiver.host)
    if site.servers:
        with psycopg.connect(site.backend.settings.database_url) as connection:
            connection.execute(script)
    else:
        site.backend.settings.home.mkdir()
        with closing(sqlite3.connect(site.backend.settings.home / "batchline.db")) as connection:
            connection.executescript(script)
    for key, content in json.loads((home / "store.json").read_text()).items():
        site.backend.store.put(key, content.encode(errors="surrogateescape"))


def covers(found, released):
    """Whether everything in `released` is in `found`. A later release may add fields."""
    if isinstance(released, dict):
        return all(name in found and covers(found[name], value) for name, value in released.items())
    if isinstance(released, list):
        return len(found) == len(released) and all(map(covers, found, released))
    return found == released


def rounded(value):
    return json.loads(json.dumps(value), parse_float=lambda text: round(float(text), 5))


def assert_reads_as_released(site, expected):
    # Why a job waits depends on which workers are alive.
    statuses = [{**status, "waiting": None, "stuck": None} for status in expected["statuses"]]
    for status in statuses:
        status.get("options", {}).pop("typed", None)  # every table is typed now
    for found, released in zip(site.client.list(), statuses, strict=True):
        assert covers({**found, "waiting": None, "stuck": None}, released), (found, released)
    generated = sum(status["tokens"]["completion"] for status in statuses)
    assert sum(one["tokens"]["completion"] for one in site.client.usage("day")) == generated
    assert {status["device_seconds"] for status in site.client.list()} == {None}
    for job, released in expected["results"].items():
        found = list(site.client.results(job))
        if job == expected.get("ended", {}).get("calibrated"):  # which is fitted as it is read
            found, released = rounded(found), rounded(released)
        assert found == released
        if found:
            site.client.write_results(job, site.folder / f"{job}.parquet")
            assert len(pyarrow.parquet.read_table(site.folder / f"{job}.parquet")) == len(found)
    assert covers(site.client.schedules(), expected["schedules"])
    assert {worker["alive"] for worker in site.client.workers()} == {False}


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
    # The first release's results were corrected by the second.
    assert site.client.status(job)["rows"]["reused"] == (len(REUSED_ROWS) if "ended" in expected else 0)


def assert_only_right_answers_are_reused(site, expected):
    options = {status["id"]: status["options"] for status in expected["statuses"]}
    for name, reused in {"chats": 1, "embedded": 2, "labelled": 0}.items():
        job = expected["ended"][name]
        rows = [row["request"].get("columns", row["request"]) for row in expected["results"][job]]
        again = site.submit(rows, **options[job], raw=name == "labelled")
        site.finish(again)
        assert site.client.status(again)["rows"]["reused"] == reused


def assert_cascades_finish(site, expected):
    def answers(job):
        return [(row["result"]["model"], row["result"]["choices"][0]["text"]) for row in site.finish(job)]

    whole = expected["ended"]["cascade"]
    for job in expected["cascades"]:
        assert answers(job) == answers(whole)
        assert site.client.status(job)["cascade"] == pytest.approx(
            site.client.status(whole)["cascade"], rel=1e-3
        )
        assert site.client.status(job)["rows"]["total"] == len(capture.REVIEWS)


def assert_bare_templates_stay_bare(site, expected):
    with site.backend.database.write() as connection:
        connection.execute(
            update(schedules).where(schedules.c.name == "bare").values(input=str(site.file(capture.COLOURS)))
        )
    for job in (expected["bare"], *site.client.run_schedule("bare")["jobs"]):
        assert texts(site.finish(job)) == texts(expected["bare_when_whole"])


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
    servers = request.getfixturevalue("servers") if home.name == "service" else None
    with (
        Receiver() as receiver,
        Site(tmp_path, servers, prepare=lambda site: restore(site, home, receiver)) as site,
    ):
        expected = json.loads((home / "expected.json").read_text().replace(capture.RECEIVER, receiver.host))
        assert_reads_as_released(site, expected)
        allow(site, receiver)
        site.worker("--queue", "default", "--queue", "later")
        assert_half_done_job_finishes(site, expected)
        assert_reuse_is_never_wrong(site, expected)
        assert_uploads_and_batches_open(site, expected)
        site.client.resume_schedule("nightly")
        assert site.client.run_schedule("nightly")["outcome"] == "no_input"
        if "ended" in expected:  # the first release had none of these
            assert receiver.heard(1) == [("batch.completed", expected["ended"]["notifying"])]
            assert_cascades_finish(site, expected)
            assert_bare_templates_stay_bare(site, expected)
            assert_only_right_answers_are_reused(site, expected)
