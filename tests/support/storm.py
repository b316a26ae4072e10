"""Many seeded faults, several at a time, over one long job and some jobs of phases. Each proves that it landed."""

import json
import os
import random
import re
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import psycopg

from batchline.jobs import Unavailable
from batchline.models.checkpoints.files import find_checkpoint

from .faults.made_up import made_up_text
from .relay import Relay
from .servers import AS_POSTGRES, until
from .site import make_fake_model

WORKERS = 3
AT_ONCE = 3
# So many rows may pass before a released brake is on again, so a smaller job is braked throughout.
OVERSHOOT = 20_000
PHASE_ROWS = 40
PHASES = [
    {"name": "first", "template": "{{ id }}"},
    {"name": "turned", "sql": "SELECT id, left(first, 4) AS start FROM first ORDER BY id DESC"},
    {"name": "second", "template": "{{ id }} {{ start }}"},
]
SERVERS = ("postgres", "redis", "s3")
# How likely each fault is. Those that take seconds to get over are rarer.
WEIGHTS = {
    ("kill_worker", None): 12,
    ("freeze_worker", None): 12,
    ("kill_rank", None): 30,
    ("freeze_rank", None): 4,
    ("unfit_worker", None): 4,
    ("fill_disk", None): 2,
    **{("kill_server", name): weight for name, weight in zip(SERVERS, (2, 4, 1), strict=True)},
    **{("freeze_server", name): 5 for name in SERVERS},
    **{("cut_off", name): 5 for name in SERVERS},
}


