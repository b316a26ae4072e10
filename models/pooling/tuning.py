"""Make a pooler as fast as its model can be shown to allow.

Each change is kept only if a trial batch comes out with it as it does from transformers alone.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..checkpoints.config import context_length
from ..errors import out_of_memory
from ..families.bert import bert_parts
from ..hardware.devices import Device
from ..hardware.host_memory import keep_freed_memory
from ..kernels.backends import open_kernels
from ..kernels.checking import try_backends
from ..kernels.choosing.contests import hold_contests, list_contests
from ..kernels.cpu.same_bits import SameBits
from ..kernels.stage_kernels import Kernels
from ..linears import linear_names, weights_of
from ..operations import MatrixShape, Operation, Use
from ..precision import Precision
from ..quantised import Matrix, as_fp8
from .attention import efficient_attention, flash_attention, padded_attention
from .packing import Attention, Packing, windows_of
from .pooler import Pooler

TRIAL_LENGTHS = (13, 6, 6, 3)
PAST_ONE_TILE = 70  # tokens. A kernel may go wrong only once a text's keys fill more than one tile
WIDEST_TRIED_WINDOW = 300  # a trial with a text that outgrows a wider one would take too long
# By the model's type: how far each token's state in a trial may be from transformers' own, as a share of its norm.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 4e-2}

Modules = dict[str, nn.Module]  # by their names within the list of layers
Replacer = Callable[[nn.ModuleList, int, Kernels], Modules]  # makes those that go into one layer


@dataclass(frozen=True)
class Tuning:
    """Say what a pooler has been given."""

    attention: str | None = None  # for packed batches
    layers: str | None = None  # what has taken the place of their matmuls
    faults: dict[str, str] = field(default_factory=dict)  # of the back ends that failed their check, by name


def tune(pooler: Pooler, device: Device, precision: Precision) -> Tuning:
    """Give a pooler the best attention and layers that pass the trial, at a precision."""
    if not pooler.layers or pooler.model.config.is_encoder_decoder or not (trial := _attempt(_Trial, pooler)):
        return Tuning()
    uses = _uses(pooler.layers, precision) if device.kind == "cpu" or precision.quantize else frozenset()
    faults = _check(device, precision, uses)
    device = device.with_plain(faults)
    kernels = open_kernels(device, precision)
    on_numba = device.kind == "cpu" and not any(kernels.choose(*use).is_plain for use in uses)
    attention = _choose_attention(pooler, trial, device, on_numba)

    replacers: dict[str, Replacer] = {}
    if on_numba:
        if pooler.longest_packed == torch.inf:  # a fused layer takes no padded batch
            replacers["fused layers"] = _fused_layer
        replacers["the tuned matmul"] = _linears
    elif precision.quantize:
        replacers["quantised matmuls"] = _linears
    # These round no more than the model does, so a trial on them shows a mistake that int8's noise would hide.
    exact = open_kernels(device, Precision() if on_numba else Precision(precision.dtype))
    layers = next((name for name, one in replacers.items() if _attempt(trial.agrees_with, one, exact)), None)
    if layers:
        for index in range(len(pooler.layers)):
            _exchange(pooler.layers, replacers[layers](pooler.layers, index, kernels))
        if on_numba:
            _finish_on_cpu(pooler, trial, exact)
    return Tuning(attention, layers, faults)


class _Trial:
    """Own a few made-up texts, and the states that transformers gives their tokens in the last layer."""

    def __init__(self, pooler: Pooler) -> None:
        self._pooler = pooler
        lengths: list[int] = list(TRIAL_LENGTHS)
        config = pooler.model.config.get_text_config()
        windows = windows_of(config)
        if windows and max(windows) > min(WIDEST_TRIED_WINDOW, context_length(config) // 2):
            pooler.longest_packed = min(windows) // 2  # however a family counts, that fits its windows
        elif windows:
            lengths[0] += max(windows) * 3 // 2
        elif context_length(config) >= 2 * PAST_ONE_TILE:
            lengths[0] = PAST_ONE_TILE
        self._texts = [[5 + (7 * index + length) % 31 for index in range(length)] for length in lengths]
        self._tolerance = TOLERANCES[pooler.model.dtype]
        self._expected = self._last_states()

    def vectors(self) -> Tensor:
        return self._pooler(self._texts, [None] * len(self._texts))

    def agrees(self) -> bool:
        """Say whether the pooler, as it is now, gives every token its expected state."""
        errors = (self._last_states() - self._expected).norm(dim=1)
        return bool((errors <= self._tolerance * self._expected.norm(dim=1)).all())

    def agrees_with(self, replacer: Replacer, kernels: Kernels) -> bool:
        """Try replacing one layer of each kind, and put the originals back. All of them would double the memory."""
        layers = self._pooler.layers
        kinds = {frozenset(map(type, layer.modules())): index for index, layer in enumerate(layers)}
        originals: Modules = {}
        try:
            for index in kinds.values():
                originals |= _exchange(layers, replacer(layers, index, kernels))
            return self.agrees()
        finally:
            _exchange(layers, originals)

    def _last_states(self) -> Tensor:
        """Return the last layer's [tokens, width] whole, since a mistake can be lost in the pooling."""
        seen: list[Any] = []
        with self._pooler.layers[-1].register_forward_hook(lambda _layer, _args, output: seen.append(output)):
            self.vectors()
        states = (seen[-1] if isinstance(seen[-1], Tensor) else seen[-1][0]).float()
        if self._pooler.attention:
            return states[0]
        return Packing(list(map(len, self._texts)), states.device).pack(states)


