"""What jobs have used: the shares of a worker's time, and the sums that outlive the jobs."""

import json
import random
import time
from dataclasses import replace
from datetime import date, datetime, timedelta
from types import SimpleNamespace

import pytest
from sqlalchemy import Double, literal

from batchline.jobs import Refused
from batchline.jobs.api import direct
from batchline.jobs.protocol.options import JobOptions
from batchline.jobs.queue.work import Account
from batchline.workers.chores.metering import Meter
from batchline.workers.engine_client import EngineStatus, Standing
from tests.support import pipelines
from tests.support.answering import Answerer, numbered
from tests.support.pipelines import prompt_of
from tests.support.site import sampled_rows

A, B = Account("a", 0), Account("b", 0)


class Bench:
    """A meter beside an engine of two devices, whose clock the test moves."""

    def __init__(self):
        self.now = 0.0
        self.meter = Meter(lambda: self.now)
        self.engine = EngineStatus(Standing(), "cuda", None, None, None, [], [], 1000, devices=2)

    def start(self, account, ids, model="m"):
        self.meter.start(self.engine, account, checkpoint(model), ids)

    def compute(self, seconds, generated=0, ended=None, model="m"):
        self.now += seconds
        self.engine = replace(self.engine, model=checkpoint(model), tokens=self.engine.tokens + generated)
        results = [{"id": id, "completion_tokens": tokens} for id, tokens in (ended or {}).items()]
        self.meter.count(self.engine, results)


def checkpoint(name):
    return SimpleNamespace(runs_on=SimpleNamespace(fingerprint=name))


@pytest.mark.quick
def test_short_row_does_not_pay_for_long_ones_nor_a_waiting_row_for_those_before_it():
    bench = Bench()
    bench.compute(100)  # idle
    bench.start(A, [1, 2])
    bench.start(B, [3, 4])
    bench.start(other := Account("c", 0), [5], model="other")
    bench.compute(10, 100, {3: 10})
    assert bench.meter.owed == pytest.approx({B: 2})
    bench.compute(11, 110, {1: 100, 2: 100})
    assert bench.meter.owed == pytest.approx({A: 40, B: 2})
    bench.compute(3, model="other")  # loading
    bench.compute(1, 5, {5: 5}, model="other")
    bench.compute(1, 10, {4: 10})
    assert bench.meter.owed == pytest.approx({A: 40, B: 4, other: 8})


@pytest.mark.quick
def test_shares_sum_to_the_time_at_work_whatever_ends_the_rows():
    chance, bench, held, at_work = random.Random(1), Bench(), [], 0.0
    for id in range(2000):
        if chance.random() < 0.4:
            bench.start(chance.choice([A, B]), [id], chance.choice("mn"))
            held.append(id)
        seconds = chance.random()
        at_work += seconds * bool(held)
        chance.shuffle(held)
        ended = {held.pop(): chance.randrange(9)} if held and chance.random() < 0.4 else {}
        bench.compute(seconds, chance.randrange(9), ended, chance.choice("mn"))
        if held and chance.random() < 0.05:
            bench.meter.drop([held.pop()])
        if chance.random() < 0.02:
            bench.meter.crashed()
    bench.meter.drop(held)
    assert sum(bench.meter.owed.values()) == pytest.approx(2 * at_work) and 0 < at_work < bench.now


def totals(site, by="name", **options):
    return {
        one["group"]: (one["rows"], one["tokens"]["completion"], round(one["device_hours"] * 3600, 6))
        for one in site.client.usage(by, **options)
    }


def work_for(site, seconds, **options):
    """Answer all rows in so many device-seconds."""
    worker = Answerer(site.backend)
    requests = worker.claim()
    worker.shards.meter.owed[worker.shards.held[0].account] += seconds
    worker.answer(requests, **options)
    worker.drain(**options)


