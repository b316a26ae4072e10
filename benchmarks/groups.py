"""Groups of two one-thread members on SmolLM2-135M: unequal speeds, a slow link, and recovery. Needs root."""

import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial

from tests.support.chaos import GroupTrial
from tests.support.hosts import Hosts
from tests.support.perplexity import perplexity
from tests.support.ranks import SMOL, checkpoint
from tests.support.servers import Servers, until
from tests.support.site import Site

from .features import started
from .measuring import Run, choose, compute_seconds, ratios
from .slow_link import SlowLink
from .workloads import make_rows

LEASE_SECONDS = 10


def on_pair(rows: int, prefixes: Sequence[Sequence[str]], *flags: object) -> Run:
    with tempfile.TemporaryDirectory() as folder, Site(folder, lease_seconds=30) as site:
        workers = []
        for core, prefix in enumerate(prefixes):
            command = [*prefix, "taskset", "-c", str(core)]
            workers.append(site.worker("--group", "pair", "--pipeline", 2, *flags, prefix=command))
            until(lambda: "serves" in workers[-1].output())
        site.finish(
            job := site.submit(make_rows("mixed", rows), model=str(checkpoint(SMOL).folder)), timeout=3600
        )
        print(" ", [(one["speeds"], one["layers"]) for one in site.client.workers()], flush=True)
        return Run(compute_seconds(status := site.client.status(job)), 0, status["tokens"])


def unequal(runs: int) -> None:
    """The second member shares its core with two programs that never rest."""
    with ExitStack() as stack:
        for _ in range(2):
            spin = ["taskset", "-c", "1", sys.executable, "-c", "while True: pass"]
            stack.callback(stack.enter_context(subprocess.Popen(spin, start_new_session=True)).kill)
        pair = partial(on_pair, 96, [[], []])
        even = partial(pair, "--throughput", 100, "--balance-quality", 0)
        ratios({"measured placement": pair, "an even split": even}, runs)


def network(runs: int) -> None:
    with closing(SlowLink(0.01, 100e6)) as link:
        carried = {}

        def across(compression: str, rows: int = 256) -> Run:
            before, prefixes = link.carried, [host.prefix for host in link.hosts]
            flags = ("--net-interface", "eth0", "--throughput", 100, "--compression", compression)
            run = on_pair(rows, prefixes, *flags)
            carried[compression] = link.carried - before
            return run

        loopback = partial(on_pair, 256, [[], []], "--throughput", 100)
        ratios({"10 ms and 100 Mbit/s": partial(across, "none"), "loopback": loopback}, runs)
        across("int8")
        print(
            f"int8 puts {carried['int8'] / carried['none']:.1%} of float32's bytes on the link, both ways together"
        )
    with started(pipeline=2) as ranks:
        change = perplexity(ranks, SMOL, 24, compression="int8") / perplexity(ranks, SMOL, 24) - 1
        print(f"perplexity with int8 activations: {change:+.2%}")


def recovery(_runs: int) -> None:
    with ExitStack() as stack:
        folder, servers = stack.enter_context(tempfile.TemporaryDirectory()), stack.enter_context(Servers())
        site = stack.enter_context(Site(folder, servers, LEASE_SECONDS))
        trial = GroupTrial(site, checkpoint(SMOL).folder, stack.enter_context(Hosts(site)))
        trial.brake.unlink()
        trial.submit()
        for _ in range(3):
            trial.start_worker()
        for fault in (trial.kill, trial.cut):
            for role in ("member", "leader"):
                fault(role)
                beyond = trial.recoveries[-1] - LEASE_SECONDS
                print(
                    f"{fault.__name__} the {role}: a new row is saved after one lease {beyond:+.1f} s",
                    flush=True,
                )


if __name__ == "__main__":
    choose(__doc__, [unequal, network, recovery])
