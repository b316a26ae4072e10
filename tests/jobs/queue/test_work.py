"""Leases and commits, on both databases."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from sqlalchemy import select, update

from batchline.jobs import Damaged, Refused, Unavailable
from batchline.jobs.leases import MAX_LAPSES
from batchline.jobs.phases import sharding
from batchline.storage.tables import parts, shards
from tests.support.answering import PIN, Answerer, numbered
from tests.support.site import texts

pytestmark = pytest.mark.quick


def expire_leases(site):
    with site.backend.database.write() as connection:
        connection.execute(update(shards).where(shards.c.owner.is_not(None)).values(lease_until=0))


def assert_whole(site, job, rows):
    assert texts(site.finish(job)) == [(row["prompt"], row["prompt"].upper()) for row in rows]
    status = site.client.status(job)
    assert (status["rows"]["succeeded"], status["rows"]["failed"], status["tokens"]["prompt"]) == (
        len(rows),
        0,
        2 * len(rows),
    )


def test_results_come_in_input_order_across_windows_and_models(site, monkeypatch):
    monkeypatch.setattr(sharding, "WINDOW_ROWS", 70)
    rows = [row | {"model": f"m{index % 3}"} for index, row in enumerate(numbered(200))]
    job = site.submit(rows)
    Answerer(site.backend).drain()
    assert_whole(site, job, rows)


def test_rows_that_share_a_prefix_meet_in_one_shard(embedded):
    embedded.submit([{"prompt": f"{'abcd'[index % 4] * 50} {index}", "model": "m"} for index in range(64)])
    assert {request.input.prompts[0][0] for request in Answerer(embedded.backend).claim()} == {"a"}


def test_stale_worker_cannot_commit(site):
    job, stale, fresh = (
        site.submit(rows := numbered(4)),
        Answerer(site.backend, "a"),
        Answerer(site.backend, "b"),
    )
    requests = stale.claim()
    stale.answer(requests[:1])
    assert fresh.claim() is None
    expire_leases(site)
    missing = fresh.claim()
    assert [request.input.prompts for request in missing] == [
        request.input.prompts for request in requests[1:]
    ]
    assert stale.queue.unwanted(stale.shards.held)
    stale.answer(requests[1:3], text=lambda _: "stale")
    assert stale.dropped == [requests[3].id]
    fresh.answer(missing)
    assert_whole(site, job, rows)
    assert len(site.backend.store.keys(f"jobs/{job}/parts/")) == 2


def test_commit_whose_answer_was_lost_counts_once(site, monkeypatch):
    job, worker = site.submit(rows := numbered(4)), Answerer(site.backend)
    requests, commit = worker.claim(), worker.queue.commit

    def commit_and_lose_the_answer(*arguments):
        commit(*arguments)
        raise Unavailable("connection lost")

    with monkeypatch.context() as patch, pytest.raises(Unavailable):
        patch.setattr(worker.queue, "commit", commit_and_lose_the_answer)
        worker.answer(requests[:2])
    worker.answer(requests[2:])
    assert_whole(site, job, rows)


def test_concurrent_claimers_never_share_a_shard(site):
    job = site.submit(rows := numbered(3000))
    with ThreadPoolExecutor(12) as pool:
        seen = list(pool.map(lambda index: Answerer(site.backend, f"w{index}").drain(), range(12)))
    assert sum(map(len, seen)) == len(rows)
    assert_whole(site, job, rows)


def test_releasing_is_free_but_lapses_are_capped(site):
    job = site.submit(numbered(4))
    worker = Answerer(site.backend)
    queue = worker.queue
    [offer] = worker.offers.look()
    for _ in range(MAX_LAPSES + 2):
        queue.release([queue.claim(offer, PIN)])
    for _ in range(MAX_LAPSES):
        assert queue.claim(offer, PIN)
        expire_leases(site)
    assert queue.claim(offer, PIN) is None
    assert "its worker died" in site.client.status(job)["error"]


def test_offers_follow_queue_then_priority_then_age(site):
    options = [{}, {"priority": 5}, {}, {"queue": "gpu", "priority": 9}]
    old, urgent, young, _ = (site.submit(numbered(1), **one) for one in options)
    assert [offer.job_id for offer in Answerer(site.backend).offers.look()] == [urgent, old, young]


def test_a_saved_row_pins_the_weights_and_precision(site):
    site.submit(numbered(36))
    worker = Answerer(site.backend)
    [offer] = worker.offers.look()
    worker.answer(worker.claim())
    assert "other files" in worker.queue.claim(offer, replace(PIN, fingerprint="changed")).reason
    assert "bfloat16" in worker.queue.claim(offer, replace(PIN, precision="bfloat16")).reason


def test_with_no_saved_row_other_weights_take_over_once_no_shard_is_held(site):
    job = site.submit(numbered(36))
    first, second = Answerer(site.backend, "a"), Answerer(site.backend, "b")
    [offer] = first.offers.look()
    first.claim()
    requests = first.claim()
    int8 = replace(PIN, precision="float32+int8")
    assert second.queue.claim(offer, int8) is None
    expire_leases(site)
    assert second.queue.claim(offer, int8).lease
    first.answer(requests)  # of a shard that nobody has claimed since
    status = site.client.status(job)
    assert (status["rows"]["succeeded"], status["models"][0]["precision"]) == (0, "float32+int8")


def test_a_job_that_has_had_a_turn_goes_behind_the_others(site):
    jobs = [site.submit(numbered(36)) for _ in range(3)]
    worker = Answerer(site.backend)
    for _ in range(6):
        worker.claim()
        time.sleep(0.002)  # SQLite's clock counts milliseconds
    assert [shard.offer.job_id for shard in worker.shards.held] == jobs * 2


def test_cancel_keeps_finished_rows_and_retry_runs_only_the_rest(site):
    job, worker = site.submit(rows := numbered(36)), Answerer(site.backend)
    first, second = worker.claim(), worker.claim()
    worker.answer(first, fail=lambda request: request is first[0])
    assert len(list(site.client.results(job))) == len(first)
    with pytest.raises(Refused, match="has not ended"):
        site.client.retry(job)
    site.client.cancel(job)
    codes = [row.get("error", {}).get("code") for row in site.finish(job, "cancelled")]
    assert (codes.count(None), codes.count("server_error"), codes.count("batch_cancelled")) == (11, 1, 24)

    assert site.client.retry(job) == 25
    worker.answer(second, text=lambda _: "stale")
    assert len(Answerer(site.backend, "b").drain()) == 25
    assert_whole(site, job, rows)
    assert site.client.retry(job) == 0


def test_job_with_no_success_fails_with_its_commonest_error(site):
    job = site.submit([*numbered(5), "{"])
    Answerer(site.backend).drain(fail=lambda _: True)
    assert len(site.finish(job, "failed")) == 6
    assert "in 5 rows: line 1: made to fail" in site.client.status(job)["error"]


@pytest.mark.parametrize("damage", ["changed", "missing"])
def test_damaged_part_is_never_handed_out_and_retry_mends_it(site, damage):
    job = site.submit(rows := numbered(36))
    Answerer(site.backend).drain()
    with site.backend.database.read() as connection:
        key = connection.scalar(select(parts.c.key))
    store = site.backend.store
    store.put(key, store.get(key).replace(b"ROW", b"BAD")) if damage == "changed" else store.delete([key])
    with pytest.raises(Damaged, match="batchline retry"):
        site.client.write_results(job, site.folder / "out.jsonl")
    assert not list(site.folder.glob("*out.jsonl")) + list(site.folder.glob(".*partial"))
    assert site.client.retry(job) == 12
    Answerer(site.backend).drain()
    assert_whole(site, job, rows)


def test_key_makes_submit_idempotent_even_in_a_race(site):
    path = site.file(numbered(50))
    with ThreadPoolExecutor(4) as pool:
        [job] = set(pool.map(lambda _: site.client.submit(path, key="night\0ly"), range(4)))
    assert [found["id"] for found in site.client.list()] == [job]
    assert {key.split("/")[1] for key in site.backend.store.keys("jobs/")} == {job}
    with pytest.raises(Refused, match=job):
        site.submit(numbered(51), key="night\0ly")


def test_delete_frees_only_a_job_that_has_ended(site):
    job, other = site.submit(numbered(5)), site.submit(numbered(5))
    with pytest.raises(Refused, match="cancel it first"):
        site.client.delete(job)
    Answerer(site.backend).drain()
    site.client.delete(job)
    assert site.backend.store.keys(f"jobs/{job}/") == []
    assert [found["id"] for found in site.client.list("finished")] == [other]
    assert_whole(site, other, numbered(5))


def test_awkward_text_survives_both_databases(site):
    rows = [{"prompt": "nul \0 and \u2028", "model": "m", "note": "half \ud800"}, {"\0\ud800": 1}]
    job = site.submit(rows, default={"stop": "\0"})
    Answerer(site.backend).drain()
    assert [row["request"] for row in site.finish(job)] == rows
