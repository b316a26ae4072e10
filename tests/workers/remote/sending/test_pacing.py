"""The concurrency finds what a server can take, in simulated time."""

import heapq
import random

import pytest

from batchline.workers.remote.sending.pacing import Concurrency, Patience

pytestmark = pytest.mark.quick


def limits_over_time(places):
    """Against a server that runs so many rows at once, and queues the others."""
    rng = random.Random(0)
    concurrency = Concurrency(most=4096)
    free_at = [0.0] * places
    in_flight, limits, now = [], [], 0.0
    for _ in range(60_000):
        while len(in_flight) < concurrency.limit:
            tokens = rng.randint(20, 200)
            end = max(heapq.heappop(free_at), now) + tokens / 50
            heapq.heappush(free_at, end)
            heapq.heappush(in_flight, (end, now, concurrency.round, tokens))
        now, began, began_in, tokens = heapq.heappop(in_flight)
        concurrency.answered(began_in, now - began, 100, tokens)
        limits.append(concurrency.limit)
    return limits


@pytest.mark.parametrize("places", [1, 48, 256, 700])
def test_it_fills_the_server_and_then_stops_growing(places):
    limits = limits_over_time(places)
    assert min(limits[5 * places :]) >= places
    assert max(limits) <= max(8 * places, 512)


def test_a_slow_server_gets_time_for_long_answers_and_long_prompts():
    patience = Patience(least=180, most=3600)
    patience.answered(began=0, seconds=100, prompt_tokens=20, tokens=100)
    assert patience.seconds_for(20, 1000) > 1000  # at a second for each token
    assert patience.seconds_for(20_000, 1) > patience.seconds_for(20, 1) == 180


def test_one_crowd_of_refusals_lowers_it_once():
    concurrency = Concurrency(most=1024)
    began_in = concurrency.round
    for _ in range(30):
        concurrency.turned_away(began_in, in_flight=40)
    assert concurrency.limit == 28
