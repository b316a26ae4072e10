"""batchline against OpenVINO GenAI, on the same jobs and cores, at each precision."""

import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from batchline.engine.options import EngineOptions
from tests.support.ranks import SMOL, checkpoint
from tests.support.site import Site

from ..measuring import Run, interleaved, new_site, peer_contender, run_job, speed
from ..peers import openvino_setup
from ..tables import Plan, Table
from ..workloads import make_rows

OPENVINO_BATCHES = (256, 512)  # tokens in a step


@dataclass(frozen=True)
class Job:
    """One row of the table."""

    kind: str
    rows: int
    tokens: str  # of a row, in words


@dataclass(frozen=True)
class Match:
    """One column of the table: how batchline runs, and how OpenVINO runs against it."""

    title: str
    flags: tuple[str, ...]
    weights: str  # the format of OpenVINO's export
    exact: bool = False  # whether OpenVINO is held to float32. Left alone, it rounds as the processor allows


JOBS = [
    Job("mixed", 48, "16 to 256 in, 8 to 128 out"),
    Job("shared-prefix", 96, "400 shared, 20 to 50 more, 4 to 16 out"),
    Job("long", 1, "4,000 in, 16 out"),
]
MATCHES = [
    Match("float32 against its float32", (), "fp32", exact=True),
    Match("`--dtype fastest` against its defaults", ("--dtype", "fastest"), "fp32"),
    Match("`--quantize int8` against its int8", ("--quantize", "int8"), "int8"),
]


def prepare() -> None:
    folder = checkpoint(SMOL).folder
    for match in MATCHES:
        openvino_setup.exported(folder, match.weights)
    for precision in {"float32", EngineOptions(dtype="fastest").precision("cpu").dtype, "int8"}:
        subprocess.run([sys.executable, "-m", "batchline.models.cpu.compiling", precision], check=True)


def compare(site: Site, rows: list[dict[str, Any]], runs: int) -> list[str]:
    """Time one job, and give a cell for each match."""
    folder, file = checkpoint(SMOL).folder, site.file(rows)
    contenders: dict[str, Callable[[], Run]] = {}
    for match in MATCHES:
        export = str(openvino_setup.exported(folder, match.weights))
        contenders[f"batchline, {match.title}"] = partial(run_job, site, rows, "--model", SMOL, *match.flags)
        contenders[f"OpenVINO, {match.title}"] = peer_contender(
            openvino_setup.PYTHON, "openvino_job.py", file, OPENVINO_BATCHES, folder=export, exact=match.exact
        )
    timed = interleaved(contenders, runs)
    return [speed(timed[f"batchline, {match.title}"], timed[f"OpenVINO, {match.title}"]) for match in MATCHES]


def measure(plan: Plan) -> Table:
    lines = []
    with new_site() as site:
        for job in JOBS:
            print(job.kind, flush=True)
            rows = make_rows(job.kind, job.rows)
            if plan.smoke:
                rows = [row | {"prompt": row["prompt"][:3000], "max_tokens": 2} for row in rows[:3]]
            lines.append([job.kind, str(len(rows)), job.tokens, *compare(site, rows, plan.runs)])
    titles = ["Job", "Rows", "Tokens of a row", *(match.title for match in MATCHES)]
    return Table(titles, lines, f"The peer is OpenVINO GenAI {openvino_setup.version()}.")
