"""One group, many models, and urgent jobs first."""

import shlex
import sys
from contextlib import closing

import psutil
import pytest
from sqlalchemy import func, select

from batchline.storage.tables import shards
from tests.support.chaos import Trial
from tests.support.ranks import Ranks, checkpoint
from tests.support.reference import tokens_of, varied_requests
from tests.support.requests import request_of
from tests.support.servers import until
from tests.support.site import sampled_rows

WIDE = {"hidden_size": 256, "intermediate_size": 512}  # 10 MB, so that a model left behind would show


def test_the_least_recently_used_model_goes_first(tiny):
    first, second, third = (tiny(seed=seed) for seed in range(3))
    size = (first / "model.safetensors").stat().st_size
    with closing(Ranks(model_cache=int(2.5 * size))) as ranks:
        answers = [tokens_of(ranks.run(model, varied_requests(4))) for model in (first, second, first, third)]
        assert {model.folder for model in ranks.group.status.loaded} == {first, third}
        assert answers[0] == answers[2] != answers[1] == tokens_of(ranks.run(second, varied_requests(4)))


@pytest.mark.parametrize("cache", [0, 10**9], ids=["loaded anew", "kept"])
@pytest.mark.parametrize("count", [16, pytest.param(100, marks=pytest.mark.long)])
@pytest.mark.long
def test_switches_leak_nothing(tiny, cache, count):
    models = [checkpoint(tiny(seed=seed, **WIDE)) for seed in range(2)]
    known = set(psutil.Process().children(recursive=True))
    with closing(Ranks(model_cache=cache, threads=1)) as ranks:

        def memory_after(switches):
            for turn in range(switches):
                ranks.run(models[turn % 2], [request_of(prompts=[list(range(2 + turn, 200))], max_tokens=2)])
            [rank] = [
                one for one in psutil.Process().children(True) if one not in known and not one.children()
            ]
            return rank.pid, rank.memory_info().rss

        (pid, before), (same, after) = memory_after(max(count // 5, 10)), memory_after(count)
    assert pid == same
    assert after - before < 20e6


def errand(model):
    return [{"prompt": "an errand", "model": str(model), "max_tokens": 4}]


def held(site):
    return {name for worker in site.client.workers() for name in worker["models"]}


@pytest.mark.long
def test_preloaded_models_are_ready_again_after_a_crash(embedded, tiny):
    worker = embedded.worker("--preload", tiny(), "--preload", tiny("gpt2"))
    until(lambda: held(embedded) == {str(tiny()), str(tiny("gpt2"))})
    [rank] = worker.ranks()
    fork_server = rank.parent()
    rank.kill()
    until(lambda: worker.output().count(" loaded ") == 4)
    assert [one.parent() for one in worker.ranks()] == [fork_server]  # which had imported torch long before
    embedded.finish(embedded.submit(errand(tiny("gpt2"))))
    assert worker.output().count(" loaded ") == 4


@pytest.mark.long
def test_the_next_jobs_model_is_opened_while_this_one_runs(embedded, tiny):
    trial = Trial(embedded, tiny(), 150)
    trial.submit()
    following = embedded.submit(errand(tiny("gpt2")))
    trial.start_worker()
    until(lambda: f"built {tiny('gpt2')}" in trial.log.read_text())
    trial.goes_on()
    assert embedded.client.status(following)["status"] == "queued"
    trial.check()
    assert len(embedded.finish(following)) == 1
    assert trial.log.read_text().count(f"built {tiny('gpt2')}") == 1


@pytest.mark.parametrize(("patience", "order"), [(600, [1, 0]), (0, [0, 1])])
def test_a_held_model_goes_first_until_another_job_has_waited_long(embedded, fake_model, patience, order):
    trial = Trial(embedded, fake_model(), 10, fake=True)
    trial.job = embedded.submit(trial.rows, priority=1)
    jobs = [embedded.submit(errand(model)) for model in (fake_model("other"), fake_model())]
    embedded.fake_worker(
        "--model-cache", 1, "--max-batch-tokens", 24, faults=trial.faults | {"patience": patience}
    )
    for job in jobs:
        embedded.finish(job)
    ends = [embedded.client.status(job)["history"][-1]["at"] for job in jobs]
    assert ends[order[0]] < ends[order[1]]


def failures(site):
    with site.backend.database.read() as connection:
        return connection.scalar(select(func.sum(shards.c.failures)))


EVICTING = ("--pipeline", 2, "--model-cache", 1)


@pytest.mark.parametrize(
    ("site", "flags"),
    [
        pytest.param("embedded", (), id="embedded-kept"),
        pytest.param("service", EVICTING, id="service-evicted"),
        pytest.param("embedded", EVICTING, id="embedded-evicted", marks=pytest.mark.long),
        pytest.param("service", (), id="service-kept", marks=pytest.mark.long),
    ],
    indirect=["site"],
)
def test_urgent_jobs_overtake_a_shard_and_change_nothing(site, tiny, flags):
    trial = Trial(site, tiny(), 200, *flags)  # one shard
    trial.submit()
    trial.start_worker()
    for model in (tiny("gpt2"), tiny()):
        trial.goes_on()
        assert len(site.finish(site.submit(errand(model), priority=5))) == 1
    trial.goes_on()
    assert failures(site) == 0
    trial.check()


@pytest.mark.long
def test_an_urgent_row_and_a_small_job_run_beside_a_huge_one(embedded, tiny):
    huge = embedded.submit(sampled_rows(tiny(), 20_000))
    embedded.worker("--max-batch-tokens", 64, faults={"slow": 0.01})
    embedded.await_rows(huge)
    row = {"prompt": "a", "model": str(tiny()), "max_tokens": 400, "ignore_eos": True}
    [urgent] = embedded.finish(embedded.submit([row], priority=5))
    assert urgent["result"]["request_time"]["batch_size"] > 1
    before = embedded.saved(huge)
    embedded.finish(embedded.submit(sampled_rows(tiny(), 4)))
    assert embedded.saved(huge) - before < 800  # less than the backlog that was ahead of it


@pytest.mark.long
def test_only_one_group_yields_to_one_row(embedded, fake_model):
    trial = Trial(embedded, fake_model(), 800, fake=True)
    trial.submit()
    workers = [trial.start_worker() for _ in range(2)]
    until(lambda: [one["activity"] for one in embedded.client.workers()] == ["running"] * 2)
    embedded.finish(embedded.submit(errand(fake_model("other")), priority=5))
    trial.goes_on()
    assert sum(f"loaded {fake_model('other')}" in worker.output() for worker in workers) == 1
    trial.check()


TRAINING = """
import os, signal, time
signal.signal(signal.SIGTERM, lambda *_: print("asked to stop", flush=True))
print(os.getpid(), flush=True)
time.sleep(1000)
"""


@pytest.mark.long
def test_the_idle_command_makes_way_for_jobs(embedded, fake_model):
    (log := embedded.folder / "training.log").touch()
    command = f"{shlex.join([sys.executable, '-c', TRAINING])} >> training.log"
    worker = embedded.fake_worker("--idle-command", command, "--idle-grace", 1)

    def runs():
        return [int(line) for line in log.read_text().splitlines() if line.isdecimal()]

    def alive(pid):
        return psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE

    [first] = until(runs)
    embedded.finish(embedded.submit(errand(fake_model())))
    assert "asked to stop" in log.read_text()
    assert not alive(first)
    [second] = until(lambda: runs()[1:])
    worker.kill()
    until(lambda: not alive(second), 20, "the command ending with its worker")
