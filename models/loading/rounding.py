"""Put quantised matrices in the place of a model's own, so that it goes on to load as a quantised checkpoint does."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..checkpoints.quantisation import Scheme
from ..experts import ExpertWeights, is_experts, matrix_names
from ..hardware.mapping import consuming
from ..linears import linear_names, linear_with, weights_of
from ..quantised import Code, Matrix, QuantisedWeight, as_fp8

NARROW = 32  # times as many inputs as outputs. Such a matrix is a gate, which costs little and decides much
ROUTERS = {"gate", "router"}  # their names. With many experts, one is not so narrow


def round_to_fp8(layers: nn.ModuleList) -> None:
    """Round the layers' matrices to FP8, except for routers, narrow ones and those that are quantised already."""

    def rounded(name: str, weight: Tensor) -> Matrix:
        is_gate = weight.shape[1] >= NARROW * len(weight) or ROUTERS.intersection(name.split("."))
        return weight if is_gate else as_fp8(weight)

    _replace_matrices(layers, rounded)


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
            delattr(module, own_name)
            setattr(module, own_name, _Replaced(stack, partial(replace, f"{name}.{own_name}")))


class _Replaced(Sequence[Matrix]):
    """Hold one matrix of each of a layer's experts. One of floats is replaced only when it is asked for."""

    def __init__(self, stack: Sequence[Matrix], replace: Callable[[Tensor], Matrix]) -> None:
        self._stack = stack
        self._replace = replace

    def __len__(self) -> int:
        return len(self._stack)

    def __getitem__(self, expert: Any) -> Any:
        return self._replaced(self._stack[expert])

    def __iter__(self) -> Iterator[Matrix]:
        with consuming([self._stack] if isinstance(self._stack, Tensor) else []):
            yield from map(self._replaced, self._stack)

    def _replaced(self, matrix: Matrix) -> Matrix:
        return self._replace(matrix) if isinstance(matrix, Tensor) else matrix
