"""A worker that cannot do some work leaves it to one that can."""

import json
import os
import time

import pytest

from tests.support.mirror import CONFIG, MODEL, Mirror
from tests.support.servers import until
from tests.support.site import FAKE, make_fake_model, sampled_rows, texts

FILES = {"config.json": CONFIG, "model.safetensors": b"weights"}


@pytest.fixture
def hub(embedded):
    with Mirror() as mirror:
        mirror.push(FILES)
        embedded.environment |= {"HF_ENDPOINT": mirror.url, "HF_HOME": str(embedded.folder / "hub")}
        embedded.environment.pop("HF_HUB_CACHE", None)
        yield mirror
        mirror.flowing.set()
        mirror.answering.set()
        mirror.shutdown()


def await_stuck(site, job):
    return until(lambda: (status := site.client.status(job))["stuck"] and status["declined"] and status)


def start_braked_worker(site):
    """Start a worker that takes a second for each row until the returned file is removed."""
    (brake := site.folder / "brake").touch()
    site.fake_worker("--max-batch-tokens", 24, faults={"slow": 1, "slow_while": str(brake)})
    return brake


@pytest.mark.parametrize(
    ("faults", "said"),
    [({"lacks": "the memory"}, "it lacks the memory"), ({"crashes": "no NVIDIA driver"}, "no NVIDIA driver")],
    ids=["cannot load", "crashes"],
)
def test_an_unfit_worker_steps_aside_and_status_says_why(embedded, fake_model, faults, said):
    unfit = embedded.fake_worker(faults=faults)
    jobs = [embedded.submit(sampled_rows(fake_model(), rows)) for rows in (1, 40)]
    for job in jobs:
        status = await_stuck(embedded, job)
        assert f"-{unfit.pid}-" in status["waiting"]
        assert said in status["waiting"]
    embedded.fake_worker()
    assert [len(texts(embedded.finish(job))) for job in jobs] == [1, 40]


def test_a_worker_that_blames_the_model_is_overruled_by_one_that_runs_it(embedded, fake_model):
    brake = start_braked_worker(embedded)  # since status shows a decline only until the job ends
    broken = embedded.fake_worker(faults={"crashes": "a bad disk"})
    embedded.await_idle(2)
    job = embedded.submit(sampled_rows(fake_model(), 200))
    until(lambda: embedded.client.status(job)["declined"])
    assert "a bad disk" in embedded.cli("status", job).stdout
    brake.unlink()
    assert len(texts(embedded.finish(job))) == 200
    assert "to other workers" in broken.output()


@pytest.mark.long
def test_a_folder_that_comes_in_time_is_used_and_one_that_does_not_fails_its_rows(embedded):
    worker = embedded.fake_worker(env={"BATCHLINE_GIVE_UP_SECONDS": "8"})
    embedded.await_idle()
    began = time.monotonic()
    late, never = (embedded.submit(sampled_rows(embedded.folder / name, 2)) for name in ("late", "never"))
    assert "there is no such folder" in await_stuck(embedded, late)["waiting"]
    make_fake_model(embedded.folder / "late")
    assert len(texts(embedded.finish(late))) == 2
    assert {row["error"]["code"] for row in embedded.finish(never, "failed")} == {"model_not_available"}
    assert time.monotonic() - began >= 8
    until(lambda: f"WARNING {never} failed: no row succeeded" in worker.output(), 5)


def test_a_model_that_crashes_every_worker_fails_only_its_own_rows(embedded, fake_model):
    rows = [*sampled_rows(fake_model("cursed"), 30), *sampled_rows(fake_model(), 30)]
    embedded.fake_worker(faults={"crashes": "a bad layer", "only_model": "cursed"})
    results = embedded.finish(embedded.submit(rows))
    assert all("a bad layer" in row["error"]["message"] for row in results[:30])
    assert len(texts(results[30:])) == 30


