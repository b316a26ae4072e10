"""Take hold of the hardware that a rank computes on. Each kind's libraries are imported only for it."""

import os
import shutil
import sysconfig
from collections.abc import Iterable
from dataclasses import dataclass, replace
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from ..errors import ModelError
from ..operations import Operation
from ..precision import A100, ADA
from . import processor
from .arena import arena
from .host_memory import free_memory

WEIGHTS_SHARE = 0.9  # of the free memory; the KV cache needs the rest


@dataclass(frozen=True)
class Device:
    """Describe what a rank computes on: how much memory it may take, and which kernels it must not run."""

    kind: str  # "cpu", "cuda" or "mps". To torch, AMD's cards are "cuda" too.
    place: torch.device  # under Triton's interpreter, the kernels for "cuda" run on the CPU
    sharers: int = 1  # ranks that use its memory
    card: str | None = None  # names a GPU among all machines'
    ruled_out: frozenset[str] = frozenset()  # back ends, and operations that must be plain
    why_plain: str | None = None  # if that is all of them, and nobody asked for it
    capability: int | None = None  # of an NVIDIA card, as in sm_90

    @property
    def bfloat16(self) -> bool:
        """Say whether bfloat16 is as fast on this device as float16."""
        return self.capability is None or self.capability >= A100

    @property
    def fp8(self) -> bool:
        """Say whether the device has FP8 tensor cores, as Triton's interpreter pretends to."""
        return self.capability >= ADA if self.capability else self.is_interpreter

    @property
    def is_interpreter(self) -> bool:
        return self.kind == "cuda" and self.place.type == "cpu"

    def describe(self) -> str:
        if self.place.type == "cuda":
            card = torch.cuda.get_device_properties(self.place)
            return f"{card.name} ({self.place}), with {card.total_memory / 1e9:.0f} GB"
        threads = f"{torch.get_num_threads()} threads with {torch.backends.cpu.get_cpu_capability()}"
        return f"{self.kind}: {threads}, and {free_memory() / 1e9:.0f} GB free"

    def with_plain(self, names: Iterable[str], why: str | None = None) -> "Device":
        """Rule out these back ends, or all tuned ones of these operations. The next in each list then runs."""
        return replace(self, ruled_out=self.ruled_out.union(names), why_plain=self.why_plain or why)

    def enter_thread(self) -> None:
        """Make this the current GPU of a new thread, since torch keeps that by thread."""
        if self.place.type == "cuda":
            torch.cuda.set_device(self.place)

    def memory(self, held: float) -> float:
        """Return the most that this rank's weights may take, given the bytes of the models that it could drop."""
        if self.kind == "cuda":
            return WEIGHTS_SHARE * arena.limit(self.place, self.sharers)
        return WEIGHTS_SHARE * (free_memory() / self.sharers + held)

    def clear(self) -> None:
        """Give back the memory that stages take turns in, for a model that is not run as stages."""
        if self.kind == "cuda":
            arena.release()


def open_device(kind: str, threads: int | None, rank: int = 0, ranks: int = 1, plain: bool = False) -> Device:
    """Take the device of one of a machine's ranks. They take its GPUs in turn, or else share its cores evenly."""
    ruled_out = frozenset(Operation if plain else ())
    if kind == "mps":
        if not torch.backends.mps.is_available():
            raise ModelError(
                f"--device mps needs Apple's GPU, and torch {torch.__version__} finds none here."
            )
        return Device("mps", torch.device("mps"), ranks).with_plain(Operation)
    if kind != "cpu" and torch.cuda.is_available():
        cores = min(torch.get_num_threads(), processor.usable_cores())
        torch.set_num_threads(threads or max(cores // ranks, 1))
        return _open_card(rank, ranks, ruled_out)
    if kind == "cuda" and os.environ.get("TRITON_INTERPRET") == "1":
        torch.set_num_threads(1)
        return Device("cuda", torch.device("cpu"), card=f"interpreter {rank}", ruled_out=ruled_out)
    if kind == "cuda":
        raise ModelError(f"--device cuda needs a GPU, and torch {torch.__version__} finds none here.")
    threads = threads or max(processor.usable_cores() // ranks, 1)
    if node := processor.node_for(rank, ranks, threads):
        os.sched_setaffinity(0, node.cpus)  # threads that start from now on inherit it
    return _open_cpu(threads, ranks, ruled_out)


def _open_card(rank: int, ranks: int, ruled_out: frozenset[str]) -> Device:
    cards = torch.cuda.device_count()
    index = rank % cards
    torch.cuda.set_device(index)
    card = torch.cuda.get_device_properties(index)
    capability = None if torch.version.hip else 10 * card.major + card.minor
    sharers = len(range(index, ranks, cards))
    device = Device("cuda", torch.device("cuda", index), sharers, str(card.uuid), ruled_out, None, capability)
    why = None if ruled_out else _why_no_triton(capability, card.name)
    return device.with_plain(Operation, why) if why else device


def _why_no_triton(capability: int | None, card: str) -> str | None:
    """Say what keeps Triton's kernels from running, if anything does. Triton builds a C module before its first."""
    if capability is None or capability < A100:
        return f"they are written for NVIDIA's cards from the A100 on, not {card}"
    if not find_spec("triton"):
        return "Triton is not installed. A CUDA build of torch for Linux brings it"
    if not any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))):
        return "Triton needs a C compiler. Install gcc"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Triton needs Python.h. Install Python's headers, as in `apt install python3-dev`"
    return None


def _open_cpu(threads: int, ranks: int, ruled_out: frozenset[str]) -> Device:
    device = Device("cpu", torch.device("cpu"), ranks, ruled_out=ruled_out)
    torch.set_num_threads(min(threads, os.cpu_count() or 1))
    if ruled_out:
        return device
    try:
        numba: Any = import_module("numba")
        numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
    except Exception as error:  # Numba refuses a processor, a NumPy or a Python that it does not know
        return device.with_plain(Operation, f"Numba does not work here: {error}")
    torch.set_num_threads(numba.get_num_threads())
    return device
