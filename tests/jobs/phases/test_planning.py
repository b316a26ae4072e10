"""A planned phase is filed once, from the results before it, by whichever worker holds its lease."""

import pytest
from sqlalchemy import func, select

from batchline.jobs.leases import MAX_LAPSES, expire_leases
from batchline.jobs.phases import kinds, submission
from batchline.jobs.phases.filing import PhasePlan, store_window
from batchline.jobs.phases.phase import CannotPlan, NewPhase, after_the_others
from batchline.jobs.phases.sharding import shards_to_run
from batchline.jobs.results.merging import outcomes
from batchline.storage.errors import Unavailable
from batchline.storage.tables import shards
from tests.support.answering import Answerer, numbered, plan

pytestmark = pytest.mark.quick

ROWS = 12


def ask_again(phase):
    """Plan every row of the first phase once more."""
    rows = [row.given for row in outcomes(phase.backend, phase.job_id, phase=0)]
    stored = store_window(phase.backend, phase.job_id, 0, shards_to_run(rows, phase.options))
    return PhasePlan(stored, supersedes=True)


@pytest.fixture
def job(site, monkeypatch):
    second = NewPhase("again", {"model": "other", "set": {"max_tokens": 3}})
    monkeypatch.setattr(submission, "lay_out", lambda *_: [NewPhase("map"), second])
    monkeypatch.setitem(kinds.PLANNERS, "again", after_the_others(ask_again))
    return site.submit(numbered(ROWS))


def planned_rows(site):
    return site.backend.database.value(select(func.sum(shards.c.rows)).where(shards.c.phase == 1))


def test_a_phase_waits_for_the_one_before_it_and_runs_with_its_own_options(site, job):
    plan(site.backend, "early")
    assert planned_rows(site) is None
    Answerer(site.backend).drain(fail=lambda request: request.input.prompts == ["row 0"])
    assert site.client.status(job)["status"] == "initialized"

    plan(site.backend, "planner")
    requests = Answerer(site.backend).drain(text=lambda request: "second")
    assert [request.max_tokens for request in requests] == [3] * ROWS
    status = site.client.status(job)
    assert (status["status"], status["rows"]["total"], status["rows"]["failed"]) == ("finished", ROWS, 0)
    assert status["tokens"]["completion"] == 2 * ROWS - 1
    results = list(site.client.results(job))
    assert [row["request"] for row in results] == numbered(ROWS)
    assert {(row["result"]["model"], row["result"]["choices"][0]["text"]) for row in results} == {
        ("other", "second")
    }


def test_a_planner_whose_lease_has_run_out_files_nothing(site, job, monkeypatch):
    planners = []

    def overtaken(phase):
        planners.append(phase)
        if len(planners) == 1:
            with site.backend.database.write() as connection:
                expire_leases(connection, "slow")
            plan(site.backend, "quick")
            Answerer(site.backend).claim()
        return ask_again(phase)

    monkeypatch.setitem(kinds.PLANNERS, "again", after_the_others(overtaken))
    Answerer(site.backend).drain()
    plan(site.backend, "slow")
    assert (len(planners), planned_rows(site), site.client.status(job)["rows"]["total"]) == (2, ROWS, ROWS)


def test_a_phase_that_cannot_be_planned_fails_its_job_until_a_retry(site, job, monkeypatch):
    def refuse(phase):
        raise CannotPlan("it is not the time")

    Answerer(site.backend).drain()
    with monkeypatch.context() as patch:
        patch.setitem(kinds.PLANNERS, "again", after_the_others(refuse))
        plan(site.backend, "planner")
    status = site.client.status(job)
    assert status["status"] == "failed" and status["error"].startswith("it is not the time. Run")
    assert site.client.retry(job)
    plan(site.backend, "planner")
    assert len(Answerer(site.backend).drain()) == ROWS
    assert site.client.status(job)["status"] == "finished"


def test_a_planner_that_raises_fails_its_job_unless_the_cause_is_an_outage(embedded, monkeypatch):
    def raising(error):
        def planner(phase):
            raise error

        monkeypatch.setitem(kinds.PLANNERS, "sql", planner)
        return embedded.submit([{"a": 1}], phases=[{"name": "all", "sql": "FROM input"}])

    broken = raising(OverflowError("too large"))
    plan(embedded.backend)
    assert embedded.client.status(broken)["error"].startswith("phase all: OverflowError: too large")
    delayed = raising(Unavailable("the store is out"))
    with pytest.raises(Unavailable):
        plan(embedded.backend)
    assert embedded.client.status(delayed)["status"] == "queued"


def test_a_planner_that_keeps_killing_its_worker_fails_its_job(site, job, monkeypatch):
    def die(phase):
        raise SystemExit

    monkeypatch.setitem(kinds.PLANNERS, "again", die)
    for _ in range(MAX_LAPSES):
        with pytest.raises(SystemExit):
            plan(site.backend, "doomed")
        with site.backend.database.write() as connection:
            expire_leases(connection, "doomed")
    plan(site.backend)
    assert "each time its worker died" in site.client.status(job)["error"]
