"""A schedule's mistakes and failures are noticed."""

import resource
import time

import pytest
from sqlalchemy import update

from batchline.jobs import Refused
from batchline.jobs.schedules import ticks
from batchline.storage.locations import open_output
from batchline.storage.tables import schedules
from tests.support.answering import Answerer, numbered

pytestmark = pytest.mark.quick


def test_a_wrong_column_or_model_is_refused_when_the_schedule_is_added(embedded, fake_model):
    (embedded.folder / "2031-06-01.csv").write_text("review,stars\nGood,5\n")

    def add(template, model, *flags, code):
        command = [
            "schedule",
            "add",
            "n",
            "{date}.csv",
            "--cron",
            "@daily",
            "--template",
            template,
            "--model",
            model,
        ]
        return embedded.cli(*command, *flags, code=code).stderr

    assert "reveiw" in add("{{ reveiw }}", fake_model(), code=2)
    assert "there is no such folder" in add("{{ review }}", "./no-model", code=2)
    with pytest.raises(Refused, match="reveiw"):
        embedded.client.add_schedule(
            "n", embedded.folder / "*.csv", cron="@daily", template="{{ reveiw }}", model="m"
        )
    assert embedded.client.schedules() == []
    add("{{ review }}", fake_model(), code=0)
    embedded.client.remove_schedule("n")
    add("{{ reveiw }}", "./no-model", "--no-check", code=0)


def test_an_overdue_tick_and_a_failed_job_each_fail_the_check(embedded):
    embedded.client.add_schedule("nightly", embedded.file(numbered(2)), cron="@yearly")
    with embedded.backend.database.write() as connection:
        connection.execute(update(schedules).values(next_at=time.time() - 120))
    assert "is overdue" in embedded.cli("schedule", "list").stderr
    embedded.cli("schedule", "list", "--check", code=1)
    ticks.fire_due(embedded.backend, "w", time.time())
    assert embedded.client.schedules()[0]["trouble"] is None
    Answerer(embedded.backend).drain(fail=lambda _: True)
    assert "its last run failed" in embedded.cli("schedule", "list", "--check", "--json", code=1).stderr


def test_failed_rows_and_a_dated_tick_that_is_skipped_are_trouble(embedded):
    client, rows = embedded.client, embedded.file([*numbered(9), "not json"])
    client.add_schedule("dated", rows, cron="@yearly", output=embedded.folder / "{date}.jsonl")
    client.add_schedule("tolerant", rows, cron="@yearly", max_failed="50%")
    client.add_schedule("usual", rows, cron="@yearly")
    for name in ("dated", "tolerant", "usual") * 2:
        client.run_schedule(name)
    Answerer(embedded.backend).drain()
    dated, tolerant, usual = (schedule["trouble"] for schedule in client.schedules())
    assert "has no results, since the previous run is still going" in dated
    assert tolerant is None
    assert "finished with failed rows" in usual


def test_removing_a_schedule_during_its_tick_leaves_nothing_behind(site, monkeypatch):
    root = f"{site.backend.settings.store_url}-data" if site.servers else str(site.folder)
    with open_output(f"{root}/in.jsonl") as file:
        file.write(site.file(numbered(2)).read_bytes())
    site.client.add_schedule("nightly", f"{root}/in.jsonl", cron="@yearly")
    name_outputs = ticks.name_outputs
    monkeypatch.setattr(
        ticks, "name_outputs", lambda *given: site.client.remove_schedule("nightly") or name_outputs(*given)
    )
    ticks.fire_due(site.backend, "w", time.time() + 400 * 86_400)
    assert (site.client.schedules(), site.client.list(), site.backend.store.keys("jobs/")) == ([], [], [])


def test_no_room_for_a_copy_of_the_input_is_a_message(embedded):
    def no_large_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

    rows = embedded.file([{"prompt": "a" * 1000, "model": "m"}] * 2000)
    piped = embedded.cli("submit", "-", code=1, preexec_fn=no_large_files, input=rows.read_text())
    assert "cannot copy" in piped.stderr
    assert embedded.client.list() == []
