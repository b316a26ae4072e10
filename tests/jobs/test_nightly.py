"""Reuse, the failure guard, outputs and sweeping."""

import time

import pytest
from sqlalchemy import update

from batchline.jobs import Refused, Unavailable
from batchline.jobs.inputs import submission
from batchline.jobs.results import delivery
from batchline.jobs.sweeping import sweep_unfiled
from batchline.storage.tables import jobs, outputs, unfiled
from tests.support.answering import Answerer, numbered
from tests.support.site import read_rows, texts


def computed(site, rows, weights="weights", reuse=True, **answering):
    job = site.submit(rows, reuse=reuse, model="m")
    seen = Answerer(site.backend, weights=weights).drain(**answering)
    assert site.client.status(job)["rows"]["reused"] == len(rows) - len(seen)
    return len(seen)


def test_answered_rows_are_copied_whatever_their_id_place_or_dialect(site):
    assert computed(site, numbered(40)) == 40
    body = {"max_tokens": 5, "temperature": 0}
    assert computed(site, [{"prompt": "five", "max_tokens": 5}]) == 1
    assert computed(site, [{"custom_id": "z", "body": {"prompt": "five", "seed": 3} | body}]) == 0
    rows = [{"prompt": "new"}, *(row | {"mine": 1} for row in reversed(numbered(40)))]
    assert computed(site, rows, text=lambda _: "fresh") == 1
    results = site.finish(site.client.list()[0]["id"])
    assert texts(results) == [("new", "fresh"), *((row["prompt"], row["prompt"].upper()) for row in rows[1:])]
    assert [row["request"] for row in results] == rows


def test_anything_that_can_change_the_output_changes_the_key(embedded):
    base = {"prompt": "a", "temperature": 1, "seed": 1}
    changes = {
        "prompt": "a ",
        "temperature": 0.9,
        "seed": 0,
        "top_k": 3,
        "top_p": 0.5,
        "min_p": 0.1,
        "max_tokens": 9,
        "n": 2,
    }
    changes |= {
        "best_of": 2,
        "echo": True,
        "logprobs": 0,
        "stop": "x",
        "stop_token_ids": [4],
        "ignore_eos": True,
    }
    changes |= {
        "presence_penalty": 1,
        "frequency_penalty": 1,
        "repetition_penalty": 2,
        "logit_bias": {"1": 1},
    }
    changes |= {"guided_choice": ["a"], "chat_template_kwargs": {"enable_thinking": False}}
    assert computed(embedded, [base]) == 1
    assert computed(embedded, [base, *(base | {name: value} for name, value in changes.items())]) == len(
        changes
    )
    assert computed(embedded, [base], weights="other") == 1


def test_unseeded_failed_and_unmarked_rows_are_never_reused(embedded):
    for _ in range(2):
        assert computed(embedded, [{"prompt": "a", "temperature": 1}] * 3) == 3
        assert computed(embedded, [{"prompt": "b"}], fail=lambda _: True) == 1
    assert [computed(embedded, [{"prompt": "c"}], reuse=reuse) for reuse in (False, True, False, True)] == [
        1,
        1,
        1,
        0,
    ]


def test_guard_stops_early_keeps_what_is_done_and_names_the_error(site):
    job = site.submit(numbered(400), max_failed="5%")
    seen = Answerer(site.backend).drain(fail=lambda request: request.id % 4 == 0)
    results = site.finish(job, "failed")
    assert (len(seen), len(results), sum("result" in row for row in results)) == (80, 400, 60)
    error = site.client.status(job)["error"]
    assert "20 of 400 rows failed, which reaches --max-failed 5%" in error
    assert "made to fail" in error
    assert site.client.status(site.submit([*numbered(3), "{"], max_failed=0.2))["status"] == "failed"
    with pytest.raises(Refused, match="such as 5%"):
        site.submit(numbered(1), max_failed="5")


def test_output_is_tried_again_and_written_again_after_a_retry(embedded):
    output = embedded.folder / "later/out.jsonl"
    job = embedded.submit(numbered(4), output=output)
    output.parent.write_text("a file in the folder's place")
    Answerer(embedded.backend).drain(fail=lambda request: request.id == 1)
    delivery.deliver_due(embedded.backend, "w")
    assert "cannot write" in embedded.client.status(job)["output"]["error"]
    with pytest.raises(TimeoutError):
        embedded.client.wait(job, 0)
    assert embedded.client.delete_older_than(0) == []
    output.parent.unlink()
    time.sleep(1.1)
    delivery.deliver_due(embedded.backend, "w")
    assert sum("error" in row for row in read_rows(output.read_text())) == 1
    embedded.client.retry(job)
    Answerer(embedded.backend).drain()
    delivery.deliver_due(embedded.backend, "w")
    assert len(texts(read_rows(output.read_text()))) == 4


def test_output_that_cannot_be_written_fails_the_wait(service):
    job = service.submit(numbered(1), output="s3://tests/" + "x" * 2000)
    Answerer(service.backend).drain()
    with service.backend.database.write() as connection:
        connection.execute(update(outputs).values(tries=delivery.MAX_TRIES - 1))
    delivery.deliver_due(service.backend, "w")
    assert "(failed: cannot use s3://" in service.cli("wait", job, code=1).stderr


def test_sweep_frees_old_jobs_and_leftovers_and_nothing_else(site):
    old, recent = site.submit(numbered(9), reuse=True), site.submit(numbered(4), reuse=True)
    Answerer(site.backend).drain()
    living, store = site.submit(numbered(9)), site.backend.store
    for _ in range(2):
        site.cli("submit", site.file(numbered(2)), faults={"before_filing": True}, code=-9)
    crashed, submitting = {key.split("/")[1] for key in store.keys("jobs/")} - {old, recent, living}
    for job in (recent, living):
        store.put(f"jobs/{job}/parts/unrecorded", b"")
    with site.backend.database.write() as connection:
        connection.execute(update(jobs).where(jobs.c.id == old).values(ended_at=time.time() - 31 * 86_400))
        connection.execute(
            update(unfiled).where(unfiled.c.job_id == crashed).values(touched_at=time.time() - 600)
        )
    before = store.keys("jobs/")
    site.cli("delete", "--older-than", "30d", env={"BATCHLINE_LEASE_SECONDS": "30"})
    assert store.keys("jobs/") == [
        key
        for key in before
        if key.split("/")[1] in (recent, living, submitting) and key != f"jobs/{recent}/parts/unrecorded"
    ]
    assert [job["id"] for job in site.client.list()] == [living, recent]
    assert len(site.finish(recent)) == 4
    site.client.cancel(living)
    assert computed(site, numbered(9)) == 5  # the recent job's four answers have outlived the old job


def test_submission_that_was_swept_does_not_become_a_job(site, monkeypatch):
    store_window = submission._store_window

    def store_and_stall(*arguments):
        stored = store_window(*arguments)
        sweep_unfiled(site.backend, -1)
        return stored

    monkeypatch.setattr(submission, "_store_window", store_and_stall)
    with pytest.raises(Unavailable, match="Submit it again"):
        site.submit(numbered(3))
    assert site.client.list() == []
