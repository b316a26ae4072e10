"""Compile the CPU's kernels, or load them from the disk cache. Imports Numba, but not torch."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numba
from numba.core import caching

from . import kernel_cache
from .jit import attention, convolution, grouped, low_rank, matmul, sampling, scan, selecting, text_attention
from .jit.formats import KINDS
from .jit.simd import njit
from .kernel_cache import Variant

_MODULES = {
    module.__name__.rpartition(".")[2]: module
    for module in (
        attention,
        convolution,
        grouped,
        low_rank,
        matmul,
        sampling,
        scan,
        selecting,
        text_attention,
    )
}


class Locator(caching.UserProvidedCacheLocator):
    """Tell Numba to use the kernel cache's folder, whose name already stands for the sources."""

    @classmethod
    def from_function(cls, py_func: Any, py_file: Any) -> "Locator":
        return cls(py_func, py_file)

    def get_cache_path(self) -> str:
        return str(kernel_cache.folder())

    def get_source_stamp(self) -> Any:
        return 0


def _declare(function: Callable[..., None]) -> Any:
    """Declare a kernel that runs on all of Numba's threads, and is cached if there is a folder to write in."""
    kernel = njit(function, parallel=True, nogil=True, error_model="numpy", no_cfunc_wrapper=True)
    if kernel_cache.folder():
        # Numba reads this setting only here, so other users of Numba in this process keep their own.
        config: Any = numba.config
        usual = config.CACHE_LOCATOR_CLASSES
        config.CACHE_LOCATOR_CLASSES = f"{__name__}.Locator"
        kernel.enable_caching()
        config.CACHE_LOCATOR_CLASSES = usual
    return kernel


_KERNELS = {name: _declare(module.kernel) for name, module in _MODULES.items()}


@cache
def load_kernel(variant: Variant) -> Callable[..., None]:
    """Return a kernel that is ready to call. If another process is compiling it, wait for that one's result."""
    kernel = _KERNELS[variant.kernel]
    signature = _MODULES[variant.kernel].signature(numba.from_dtype(KINDS[variant.numbers]))
    with kernel_cache.claim(variant):
        kernel.compile(signature)
    return kernel
