"""Make one stage's kernels on a CPU."""

from typing import Any

from torch import Tensor, nn

from ...operations import Operation
from ...precision import Precision
from ...step import Step
from ..stage_kernels import Forward, Kernels
from .same_bits import SameBits


class CpuKernels(Kernels):
    """Keep the family's own code from rounding a token by its batch, unless the linear layers do so anyway."""

    _unwatched: tuple[nn.Module, ...] = ()  # the model's modules, until its first step

    def adopt(self, model: Any, layers: nn.ModuleList) -> None:
        super().adopt(model, layers)
        if any(use.operation is Operation.LINEAR and not one.is_plain for use, one in self.made.items()):
            self._unwatched = tuple(model.modules())

    def run(self, forward: Forward, step: Step, hidden: Tensor | None, drawn: Tensor | None) -> Tensor:
        modules, self._unwatched = self._unwatched, ()
        if not modules:
            return forward(step, hidden)
        exact = Kernels(self.device, self.backends, Precision(), graphs=False)
        with SameBits(exact.linear).attaching_to(modules):
            return forward(step, hidden)