def test_usage_outlives_jobs_and_is_summed_by_name_and_by_day(site, monkeypatch):
    def at(moment):
        now = literal(datetime.fromisoformat(moment).timestamp(), Double)
        monkeypatch.setattr(site.backend.database, "now", now)

    at("2026-03-01T18:20Z")
    job = site.submit(numbered(5), name="tagging")
    work_for(site, 3, fail=lambda request: prompt_of(request) == "row 0")
    at("2026-03-01T18:40Z")  # after midnight in India
    site.client.retry(job)
    work_for(site, 0.5)
    assert site.client.status(job)["device_seconds"] == 3.5
    at("2026-03-03T00:00Z")
    site.submit(numbered(2))
    work_for(site, 1)
    site.client.delete(job)
    Answerer(site.backend).queue.charge(Account(job, 0), 2)  # by a worker that is late to hear of it

    assert totals(site) == {"tagging": (5, 5, 5.5), None: (2, 2, 1)}
    assert totals(site, "schedule") == {None: (7, 7, 6.5)}
    assert totals(site, "day") == {"2026-03-01": (5, 5, 3.5), "2026-03-03": (2, 2, 3)}
    later = {"2026-03-02": (1, 1, 0.5), "2026-03-03": (2, 2, 3)}
    assert totals(site, "day", tz="Asia/Kolkata", since=date(2026, 3, 2)) == later
    assert totals(site, "day", since=timedelta(days=1)) == {"2026-03-03": (2, 2, 3)}
    for wrong in ({"by": "model"}, {"tz": "Mars"}, {"since": "yesterday"}):
        with pytest.raises(Refused):
            site.client.usage(**wrong)


def test_time_counts_once_though_a_commit_is_repeated_and_counts_when_a_job_is_cancelled(embedded):
    job, worker = embedded.submit(numbered(4)), Answerer(embedded.backend)
    requests, commit = worker.claim(), worker.queue.commit
    worker.queue.commit = lambda *given: commit(*given) and commit(*given)
    worker.shards.meter.owed[Account(job, 0)] += 2
    worker.answer(requests[:1])
    embedded.client.cancel(job)
    worker.shards.meter.owed[Account(job, 0)] += 5
    worker.answer(requests[1:2])
    assert embedded.client.status(job)["device_seconds"] == 7 and totals(embedded) == {None: (1, 1, 7)}


def test_rows_of_phases_count_once_after_a_retry(embedded):
    phases = [{"name": "one", "template": "{{ text }}"}, {"name": "two", "template": "then {{ one }}"}]
    job = pipelines.submit(embedded, [{"text": f"row {number}"} for number in range(40)], *phases)
    computed = pipelines.work(embedded, fail=lambda request: prompt_of(request) == "row 0")
    assert totals(embedded) == {None: (78, 78, 0)}
    for phase, seconds in ((1, 1), (2, 10)):
        Answerer(embedded.backend).queue.charge(Account(job, phase), seconds)
    embedded.client.retry(job)
    computed += pipelines.work(embedded)
    assert totals(embedded) == {None: (80, len(computed) - 1, 11)}
    assert [phase["device_seconds"] for phase in embedded.client.status(job)["phases"]] == [1, 10]


def test_direct_requests_share_one_name(embedded, fake_model):
    embedded.backend.settings.aliases["m"] = str(fake_model())
    for _ in range(2):
        job = direct.ask(embedded.backend, "/v1/completions", {"model": "m", "prompt": "a"}, JobOptions(), 60)
        work_for(embedded, 1)
        direct.forget(embedded.backend, [job])
    assert totals(embedded) == {"(direct requests)": (2, 2, 2)}


def test_real_worker_charges_the_jobs_that_it_runs(embedded, fake_model):
    ids = [embedded.submit(sampled_rows(fake_model(), 20), name=name) for name in ("a", "b")]
    began = time.monotonic()
    embedded.fake_worker("--pipeline", 2)
    seconds = [embedded.client.wait(job, 30)["device_seconds"] for job in ids]
    assert min(seconds) > 0 and sum(seconds) < 2 * (time.monotonic() - began)
    found = json.loads(embedded.cli("usage", "--since", "1d", "--json").stdout)
    assert [(one["group"], one["rows"], one["tokens"]["completion"]) for one in found] == [
        ("a", 20, 240),
        ("b", 20, 240),
    ]
    assert [one["device_hours"] * 3600 for one in found] == pytest.approx(seconds, abs=0.001)
    assert embedded.cli("usage", "--since", "2026-01-01").stdout.splitlines()[-1].split()[:2] == [
        "total",
        "40",
    ]
