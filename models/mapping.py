"""Letting go of a checkpoint's pages once they are packed, so that loading never holds a weight twice."""

import ctypes
import mmap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import Tensor

_MAPS = Path("/proc/self/maps")


@contextmanager
def consuming(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Afterwards, those of the matrices that are mapped from a file take no memory until they are read again."""
    matrices = [
        tensor.untyped_storage() for tensor in tensors if tensor.ndim == 2 and tensor.nbytes > 1 << 18
    ]
    yield
    if matrices and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)  # or the copies that packing made would pile up between what is kept
    lines = _MAPS.read_bytes().splitlines() if matrices and _MAPS.exists() else []
    # Private, writable, and backed by a file: on any other memory this would destroy the contents.
    files = [
        [int(end, 16) for end in fields[0].split(b"-")]
        for line in lines
        if b" rw-p " in line and (fields := line.split())[4] != b"0"
    ]
    for storage in matrices:
        begin = storage.data_ptr() + -storage.data_ptr() % mmap.PAGESIZE
        end = (storage.data_ptr() + storage.nbytes()) // mmap.PAGESIZE * mmap.PAGESIZE
        if any(low <= begin < end <= high for low, high in files):
            ctypes.CDLL(None).madvise(
                ctypes.c_void_p(begin), ctypes.c_size_t(end - begin), mmap.MADV_DONTNEED
            )


def copied(matrix: Tensor) -> Tensor:
    """Off the file, a block at a time."""
    copy = matrix.new_empty(matrix.shape)
    for block, target in zip(matrix.chunk(16), copy.chunk(16), strict=True):
        with consuming([block]):
            target.copy_(block)
    return copy
