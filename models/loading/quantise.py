"""int8 weights."""

import torch
from torch import Tensor

from ..quantised import Code, QuantisedWeight


def to_int8(weight: Tensor) -> tuple[Tensor, Tensor]:
    """weight [outputs, inputs] as whole numbers, and a scale for each output."""
    weight = weight.float()
    scales = weight.abs().amax(1).clamp(min=1e-30) / 127
    return (weight / scales[:, None]).round_().to(torch.int8), scales


def as_int8(weight: Tensor) -> QuantisedWeight:
    """The same, as a checkpoint's int8 matrix would be."""
    numbers, scales = to_int8(weight)
    inputs = weight.shape[1]
    zeros = torch.full((len(weight), 1), 128, dtype=torch.uint8, device=weight.device)
    return QuantisedWeight(Code.INT8, inputs, inputs, numbers.view(torch.uint8) ^ 128, scales[:, None], zeros)