def test_rows_too_long_for_one_cache_come_out_as_on_a_larger_one(embedded, tiny):
    row = {"model": str(tiny()), "temperature": 0, "ignore_eos": True}
    rows = [row | {"prompt": [5 + index] * (300 if index % 2 else 3), "max_tokens": 2} for index in range(40)]
    rows.append(row | {"prompt": "Go on."})
    embedded.worker("--kv-cache", "200KB")
    job = embedded.submit(rows)
    until(lambda: embedded.saved(job) == 20)
    assert "its --kv-cache is too small for some rows" in await_stuck(embedded, job)["waiting"]
    embedded.worker()
    *results, unlimited = embedded.finish(job)
    assert len(texts(results)) == 40
    # The default, and more than the first had room for.
    assert unlimited["result"]["usage"]["completion_tokens"] == 256


def test_max_context_fails_longer_rows_at_once_when_every_worker_has_it(embedded, tiny):
    embedded.worker("--max-context", 100)
    job = embedded.submit([{"model": str(tiny()), "prompt": [5] * size} for size in (3, 300)])
    short, long = embedded.finish(job, timeout=120)
    assert "result" in short
    assert "raise --max-context" in long["error"]["message"]


def test_a_worker_without_the_token_leaves_a_private_model_to_one_with_it(embedded, hub):
    hub.token = "hf_secret"
    hub.flowing.clear()
    embedded.fake_worker()
    embedded.fake_worker(env={"HF_TOKEN": hub.token})
    embedded.await_idle(2)
    job = embedded.submit(sampled_rows(MODEL, 3))
    until(lambda: "HF_TOKEN" in str(embedded.client.status(job)["declined"]))
    hub.flowing.set()
    assert len(texts(embedded.finish(job))) == 3
    assert (
        "no such model"
        in embedded.finish(embedded.submit(sampled_rows("team/none", 1)), "failed")[0]["error"]["message"]
    )


def test_a_hub_that_limits_the_rate_is_waited_for(embedded, hub):
    hub.limit(seconds=2)
    done = embedded.cli("run", embedded.file(sampled_rows(MODEL, 2)), faults=FAKE)
    assert "2 of 2 rows succeeded" in done.stderr
    assert hub.turned_away == 1


@pytest.mark.long
def test_a_cached_model_runs_while_the_hub_does_not_answer(embedded, hub):
    path = embedded.file(sampled_rows(MODEL, 2))
    embedded.cli("run", path, faults=FAKE)
    hub.answering.clear()
    asked = hub.asked
    embedded.cli("run", path, faults=FAKE)
    assert hub.asked > asked


@pytest.mark.long
def test_other_jobs_run_while_many_wait_for_one_download(embedded, hub, fake_model):
    hub.flowing.clear()
    waiting = [embedded.submit(sampled_rows(MODEL, 1)) for _ in range(40)]
    embedded.fake_worker()
    embedded.finish(embedded.submit(sampled_rows(fake_model(), 1)), timeout=30)
    assert hub.sent.count("model.safetensors") == 1
    hub.flowing.set()
    for job in waiting:
        embedded.finish(job)


def test_a_worker_with_another_store_does_not_fail_the_job(embedded, fake_model):
    elsewhere = embedded.fake_worker(env={"BATCHLINE_STORE_URL": str(embedded.folder / "other")})
    brake = start_braked_worker(embedded)  # or it could finish the job before the other has tried
    embedded.await_idle(2)
    job = embedded.submit(sampled_rows(fake_model(), 200))
    until(lambda: embedded.client.status(job)["declined"])
    brake.unlink()
    assert len(texts(embedded.finish(job))) == 200
    assert f"leaving {job} to other workers" in elsewhere.output()


def test_submit_wait_says_why_it_waits(embedded):
    path = embedded.folder / "in.jsonl"
    path.write_text(json.dumps({"prompt": "a", "model": os.devnull}))
    said = embedded.cli("submit", path, "--wait", "--timeout", 7, code=4).stderr
    assert said.count("is waiting: no worker serves the queue 'default'") == 1
