"""Taking hold of the hardware that a rank computes on."""

import os

import psutil

from .cpu.kernels import CpuKernels, use_threads
from .kernels import Kernels


def open_device(threads: int | None, ranks: int) -> str:
    """Returns the kind of device. Unless told otherwise, a machine's ranks share its cores evenly."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = min(allowed, max(psutil.cpu_count(logical=False) or allowed, 2))
    use_threads(threads or max(cores // ranks, 1))
    return "cpu"


def make_kernels(dtype: str, quantize: str | None) -> Kernels:
    return CpuKernels("float32" if dtype == "auto" else dtype, quantize)
