"""Faults for real processes, so that the product needs no hooks for them. Python runs this at start-up.

The variable FAULTS holds a JSON object: see command_faults.py and rank_faults.py for its keys. With the key "fake",
fake_rank.py takes the place of the real rank.
"""

import importlib.util
import os
import sys
import traceback

FORKSERVER = "batchline.workers.rank.forkserver"
RANK = "batchline.workers.rank.main"
BROKEN_HARNESS = 70  # the exit code


def install():
    import command_faults
    import patching
    import rank_faults

    known = command_faults.KEYS | rank_faults.KEYS
    if "fake" in patching.FAULTS:
        known |= importlib.import_module("fake_rank").KEYS
    if unknown := patching.FAULTS.keys() - known:
        raise LookupError(f"there is no fault called {min(unknown)}")
    for module in (FORKSERVER, RANK):
        if not importlib.util.find_spec(module):
            raise LookupError(f"{module} is gone, so no fault would reach a rank")
    if FORKSERVER in sys.orig_argv and "fake" in patching.FAULTS:
        sys.modules[RANK] = importlib.import_module("fake_rank")
    elif FORKSERVER in sys.orig_argv or "doctor" in sys.orig_argv:
        rank_faults.install()
    elif any(os.path.basename(word) == "batchline" for word in sys.orig_argv[:2]):
        command_faults.install()


if "FAULTS" in os.environ:
    try:
        install()
    except Exception:
        # Left to Python, an error here is one line of warning, and the test would pass with no fault at all.
        print("The fault harness is broken.", traceback.format_exc(), sep="\n", file=sys.stderr, flush=True)
        os._exit(BROKEN_HARNESS)
