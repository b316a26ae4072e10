"""Memory for the kernels. A page fault costs as much as thousands of multiplications, so buffers are kept."""

import contextlib
import ctypes
import math
import mmap
import platform
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import psutil
from numpy.typing import DTypeLike

_CGROUP = Path("/sys/fs/cgroup")
_M_TRIM_THRESHOLD = -1  # options of glibc's mallopt
_M_MMAP_THRESHOLD = -3

_scratch: dict[str, np.ndarray] = {}


def aligned(shape: Sequence[int], dtype: DTypeLike = np.float32, sparse: int = 0) -> np.ndarray:
    """Zeros that start on a cache line, take memory only once written, and give it back when dropped.

    The first `sparse` bytes take it in small pages, which suits what may hardly be used.
    """
    count = math.prod(shape)
    memory = mmap.mmap(-1, max(count * np.dtype(dtype).itemsize, 1), flags=mmap.MAP_PRIVATE)
    # Huge pages are Linux's, and optional there.
    with contextlib.suppress(AttributeError, OSError, ValueError):
        memory.madvise(mmap.MADV_HUGEPAGE, sparse)
    return np.frombuffer(memory, dtype, count).reshape(shape)


def scratch(name: str, rows: int, columns: int) -> np.ndarray:
    """A float32 matrix whose contents last until the next call with this name."""
    size = rows * columns
    if name not in _scratch or len(_scratch[name]) < size:
        _scratch[name] = aligned([2 * size])
    return _scratch[name][:size].reshape(rows, columns)


def free_memory() -> int:
    """What the machine has left, or the container if that is less."""
    free = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # outside a container, or in one with no limit
        # The first line counts anonymous memory, which cannot be dropped.
        used = int((_CGROUP / "memory.stat").read_text().split()[1])
        return min(free, int((_CGROUP / "memory.max").read_text()) - used)
    return free


def keep_freed_memory() -> None:
    """Have glibc reuse the large tensors that transformers' own modules make and drop in every step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.malloc_trim(0)
        libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that it allows
