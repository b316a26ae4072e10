"""What a stage needs of the hardware that it runs on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from .experts import ExpertWeights
from .quantised import Matrix
from .splitting.tensor import Share
from .step import Step

# The kernels that have a tuned version. "layer" is a Llama-shaped layer with its norms, rotary and gate fused.
TUNED = ("attention", "linear", "experts", "layer", "sampling")

# A stage's layers, from a step in the kernels' own form and the activations that came with it.
Forward = Callable[[Any, Tensor | None], Tensor]


@dataclass(frozen=True)
class Heads:
    """The shape of one layer's attention on one rank, and how it scores keys."""

    queries: int
    keys: int  # and as many for values
    size: int
    scale: float
    window: int | None = None
    softcap: float | None = None
    slopes: tuple[float, ...] = ()  # of ALiBi, for each query head
    sinks: tuple[float, ...] = ()  # for each query head, the score of a key that has no value


class Attention(Protocol):
    """One layer's KV cache, and attention over it. Until it is allocated, the cache is a single page."""

    @property
    def page_bytes(self) -> int: ...

    def allocate(self, pages: int) -> None: ...

    def __call__(self, qkv: Tensor, step: Any) -> Tensor:
        """From [tokens, (queries + 2 * keys) * size] to [tokens, queries * size]."""
        ...


class Kernels(Protocol):
    """Makes a stage's fast modules, owns their memory on the device, and runs its steps.

    Each stage has its own. Loading calls `attention`, `fused_layer`, `linear` and `experts`, and then `adopt` once.
    """

    device: torch.device
    dtype: torch.dtype  # of activations
    fuses: bool  # whether it has a `fused_layer`
    logit_bytes: int  # to compute at a time, so that scoring a long prompt takes bounded memory

    def attention(self, heads: Heads) -> Attention: ...

    def fused_layer(self, layer: Any, attention: Any, last: bool, share: Share) -> nn.Module:
        """What replaces a Llama-shaped decoder layer. `last` is for the model's last."""
        ...

    def linear(self, weight: Matrix, bias: Tensor | None, head: bool) -> nn.Module:
        """What replaces a linear layer whose weight is [outputs, inputs]. `head` is for the output head."""
        ...

    def experts(self, weights: ExpertWeights) -> nn.Module:
        """What replaces transformers' experts, and is called as they are."""
        ...

    def adopt(self, model: Any, layers: nn.ModuleList) -> None:
        """Take what is left of the model off its file, and make it ready to run."""

    def rehearse(self, largest_step: Callable[[], None]) -> None:
        """Where memory is scarce, run this to learn how much a step takes."""

    def room(self) -> int:
        """The bytes that the KV cache should take."""
        ...

    def allocate(self, pages: int) -> None:
        """Give every layer an empty KV cache of this many pages."""

    def vacate(self) -> None:
        """Make way for another model, until the next `allocate`."""

    def place(self, step: Step) -> Any:
        """The step in the form that attention takes."""

    def run(self, forward: Forward, step: Step, hidden: Tensor | None, drawn: Tensor | None) -> Tensor:
        """Place the step, and call `forward` or replay what it did."""
        ...
