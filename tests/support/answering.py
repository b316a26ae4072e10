"""The queue's side of a worker, with answers made up by the test instead of by ranks."""

import re
from types import SimpleNamespace

from batchline.jobs.leases import LeaseHolder
from batchline.jobs.phases.planning import Planning
from batchline.jobs.queue.offers import Offers
from batchline.jobs.queue.work import Pin, Queue
from batchline.workers.held_shards import HeldShards

PIN = Pin(None, "weights", "float32")


class Answerer:
    def __init__(self, backend, name="answerer", queues=("default",), weights="weights", chats=False):
        self.chats = chats
        self.weights = weights
        self.offers = Offers(backend.database, name, queues)
        self.queue = Queue(backend, LeaseHolder(backend, name))
        self.dropped = []  # the requests of shards that it lost
        self.shards = HeldShards(backend, self.queue, self.dropped.extend)

    def claim(self):
        """The next shard's requests, or None."""
        for offer in self.offers.look():
            if shard := self.queue.claim(offer, PIN):
                return self.shards.take(shard, SimpleNamespace(chats=self.chats, is_known=True), self.weights)

    def answer(
        self, requests, text=lambda request: str(request.input.prompts[0]).upper(), fail=lambda request: False
    ):
        error = {"code": "server_error", "message": "made to fail", "param": None}
        for request in requests:
            choices = [
                {"text": text(request), "finish_reason": "stop", "token_ids": [1]}
            ] * request.sampling.n
            outcome = (
                {"error": error}
                if fail(request)
                else {"choices": choices, "prompt_tokens": 2, "completion_tokens": 1}
            )
            self.shards.record([{"id": request.id, **outcome}])
        self.shards.save(now=self.shards.held)

    def drain(self, **options):
        """Returns every request that it answered."""
        seen = []
        while (requests := self.claim()) is not None:
            self.answer(requests, **options)
            seen += requests
        return seen


class WordRuler:
    """A tokenizer whose tokens are words."""

    context = 200

    def token_ends(self, texts):
        return [[word.end() for word in re.finditer(r"\s*\S+|\s+", text)] for text in texts]

    def count(self, texts):
        return list(map(len, self.token_ends(texts)))


def plan(backend, owner="planner"):
    Planning(backend, owner, lambda *_: WordRuler()).plan_due()


def numbered(count):
    return [{"prompt": f"row {index * 37 % count}", "model": "m"} for index in range(count)]
