"""Moving small things between the host and a GPU without waiting for it. On a CPU nothing moves."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor


def stage_upload(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """A copy from ordinary memory would wait for the device. torch keeps this one until it has been read."""
    tensor = torch.as_tensor(values)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    return stage_upload(values, device).to(device, non_blocking=True)


def download(*tensors: Tensor) -> Callable[[], list[Tensor]]:
    """Start copying to the host. What it returns waits for that, and for nothing queued later."""
    copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
    arrived = torch.cuda.current_stream().record_event() if tensors[0].is_cuda else None

    def wait() -> list[Tensor]:
        if arrived:
            arrived.synchronize()
        return copies

    return wait
