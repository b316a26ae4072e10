"""What phases cost: beside separate jobs, in memory for a large query, and as the rows grow tenfold.

Each job is timed as a whole `batchline run`. The server answers at once, so no model hides the cost of planning.
"""

import json
import multiprocessing
import socket
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet

from tests.support.servers import free_ports, until
from tests.support.site import Site

from .measuring import Run, choose, interleaved, memory_of
from .remote import answer_at_once

FIRST = {"name": "first", "template": "Sum up: {{ text }}"}
SECOND = {"name": "second", "template": "Does {{ first }} fit {{ text }}?"}
# It keeps every row, and sorts them all.
RANKED = {
    "name": "ranked",
    "sql": "SELECT *, count(*) OVER (PARTITION BY id % 100000) AS peers FROM input ORDER BY text",
}


@contextmanager
def site_and_server() -> Iterator[tuple[Site, str]]:
    [port] = free_ports(1)
    server = multiprocessing.get_context("spawn").Process(target=answer_at_once, args=[port], daemon=True)
    server.start()

    def is_listening() -> bool:
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True
        return False

    try:
        until(is_listening)
        with tempfile.TemporaryDirectory() as folder, Site(folder, lease_seconds=30) as site:
            yield site, f"http://127.0.0.1:{port}/v1"
    finally:
        server.kill()


def write_input(site: Site, rows: int) -> Path:
    """Write rows whose texts all differ, and are in no order."""
    ids = np.arange(rows)
    texts = pyarrow.array(ids * 7919 % rows + 10**17).cast(pyarrow.string())
    pyarrow.parquet.write_table(
        pyarrow.table({"id": ids, "text": texts}), path := site.folder / f"{rows}.parquet"
    )
    return path


def task_of(site: Site, *phases: dict[str, str]) -> list[object]:
    lines = [
        line
        for phase in phases
        for line in ("[[phase]]", *(f"{key} = {json.dumps(value)}" for key, value in phase.items()))
    ]
    (path := site.folder / "task.toml").write_text("\n".join(lines))
    return ["--task", path]


def timed(site: Site, url: str, input: Path, flags: list[object], output: str = "results.parquet") -> Run:
    """Run one job, and insist that every row comes back."""
    began, peak = time.perf_counter(), 0
    process = site.start("run", input, "-o", output, "--model", "m", "--engine", url, *flags)
    while process.poll() is None:
        peak = max(peak, memory_of(process.pid))
        time.sleep(0.1)
    seconds = time.perf_counter() - began
    if process.returncode:
        raise SystemExit(process.output())
    if len({pyarrow.parquet.read_metadata(path).num_rows for path in (input, site.folder / output)}) > 1:
        raise SystemExit("the rows did not all come back")
    return Run(seconds, peak, {})


def two_phases(runs: int, rows: int = 5_000) -> None:
    with site_and_server() as (site, url):
        input = write_input(site, rows)

        def separately() -> Run:
            first = timed(site, url, input, ["--template", FIRST["template"]], "first.parquet")
            template = SECOND["template"].replace("first", "output")
            second = timed(site, url, site.folder / "first.parquet", ["--template", template])
            return Run(first.seconds + second.seconds, max(first.peak, second.peak), second.tokens)

        def together() -> Run:
            return timed(site, url, input, task_of(site, FIRST, SECOND))

        apart, one = interleaved({"two jobs": separately, "two phases": together}, runs).values()
    print(
        f"two phases of {rows:,} rows: {one.seconds / apart.seconds:.3f} of the time of two jobs (target: 1.05)"
    )


def query_memory(_runs: int, rows: int = 10_000_000) -> None:
    """Run once, since memory hardly varies."""
    with site_and_server() as (site, url):
        run = timed(site, url, write_input(site, rows), task_of(site, RANKED))
    print(
        f"a query of {rows:,} rows: {run.peak / 1e9:.2f} GB in all processes (target: 2), in {run.seconds:.0f} s"
    )


def tenfold(runs: int, rows: int = 5_000) -> None:
    """Run the large job once. The start's cost is taken off both, or it would flatter the large one."""
    with site_and_server() as (site, url):
        task = task_of(site, FIRST, {"name": "turned", "sql": "FROM first ORDER BY text"}, SECOND)

        def seconds(count: int, times: int) -> float:
            input = write_input(site, count)
            return statistics.median(timed(site, url, input, task).seconds for _ in range(times))

        start = seconds(1, runs)
        small, large = (
            (seconds(count, times) - start) / count for count, times in ((rows, runs), (10 * rows, 1))
        )
    print(
        f"after a start of {start:.1f} s, {rows:,} rows take {small * 1e6:,.0f} µs each, "
        f"and {10 * rows:,} take {large * 1e6:,.0f} µs: {large / small:.2f}x (target: 1)"
    )


if __name__ == "__main__":
    choose(__doc__, [two_phases, query_memory, tenfold])
