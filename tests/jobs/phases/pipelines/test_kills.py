"""After `kill -9` at any step of a job of phases, no saved row is computed again and the results are the same."""

import signal

import pytest

from batchline.jobs.results.merging import outcomes
from tests.support.servers import until
from tests.support.site import FAKE, read_rows

pytestmark = pytest.mark.long

ROWS = [{"id": number} for number in range(150)]
TASK = """
raw = true
seed = 3
set = { temperature = 1, max_tokens = 1 }

[[phase]]
name = "solve"
template = "solve {{ id }}"
set = { n = 2 }

[[phase]]
name = "check"
template = "check {{ id }} {{ sample }} {{ solve[:4] }}"

[[phase]]
name = "vote"
sql = "SELECT id, max(solve) AS best, min(\\"check\\") AS worst FROM \\"check\\" GROUP BY id ORDER BY best"

[[phase]]
name = "judge"
template = "judge {{ id }} {{ worst[:4] }}"
"""
ASKING = {1: 150, 2: 300, 4: 150}  # the rows of each such phase, by its number


class Killer:
    """Own the traps at which processes kill themselves, and note what was saved at each death."""

    def __init__(self, site, model, moments):
        self.site = site
        self.traps, self.log, self.task = (site.folder / name for name in ("traps", "added", "task.toml"))
        self.faults = FAKE | {"dies_at": str(self.traps), "log": str(self.log)}
        self.task.write_text(f'model = "{model}"{TASK}')
        self.log.touch()
        self.traps.mkdir()
        for moment in moments:
            (self.traps / moment).write_text("2" if moment != "tabulating vote" else "1")
        self._moments = moments
        self._deaths = []

    def kill_at_each(self, start):
        for _ in self._moments:
            process = start()
            until(lambda: process.poll() is not None, 120, "the next trap")  # noqa: B023
            assert process.returncode == -signal.SIGKILL, process.output()
            [job] = self.site.client.list()
            saved = [row for phase in ASKING for row in outcomes(self.site.backend, job["id"], False, phase)]
            self._deaths.append(({row.input_row()["prompt"] for row in saved}, self.log.stat().st_size))
        assert not list(self.traps.iterdir())

    def check_nothing_was_computed_again(self):
        logged = self.log.read_text()
        assert len({line for line in logged.splitlines() if not line.startswith("built")}) == 600
        for saved, offset in self._deaths:
            assert not saved & set(logged[offset:].splitlines())
        last_saved, _ = self._deaths[-1]
        assert {prompt.split()[0] for prompt in last_saved} == {"solve", "check", "judge"}
        assert len(last_saved) < sum(ASKING.values())


def test_a_job_of_phases_outlives_workers_that_plan_query_and_compute(service, fake_model):
    moments = [
        *("queueing solve", "computing 1", "tabulating solve", "queueing check", "computing 2"),
        *("querying", "tabulating vote", "computing 4"),
    ]
    killer = Killer(service, fake_model(), moments)
    job = service.submit(ROWS, task=killer.task)
    killer.kill_at_each(lambda: service.worker(faults=killer.faults))
    service.worker(faults=killer.faults)
    results = service.finish(job)
    killer.check_nothing_was_computed_again()
    undisturbed = service.submit(ROWS, task=killer.task)
    assert results == service.finish(undisturbed) and len(results) == len(ROWS)
    for phase in ("solve", "check", "vote"):
        assert [*service.client.results(job, phase=phase)] == [
            *service.client.results(undisturbed, phase=phase)
        ]


def test_the_same_command_resumes_a_run_of_phases(embedded, fake_model):
    killer = Killer(embedded, fake_model(), ["computing 1", "tabulating check", "querying", "computing 4"])
    run = ["run", embedded.file(ROWS), "--task", killer.task, "--device", "cpu", "--threads", 1, "-o"]
    killer.kill_at_each(lambda: embedded.start(*run, "resumed.jsonl", faults=killer.faults))
    embedded.cli(*run, "resumed.jsonl", faults=killer.faults)
    assert len(embedded.client.list()) == 1
    killer.check_nothing_was_computed_again()
    embedded.cli(*run, "undisturbed.jsonl", faults=FAKE)
    resumed, undisturbed = (
        (embedded.folder / f"{name}.jsonl").read_text() for name in ("resumed", "undisturbed")
    )
    assert resumed == undisturbed and len(read_rows(resumed)) == len(ROWS)
