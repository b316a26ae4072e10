"""Faults to set off in the middle of a job, and the proof that it came to no harm."""

import random
import signal
import time
from contextlib import suppress

import psutil

from batchline.jobs.queue.waking import wake_workers

from .servers import until
from .site import FAKE, sampled_rows, texts

SEED = 11


class Trial:
    """A job that crawls while a file exists, so that faults can be aimed at it, on workers that log their rows.

    A model from `fake_model` needs `fake=True`.
    """

    def __init__(self, site, model, rows, *worker_arguments, fake=False):
        self.site = site
        self.rows = sampled_rows(model, rows)
        self._arguments = worker_arguments
        self._fake = FAKE if fake else {}
        self.brake, self.hang, self.trap, self.log = (
            site.folder / name for name in ("brake", "hang", "trap", "added")
        )
        self.brake.touch()
        self.log.touch()
        self.workers, self._saved = [], []

    @property
    def faults(self):
        return self._fake | {
            "slow": 0.1,  # so about ten rows a second
            "slow_while": str(self.brake),
            "hang": str(self.hang),
            "before_commit": str(self.trap),
            "log": str(self.log),
        }

    def start_worker(self):
        worker = self.site.worker(
            "--max-batch-tokens",
            24,
            *self._arguments,
            faults=self.faults,
            env={"BATCHLINE_STEP_SECONDS": "3"},
        )
        self.workers.append(worker)
        return worker

    def submit(self):
        self.job = self.site.submit(self.rows, seed=SEED)

    def goes_on(self):
        """Wait for more rows, and note which are saved. None of them may reach an engine again."""
        self.site.await_rows(self.job, self.site.saved(self.job) + 1)
        assert self.site.client.status(self.job)["status"] == "model_loaded", (
            "the job ended before the faults did"
        )
        self._saved.append((list(self.site.client.results(self.job)), self.log.stat().st_size))

    def check(self):
        self.brake.unlink()
        results = self.site.finish(self.job, timeout=600)
        by_prompt = {row["request"]["prompt"]: row for row in results}
        logged = self.log.read_text()
        assert by_prompt.keys() <= set(logged.splitlines()), "the log does not show what reached the engines"
        for saved, offset in self._saved:
            assert all(by_prompt[row["request"]["prompt"]] == row for row in saved)
            assert not {row["request"]["prompt"] for row in saved} & set(logged[offset:].splitlines())
        counts = self.site.client.status(self.job)
        assert (counts["rows"]["succeeded"], counts["tokens"]["completion"]) == (
            len(self.rows),
            12 * len(self.rows),
        )
        assert texts(results) == texts(self.site.finish(self.site.submit(self.rows, seed=SEED), timeout=600))

    # The faults. Each returns once it is over.

    def kill_worker(self):
        self.workers.pop(0).kill()
        self.start_worker()

    def drain_worker(self):
        self.site.stop(self.workers.pop(0))
        self.start_worker()

    def _disturb_rank(self, action):
        worker = self.workers[0]
        ranks = until(worker.ranks)
        with suppress(psutil.NoSuchProcess):
            action(ranks)
        until(lambda: not any(rank.is_running() for rank in ranks), 90, "the ranks being replaced")

    def kill_first_rank(self):
        self._disturb_rank(lambda ranks: ranks[0].kill())

    def kill_last_rank(self):
        self._disturb_rank(lambda ranks: ranks[-1].kill())

    def freeze_rank(self):
        self._disturb_rank(lambda ranks: ranks[-1].suspend())

    def hang_rank(self):
        def hangs():
            return sum(worker.output().count("one step took over") for worker in self.workers)

        before = hangs()
        self.hang.touch()
        until(lambda: hangs() > before, what="the hang being noticed")

    def _spring_trap(self, name):
        (self.site.folder / "trap.new").write_text(name)
        (self.site.folder / "trap.new").rename(self.trap)

        def is_caught(worker):
            with suppress(psutil.NoSuchProcess):
                return (
                    worker.poll() is not None or psutil.Process(worker.pid).status() == psutil.STATUS_STOPPED
                )

        return until(lambda: next(filter(is_caught, self.workers), None))

    def die_between_writing_and_recording(self):
        self.workers.remove(self._spring_trap("SIGKILL"))
        self.start_worker()

    def freeze_worker_about_to_commit(self):
        frozen = self._spring_trap("SIGSTOP")
        stand_in = self.start_worker()
        time.sleep(self.site.backend.settings.lease_seconds + 1)
        until(lambda: "loaded" in stand_in.output())
        self.goes_on()
        frozen.send_signal(signal.SIGCONT)
        time.sleep(1)
        self.workers.remove(stand_in)
        self.site.stop(stand_in)

    def _outage(self, server, seconds):
        server.stop()
        time.sleep(seconds)
        server.start()

    def restart_redis(self):
        self._outage(self.site.servers.redis, 1)

    def freeze_redis(self):
        self.site.servers.redis.freeze()
        self.goes_on()
        self.site.servers.redis.start()

    def flush_redis(self):
        self.site.servers.redis_client().flushall()

    def deliver_twice(self):
        for _ in range(2):
            wake_workers(self.site.backend, self.job)

    def restart_postgres(self):
        self._outage(self.site.servers.postgres, 2)

    def stop_s3(self):
        self._outage(self.site.servers.s3, 3)

    def stop_s3_until_the_client_gives_up(self):
        self.site.servers.s3.stop()
        until(lambda: any("cannot use s3://" in worker.output() for worker in self.workers))
        self.site.servers.s3.start()


