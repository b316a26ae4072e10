"""Several copies of a model on one machine share a job's rows, and lose none."""

import time
from contextlib import closing

import pytest

from batchline.engine.options import EngineOptions
from batchline.workers.group.replicas import GroupReplicas
from tests.support.ranks import checkpoint
from tests.support.reference import assert_all_greedy, varied_requests
from tests.support.requests import request_of
from tests.support.servers import until
from tests.support.site import FAKE, make_fake_model, read_rows, sampled_rows, texts


def test_replicas_share_the_rows_evenly_and_match_transformers(tiny):
    with closing(GroupReplicas(EngineOptions("cpu", replicas=2), 2, 300, 60)) as replicas:
        until(lambda: replicas.poll(0.1) or replicas.status.device)
        requests = varied_requests(12)
        for number, request in enumerate(requests):
            request.id = number
        endless = request_of(id=99, prompts=[[5]], max_tokens=400, ignore_eos=True)
        replicas.add(checkpoint(tiny()), [*requests, endless])
        replicas.abort([99])
        results, deadline = [], time.monotonic() + 300
        while len(results) < 12 and time.monotonic() < deadline:
            results += replicas.poll(0.1)
        results.sort(key=lambda result: result["id"])
        assert [result["id"] for result in results] == [*range(12)]
        assert_all_greedy(tiny(), requests, results)
        first, second = (group.status.tokens for group in replicas.engines)
        assert min(first, second) > 0
        assert (replicas.status.tokens, replicas.status.replicas) == (first + second, 2)


def test_killing_one_replica_loses_and_repeats_no_row(embedded, fake_model):
    rows = sampled_rows(fake_model(), 3000)
    worker = embedded.fake_worker("--replicas", 3, faults={"slow": 0.02})
    job = embedded.submit(rows, seed=1)
    embedded.await_rows(job)
    before = worker.ranks()
    before[1].kill()
    assert embedded.saved(job) < len(rows)
    found = texts(embedded.finish(job))
    assert len(before) == len(worker.ranks()) == 3
    assert set(before) - set(worker.ranks()) == {before[1]}
    embedded.stop(worker)
    embedded.fake_worker()
    assert found == texts(embedded.finish(embedded.submit(rows, seed=1)))


def test_many_cores_get_replicas_until_a_model_is_too_large_for_them(embedded):
    worker = embedded.start("worker", "--device", "cpu", faults=FAKE | {"cores": 64, "free_memory": 10_000})
    for name, size, replicas in (("small", 100, 4), ("medium", 700, 2), ("large", 5000, 1)):
        model = make_fake_model(embedded.folder / name, "w" * size)
        assert len(embedded.finish(embedded.submit(sampled_rows(model, 50)))) == 50
        assert len(worker.ranks()) == replicas
    assert "a model is too large for 4 replicas; starting again with 2" in worker.output()


def test_run_takes_replicas(embedded, fake_model):
    done = embedded.cli(
        "run", embedded.file(sampled_rows(fake_model(), 40)), "-o", "-", "--replicas", 2, faults=FAKE
    )
    assert len(read_rows(done.stdout)) == 40


@pytest.mark.parametrize("flags", [("--group", "g"), ("--engine", "http://127.0.0.1:1/v1")], ids=str)
def test_replicas_are_refused_where_they_would_do_nothing(embedded, flags):
    assert "--replicas is" in embedded.cli("worker", "--replicas", 2, *flags, code=2).stderr
