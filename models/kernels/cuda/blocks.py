"""Run the blocks of a decoder layer, with their opening matrices stacked, and rotary and the gate fused."""

from typing import Any

import torch
from torch import Tensor

from ...linears import stacked, weights_of
from ...operations import BlockShape, Operation
from ..blocks import BlockSource, FusedBlock
from ..stage_kernels import Kernels
from .attention.paged import PagedAttention
from .matmul.fp8 import Fp8Linear
from .pointwise import RmsNorm, gate
from .rounding import to_fp8
from .step import DeviceStep


class _CudaBlock(FusedBlock):
    """Own a block's norm and its two matmuls, each on whichever back end is chosen for it.

    In the model's last layer it finishes only the wanted tokens. The others were needed for their keys and values.
    """

    def __init__(self, kernels: Kernels, source: BlockSource) -> None:
        super().__init__(source)
        self.last = source.last
        self.norm = kernels.make(Operation.NORM, source.shape, source)
        self.opening = kernels.linear(*stacked(source.opening))
        self.closing = kernels.linear(*weights_of(source.closing))

    def _tiles(self, only_wanted: bool) -> Any:
        return self.selection.wanted_tiles if only_wanted else self.selection.tiles

    def _open(self, x: Tensor, only_wanted: bool = False) -> Tensor:
        """Return the opening matmul of x's norm. x has all the step's tokens, or only the wanted ones."""
        norm, opening, update = self.norm, self.opening, self.due_update("opening")
        rounds_in_norm = isinstance(opening, Fp8Linear) and isinstance(norm, RmsNorm)
        normed = norm(x) if update or not rounds_in_norm else None
        out = opening(to_fp8(x, opening.group, norm) if rounds_in_norm else normed)
        if update:
            update.add_to(out, normed, self._tiles(only_wanted))
        return out

    def _close(self, inputs: Tensor, x: Tensor, gated: bool = False, only_wanted: bool = False) -> None:
        """Add the closing matmul of `inputs`, or of their gate, to x, and sum that over the stage's ranks."""
        closing, update = self.closing, self.due_update("closing")
        if self.share.index > 0:
            x.zero_()
        rounds = isinstance(closing, Fp8Linear)
        units = gate(inputs) if gated and (update or not rounds) else inputs
        closing.add_to(x, to_fp8(inputs, closing.group, gated=gated) if rounds else units)
        if update:
            update.add_to(x, units, self._tiles(only_wanted))
        self.share.add_up(x)


class AttentionBlock(_CudaBlock):
    """Own an attention block. Its attention kernel also norms and rotates the queries and keys."""

    head_norms: Tensor | None

    @classmethod
    def supports(cls, shape: BlockShape, kernels: Kernels) -> bool:
        return issubclass(kernels.choose(Operation.ATTENTION, shape.heads).kernel, PagedAttention)

    def __init__(self, kernels: Kernels, source: BlockSource) -> None:
        super().__init__(kernels, source)
        assert source.shape.heads
        self.attention = kernels.attention(source.shape.heads)
        self.epsilon = float(source.norm.variance_epsilon)
        head_norms = None
        if hasattr(source.module, "q_norm"):
            head_norms = torch.stack([source.module.q_norm.weight, source.module.k_norm.weight])
        self.register_buffer("head_norms", head_norms)

    def forward(
        self, hidden: Tensor, *, position_embeddings: tuple[Tensor, Tensor], step: DeviceStep, **_: Any
    ) -> Tensor:
        cos, sin = position_embeddings
        rotary = (cos.contiguous(), sin.contiguous(), self.head_norms, self.epsilon)
        x, skips = hidden[0], self.last and step.has_unwanted
        mixed = self.attention(self._open(x), step, rotary, only_wanted=skips)
        if not skips:
            self._close(mixed, x)
        elif len(step.wanted):
            wanted = x[step.wanted]
            self._close(mixed[step.wanted], wanted, only_wanted=True)
            x[step.wanted] = wanted
        return hidden


class MlpBlock(_CudaBlock):
    """Own a gated MLP block."""

    def forward(self, hidden: Tensor, *, step: DeviceStep, **_: Any) -> Tensor:
        x = hidden[0]
        if not (self.last and step.has_unwanted):
            self._close(self._open(x), x, gated=True)
        elif len(step.wanted):
            wanted = x[step.wanted]
            self._close(self._open(wanted, only_wanted=True), wanted, gated=True, only_wanted=True)
            x[step.wanted] = wanted
        return hidden
