"""Replicas share rows by their prefixes, and carry on without one that fails. The engines here only keep lists."""

import random
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

import pytest

from batchline.engine.requests import Scheduling
from batchline.models.checkpoints.files import Checkpoint
from batchline.workers.engine_client import EngineClient, EngineStatus, Standing, Unloadable
from batchline.workers.engines import replicas as module
from batchline.workers.engines.replicas import Replicas
from tests.support.requests import request_of

pytestmark = pytest.mark.quick
MODEL = Checkpoint("m", Path(), None, "m", {}, None, dated=False, chats=True)
RULES = "Answer from the document, and from nothing else. " * 20


class Listing(EngineClient):
    def __init__(self):
        self.rows, self.outbox = {}, []
        self.own = EngineStatus(Standing(), "remote", None, MODEL, None, [MODEL], [], 0)

    status = property(lambda self: self.own)

    def precision(self, model):
        return ""

    def add(self, model, requests):
        self.rows |= {request.id: request for request in requests}

    def abort(self, ids):
        for id in ids:
            del self.rows[id]

    def poll(self, timeout):
        if self.outbox and isinstance(self.outbox[0], Exception):
            raise self.outbox.pop(0)
        results, self.outbox = self.outbox, []
        return results

    def finish(self):
        self.outbox += [{"id": id} for id in self.rows]
        self.rows = {}

    def take_recorded(self):
        return []

    def close(self):
        pass


def numbered(prompts, first=0):
    return [request_of(id=id, prompts=[prompt], max_tokens=1) for id, prompt in enumerate(prompts, first)]


def about(documents, count):
    return [f"{RULES}{f'Document {one}. ' * 30}Question {n}?" for one in documents for n in range(count)]


def given(count, requests, shard_rows=37):
    replicas = Replicas([Listing() for _ in range(count)])
    feed(replicas, requests, shard_rows)
    return replicas


def feed(replicas, requests, shard_rows=37):
    for start in range(0, len(requests), shard_rows):
        replicas.add(MODEL, requests[start : start + shard_rows])
    while replicas.poll(0):
        pass


def homes(replicas, key=lambda request: request.input.prompts[0].partition("Question")[0]):
    found = defaultdict(set)
    for number, engine in enumerate(replicas.engines):
        for request in engine.rows.values():
            found[key(request)].add(number)
    return found


def sizes(replicas):
    return [len(engine.rows) for engine in replicas.engines]


@pytest.mark.parametrize(("documents", "count"), [(2, 2), (3, 2), (5, 2), (8, 4), (7, 3), (40, 8)])
def test_each_prefix_is_on_one_replica_whatever_the_shards(documents, count):
    prompts = about(range(documents), 50)
    random.Random(0).shuffle(prompts)
    replicas = given(count, numbered(prompts))
    assert [len(own) for own in homes(replicas).values()] == [1] * documents
    assert max(sizes(replicas)) - min(sizes(replicas)) <= 50


def test_a_prefix_that_comes_again_goes_where_it_was():
    replicas = given(3, numbered(about(range(1, 10), 20)))
    before = homes(replicas)
    for engine in replicas.engines:
        engine.finish()
    while replicas.poll(0):
        pass
    feed(replicas, numbered(about([0, 3, 4, 5, 6, 7, 8, 9, 91], 30), 1000))
    after = homes(replicas)
    assert len(again := before.keys() & after.keys()) == 7 and all(before[one] == after[one] for one in again)
    assert sizes(replicas) == [90] * 3


@pytest.mark.parametrize("first", [1, 400])
@pytest.mark.parametrize("prompts", [about([0], 800), ["the same"] * 800], ids=["long", "short"])
def test_no_replica_idles_when_all_rows_have_one_prefix(prompts, first):
    requests = numbered(prompts)
    replicas = given(4, requests[:first])
    feed(replicas, requests[first:])
    assert all(180 <= size <= 220 for size in sizes(replicas)), sizes(replicas)


def test_a_rows_questions_stay_together_however_short_it_is():
    requests = numbered(f"{question} {row}" for row in range(10) for question in "abcdefg")
    for request in requests:
        request.scheduling = Scheduling(has_siblings=True, row=request.id // 7)
    replicas = given(3, requests, shard_rows=14)
    assert Counter(map(len, homes(replicas, lambda request: request.id // 7).values())) == {1: 10}
    assert sorted(sizes(replicas)) == [21, 21, 28]


def test_a_model_fails_only_once_no_replica_can_load_it():
    replicas = given(3, numbered(map(str, range(90))))
    first, second, third = replicas.engines
    first.outbox.append(Unloadable("no memory", MODEL, "worker"))
    third.own = replace(third.own, trouble="it does not answer")
    assert replicas.poll(0) == [] and sizes(replicas) == [0, 45, 45]
    assert (
        replicas.status.trouble
        == "replica 1 of 3: cannot load m: no memory; replica 3 of 3: it does not answer"
    )
    third.outbox.append(Unloadable("down", MODEL, "nothing"))
    feed(replicas, numbered("abc", 90))
    assert sizes(replicas) == [0, 93, 0]
    second.outbox.append(Unloadable("no memory", MODEL, "worker"))
    with pytest.raises(Unloadable):
        replicas.poll(0)
    feed(replicas, numbered("abc", 100))
    assert sizes(replicas) == [1, 1, 1]


def test_an_idle_replica_takes_rows_from_one_that_is_not_ready_but_only_once(monkeypatch):
    monkeypatch.setattr(module, "IDLE_SECONDS", 0)
    replicas = given(2, numbered(map(str, range(20))))
    quick, slow = replicas.engines
    quick.finish()
    assert len(replicas.poll(0)) == 10
    assert not replicas.poll(0) and sizes(replicas) == [0, 10]  # it may have begun them
    ready, slow.own = slow.own, replace(slow.own, loaded=[])
    assert not replicas.poll(0) and sizes(replicas) == [10, 0]
    quick.own, slow.own = slow.own, ready
    assert not replicas.poll(0) and sizes(replicas) == [10, 0]
