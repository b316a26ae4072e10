"""Run the benchmarks, and write their tables into docs/performance.md. Nothing else should be running."""

import argparse
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from batchline.models.kernels.cache_folder import cache_folder

from .running import SECTIONS, run_all
from .tables import Plan

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs/performance.md"
SMOKE_PAGE = ROOT / "build/performance.md"


@contextmanager
def quiet_environment() -> Iterator[None]:
    """Turn telemetry off, and keep out what this machine's past or its shell would add to the times."""
    os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each start would compile the source
    # Compiled kernels are kept. Which of them are fastest is chosen again, since the machine may have been busy then.
    with tempfile.TemporaryDirectory() as cache:
        if kernels := cache_folder("kernels", ""):
            Path(cache, "batchline").mkdir()
            Path(cache, "batchline/kernels").symlink_to(kernels)
        os.environ["NUMBA_CACHE_DIR"] = cache
        yield


def main() -> None:
    names = [section.name for section in SECTIONS]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--only", nargs="+", action="extend", choices=names, metavar="SECTION", help=f"of: {', '.join(names)}"
    )
    parser.add_argument(
        "--labelled", type=Path, metavar="FILE", help="Banking77's rows, for the labelling sections"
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

    page = PAGE
    if given.smoke:
        SMOKE_PAGE.parent.mkdir(exist_ok=True)
        page = Path(shutil.copy(PAGE, SMOKE_PAGE))
    sections = [section for section in SECTIONS if section.name in (given.only or names)]
    plan = Plan(given.smoke, given.labelled and given.labelled.absolute())
    with quiet_environment():
        failed = run_all(sections, plan, page, given.prepare)
    if failed:
        sys.exit(f"\nThese failed, and have no new table. Try them again with: --only {' '.join(failed)}")
    print("\nAll is prepared." if given.prepare else f"\nThe tables are in {page}.")


if __name__ == "__main__":
    main()
