"""When rows that a worker declines are given up on, on both databases."""

import pytest
from sqlalchemy import update

from batchline.jobs.api import direct
from batchline.jobs.protocol.options import JobOptions
from batchline.jobs.queue import roster
from batchline.jobs.queue.declines import Decline
from batchline.jobs.queue.worker_state import WorkerState
from batchline.storage.tables import declines
from tests.support.answering import Answerer, numbered

pytestmark = pytest.mark.quick

BAD_MODEL = Decline("it is no model", "work")
NO_MEMORY = Decline("it does not fit", "worker")
NOT_ALLOWED = Decline("it is not allowed", "nothing")


def join(site, name, queue="default"):
    site.backend.settings.lease_seconds = 600
    roster.beat(site.backend, WorkerState(name, name, [queue]))
    return Answerer(site.backend, name)


def wait_long(site):
    with site.backend.database.write() as connection:
        connection.execute(update(declines).values(until=0, stranded_since=declines.c.stranded_since - 3600))


@pytest.mark.parametrize(
    ("first", "second", "at_once", "in_the_end"),
    [
        (BAD_MODEL, BAD_MODEL, True, True),
        (NOT_ALLOWED, BAD_MODEL, True, True),
        (NO_MEMORY, BAD_MODEL, False, True),
        (NO_MEMORY, NO_MEMORY, False, True),
        (NOT_ALLOWED, NOT_ALLOWED, False, False),
    ],
)
def test_only_the_last_of_the_living_workers_may_give_up(site, first, second, at_once, in_the_end):
    site.submit(numbered(2))
    a, b, _ = join(site, "a"), join(site, "b"), join(site, "c", queue="other")
    [offer] = a.offers.look()
    assert not a.queue.decline(offer, first)
    assert (a.offers.look(), len(b.offers.look())) == ([], 1)
    assert b.queue.decline(offer, second) == at_once
    wait_long(site)
    assert len(a.offers.look()) == 1
    assert b.queue.decline(offer, second) == in_the_end


def test_time_in_which_a_capable_worker_lived_does_not_count(site):
    site.submit(numbered(2))
    unfit = join(site, "unfit")
    [offer] = unfit.offers.look()
    assert not unfit.queue.decline(offer, NO_MEMORY)
    wait_long(site)
    join(site, "capable")
    assert not unfit.queue.decline(offer, NO_MEMORY)
    roster.leave(site.backend, "capable")
    assert not unfit.queue.decline(offer, NO_MEMORY)


def test_a_worker_that_has_since_run_the_job_no_longer_counts_as_declining(site):
    job = site.submit(numbered(36))
    mended, other = join(site, "mended"), join(site, "other")
    [offer] = mended.offers.look()
    mended.queue.decline(offer, BAD_MODEL)
    wait_long(site)
    mended.answer(mended.claim())
    assert site.client.status(job)["declined"] == []
    assert not other.queue.decline(offer, BAD_MODEL)


def test_a_direct_request_does_not_wait_for_a_better_worker(embedded):
    direct.ask(embedded.backend, "/v1/completions", {"model": "m", "prompt": "a"}, JobOptions(), 60)
    worker = join(embedded, "a")
    assert worker.queue.decline(worker.offers.look()[0], NO_MEMORY)


def test_a_declined_job_goes_behind_the_others(embedded):
    declined, other = embedded.submit(numbered(1)), embedded.submit(numbered(1))
    worker = join(embedded, "a")
    worker.queue.decline(worker.offers.look()[0], NO_MEMORY)
    wait_long(embedded)
    assert [offer.job_id for offer in worker.offers.look()] == [other, declined]
