"""Guard each load: a tuned back end runs only once it has agreed with the plain one, on this device."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from ..errors import out_of_memory, summary_of
from ..hardware.devices import Device
from ..operations import BLOCKS, MatrixShape, Operation, Use
from ..precision import Precision
from .backends import load_backends, open_kernels
from .trials import Trial


@dataclass(frozen=True)
class Shapes:
    """Say what one stage will ask of the kernels. With only a vocabulary, nothing but sampling."""

    vocabulary: int
    others: frozenset[Use] = frozenset()

    @property
    def uses(self) -> frozenset[Use]:
        return self.others | {Use(Operation.SAMPLING, self.vocabulary)}


@cache
def check_kernels(device: Device, precision: Precision, shapes: Shapes) -> dict[str, str]:
    """Say what is wrong with each back end that must be ruled out. Call it on the thread that runs steps.

    It takes a GPU's arena away, so no stage may be in that.
    """
    uses = frozenset() if device.is_interpreter else shapes.uses  # which would take minutes
    device.clear()  # a GPU needs room for the made-up weights, and afterwards must count it as free
    verdicts = try_backends(device, precision, uses)
    device.clear()
    return {name: fault for name, fault in verdicts.items() if fault}


def try_backends(device: Device, precision: Precision, uses: frozenset[Use]) -> dict[str, str | None]:
    """Try the tuned back end that is chosen for each use, and map each one's name to its fault, or to None.

    One that fails is ruled out, and those that are then chosen in its place are tried too.
    """
    kernels = open_kernels(device, precision)
    verdicts: dict[str, str | None] = dict(load_backends(device)[1])
    for use in sorted(uses, key=lambda use: list(Operation).index(use.operation)):
        backend = kernels.choose(*use)
        if not backend.is_plain:
            if fault := _find_fault(device, precision, use):
                others = try_backends(device.with_plain([backend.name]), precision, uses)
                return others | {backend.name: fault}
            verdicts[backend.name] = None
    return verdicts


@torch.inference_mode()
def _find_fault(device: Device, precision: Precision, use: Use) -> str | None:
    """Run the chosen back end and the plain one on the same made-up numbers, and say how they differ, if they do."""
    both = [open_kernels(one, precision) for one in (device, device.with_plain(Operation))]
    try:
        for found, expected in zip(*(Trial(kernels, use).outputs() for kernels in both), strict=True):
            if fault := difference(found, expected, use, precision):
                return fault
    except Exception as error:  # a compiler can raise anything
        if out_of_memory(error):
            raise
        return f"it failed with {summary_of(error, 200)}"
    return None


def difference(found: Tensor, expected: Tensor, use: Use, precision: Precision) -> str | None:
    """Say how a tuned kernel's output differs from the plain one's, if it does by more than rounding."""
    if not expected.is_floating_point():
        is_equal = torch.equal(found, expected)
        return None if is_equal else "it differs from the plain one in the tokens that it allows or draws"
    tolerance = 1e-3 if precision == Precision("float32") else 0.06
    if (precision.multiplies_fp8 or precision.fp8_kv_cache) and use.operation in (*BLOCKS, Operation.EXPERTS):
        tolerance = 0.15  # these round what they have computed, and a near tie may go either way
    error = _worst_error(found, expected, use)
    return None if error <= tolerance else f"it differs from the plain one by {error:.1%}"


def _worst_error(found: Tensor, expected: Tensor, use: Use) -> float:
    """Return the worst row's relative error, so that one wrong token is not lost among many that are right."""
    norms = expected.float().norm(dim=1)
    if isinstance(use.shape, MatrixShape):  # a row of very few outputs may be near zero by chance
        norms = norms.clamp(min=expected.shape[1] ** 0.5)
    return float(((found.float() - expected.float()).norm(dim=1) / norms).max())