def _attempt(trial: Callable[..., Any], *arguments: Any) -> Any:
    """Run a trial, and return None if it fails, which a family that does things its own way may do in any way."""
    try:
        return trial(*arguments)
    except Exception as error:
        if out_of_memory(error):
            raise
        return None


def _uses(layers: nn.ModuleList, precision: Precision) -> frozenset[Use]:
    """List what the layers' matmuls ask of the kernels."""
    linears = map(layers.get_submodule, linear_names(layers))
    distinct = {MatrixShape.of(*weights_of(linear)): linear for linear in linears}.values()
    return frozenset(Use(Operation.LINEAR, MatrixShape.of(*_weights(one, precision))) for one in distinct)


def _check(device: Device, precision: Precision, uses: frozenset[Use]) -> dict[str, str]:
    """Time and check the back ends as a stage does, and say what is wrong with each that must be ruled out."""
    if not uses or device.is_interpreter:
        return {}
    faults = hold_contests(device, precision, list_contests(device, precision, uses))
    verdicts = try_backends(device.with_plain(faults), precision, uses)
    return faults | {name: fault for name, fault in verdicts.items() if fault}


def _choose_attention(pooler: Pooler, trial: _Trial, device: Device, on_numba: bool) -> str | None:
    """Give a pooler the first attention for packed batches that passes the trial, if any does, and name it."""
    ways: dict[str, Attention] = {}
    if on_numba:
        from .cpu_layers import numba_attention

        ways = {"Numba attention": numba_attention}
    elif device.place.type == "cuda" and Operation.ATTENTION not in device.ruled_out:
        ways = {"flash attention": flash_attention, "memory-efficient attention": efficient_attention}
    for name, attention in (ways | {"padded attention": padded_attention}).items():
        pooler.attention = attention
        if _attempt(trial.agrees):
            return name
    pooler.attention = None
    return None


def _fused_layer(layers: nn.ModuleList, index: int, kernels: Kernels) -> Modules:
    from .cpu_layers import FusedBertLayer

    if not (parts := bert_parts(layers[index])):
        raise NotImplementedError("only BERT's layers are fused")
    return {str(index): FusedBertLayer(kernels, parts)}


def _linears(layers: nn.ModuleList, index: int, kernels: Kernels) -> Modules:
    linears = {f"{index}.{name}": layers[index].get_submodule(name) for name in linear_names(layers[index])}
    place = kernels.device.place
    return {
        name: kernels.linear(*_weights(one, kernels.precision)).to(place) for name, one in linears.items()
    }


def _weights(linear: nn.Module, precision: Precision) -> tuple[Matrix, Tensor | None]:
    """Return a layer's weight and bias for a kernel, which rounds to int8 by itself but takes FP8 ready made."""
    weight, bias = weights_of(linear)
    return as_fp8(weight) if precision.quantize == "fp8" and isinstance(weight, Tensor) else weight, bias


def _exchange(layers: nn.ModuleList, modules: Modules) -> Modules:
    """Put modules into the layers, and return those that they replace."""
    replaced = {name: layers.get_submodule(name) for name in modules}
    for name, module in modules.items():
        layers.set_submodule(name, module)
    return replaced


def _finish_on_cpu(pooler: Pooler, trial: _Trial, exact: Kernels) -> None:
    """Compute all but the layers' matmuls in float32, whatever the batch, and skip tokens that nothing reads."""
    pooler.float()
    with SameBits(exact.linear).attaching_to(list(pooler.modules())):
        whole = trial.vectors()
    last: Any = pooler.layers[-1]
    if hasattr(last, "firsts_only"):
        last.firsts_only = True
        last.firsts_only = torch.equal(trial.vectors(), whole)
    keep_freed_memory()
