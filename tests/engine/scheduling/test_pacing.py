"""A job's last prompts are spread over its longest output."""

import random

import pytest

from batchline.engine.decoding.labels.search import LabelTree
from batchline.engine.decoding.labels.walk import LabelWalk
from batchline.engine.options import DevicePolicy
from batchline.engine.scheduling.plans import Sequence
from batchline.engine.scheduling.scheduler import Scheduler
from batchline.models.cache_sizes import CacheSizes
from benchmarks.workloads import mixed_lengths

pytestmark = pytest.mark.quick


def step_sizes(lengths, paced, jobs=1, stop_after=None):
    rng = random.Random(0)
    scheduler = Scheduler(CacheSizes(pages=100_000), 256, 128, policy=DevicePolicy(paces_prompts=paced))
    scheduler.add(
        Sequence(id, [rng.randrange(1000) for _ in range(prompt)], prompt, output, job=id % jobs)
        for id, (prompt, output) in enumerate(lengths)
    )
    sizes = []
    while chunks := scheduler.plan().chunks:
        sizes.append(sum(chunk.end - chunk.start for chunk in chunks))
        scheduler.returned(chunks)
        for sequence in (chunk.sequence for chunk in chunks if chunk.last):
            sequence.tokens.append(0)
            if len(sequence.tokens) == sequence.prompt_length + min(sequence.max_tokens, stop_after or 10**9):
                scheduler.finish(sequence)
    return sizes


@pytest.mark.parametrize("seed", range(5))
def test_a_job_of_mixed_lengths_has_fewer_thin_steps_and_hardly_more_in_all(seed):
    lengths = list(mixed_lengths(random.Random(seed), 100))
    plain, paced = (step_sizes(lengths, paced) for paced in (False, True))
    assert sum(paced) == sum(plain)
    assert sum(size < 32 for size in paced) < 0.6 * sum(size < 32 for size in plain)
    assert len(paced) <= 1.05 * len(plain)


def test_rows_of_one_length_or_of_several_jobs_start_at_once():
    for lengths, jobs in (([(50, 40)] * 100, 1), (list(mixed_lengths(random.Random(0), 100)), 2)):
        assert step_sizes(lengths, True, jobs) == step_sizes(lengths, False, jobs)


def test_no_prompt_waits_for_labels():
    scheduler = Scheduler(CacheSizes(pages=1000), 256, 128)
    tree = LabelTree({"a": (1,) * 20, "b": (2,) * 20})
    prompts = [[id] * 100 for id in range(8)]
    scheduler.add(
        Sequence(one[0], one, 100, 0, decoding=LabelWalk(one, tree, prunes=True)) for one in prompts
    )
    assert [sum(chunk.end - chunk.start for chunk in scheduler.plan().chunks) for _ in range(3)] == [256] * 3


def test_no_prompt_waits_for_a_limit_that_rows_seldom_reach():
    lengths = [(20, 4096)] * 10 + [(200, 5)] * 50
    assert step_sizes(lengths, True, stop_after=100) == step_sizes(lengths, False, stop_after=100)
