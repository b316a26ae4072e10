"""Read what a stage will ask of the kernels, from modules that are still transformers' own."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from ..attention_interface import ATTENTION
from ..checkpoints.config import sliding_window
from ..checkpoints.quantisation import Scheme
from ..experts import ExpertWeights, is_experts
from ..families.hybrids import state_shapes
from ..families.llama import block_names
from ..linears import linear_names, weights_of
from ..operations import BlockShape, Heads, MatrixShape, Operation, Use
from ..precision import Precision
from ..splitting.tensor import WHOLE, Share, own_size
from .building import without_weights
from .layers import find_trunk, skeleton
from .rounding import pretend_quantised, round_to_fp8


def described_uses(config: Any, precision: Precision, scheme: Scheme | None, trusted: bool) -> frozenset[Use]:
    """Work out a whole model's uses from its config alone, or raise NotPageable."""
    _, layers = find_trunk(skeleton(config, trusted))
    if scheme:
        pretend_quantised(layers, scheme)
    if precision.quantize == "fp8":
        round_to_fp8(layers)
    return frozenset(expected_uses(config, layers, range(len(layers)), WHOLE))


def expected_uses(config: Any, modules: nn.ModuleList, layers: range, share: Share) -> Iterator[Use]:
    """Yield the uses of some layers and of the head, with any blocks fused. Reads no weights."""
    yield Use(Operation.HEAD, MatrixShape(config.vocab_size, config.hidden_size))
    yield from (Use(Operation.RECURRENCE, shape) for shape in state_shapes(modules))
    has_sinks = any(hasattr(module, "sinks") for module in modules.modules())
    for index in layers:
        layer = modules[index]
        yield Use(Operation.ATTENTION, heads_like(config, index, share, has_sinks))
        blocks = block_shapes(layer, config, index, share)
        stacked = {name for shape in blocks.values() for name in shape.names.opening}
        for name in linear_names(layer):
            if name not in stacked:
                yield Use(Operation.LINEAR, _matrix_shape(layer, name, config, share))
        for experts in filter(is_experts, layer.modules()):
            yield Use(Operation.EXPERTS, ExpertWeights.of(experts).shape)
        for operation, shape in blocks.items():
            yield from (Use(Operation.NORM, shape), Use(operation, shape))
            if shape.names.opening:
                yield Use(Operation.LINEAR, shape.opening)


def heads_like(config: Any, layer: int, share: Share, has_sinks: bool = False) -> Heads:
    """Make up heads with the shape of a layer's, which in Gemma 4 differs from layer to layer."""
    own = config.per_layer_config[layer] if getattr(config, "is_heterogeneous", False) else config
    size = getattr(own, "head_dim", None) or config.hidden_size // own.num_attention_heads
    queries = share.size(own.num_attention_heads)
    return Heads(
        queries=queries,
        keys=share.size(getattr(own, "num_key_value_heads", None) or own.num_attention_heads),
        size=size,
        scale=size**-0.5,
        window=sliding_window(config, layer),
        softcap=getattr(config, "attn_logit_softcapping", None),
        slopes=(0.1,) * queries if config.model_type == "bloom" else (),
        sinks=tuple(float(head % 5) for head in range(queries)) if has_sinks else (),
    )


def block_shapes(layer: Any, config: Any, index: int, share: Share) -> dict[Operation, BlockShape]:
    """Describe each block of a layer that is not yet cut to this rank's share. Other families' layers have none."""
    shapes = {}
    for operation, names in block_names(layer).items():
        heads = None
        if operation is Operation.ATTENTION_BLOCK:
            heads = replace(heads_like(config, index, share), scale=layer.self_attn.scaling, softcap=None)
        if operation is Operation.MIXTURE_BLOCK:
            expert = ExpertWeights.of(layer.get_submodule(names.closing)).shape
            opening, closing = expert.opening, expert.closing
        else:
            parts = [_matrix_shape(layer, name, config, share) for name in names.opening]
            opening = replace(parts[0], outputs=sum(part.outputs for part in parts))
            closing = _matrix_shape(layer, names.closing, config, share)
        shapes[operation] = BlockShape(
            names,
            opening,
            closing,
            heads,
            family=type(layer),
            # Only some of a model's layers may be mixtures. A trial's attention is always the first layer's.
            blank_layer=partial(_blank_layer, type(layer), config, 0 if heads else index),
        )
    return shapes


def _matrix_shape(layer: nn.Module, name: str, config: Any, share: Share) -> MatrixShape:
    whole = MatrixShape.of(*weights_of(layer.get_submodule(name)))
    outputs, inputs = own_size(name, whole.outputs, whole.inputs, config, share)
    return replace(whole, outputs=outputs, inputs=inputs)


def _blank_layer(family: Any, config: Any, index: int) -> nn.Module:
    config = deepcopy(config)
    config._attn_implementation = ATTENTION
    with without_weights():
        return family(config, index)
