"""Run the benchmarks, and write their tables into docs/performance.md. Nothing else should be running."""

import argparse
import os
import shutil
import sys
from pathlib import Path

from .running import SECTIONS, run_all
from .tables import Plan

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs/performance.md"
SMOKE_PAGE = ROOT / "build/performance.md"


def main() -> None:
    names = [section.name for section in SECTIONS]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--only", nargs="+", action="extend", choices=names, metavar="SECTION", help=f"of: {', '.join(names)}"
    )
    parser.add_argument(
        "--labelled", type=Path, metavar="FILE", help="Banking77's rows, for the labelling section"
    )
    parser.add_argument(
        "--prepare", action="store_true", help="only download and build what the sections need"
    )
    parser.add_argument(
        "--smoke", action="store_true", help="try the code on a few rows, and write to build/ instead"
    )
    given = parser.parse_args()
    if given.labelled and not given.labelled.is_file():
        parser.error(f"--labelled: there is no file {given.labelled}")

    os.environ.pop(
        "PYTHONDONTWRITEBYTECODE", None
    )  # or each start would compile the source, as no user's does
    os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}
    page = PAGE
    if given.smoke:
        SMOKE_PAGE.parent.mkdir(exist_ok=True)
        page = Path(shutil.copy(PAGE, SMOKE_PAGE))
    sections = [section for section in SECTIONS if section.name in (given.only or names)]
    plan = Plan(given.smoke, given.labelled and given.labelled.absolute())
    if failed := run_all(sections, plan, page, given.prepare):
        sys.exit(f"\nThese failed, and have no new table. Try them again with: --only {' '.join(failed)}")
    print("\nAll is prepared." if given.prepare else f"\nThe tables are in {page}.")


if __name__ == "__main__":
    main()
