"""Say where compiled kernels are kept on disk, and who may compile one. Imports neither Numba nor torch.

The folder is named by a hash of everything that the machine code depends on. So an edit to a kernel's sources
never meets a stale kernel, and another installation of the same code finds the kernels compiled.
"""

import fcntl
import hashlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from ..cache_folder import cache_folder

_HERE = Path(__file__).parent


@dataclass(frozen=True)
class Variant:
    """Name one kernel, compiled for one format of numbers."""

    kernel: str  # the name of its module in jit/
    numbers: str  # "float32", "bfloat16" or "int8"

    @property
    def name(self) -> str:
        return f"{self.kernel}-{self.numbers}"


SAMPLING = Variant("sampling", "float32")


def variants(weights: str) -> list[Variant]:
    """List the kernels that a dense, unquantised model runs on. With int8 weights, the KV cache is bfloat16.

    Whatever the weights, logits are estimated in int8.
    """
    kv_cache = "float32" if weights == "float32" else "bfloat16"
    matmuls = [Variant("matmul", numbers) for numbers in dict.fromkeys([weights, "int8"])]
    return [Variant("attention", kv_cache), *matmuls, Variant("selecting", weights), SAMPLING]


def is_compiled(weights: str) -> bool:
    """Say whether the cache has every kernel for weights of this format. Takes about a millisecond."""
    return all(has(variant) for variant in variants(weights))


def has(variant: Variant) -> bool:
    place = folder()
    return place is not None and (place / f"{variant.name}.done").exists()


@contextmanager
def claim(variant: Variant) -> Iterator[None]:
    """Wait until no other process is compiling this kernel, and record afterwards that the cache has the variant.

    A kernel's variants share one lock, since Numba lists them in one index file. The lock ends with the process
    that holds it, so a process that is killed holds up nobody.
    """
    place = folder()
    if place is None or has(variant):
        yield
        return
    place.mkdir(parents=True, exist_ok=True)  # the cache may have been cleared since this process started
    with (place / f"{variant.kernel}.lock").open("a") as lock:
        with suppress(OSError):  # some network file systems have no locks
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield
        (place / f"{variant.name}.done").touch()


@cache
def folder() -> Path | None:
    return cache_folder("kernels", fingerprint())


def fingerprint() -> str:
    """Hash everything that the machine code depends on."""
    sources = [*sorted((_HERE / "jit").glob("*.py")), _HERE / "compiling.py", _HERE.parents[1] / "step.py"]
    digest = hashlib.sha256(repr([sys.implementation.cache_tag, _numba_release(), _processor()]).encode())
    for source in sources:
        digest.update(source.read_bytes())
    return digest.hexdigest()[:20]


def _numba_release() -> list[str]:
    """Read Numba's release from its metadata folder's name, since importing Numba or `importlib.metadata` is slow."""
    spec = find_spec("numba")
    if spec is None or spec.origin is None:
        return []
    return sorted(name for name in os.listdir(Path(spec.origin).parent.parent) if name.startswith("numba-"))


def _processor() -> list[str | None]:
    """Describe the processor. Numba checks it again as it loads a kernel, so two that look alike only cost time."""
    facts = [os.uname().machine, os.environ.get("NUMBA_CPU_NAME"), os.environ.get("NUMBA_CPU_FEATURES")]
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            if line.isspace():  # the end of the first core
                break
            if line.startswith(("model", "flags", "Features", "CPU part")):
                facts.append(line)
    return facts
