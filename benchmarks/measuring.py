"""Timing jobs and watching memory."""

import json
import platform
import re
import statistics
import subprocess
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import psutil

from tests.support.site import Site


@dataclass(frozen=True)
class Run:
    seconds: float
    peak: int  # bytes, in all its processes
    tokens: dict[str, int]


def machine() -> str:
    cpu = Path("/proc/cpuinfo").read_text()
    name, family = (
        re.findall(rf"^{field}\s*: (.*)", cpu, re.MULTILINE)[:1] for field in ("model name", "cpu family")
    )
    features = [
        flag for flag in ("avx2", "avx512f", "avx512_bf16", "avx512_vnni", "amx_tile") if f" {flag}" in cpu
    ]
    model = "".join(name) or platform.machine()
    return f"{psutil.cpu_count()} cores of {model} (family {''.join(family)}; {', '.join(features)})"


def peak_memory(process: subprocess.Popen[bytes]) -> int:
    """Wait for a process. Returns the sum of the highest resident sizes of it and its children."""
    peaks: dict[int, int] = {}
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess, OSError, IndexError):
            for pid in (process.pid, *(child.pid for child in psutil.Process(process.pid).children())):
                peaks[pid] = int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) << 10
        time.sleep(0.25)
    return sum(peaks.values())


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
