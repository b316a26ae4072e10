"""How large a model is and how fast a device is, which is what placing layers goes by."""

import time
from typing import Any

import torch

from ..devices import Device
from ..errors import NotPageable
from ..loading.layers import find_trunk, skeleton
from .placement import Footprint

WIDTHS = {"float32": 4, "bfloat16": 2, "float16": 2, "int8": 1}
MEASURE_SECONDS = 1.0


def footprint(
    config: Any, device: str, dtype: str, quantize: str | None, tensor: int, trusted: bool
) -> Footprint:
    """Reads no weights."""
    model = skeleton(config, trusted)
    layers, text = find_trunk(model)[1], config.get_text_config()
    matrix, other = WIDTHS[quantize or dtype], 4 if device == "cpu" else WIDTHS[dtype]
    size = work = 0.0
    for parameter in layers.parameters():
        size += parameter.numel() * (matrix if parameter.ndim == 2 else other)
        # Of a stack of experts, a token meets only a few.
        met = getattr(text, "num_experts_per_tok", 1) / len(parameter) if parameter.ndim == 3 else 1
        work += parameter.numel() * met
    table, head = (
        sum(parameter.numel() for parameter in end.parameters())
        for end in (model.get_input_embeddings(), model.get_output_embeddings())
    )
    if not (parts := len(layers) * tensor):
        raise NotPageable("it has no layers")
    stated = 2 if str(config.dtype).endswith("16") else other  # a CPU keeps the table in its stored type
    return Footprint(len(layers), work / parts, head, size / parts, table * stated / tensor, head * matrix)


@torch.inference_mode()
def measure_speed(device: Device, dtype: str, quantize: str | None) -> float:
    """GFLOP/s in the matmul that layers spend their time in, over long enough to feel other work on the machine."""
    rows, width = (1024, 8192) if device.place.type == "cuda" else (128, 1024)
    kernels = device.kernels(dtype, quantize)
    linear = kernels.linear(torch.randn(4 * width, width).mul_(0.02), None, False).to(device.place)
    x = torch.randn(rows, width).to(device.place, kernels.dtype)
    float(linear(x)[0, 0])  # compiles it
    began, count = time.perf_counter(), 0
    while (seconds := time.perf_counter() - began) < MEASURE_SECONDS:
        float(linear(x)[0, 0])
        count += 1
    return round(count * 8 * rows * width**2 / seconds / 1e9, 1)
