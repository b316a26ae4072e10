"""Taking hold of the hardware that a rank computes on. Each kind's libraries are imported only for it."""

import os
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .errors import ModelError
from .kernels import Kernels

WEIGHTS_SHARE = 0.9  # of the free memory; the KV cache needs the rest


@dataclass(frozen=True)
class Device:
    """What a rank computes on. It picks the kernels, and knows how much memory the rank may take."""

    kind: str  # "cpu" or "cuda"
    place: torch.device  # under Triton's interpreter, the kernels for "cuda" run on the CPU
    sharers: int = 1  # ranks that use its memory
    card: str | None = None  # names a GPU among all machines'

    def kernels(self, dtype: str, quantize: str | None = None, graphs: bool = True) -> Kernels:
        if self.kind == "cuda":
            from .cuda.kernels import CudaKernels

            return CudaKernels(self.place, self.sharers, dtype, quantize, graphs)
        from .cpu.kernels import CpuKernels

        return CpuKernels(self.sharers, dtype, quantize)

    def choose_tokens(self, logits: Tensor, settings: np.ndarray, seeds: np.ndarray) -> Tensor:
        """A token for each row of logits, or -1. settings is [rows, 4]: temperature, top_k, top_p and min_p."""
        if self.kind == "cuda":
            from .cuda.sampling import choose_tokens
        else:
            from .cpu.sampling import choose_tokens
        return choose_tokens(logits, settings, seeds)

    def enter_thread(self) -> None:
        """Call this first on each new thread, since torch keeps the current GPU by thread."""
        if self.place.type == "cuda":
            torch.cuda.set_device(self.place)

    def memory(self, held: float) -> float:
        """The most that this rank's weights may take, given the bytes of the models that it could drop."""
        if self.kind == "cuda":
            from .cuda.memory import arena

            return WEIGHTS_SHARE * arena.limit(self.place, self.sharers)
        from .cpu.memory import free_memory

        return WEIGHTS_SHARE * (free_memory() / self.sharers + held)

    def clear(self) -> None:
        """Give back the memory that stages take turns in, for a model that is not run as stages."""
        if self.kind == "cuda":
            from .cuda.memory import arena

            arena.release()


def open_device(kind: str, threads: int | None, rank: int = 0, ranks: int = 1) -> Device:
    """For one of a machine's ranks. They take its GPUs in turn, or else share its cores evenly."""
    if kind != "cpu" and torch.cuda.is_available():
        cards = torch.cuda.device_count()
        index = rank % cards
        torch.cuda.set_device(index)
        torch.set_num_threads(threads or max(torch.get_num_threads() // ranks, 1))
        card = str(torch.cuda.get_device_properties(index).uuid)
        sharers = len(range(index, ranks, cards))
        return Device("cuda", torch.device("cuda", index), sharers, card)
    if kind == "cuda" and os.environ.get("TRITON_INTERPRET") == "1":
        torch.set_num_threads(1)
        return Device("cuda", torch.device("cpu"), card=f"interpreter {rank}")
    if kind == "cuda":
        raise ModelError(f"--device cuda needs a GPU, and torch {torch.__version__} finds none here.")
    from .cpu.kernels import use_threads

    use_threads(threads, ranks)
    return Device("cpu", torch.device("cpu"), ranks)
