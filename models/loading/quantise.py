"""int8 weights."""

import torch
from torch import Tensor


def to_int8(weight: Tensor) -> tuple[Tensor, Tensor]:
    """weight [outputs, inputs] as whole numbers, and a scale for each output."""
    weight = weight.float()
    scales = weight.abs().amax(1).clamp(min=1e-30) / 127
    return (weight / scales[:, None]).round_().to(torch.int8), scales
