"""Find a place on disk for what is worked out once for a machine. Imports neither Numba nor torch."""

import os
from contextlib import suppress
from pathlib import Path


def cache_folder(kind: str, name: str) -> Path | None:
    """Make a folder in the first place that can be written: NUMBA_CACHE_DIR, the user's cache or this package."""
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    for root in (os.environ.get("NUMBA_CACHE_DIR"), user_cache, Path(__file__).parent / "__pycache__"):
        if not root:
            continue
        place = Path(root, "batchline", kind, name).absolute()
        with suppress(OSError):
            place.mkdir(parents=True, exist_ok=True)
        if os.access(place, os.W_OK):
            return place
    return None
