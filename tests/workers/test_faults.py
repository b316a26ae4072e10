"""After each fault the job finishes by itself, with every row once and as it would have been."""

import os
import subprocess

import pytest

from tests.support.chaos import Trial, chaos
from tests.support.servers import until
from tests.support.site import Site, sampled_rows, texts

POISON = 333


def survive(site, model, faults, *arguments):
    trial = Trial(site, model, 2000, *arguments)
    trial.submit()
    trial.start_worker()
    for fault in faults:
        trial.goes_on()
        getattr(trial, fault)() if isinstance(fault, str) else fault(trial)
    trial.goes_on()
    trial.check()
    return trial


def test_job_outlives_its_ranks(embedded, tiny):
    trial = survive(
        embedded, tiny(), ["kill_first_rank", "kill_last_rank", "freeze_rank", "hang_rank"], "--pipeline", 2
    )
    for cause in (
        "rank 0 was killed",
        "rank 1 was killed",
        "rank 1 hung: it was silent",
        "rank 1 hung: one step",
    ):
        assert cause in trial.workers[0].output()


def test_job_outlives_its_workers(service, tiny):
    trial = survive(
        service, tiny(), ["kill_worker", "die_between_writing_and_recording", "freeze_worker_about_to_commit"]
    )
    assert "no longer ours" in trial.workers[0].output()


def test_job_outlives_its_servers(service, tiny):
    faults = [
        "restart_redis",
        "flush_redis",
        "freeze_redis",
        "deliver_twice",
        "restart_postgres",
        lambda trial: trial.stop_s3(30),
    ]
    trial = survive(service, tiny(), faults)
    assert "cannot use s3://" in trial.workers[0].output()
    service.servers.redis.freeze()
    service.stop(trial.workers[0])


@pytest.mark.parametrize("fault", ["stop", "freeze"])
def test_job_runs_though_redis_is_out_at_submit(service, tiny, fault):
    getattr(service.servers.redis, fault)()
    worker = service.worker()
    done = service.cli("submit", service.file(sampled_rows(tiny(), 5)), "--wait")
    assert "no worker could be woken" in done.stderr
    service.stop(worker)


def test_crash_during_submit_leaves_no_job(site):
    path = site.file([{"prompt": "a", "model": "m"}])
    site.cli("submit", path, "--key", "k", faults={"before_filing": True}, code=-9)
    assert site.client.list() == []
    job = site.cli("submit", path, "--key", "k").stdout.strip()
    assert [(found["id"], found["rows"]["total"]) for found in site.client.list()] == [(job, 1)]


def test_job_outlives_a_full_disk(tmp_path, tiny):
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
            survive(site, tiny(), [fill_and_free])
    finally:
        subprocess.run(["umount", "-l", disk], check=True)


def test_row_that_kills_its_rank_fails_alone(embedded, tiny):
    rows = [
        row | {"prompt": [5, index + 6], "temperature": 0, "logit_bias": {POISON: -100}}
        for index, row in enumerate(sampled_rows(tiny(), 9))
    ]
    embedded.worker(faults={"poison": POISON})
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


def test_seeded_chaos(service, tiny):
    chaos(service, tiny(), seed=3, faults=6)
