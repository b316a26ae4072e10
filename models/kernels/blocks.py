"""Run a decoder layer as two blocks, each of which has a back end of its own."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ..operations import BlockShape, Operation
from ..splitting.tensor import WHOLE, Share
from .stage_kernels import Kernel, Kernels


@dataclass(frozen=True)
class BlockSource:
    """Hold what a block is made from: one of transformers' decoder layers, already cut to this rank's share."""

    layer: Any
    shape: BlockShape
    share: Share = WHOLE
    last: bool = False  # in the model's last layer, only the step's wanted tokens need be finished

    @property
    def norm(self) -> Any:
        return self.layer.get_submodule(self.shape.names.norm)

    @property
    def module(self) -> Any:
        return self.layer.get_submodule(self.shape.names.module)

    @property
    def opening(self) -> list[Any]:
        return [self.layer.get_submodule(name) for name in self.shape.names.opening]

    @property
    def closing(self) -> Any:
        return self.layer.get_submodule(self.shape.names.closing)


@dataclass
class Selection:
    """Say which adapter each token of the running step takes, as tiles in the form that the stage's `LowRank` reads."""

    tiles: Any = None  # None if no token has an adapter
    wanted_tiles: Any = None  # the same, for the wanted tokens alone


class FusedBlock(nn.Module, Kernel):
    """Own copies of a block's weights, update the activations in place, and add adapters' updates too.

    Its closing matmul adds to the residual. So in a stage of several ranks, only the first carries what that held.
    """

    def __init__(self, source: BlockSource) -> None:
        super().__init__()
        self.names = source.shape.names
        self.share = source.share
        self.selection = Selection()
        self.low_ranks: dict[str, Any] = {}  # for "opening" and "closing", once an adapter updates them

    def due_update(self, matmul: str) -> Any:
        """Return the `LowRank` of the opening or the closing matmul, unless it can add nothing in this step."""
        low_rank = None if self.selection.tiles is None else self.low_ranks.get(matmul)
        return low_rank if low_rank and low_rank.held else None


class BlockLayer(nn.Module):
    """Take the place of one of transformers' decoder layers that is an attention block and then an MLP or a mixture."""

    def __init__(self, kernels: Kernels, sources: dict[Operation, BlockSource]) -> None:
        super().__init__()
        self.attention_block, self.mlp_block = (
            kernels.make(operation, source.shape, source) for operation, source in sources.items()
        )
        # nn.Module is slow to look up a sub-module and to call it, and no hook is put on a block.
        self._forwards = (self.attention_block.forward, self.mlp_block.forward)

    def forward(self, hidden: Tensor, **options: Any) -> Tensor:
        for forward in self._forwards:
            hidden = forward(hidden, **options)
        return hidden
