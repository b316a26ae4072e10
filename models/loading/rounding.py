"""Put quantised matrices in the place of a model's own, so that it goes on to load as a quantised checkpoint does."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..checkpoints.quantisation import Scheme
from ..experts import ExpertWeights, is_experts, matrix_names
from ..hardware.mapping import consuming
from ..linears import linear_names, linear_with, weights_of
from ..quantised import Code, Matrix, QuantisedWeight, as_fp8

NARROW = 32  # times as many inputs as outputs. Such a matrix is a gate, which costs little and decides much


def round_to_fp8(layers: nn.ModuleList) -> None:
    """Round the layers' matrices to FP8, except for narrow ones and those that the checkpoint has quantised."""
    _replace_matrices(layers, lambda _, one: as_fp8(one) if one.shape[1] < NARROW * len(one) else one)


def pretend_quantised(layers: nn.ModuleList, scheme: Scheme) -> None:
    """Give layers without weights the matrices that their checkpoint has, as far as its config tells."""
    code = Code.FP8 if scheme.floats else Code.INT8
    if scheme.bits == 4:
        code = Code.FP4 if scheme.floats else Code.INT4

    def blank(name: str, weight: Tensor) -> Matrix:
        if scheme.width(name) is None:
            return weight
        outputs, inputs = weight.shape
        group = min([*scheme.groups, inputs])
        codes = weight.new_empty(outputs, -(-inputs * code.bits // 8), dtype=torch.uint8)
        return QuantisedWeight(code, inputs, group, codes, weight.new_empty(outputs, -(-inputs // group)))

    _replace_matrices(layers, blank)


def _replace_matrices(layers: nn.ModuleList, replace: Callable[[str, Tensor], Matrix]) -> None:
    """Replace each matrix of floats, given its name within the layers."""
    for name in linear_names(layers):
        weight, bias = weights_of(layers.get_submodule(name))
        if isinstance(weight, Tensor):
            with consuming([weight]):
                layers.set_submodule(name, linear_with(replace(name, weight), bias))
    for name in [name for name, module in layers.named_modules() if is_experts(module)]:
        module: Any = layers.get_submodule(name)
        weights = ExpertWeights.of(module)
        for own_name, stack in zip(matrix_names(module), (weights.opening, weights.closing), strict=True):
            if isinstance(stack, Tensor):
                with consuming([stack]):
                    matrices = [replace(f"{name}.{own_name}", one) for one in stack]
                if not isinstance(matrices[0], Tensor):
                    delattr(module, own_name)
                    setattr(module, own_name, matrices)
