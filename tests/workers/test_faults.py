"""After each fault the job finishes by itself, with every row once and as it would have been."""

import os
import subprocess
import time

import pytest

from tests.support.chaos import Trial, chaos
from tests.support.servers import until
from tests.support.site import Site, sampled_rows, texts
from tests.support.storm import WEIGHTS, Storm

POISON = 333


def survive(site, model, faults, *arguments, fake=True):
    trial = Trial(site, model, 800 if fake else 250, *arguments, fake=fake)
    trial.submit()
    trial.start_worker()
    for fault in faults:
        trial.goes_on()
        fault(trial)
    trial.goes_on()
    trial.check()
    return trial


@pytest.mark.long
def test_job_outlives_its_ranks(embedded, tiny):
    faults = [Trial.kill_first_rank, Trial.kill_last_rank, Trial.freeze_rank, Trial.hang_rank]
    trial = survive(embedded, tiny(), faults, "--pipeline", 2, fake=False)
    for cause in (
        "rank 0 was killed",
        "rank 1 was killed",
        "rank 1 hung: it was silent",
        "rank 1 hung: one step",
    ):
        assert cause in trial.workers[0].output()


def test_job_outlives_its_workers(service, fake_model):
    faults = [Trial.kill_worker, Trial.die_between_writing_and_recording, Trial.freeze_worker_about_to_commit]
    trial = survive(service, fake_model(), faults)
    assert "no longer ours" in trial.workers[0].output()


def test_job_outlives_its_servers(service, fake_model):
    faults = [
        Trial.restart_redis,
        Trial.flush_redis,
        Trial.freeze_redis,
        Trial.deliver_twice,
        Trial.restart_postgres,
        Trial.stop_s3_until_the_client_gives_up,
    ]
    trial = survive(service, fake_model(), faults)
    service.servers.redis.freeze()
    service.stop(trial.workers[0])


@pytest.mark.long
def test_celery_wakes_a_worker_again_after_each_fault_of_redis(service, fake_model):
    """This worker never looks at the queue by itself, so only a message can start each job."""
    redis = service.servers.redis

    def listeners():
        return [one["id"] for one in service.servers.redis_client().client_list() if one["cmd"] == "brpop"]

    def restart():
        redis.stop()
        redis.start()

    def freeze():
        redis.freeze()
        time.sleep(4)  # beyond the client's timeout
        redis.start()

    service.fake_worker(faults={"never_polls": True, "deaf": True})
    for fault in (restart, service.servers.redis_client().flushall, freeze):
        service.await_idle()
        until(listeners, 60, "the worker listening")
        fault()
        assert len(service.finish(service.submit(sampled_rows(fake_model(), 2)), timeout=60)) == 2


@pytest.mark.parametrize("fault", ["stop", "freeze"])
def test_job_runs_though_redis_is_out_at_submit(service, fake_model, fault):
    getattr(service.servers.redis, fault)()
    worker = service.fake_worker()
    done = service.cli("submit", service.file(sampled_rows(fake_model(), 5)), "--wait")
    assert "no worker could be woken" in done.stderr
    service.stop(worker)


def test_crash_during_submit_leaves_no_job(site):
    path = site.file([{"prompt": "a", "model": "m"}])
    site.cli("submit", path, "--key", "k", faults={"before_filing": True}, code=-9)
    assert site.client.list() == []
    job = site.cli("submit", path, "--key", "k").stdout.strip()
    assert [(found["id"], found["rows"]["total"]) for found in site.client.list()] == [(job, 1)]


def test_job_outlives_a_full_disk(tmp_path, fake_model):
    disk = tmp_path / "home"
    disk.mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", disk], capture_output=True
    ).returncode:
        assert not os.environ.get("CI"), "CI must be allowed to mount a tmpfs"
        pytest.skip("mounting a small disk needs root")

    def fill_and_free(trial):
        def full():
            with (
                pytest.raises(OSError, match="No space"),
                (disk / "filler").open("ab", buffering=0) as filler,
            ):
                while True:
                    filler.write(bytes(4096))
            return "trying again" in trial.workers[0].output()

        until(full)
        (disk / "filler").unlink()

    try:
        with Site(tmp_path) as site:
            survive(site, fake_model(), [fill_and_free])
    finally:
        subprocess.run(["umount", "-l", disk], check=True)


def test_row_that_kills_its_rank_fails_alone(embedded, fake_model):
    rows = [
        row | {"prompt": [5, index + 6], "temperature": 0, "logit_bias": {POISON: -100}}
        for index, row in enumerate(sampled_rows(fake_model(), 9))
    ]
    embedded.fake_worker(faults={"poison": POISON})
    expected = embedded.finish(embedded.submit(rows))
    results = embedded.finish(embedded.submit([*rows[:4], rows[0] | {"prompt": [5, POISON]}, *rows[4:]]))
    assert (
        "line 5: this row crashes the engine every time: rank 0 was killed"
        in results.pop(4)["error"]["message"]
    )
    assert texts(results) == texts(expected)


def test_lack_of_memory_shrinks_the_batch(embedded, tiny):
    worker = embedded.worker("--max-batch-tokens", 256, faults={"room": 100})
    rows = sampled_rows(tiny(), 100)
    shrunk = embedded.finish(embedded.submit(rows, seed=1))
    assert worker.output().count("with half the batch") == 2
    assert texts(shrunk[:5]) == texts(embedded.finish(embedded.submit(rows[:5], seed=1)))


def test_attempts_are_capped_and_the_job_fails_with_the_real_cause(embedded, tiny):
    mended = embedded.folder / "mended"
    embedded.worker("--pipeline", 2, faults={"raise": str(mended)})
    job = embedded.submit(sampled_rows(tiny(), 4))
    assert all("error" in row for row in embedded.finish(job, "failed"))
    assert "rank 1 raised RuntimeError: the flux capacitor broke" in embedded.client.status(job)["error"]
    mended.touch()
    embedded.client.retry(job)
    assert len(texts(embedded.finish(job))) == 4


def test_a_storm_of_every_kind_of_fault(tmp_path, servers):
    if os.geteuid() and not os.environ.get("CI"):
        pytest.skip("mounting a small disk needs root")
    with Site(tmp_path, servers, lease_seconds=2) as site:
        storm = Storm(site, rows=10_000, seed=3)
        storm.run(faults=len(WEIGHTS))
    assert len(storm.landed) == len(WEIGHTS)


@pytest.mark.long
def test_seeded_chaos_on_real_ranks(service, tiny):
    chaos(service, tiny(), seed=4, faults=12)
