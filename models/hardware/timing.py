"""Time work on a device, and measure the most that the device can do."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

EVICTING_BYTES = 256 << 20  # several times any card's L2 cache


class Timer:
    """Time calls as a step would make them. On a card that is from cold caches, and without the host's launches."""

    def __init__(self, place: torch.device) -> None:
        self._place = place

    @cached_property
    def _evicting(self) -> Tensor:
        return torch.empty(EVICTING_BYTES, dtype=torch.uint8, device=self._place)

    def wait(self) -> None:
        torch.get_device_module(self._place).synchronize()

    def seconds(self, call: Callable[[], object]) -> float:
        if self._place.type != "cuda":
            self.wait()
            began = time.perf_counter()
            call()
            self.wait()
            return time.perf_counter() - began
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for _ in range(8):  # which also keeps the card busy until the host has queued the whole call
            self._evicting.zero_()
        start.record()
        call()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000


@dataclass(frozen=True)
class Limits:
    """Hold a device's operations a second in a large matmul of torch's, and its bytes a second in a large copy."""

    operations: float
    bytes: float


def measure_limits(place: torch.device, dtype: torch.dtype) -> Limits:
    timer = Timer(place)
    size, copies = (8192, 8) if place.type == "cuda" else (1024, 16)
    square = torch.randn(size, size, device=place, dtype=dtype)
    large = square.repeat(copies, 1)
    product, copy = torch.empty_like(square), torch.empty_like(large)

    def best(call: Callable[[], object]) -> float:
        return min(timer.seconds(call) for _ in range(5))

    return Limits(
        operations=2 * size**3 / best(lambda: torch.mm(square, square.T, out=product)),
        bytes=2 * large.nbytes / best(lambda: copy.copy_(large)),
    )
