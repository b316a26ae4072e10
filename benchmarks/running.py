"""The sections of the performance page, and running them one after another."""

import importlib
import multiprocessing
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from .measuring import machine
from .tables import Plan, Table, with_table


@dataclass(frozen=True)
class Section:
    """One table of the page, and the module that measures it. `tables.py` says what that module must have."""

    name: str
    module: str
    needs_labelled: bool = False

    def prepare(self) -> None:
        if prepare := getattr(importlib.import_module(self.module), "prepare", None):
            prepare()

    def measure(self, plan: Plan) -> Table:
        self.prepare()
        return importlib.import_module(self.module).measure(plan)


SECTIONS = [
    Section("throughput", "benchmarks.sections.throughput"),
    Section("libraries", "benchmarks.sections.libraries"),
    Section("precision", "benchmarks.sections.precision"),
    Section("labelling", "benchmarks.sections.labelling", needs_labelled=True),
    Section("calibration", "benchmarks.sections.calibration", needs_labelled=True),
    Section("cascade", "benchmarks.sections.cascade", needs_labelled=True),
    Section("features", "benchmarks.sections.features"),
    Section("starting", "benchmarks.sections.starting"),
    Section("engines", "benchmarks.sections.engines"),
    Section("service", "benchmarks.sections.service"),
    Section("scale", "benchmarks.sections.scale"),
    Section("host", "benchmarks.sections.host"),
]


def run(section: Section, plan: Plan, page: Path, only_prepare: bool) -> None:
    """Run a section in a process of its own, so that what it patches, leaks or crashes cannot reach the next."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        if only_prepare:
            process.submit(section.prepare).result()
            return
        table = process.submit(section.measure, plan).result()
    print(table.markdown(), flush=True)
    page.write_text(with_table(page.read_text("utf-8"), section.name, table, machine()), "utf-8")


def run_all(sections: list[Section], plan: Plan, page: Path, only_prepare: bool = False) -> list[str]:
    """Run every section, whatever happens to the others, and return the names of those that failed."""
    failed = []
    for section in sections:
        print(f"\n== {section.name}", flush=True)
        if section.needs_labelled and not plan.labelled and not only_prepare:
            print("It is left as it was, since it needs --labelled FILE.", flush=True)
            continue
        began = time.monotonic()
        try:
            run(section, plan, page, only_prepare)
        except (Exception, SystemExit):
            traceback.print_exc()
            failed.append(section.name)
        outcome = "FAILED" if section.name in failed else "done"
        print(f"== {section.name}: {outcome} after {time.monotonic() - began:.0f} s", flush=True)
    return failed
