"""Timing jobs and watching memory."""

import argparse
import json
import os
import platform
import re
import statistics
import subprocess
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import psutil

from tests.support.site import Site

_FEATURES = {
    "avx2": "AVX2",
    "avx512f": "AVX-512",
    "avx512_bf16": "BF16",
    "avx512_vnni": "VNNI",
    "amx_tile": "AMX",
}


@dataclass(frozen=True)
class Run:
    """One timed job."""

    seconds: float
    peak: int  # bytes, in all its processes
    tokens: dict[str, int]


def machine() -> str:
    """Describe the hardware. A virtual machine hides the processor's model, so its family and features are given."""
    cpu = Path("/proc/cpuinfo").read_text()
    name, family = (
        "".join(re.findall(rf"^{field}\s*: (.*)", cpu, re.MULTILINE)[:1])
        for field in ("model name", "cpu family")
    )
    flags = set(cpu.split())
    details = [f"family {family}"] if family else []
    details += [feature for flag, feature in _FEATURES.items() if flag in flags]
    kind = "A virtual machine" if "hypervisor" in flags else "A machine"
    cores, memory = len(os.sched_getaffinity(0)), psutil.virtual_memory().total >> 30
    processor = f"{name or platform.machine()} ({', '.join(details)})"
    return f"{kind} with {cores} cores of {processor} and {memory} GiB of memory."


def memory_of(pid: int) -> int:
    """Of a process and all that it started. A page that several of them share counts once."""
    total = 0
    with suppress(psutil.NoSuchProcess, OSError, IndexError):
        for one in (pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))):
            total += int(Path(f"/proc/{one}/smaps_rollup").read_text().split("Pss:")[1].split()[0]) << 10
    return total


def peak_memory(process: subprocess.Popen[bytes]) -> int:
    """Wait for a process, and sample its memory each second."""
    peak = 0
    while process.poll() is None:
        peak = max(peak, memory_of(process.pid))
        with suppress(subprocess.TimeoutExpired):
            process.wait(1)
    return peak


def compute_seconds(status: dict[str, Any]) -> float:
    """From the model being loaded to the last row being saved. Tokenising falls inside."""
    times = {event["status"]: datetime.fromisoformat(event["at"]) for event in status["history"]}
    return (times["finished"] - times.get("model_loaded", times["initialized"])).total_seconds()


def run_job(site: Site, rows: list[dict[str, Any]], *flags: object) -> Run:
    process = site.start("run", site.file(rows), "-o", "results.jsonl", "--device", "cpu", *flags)
    peak = peak_memory(process)
    if process.returncode:
        raise SystemExit(process.output())
    [status] = site.client.list(limit=1)
    return Run(compute_seconds(status), peak, status["tokens"])


def run_peer(python: str, script: str, job: Path, **settings: Any) -> Run:
    command = [python, "-P", str(Path(__file__).with_name(script)), str(job), json.dumps(settings)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        peak = peak_memory(process)
        if process.returncode or not process.stdout:
            raise SystemExit(f"{script} failed")
        seconds, generated = json.loads(process.stdout.read().splitlines()[-1])
    return Run(seconds, peak, {"completion": generated})


def interleaved(contenders: Mapping[str, Callable[[], Run]], runs: int) -> dict[str, Run]:
    """Each in turn, several times over, so that a noisy spell falls on all of them. Returns the medians."""
    rounds = [{name: contender() for name, contender in contenders.items()} for _ in range(runs)]
    for name in contenders:
        print(f"  {name}: {', '.join(f'{one[name].seconds:.2f}' for one in rounds)} s", flush=True)
    return {
        name: Run(
            statistics.median(one[name].seconds for one in rounds),
            max(one[name].peak for one in rounds),
            rounds[0][name].tokens,
        )
        for name in contenders
    }


def ratios(contenders: dict[str, Callable[[], Run]], runs: int) -> None:
    """Each one's time against the first's."""
    (base_name, base), *others = interleaved(contenders, runs).items()
    for name, run in others:
        print(
            f"{name}: {run.seconds / base.seconds:.3f} of the time of {base_name} "
            f"({run.tokens['completion']} and {base.tokens['completion']} tokens)",
            flush=True,
        )


def choose(description: str | None, benchmarks: list[Callable[[int], None]]) -> None:
    """A command that runs some or all of them."""
    known = {one.__name__: one for one in benchmarks}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", nargs="+", choices=known, default=[*known])
    parser.add_argument("--runs", type=int, default=3)
    given = parser.parse_args()
    print(machine())
    for name in given.only:
        known[name](given.runs)