class Storm:
    """Workers reach each server through a relay. Postgres keeps its table of parts on a small disk of its own."""

    def __init__(self, site, rows, seed):
        self.site = site
        self.rows = rows
        self.seed = seed
        self.landed = Counter()
        self.saved_at_last_fault = 0
        self.jobs_of_phases = []
        self._model = make_fake_model(site.folder / "model")
        self._brake = site.folder / "brake"
        self._relays = {name: Relay(getattr(site.servers, f"{name}_port")) for name in SERVERS}
        self._workers = [None] * WORKERS
        self._locks = {target: threading.Lock() for target in (*range(WORKERS), *SERVERS, "unfit")}

    def run(self, faults):
        """Every kind of fault comes at least once, if there are enough."""
        rng = random.Random(self.seed)
        plan = [
            *WEIGHTS,
            *rng.choices(list(WEIGHTS), list(WEIGHTS.values()), k=max(faults - len(WEIGHTS), 0)),
        ]
        rng.shuffle(plan)
        with ExitStack() as stack:
            for relay in self._relays.values():
                stack.callback(relay.close)
            self._disk = stack.enter_context(self._small_disk())
            self._submit()
            self._keep_phases_running()
            self._brake.touch()
            self._workers = [self._start_worker() for _ in range(WORKERS)]
            self._set_off(plan[:faults], rng)
            self.saved_at_last_fault = self._saved()
            assert self.saved_at_last_fault < self.rows, "the job ended before the faults did"
            self._brake.unlink(missing_ok=True)
            self._check()

    def _set_off(self, plan, rng):
        """The job is held back or waited for, so that the faults are spread over most of its rows."""
        slots = threading.Semaphore(AT_ONCE)
        rows_per_fault = max(0.8 * self.rows - OVERSHOOT, 0) / len(plan)
        with ThreadPoolExecutor(AT_ONCE) as pool:
            begun = []
            for number, (kind, server) in enumerate(plan):
                slots.acquire()
                self._keep_pace(number * rows_per_fault, slack=max(0.02 * self.rows, 4 * rows_per_fault))
                self._keep_phases_running()
                if number % 50 == 0:
                    print(
                        f"{time.strftime('%X')} fault {number}, with {self._last_saved:,} rows saved",
                        flush=True,
                    )
                target = server or rng.randrange(WORKERS)
                begun.append(pool.submit(self._one, kind, target, rng.random()))
                begun[-1].add_done_callback(lambda _: slots.release())
                for fault in [fault for fault in begun if fault.done()]:
                    begun.remove(fault)
                    self.landed[fault.result()] += 1
            self._brake.touch()
            self.landed.update(fault.result() for fault in begun)

    def _keep_pace(self, wanted, slack):
        if self._saved() < wanted - slack:
            self._brake.unlink(missing_ok=True)
            until(lambda: self._saved() >= wanted - slack / 2, 300, "the job catching up")
        self._brake.touch()

    def _saved(self):
        with suppress(Unavailable):
            status = self.site.client.status(self.job)
            assert not status["rows"]["failed"], status
            self._last_saved = status["rows"]["succeeded"]
        return self._last_saved

    def _one(self, kind, target, chance):
        lock = {"unfit_worker": "unfit", "fill_disk": "postgres"}.get(kind, target)
        with self._locks[lock]:
            getattr(self, kind)(target, chance)
        return kind if isinstance(target, int) else f"{kind} {target}"

    def _prompt(self, row):
        return f"row {row * 7919 % self.rows}"

    def _submit(self):
        path = self.site.folder / "job.jsonl"
        with path.open("w") as file:
            file.writelines(json.dumps({"prompt": self._prompt(row)}) + "\n" for row in range(self.rows))
        settings = {"max_tokens": 1, "temperature": 1}
        self.job = self.site.client.submit(path, model=str(self._model), seed=self.seed, set=settings)
        self._last_saved = 0

    def _keep_phases_running(self):
        """Submit a small job of phases whenever the last has finished, so that the faults meet every step of one."""
        client, jobs = self.site.client, self.jobs_of_phases
        with suppress(Unavailable):
            if not jobs or client.status(jobs[-1])["status"] == "finished":
                options = {"model": str(self._model), "raw": True, "set": {"max_tokens": 1, "temperature": 0}}
                rows = [{"id": number} for number in range(PHASE_ROWS)]
                jobs.append(self.site.submit(rows, phases=PHASES, priority=1, **options))

    def _check_phases(self, fingerprint):
        starts = {id: made_up_text(fingerprint, str(id))[:4] for id in reversed(range(PHASE_ROWS))}
        expected = [
            {"id": id, "start": start, "second": made_up_text(fingerprint, f"{id} {start}")}
            for id, start in starts.items()
        ]
        for job in self.jobs_of_phases:
            assert self.site.finish(job) == expected
            assert self.site.client.status(job)["tokens"]["completion"] == 2 * PHASE_ROWS

    def _start_worker(self, **faults):
        """Returns once it is in the roster. A worker does not start while its database is out, so it is tried again."""
        environment = {"BATCHLINE_STEP_SECONDS": "2"}
        for name, value in self.site.environment.items():
            for server, relay in self._relays.items():
                direct = f"127.0.0.1:{getattr(self.site.servers, f'{server}_port')}"
                if direct in value:
                    environment[name] = value.replace(direct, f"127.0.0.1:{relay.port}")
        faults |= {"slow": 0.5, "slow_while": str(self._brake)}
        step_tokens = min(self.rows // 100, 1024)  # so that the brake holds a small job for minutes too
        while True:
            worker = self.site.fake_worker("--max-batch-tokens", step_tokens, faults=faults, env=environment)
            until(lambda: " serves " in worker.output() or worker.poll() is not None)  # noqa: B023
            if worker.poll() is None:
                return worker
            assert "cannot use the database" in worker.output(), worker.output()

    def _check(self):
        status = self.site.client.wait(self.job, timeout=1800)
        assert (status["status"], status["rows"]["succeeded"]) == ("finished", self.rows), status
        assert status["tokens"]["completion"] == self.rows
        assert all(worker.poll() is None for worker in self._workers), "a worker stopped by itself"
        fingerprint = find_checkpoint(str(self._model), None, False, self.site.folder).fingerprint
        self._check_phases(fingerprint)
        for row, line in zip(range(self.rows), self.site.client.results(self.job), strict=True):
            text = made_up_text(fingerprint, self._prompt(row), (self.seed << 32) + row)
            assert (line["request"]["prompt"], line["result"]["choices"][0]["text"]) == (
                self._prompt(row),
                text,
            )

    @contextmanager
    def _small_disk(self):
        disk = Path(tempfile.mkdtemp(prefix="batchline-disk-"))
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m,mode=755", "tmpfs", disk], check=True)
        name = disk.name.replace("-", "_")
        url = self.site.backend.settings.database_url
        try:
            (disk / "data").mkdir()
            if AS_POSTGRES:
                shutil.chown(disk / "data", AS_POSTGRES["user"])
            with psycopg.connect(url, autocommit=True) as connection:
                connection.execute(f"CREATE TABLESPACE {name} LOCATION '{disk / 'data'}'")
                connection.execute(f"ALTER TABLE parts SET TABLESPACE {name}")
                # Few rows to a page, so that the table soon needs another.
                connection.execute("ALTER TABLE parts SET (fillfactor = 10)")
            yield disk
        finally:
            with suppress(psycopg.Error), psycopg.connect(url, autocommit=True) as connection:
                connection.execute("ALTER TABLE parts SET TABLESPACE pg_default")
                connection.execute(f"DROP TABLESPACE {name}")
            subprocess.run(["umount", "-l", disk], check=True)
            disk.rmdir()

    # The faults. Each takes its target and a number between 0 and 1, and returns once it is over.

    def kill_worker(self, index, _):
        worker = self._workers[index]
        assert worker.poll() is None, worker.output()
        worker.kill()
        assert worker.wait() == -signal.SIGKILL
        self._workers[index] = self._start_worker()

    def freeze_worker(self, index, chance):
        """Often for longer than its leases last."""
        with frozen(self._workers[index].pid):
            time.sleep(1.5 * chance * self.site.backend.settings.lease_seconds)

    def kill_rank(self, index, _):
        self._disturb_rank(index, signal.SIGKILL, "was killed by signal 9")

    def freeze_rank(self, index, _):
        self._disturb_rank(index, signal.SIGSTOP, "hung: it was silent")

    def _disturb_rank(self, index, number, noticed):
        worker = self._workers[index]

        def ready_rank():
            log = worker.output()
            return log.rfind(" loaded ") > log.rfind("starting the ranks again") and worker.ranks()

        def why_it_is_replaced():
            start = len(worker.output())
            [rank] = until(ready_rank, what=f"a rank of {worker.log.name}")
            with suppress(psutil.NoSuchProcess):
                rank.send_signal(number)
            return until(
                lambda: re.findall("WARNING (.*); starting the ranks again", worker.output()[start:]),
                what=f"a rank being replaced in {worker.log.name}",
            )

        # The other faults can hold up a rank or its worker for longer than a step may take. The worker then replaces
        # the rank as one that hung, before it hears of our signal, so this fault has yet to land.
        causes = []
        while not any(noticed in cause for cause in causes):
            assert len(causes) < 4, f"{worker.log.name} has {causes}, and never {noticed!r}"
            causes += why_it_is_replaced()

    def unfit_worker(self, *_):
        worker = self._start_worker(lacks="the memory")
        until(
            lambda: "to other workers: cannot load" in worker.output(), what="an unfit worker stepping aside"
        )
        worker.kill()
        worker.wait()

    def fill_disk(self, *_):
        log = self.site.servers.postgres.log
        start = log.stat().st_size
        with (self._disk / "filler").open("wb") as filler:
            space = os.statvfs(self._disk)
            with suppress(OSError):
                os.posix_fallocate(filler.fileno(), 0, max(space.f_bavail * space.f_frsize - (1 << 20), 1))
            filler.seek(0, os.SEEK_END)
            with suppress(OSError):
                while True:
                    os.write(filler.fileno(), bytes(4096))
        until(lambda: b"No space left" in log.read_bytes()[start:], what="Postgres meeting the full disk")
        (self._disk / "filler").unlink()

    def kill_server(self, name, chance):
        server = getattr(self.site.servers, name)
        assert server.process.poll() is None
        server.stop()
        assert not server.answers()
        time.sleep(chance)
        server.start()

    def freeze_server(self, name, chance):
        with frozen(getattr(self.site.servers, name).process.pid, with_children=True):
            time.sleep(2 * chance)

    def cut_off(self, name, chance):
        relay = self._relays[name]
        before = relay.dropped
        relay.cut()
        until(lambda: relay.dropped > before, what=f"a connection to {name} being dropped")
        time.sleep(chance)
        relay.mend()


@contextmanager
def frozen(pid, with_children=False):
    parent = psutil.Process(pid)
    parent.suspend()
    until(lambda: parent.status() == psutil.STATUS_STOPPED, 10, "the process stopping")
    children = parent.children() if with_children else []
    try:
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.suspend()
        yield
    finally:
        for process in (*children, parent):
            with suppress(psutil.NoSuchProcess):
                process.resume()
