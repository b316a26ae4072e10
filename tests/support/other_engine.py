"""Another engine's client, and a worker over it, in the test's own process."""

import itertools
import time
from contextlib import closing, contextmanager
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

from batchline.jobs.leases import new_owner_id
from batchline.models.checkpoints.files import Checkpoint
from batchline.workers.options import WorkerOptions
from batchline.workers.remote.engine import RemoteEngine
from batchline.workers.remote.fetching import EngineFetcher
from batchline.workers.remote.options import RemoteOptions
from batchline.workers.worker import Worker

_IDS = itertools.count(1)


def opened(**options):
    return closing(RemoteEngine(RemoteOptions(**options)))


@contextmanager
def working(site, **options):
    """A worker that works whenever the test calls its `drain`."""
    with opened(**options) as engine:
        fetcher = EngineFetcher(engine, site.backend.settings)
        with closing(Worker(site.backend, engine, WorkerOptions(new_owner_id()), fetcher)) as worker:
            yield worker


def checkpoint(name):
    return Checkpoint(str(name), Path(), None, str(name), {}, None, dated=False, chats=True)


def send(engine, model, requests):
    """Hand some requests to the engine, and return their ids."""
    requests = [replace(deepcopy(request), id=next(_IDS)) for request in requests]
    engine.add(checkpoint(model), requests)
    return [request.id for request in requests]


def collect(engine, ids, each_turn=lambda: None):
    results, deadline = {}, time.monotonic() + 60
    while not results.keys() >= set(ids):
        assert time.monotonic() < deadline, "the engine did not finish"
        each_turn()
        results.update((result["id"], result) for result in engine.poll(0.01))
    return [results[id] for id in ids]


def answers(engine, model, requests):
    return collect(engine, send(engine, model, requests))
