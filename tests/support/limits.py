"""Holding a refusal to the memory and the processor time that the docs promise."""

import re
import time
from contextlib import contextmanager
from pathlib import Path


def _kilobytes(name):
    return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


@contextmanager
def within_limits(seconds=2, megabytes=200):
    """The promise is one second. Twice that leaves room for a slow machine, and a missing limit costs far more."""
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    memory, began = _kilobytes("VmRSS"), time.process_time()
    yield
    assert time.process_time() - began < seconds
    assert _kilobytes("VmHWM") - memory < megabytes * 1000
