"""Measure how large a model is and how fast a device is, which is what placing layers goes by."""

import time
from typing import Any

import torch
from transformers import AutoModel

from ..checkpoints.config import FULL, SLIDING, layer_kind
from ..checkpoints.quantisation import quantised_width
from ..errors import NotPageable
from ..families import gemma4
from ..families.hybrids import refuse_other_mixers, state_shapes
from ..hardware.devices import Device
from ..kernels.backends import open_kernels
from ..kernels.checking import Shapes, check_kernels
from ..logit_needs import SMALL_HEAD
from ..operations import MatrixShape, Operation, Use
from ..precision import Precision
from ..splitting.placement import Footprint
from ..splitting.tensor import WHOLE
from .building import build_empty
from .layers import find_trunk, skeleton
from .shapes import heads_like

WIDTHS = {"float32": 4, "bfloat16": 2, "float16": 2, "int8": 1, "fp8": 1}  # bytes in a number
MEASURE_SECONDS = 1.0
# Of the time that its size suggests. A CPU estimates most logits in int8, and its last layer skips most of a prompt.
CPU_HEAD_SHARE = 0.5


def footprint(config: Any, device: str, precision: Precision, tensor: int, trusted: bool) -> Footprint:
    """Estimate a model's work and bytes, with each stage split over `tensor` ranks. Reads no weights."""
    model = skeleton(config, trusted)
    trunk, layers = find_trunk(model)
    if not layers:
        raise NotPageable("it has no layers")
    text = config.get_text_config()
    refuse_other_mixers(text, layers)
    dtype, is_int8 = precision.dtype, precision.numbers == "int8"
    matrix_width = WIDTHS[precision.quantize or dtype]
    kv_cache = "fp8" if precision.fp8_kv_cache else "bfloat16" if is_int8 and device == "cpu" else dtype
    other_width = 4 if device == "cpu" else WIDTHS[dtype]
    # A CPU keeps the table in its stored type.
    table_width = 2 if str(config.dtype).endswith("16") else other_width
    experts_used = getattr(text, "num_experts_per_tok", None) or getattr(text, "top_k_experts", None) or 1
    size = work = 0.0
    for name, parameter in layers.named_parameters():
        is_matrix = parameter.ndim == 2 or name.endswith("_proj")  # as stacks of experts are named
        width = (quantised_width(config, name) or matrix_width) if is_matrix else other_width
        size += parameter.numel() * width
        # Of a stack of experts, a token meets only a few.
        used = experts_used / len(parameter) if parameter.ndim == 3 and is_matrix else 1
        work += parameter.numel() * used
    head = _count(model.get_output_embeddings())
    table_bytes = _count(model.get_input_embeddings()) * table_width / tensor
    table_bytes += getattr(text, "vision_parameters", 0) * other_width
    estimates_logits = device == "cpu" and not is_int8 and head > SMALL_HEAD  # with a second copy
    stage_bytes = 0
    if gemma4.embeds_for_each_layer(text):
        table_bytes = 0
        stage_bytes = (_count(model.get_submodule(trunk)) - _count(layers)) * other_width
    return Footprint(
        layers=len(layers),
        layer_work=work / (len(layers) * tensor),
        head_work=head * (CPU_HEAD_SHARE if device == "cpu" else 1),
        layer_bytes=size / (len(layers) * tensor),
        table_bytes=table_bytes,
        head_bytes=head * (WIDTHS[precision.numbers] + WIDTHS["int8"] * estimates_logits),
        stage_bytes=stage_bytes,
        token_bytes=_cached_numbers(text) * WIDTHS[kv_cache],
        state_bytes=sum(4 * shape.numbers for shape in state_shapes(layers)),
        last_cut=gemma4.last_cut(text),
    )


def _cached_numbers(config: Any) -> int:
    """Count the numbers that the KV cache holds for one token."""
    layers = [
        layer for layer in range(config.num_hidden_layers) if layer_kind(config, layer) in (FULL, SLIDING)
    ]
    owners = {gemma4.key_owner(config, layer) for layer in layers}
    every_heads = [heads_like(config, layer, WHOLE) for layer in owners]
    return sum(2 * heads.keys * heads.size for heads in every_heads)


def whole_bytes(config: Any, dtype: str, trusted: bool) -> int:
    """Estimate the weights' bytes on the general path. A head is left out, since most share the embeddings' matrix."""
    return _count(build_empty(AutoModel, config, trusted)) * WIDTHS[dtype]


def _count(module: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


@torch.inference_mode()
def measure_speed(device: Device, precision: Precision) -> float:
    """Measure GFLOP/s in a layer's kind of matmul, over long enough to feel other work on the machine."""
    rows, width = (1024, 8192) if device.place.type == "cuda" else (128, 1024)
    shapes = Shapes(width, frozenset([Use(Operation.LINEAR, MatrixShape(4 * width, width))]))
    kernels = open_kernels(device.with_plain(check_kernels(device, precision, shapes)), precision)
    weight = torch.randn(4 * width, width, dtype=torch.float32).mul_(0.02)
    linear = kernels.linear(weight, None).to(device.place)
    x = torch.randn(rows, width, dtype=kernels.dtype, device=device.place)
    float(linear(x)[0, 0])  # compiles it
    began = time.perf_counter()
    count = 0
    while (seconds := time.perf_counter() - began) < MEASURE_SECONDS:
        float(linear(x)[0, 0])  # reading a number waits for a GPU
        count += 1
    operations = 2 * rows * width * (4 * width)
    return round(count * operations / seconds / 1e9, 1)
