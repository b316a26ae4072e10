"""What a worker claims next and hands back, with no process, database or clock."""

from dataclasses import replace
from pathlib import Path

import pytest

from batchline.jobs.protocol.options import JobOptions
from batchline.jobs.queue.offers import Offer
from batchline.jobs.queue.worker_state import WorkerState
from batchline.models.checkpoints.files import Checkpoint
from batchline.workers import policy
from batchline.workers.policy import Candidate, Claim, Fetch, Load, Prepare, RunningWork

pytestmark = pytest.mark.quick

MODELS = {name: Checkpoint(name, Path(name), None, name, {}, None, False) for name in "ab"}
IDLE = WorkerState("peer", "peer", ["default"])
HELPING = replace(IDLE, activity="running", jobs=["job1"], priority=0)


def offer(number=1, model="a", priority=0, waited=5.0):
    return Offer(number, f"job{number}", model, priority, 4, waited, 0, JobOptions())


def ready(one, open_shards=4):
    return Candidate(one, MODELS[one.model], open_shards=open_shards)


def running(model="a", priority=0, rows=10, **more):
    return Load(RunningWork(priority, MODELS[model]), {priority: rows}, **more)


def decide(offers, load, peers=()):
    return policy.next_action([ready(one) for one in offers], load, peers)


def claim(one):
    return Claim(one, MODELS[one.model])


def test_priority_comes_first_then_a_loaded_model_unless_a_job_has_waited_long():
    cold, warm, urgent = offer(1, "b"), offer(2, "a"), offer(3, "b", priority=1)
    assert policy.in_order([cold, warm, urgent], {"a"}) == [urgent, warm, cold]
    overdue = replace(cold, waited=policy.PATIENCE_SECONDS)
    assert policy.in_order([overdue, warm], {"a"}) == [overdue, warm]


def test_only_the_models_that_could_run_next_are_fetched():
    first, second = offer(1), offer(2, "b")
    assert policy.next_action([Candidate(first), Candidate(second)], Load(), []) == Fetch(first)
    assert policy.next_action([ready(first), Candidate(second)], Load(), []) == claim(first)


def test_later_jobs_pass_one_slow_download_but_not_a_quick_one_or_two():
    def decide_after(*seconds):
        downloads = [Candidate(offer(10 + index, "b"), fetching_for=one) for index, one in enumerate(seconds)]
        return policy.next_action([*downloads, ready(offer())], Load(), [])

    slow = policy.SLOW_FETCH_SECONDS
    assert decide_after(slow) == claim(offer())
    assert decide_after(slow / 2) is None
    assert decide_after(slow, slow) is None


def test_claiming_stops_at_a_full_backlog_or_too_many_unsaved_rows():
    assert decide([offer()], running(rows=policy.BACKLOG - 1)) == claim(offer())
    assert decide([offer()], running(rows=policy.BACKLOG)) is None
    assert decide([offer()], Load(unsaved=policy.MAX_UNSAVED)) is None


def test_an_urgent_job_is_claimed_beside_a_full_backlog_of_another_model():
    urgent = offer(2, "b", priority=1)
    assert decide([urgent], running(rows=policy.BACKLOG)) == claim(urgent)


def test_a_less_urgent_job_waits_even_for_the_running_model():
    assert decide([offer(priority=-1)], running()) is None


def test_another_model_waits_its_turn_and_loads_meanwhile_and_is_not_passed():
    other = offer(2, "b")
    assert decide([other, offer(3)], running()) == Prepare(other, MODELS["b"])
    assert decide([offer(1), other], running(rows=policy.BACKLOG)) == Prepare(other, MODELS["b"])


def test_an_idle_worker_has_the_first_chance_at_an_urgent_job():
    fresh = offer(2, "b", priority=1, waited=0)
    assert decide([fresh], running(), [IDLE]) is None
    assert decide([fresh], running(), [HELPING]) == claim(fresh)
    assert decide([fresh], Load(), [IDLE]) == claim(fresh)
    left = replace(fresh, waited=policy.DEFER_SECONDS)
    assert decide([left], running(), [IDLE]) == claim(left)


def test_a_worker_takes_its_share_of_a_job_and_then_turns_to_the_next():
    offers = [offer(1), offer(2)]
    assert decide(offers, running(shards={1: 1}), [HELPING]) == claim(offer(1))
    assert decide(offers, running(shards={1: 2}), [HELPING]) == claim(offer(2))


@pytest.mark.parametrize(
    "changes",
    [
        {"queues": ["other"]},
        {"only": "job9"},
        {"role": "spare"},
        {"role": "waiting"},
        {"refusals": {"job1": "other files"}},
        {"jobs": ["job9"], "priority": 0},
    ],
    ids=str,
)
def test_no_share_is_left_for_a_worker_that_would_not_take_it(changes):
    assert decide([offer()], running(shards={1: 3}), [replace(IDLE, **changes)]) == claim(offer())


def test_only_unbegun_shards_beyond_its_share_are_handed_back_and_only_to_an_idle_worker():
    def handed_back(unbegun, peer):
        return policy.shards_to_hand_back(offer(), 6, unbegun, running(shards={1: 6}), [peer])

    assert [handed_back(5, IDLE), handed_back(1, IDLE), handed_back(5, HELPING)] == [3, 1, 0]


def test_a_job_that_was_displaced_is_handed_back_whole():
    assert policy.shards_to_hand_back(offer(), 2, 0, running("b", priority=1, shards={1: 2}), [IDLE]) == 2