class GroupTrial(Trial):
    """The same on a group of two hosts and a spare."""

    def __init__(self, site, model, hosts, rows=1000, fake=False):
        super().__init__(site, model, rows, fake=fake)
        self.hosts = hosts

    def start_worker(self, host=None):
        flags = ("--pipeline", 2, "--max-batch-tokens", 24, "--throughput", 100)
        self.workers.append(self.hosts.worker(*flags, host=host, faults=self.faults))

    def pick(self, role):
        """Once the group is whole, with its spare."""
        until(lambda: all(self.hosts.with_role(one, self.workers) for one in ("leader", "member", "spare")))
        self.goes_on()
        return self.hosts.with_role(role, self.workers)[0]

    def taken_over(self, victim):
        others = [one for one in self.workers if one is not victim]
        until(lambda: sorted(self.hosts.entry(one)["role"] for one in others) == ["leader", "member"])
        self.goes_on()

    def kill(self, role):
        (victim := self.pick(role)).kill()
        self.workers.remove(victim)
        self.taken_over(victim)
        self.start_worker(victim.host)

    def cut(self, role):
        self.hosts.cut((victim := self.pick(role)).host)
        self.taken_over(victim)
        self.hosts.mend(victim.host)

    def freeze(self, role):
        victim = self.pick(role)
        processes = [victim, *victim.ranks()]
        for process in processes:
            process.send_signal(signal.SIGSTOP)
        self.taken_over(victim)
        for process in processes:
            process.send_signal(signal.SIGCONT)
        until(lambda: self.hosts.entry(victim)["role"] == "spare")


FAULTS = (
    "kill_worker",
    "drain_worker",
    "kill_first_rank",
    "kill_last_rank",
    "hang_rank",
    "die_between_writing_and_recording",
    "freeze_worker_about_to_commit",
    "restart_redis",
    "freeze_redis",
    "flush_redis",
    "deliver_twice",
    "restart_postgres",
    "stop_s3",
)


def chaos(site, model, seed, faults):
    """Two workers meet faults in a seeded order, often before they have got over the last one."""
    rng = random.Random(seed)
    trial = Trial(site, model, 250 * faults)
    trial.submit()
    for _ in range(2):
        trial.start_worker()
    site.await_rows(trial.job)
    until(lambda: all("loaded" in worker.output() for worker in trial.workers))
    for name in rng.choices(FAULTS, k=faults):
        print(name, flush=True)
        until(lambda: "serves" in trial.workers[0].output())
        getattr(trial, name)()
        if rng.random() < 0.6:
            trial.goes_on()
        else:
            time.sleep(rng.random())
    trial.check()
