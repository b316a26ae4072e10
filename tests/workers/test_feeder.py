"""The search for rows that crash the ranks, with many more of them than real ranks would have time for."""

from hypothesis import given, settings
from hypothesis import strategies as st

from batchline.engine.requests import Request
from batchline.jobs.queue.work import MAX_FAILURES
from batchline.workers.group.crash_isolation import Feeder
from batchline.workers.group.group import Crash


class BrittleGroup:
    def __init__(self, poison):
        self.poison, self.rows = poison, []

    def add(self, _model, requests):
        self.rows += [request.id for request in requests]

    def abort(self, _ids):
        pass

    def poll(self, _timeout):
        rows, self.rows = self.rows, []
        if self.poison.intersection(rows):
            raise Crash("boom", loaded=True, shrunk=False)
        return [{"id": row} for row in rows]


def run(count, poison):
    feeder, done, guilty, failures = Feeder(BrittleGroup(poison)), [], [], 0
    feeder.add("model", (Request(id=row) for row in range(count)))
    while feeder and failures < MAX_FAILURES:
        feeder.feed()
        try:
            done += [result["id"] for result in feeder.poll(0)]
        except Crash as crash:
            verdict = feeder.judge(crash)
            guilty += verdict.guilty
            failures += bool(verdict.blamed)
    return sorted(done), sorted(guilty)


@settings(derandomize=True, database=None, deadline=None)
@given(st.integers(50, 1000), st.sets(st.integers(0, 23), min_size=1))
def test_exactly_the_poisoned_rows_are_convicted(count, poison):
    assert run(count, poison) == (sorted(set(range(count)) - poison), sorted(poison))


def test_model_that_always_crashes_reaches_the_cap_before_any_row_is_convicted():
    assert run(500, set(range(500))) == ([], [])
