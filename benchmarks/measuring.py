"""Timing jobs and watching memory."""

import json
import platform
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import cycle
from pathlib import Path
from typing import Any

import psutil

from batchline.models.hardware.processor import usable_cores
from tests.support.servers import Servers
from tests.support.site import Process, Site

from .tables import times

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
    cores, memory = usable_cores(), psutil.virtual_memory().total >> 30
    processor = f"{name or platform.machine()} ({', '.join(details)})"
    return f"{kind} with {cores} cores of {processor} and {memory} GiB of memory."


def memory_of(pid: int) -> int:
    """Add up the memory of a process and all that it started. A page that several of them share counts once."""
    total = 0
    with suppress(psutil.NoSuchProcess, OSError, IndexError):
        for one in (pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))):
            total += int(Path(f"/proc/{one}/smaps_rollup").read_text().split("Pss:")[1].split()[0]) << 10
    return total


def peak_memory(process: Process | subprocess.Popen[bytes], every: float = 1) -> int:
    """Wait for a process, and sample its memory every so many seconds."""
    peak = 0
    while process.poll() is None:
        peak = max(peak, memory_of(process.pid))
        with suppress(subprocess.TimeoutExpired):
            process.wait(every)
    return peak


def compute_seconds(status: dict[str, Any]) -> float:
    """Give the time from the model being loaded to the last row being saved. Tokenising falls inside."""
    at = {event["status"]: datetime.fromisoformat(event["at"]) for event in status["history"]}
    return (at["finished"] - at.get("model_loaded", at["initialized"])).total_seconds()


@contextmanager
def new_site(servers: Servers | None = None, **settings: Any) -> Iterator[Site]:
    """Make an empty installation, on SQLite unless it is given servers."""
    with tempfile.TemporaryDirectory() as folder, Site(folder, servers, lease_seconds=30, **settings) as site:
        yield site


def run_job(site: Site, rows: list[dict[str, Any]], *flags: object) -> Run:
    """Time `batchline run`, which leaves its results in the site's results.jsonl."""
    process = site.start("run", site.file(rows), "-o", "results.jsonl", "--device", "cpu", *flags)
    peak = peak_memory(process)
    if process.returncode:
        raise SystemExit(process.output())
    [status] = site.client.list(limit=1)
    return Run(compute_seconds(status), peak, status["tokens"])


def peer_contender(
    python: str, script: str, job: Path, batches: Sequence[int], **settings: Any
) -> Callable[[], Run]:
    """Time a script in peers/ on a job. Each call takes the next batch size, so the fastest run is at the best one."""
    sizes = cycle(batches)

    def run() -> Run:
        given = json.dumps(settings | {"batch": next(sizes), "threads": usable_cores()})
        printed = subprocess.check_output(
            [python, "-P", Path(__file__).parent / "peers" / script, job, given]
        )
        seconds, generated = json.loads(printed.splitlines()[-1])
        return Run(seconds, 0, {"completion": generated})

    return run


def interleaved(contenders: Mapping[str, Callable[[], Run]], runs: int) -> dict[str, Run]:
    """Run each in turn, several times over, and keep each one's fastest run, since noise only ever adds time."""
    rounds = [{name: contender() for name, contender in contenders.items()} for _ in range(runs)]
    for name in contenders:
        print(f"  {name}: {', '.join(f'{one[name].seconds:.2f}' for one in rounds)} s", flush=True)
    return {name: min((one[name] for one in rounds), key=lambda run: run.seconds) for name in contenders}


def speed(run: Run, base: Run) -> str:
    """Give one run's speed as a multiple of another's, and its own time. They must have done the same work."""
    if run.tokens.get("completion", 0) != base.tokens.get("completion", 0):
        raise SystemExit(f"these did not generate the same number of tokens: {run} and {base}")
    return f"{times(base.seconds / run.seconds)} ({run.seconds:.1f} s)"
