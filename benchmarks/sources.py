"""Whether submitting more files and rows takes any more memory or temporary disk. No model runs."""

import argparse
import os
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pyarrow
import pyarrow.parquet

from tests.support.site import Site, write_rows

from .measuring import machine

ROWS_IN_A_FILE = 400


def write_parts(folder: Path, form: str, files: int, rows: int) -> None:
    for number in range(files):
        (part := folder / f"day={number % 10}" / f"part-{number}.{form}").parent.mkdir(
            parents=True, exist_ok=True
        )
        own = [
            {"id": row, "text": f"row {row} {os.urandom(40).hex()}"}
            for row in range(number * rows, (number + 1) * rows)
        ]
        if form == "parquet":
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(own), part)
        else:
            write_rows(part, own)


def temporary_bytes(pid: int, folder: Path) -> int:
    """Of a process's open files there, most of which have no name."""
    total = 0
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):
            total += link.stat().st_size if os.readlink(link).startswith(str(folder)) else 0
    return total


def measure(form: str, files: int, rows: int) -> str:
    with tempfile.TemporaryDirectory() as name, Site(name) as site:
        write_parts(data := site.folder / "data", form, files, rows)
        (temporary := site.folder / "temporary").mkdir()
        began, memory, disk = time.perf_counter(), 0, 0
        flags = ["--together", "--model", "m", "--template", "{{ text }}"]
        process = site.start("submit", data, *flags, env={"TMPDIR": str(temporary)})
        while process.poll() is None:
            with suppress(psutil.Error, OSError):
                memory = max(memory, psutil.Process(process.pid).memory_info().rss)
                disk = max(disk, temporary_bytes(process.pid, temporary))
            time.sleep(0.05)
        seconds = time.perf_counter() - began
        if [job["rows"]["total"] for job in site.client.list()] != [files * rows]:
            raise SystemExit(process.output())
        size = sum(path.stat().st_size for path in data.rglob(f"*.{form}"))
    return (
        f"{files:,} {form} files, {files * rows:,} rows, {size / 1e6:,.0f} MB: "
        f"{seconds / files / rows * 1e6:.0f} µs a row, "
        f"{memory / 1e6:.0f} MB of memory, {disk / 1e6:.1f} MB of temporary disk"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, nargs="+", default=[200, 1000])
    parser.add_argument("--rows", type=int, default=ROWS_IN_A_FILE, help="in each file")
    parser.add_argument("--format", choices=["parquet", "jsonl"], default="parquet")
    given = parser.parse_args()
    print(machine())
    for files in given.files:
        print(measure(given.format, files, given.rows), flush=True)


if __name__ == "__main__":
    main()
