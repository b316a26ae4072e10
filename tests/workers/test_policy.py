"""What a worker claims next and hands back, with no process, database or clock."""

from dataclasses import replace
from pathlib import Path

import pytest

from batchline.jobs.protocol.options import JobOptions
from batchline.jobs.queue.offers import Offer, Sharing
from batchline.jobs.queue.worker_state import WorkerState
from batchline.models.checkpoints.files import Checkpoint
from batchline.workers import policy
from batchline.workers.policy import Candidate, Claim, Fetch, Load, Prepare, RunningWork
from tests.support.requests import request_of

pytestmark = pytest.mark.quick

MODELS = {name: Checkpoint(name, Path(name), None, name, {}, None, False) for name in "ab"}
IDLE = WorkerState("peer", "peer", ["default"])
HELPING = replace(IDLE, activity="running", jobs=["job1"], priority=0)


FULL = policy.BACKLOG_TOKENS


def offer(number=1, model="a", priority=0, waited=5.0, turn_at=0):
    return Offer(number, f"job{number}", model, priority, waited, turn_at, 0, JobOptions())


def ready(one, declined_by=()):
    return Candidate(one, MODELS[one.model], sharing=Sharing(4, frozenset(declined_by)))


def running(model="a", priority=0, tokens=10, **more):
    return Load(RunningWork(priority, MODELS[model]), {priority: tokens}, **more)


def ordered(offers, loaded):
    return [candidate.offer for candidate in policy.in_order([Candidate(one) for one in offers], loaded)]


def decide(offers, load, peers=()):
    return policy.next_action([ready(one) for one in offers], load, peers)


def claim(one):
    return Claim(one, MODELS[one.model])


def test_priority_comes_first_then_a_loaded_model_unless_a_job_has_waited_long():
    cold, warm, urgent = offer(1, "b"), offer(2, "a"), offer(3, "b", priority=1)
    assert ordered([cold, warm, urgent], {"a"}) == [urgent, warm, cold]
    overdue = replace(cold, waited=policy.PATIENCE_SECONDS)
    assert ordered([overdue, warm], {"a"}) == [overdue, warm]


def test_only_the_models_that_could_run_next_are_fetched():
    first, second = offer(1), offer(2, "b")
    assert policy.next_action([Candidate(first), Candidate(second)], Load(), []) == Fetch(first)
    assert policy.next_action([ready(first), Candidate(second)], Load(), []) == claim(first)


def test_jobs_of_one_model_take_turns_but_models_do_not():
    huge = offer(1, waited=900, turn_at=3)
    other_model = offer(2, "b", waited=800, turn_at=1)
    small = offer(3, waited=1, turn_at=2)
    assert ordered([huge, other_model, small], {"a"}) == [small, huge, other_model]


def test_no_job_passes_one_whose_model_is_about_to_arrive():
    assert policy.next_action([Candidate(offer(2, "b"), fetching=True), ready(offer())], Load(), []) is None


def test_claiming_stops_at_a_full_backlog_or_too_many_unsaved_bytes():
    assert decide([offer()], running(tokens=FULL - 1, shards={1: 1})) == claim(offer())
    assert decide([offer()], running(tokens=FULL, shards={1: 1})) is None
    assert decide([offer()], Load(unsaved_bytes=policy.MAX_UNSAVED_BYTES)) is None


def test_the_backlog_counts_a_rows_text_and_its_samples():
    assert policy.backlog_tokens(request_of(prompts=["a"])) == policy.MIN_ROW_TOKENS
    assert policy.backlog_tokens(request_of(messages=[{"content": "word" * FULL}], max_tokens=0)) == FULL
    assert policy.backlog_tokens(request_of(prompts=[[1] * 100] * 2, n=50, max_tokens=100)) == 10_200


def test_a_small_job_gets_a_shard_in_beside_a_huge_ones_full_backlog():
    assert decide([offer(1), offer(2)], running(tokens=FULL, shards={1: 2})) == claim(offer(2))
    assert decide([offer(1), offer(2)], running(tokens=2 * FULL, shards={1: 2})) is None


def test_an_urgent_job_is_claimed_beside_a_full_backlog_of_another_model():
    urgent = offer(2, "b", priority=1)
    assert decide([urgent], running(tokens=2 * FULL)) == claim(urgent)


def test_a_less_urgent_job_for_the_running_model_has_what_room_is_left():
    bulk = offer(priority=-1)
    assert decide([bulk], running()) == claim(bulk)
    assert decide([bulk], running(tokens=FULL)) is None


def test_another_model_waits_its_turn_and_loads_meanwhile_and_is_not_passed():
    other = offer(2, "b")
    assert decide([other, offer(3)], running()) == Prepare(other, MODELS["b"])
    assert decide([offer(1), other], running(tokens=FULL, shards={1: 1})) == Prepare(other, MODELS["b"])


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
        {"jobs": ["job9"], "priority": 0},
    ],
    ids=str,
)
def test_no_share_is_left_for_a_worker_that_would_not_take_it(changes):
    assert decide([offer()], running(shards={1: 3}), [replace(IDLE, **changes)]) == claim(offer())


def test_no_share_is_left_for_a_worker_that_has_declined_or_of_a_foreground_job():
    load = running(shards={1: 3})
    assert policy.next_action([ready(offer(), declined_by=["peer"])], load, [IDLE]) == claim(offer())
    own = replace(offer(), foreground=True)
    assert decide([own], load, [IDLE]) == claim(own)


def test_only_unbegun_shards_beyond_its_share_are_handed_back_and_only_to_an_idle_worker():
    def handed_back(unbegun, peer):
        return policy.shards_to_hand_back(offer(), Sharing(6), unbegun, running(shards={1: 6}), [peer])

    assert [handed_back(5, IDLE), handed_back(1, IDLE), handed_back(5, HELPING)] == [3, 1, 0]


def test_a_job_that_was_displaced_is_handed_back_whole():
    assert (
        policy.shards_to_hand_back(offer(), Sharing(2), 0, running("b", priority=1, shards={1: 2}), [IDLE])
        == 2
    )


def adapter_of(base, one):
    model = Checkpoint(one.model, Path(one.model), None, one.model, {}, None, False, MODELS[base])
    return Candidate(one, model, base=base)


def test_an_adapter_joins_the_rows_of_its_base_and_no_others():
    candidate = adapter_of("a", offer(model="tuned"))
    sibling = Load(RunningWork(0, adapter_of("a", offer(model="sibling")).model), {0: 10})
    for load in (running("a"), sibling):
        assert policy.next_action([candidate], load, []) == Claim(candidate.offer, candidate.model)
    assert policy.next_action([candidate], running("b"), []) == Prepare(candidate.offer, candidate.model)


def test_an_adapter_of_a_loaded_base_goes_ahead_of_an_older_job():
    older, adapted = ready(offer(1, "b", waited=9)), adapter_of("a", offer(2, "tuned"))
    assert policy.in_order([older, adapted], {"a"}) == [adapted, older]


def test_a_job_of_two_models_stays_with_the_one_that_is_running():
    first, second = (
        Candidate(replace(offer(1), id=id, model=model, waited=999)) for id, model in enumerate("ab")
    )
    for running, expected in (("a", first), ("b", second)):
        assert policy.in_order([first, second], {"a", "b"}, running)[0] == expected
