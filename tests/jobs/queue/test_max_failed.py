"""--max-failed stops a job that is going wrong."""

from itertools import cycle

import pytest

from batchline.jobs import Refused
from tests.support.answering import Answerer, numbered


def test_guard_stops_early_keeps_what_is_done_and_names_the_error(site):
    job = site.submit(numbered(400), max_failed="5%")
    fails = cycle([True, False, False, False])  # so the first row of each shard to end is a failure
    seen = Answerer(site.backend).drain(fail=lambda _: next(fails))
    results = site.finish(job, "failed")
    assert (len(seen), len(results), sum("result" in row for row in results)) == (80, 400, 60)
    error = site.client.status(job)["error"]
    assert "20 of 400 rows failed, which reaches --max-failed 5%" in error
    assert "made to fail" in error
    assert site.client.status(site.submit([*numbered(3), "{"], max_failed=0.2))["status"] == "failed"
    with pytest.raises(Refused, match="such as 5%"):
        site.submit(numbered(1), max_failed="5")
