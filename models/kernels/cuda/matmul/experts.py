"""Run a mixture of experts as two grouped matmuls, and read nothing on the host."""

import torch
from torch import Tensor, nn

from ....experts import ExpertWeights
from ....operations import ExpertsShape
from ....precision import HOPPER
from ...choosing.candidates import Contest, Work
from ...stage_kernels import Kernel, Kernels
from ..pointwise import gate
from .matrices import WIDE_TILE, Tile, TiledMatrices, can_multiply
from .routing import Routing, mix, route

LIBRARY = "torch's grouped_mm"
LIBRARY_CARDS = (HOPPER, 100)  # on any other it waits for the host, as it does in any type but bfloat16

# By an expert's mean number of tokens. Some get far more, and a second tile of rows reads the weights again.
TILES = {
    8: (Tile(16, 64, 4, 4, 256), Tile(32, 128, 4, 4)),
    32: (Tile(64, 128, 4, 3), Tile(32, 128, 4, 4)),
    128: (Tile(64, 128, 4, 3), Tile(128, 128, 8, 3)),
    512: (Tile(128, 128, 8, 3), Tile(64, 128, 4, 3)),
}


class GroupedExperts(nn.Module, Kernel):
    """Take the place of transformers' experts, with its own copy of them, as floats or quantised."""

    @classmethod
    def supports(cls, shape: ExpertsShape, kernels: Kernels) -> bool:
        return can_multiply(shape.opening, kernels) and can_multiply(shape.closing, kernels)

    @classmethod
    def contests(cls, shape: ExpertsShape, kernels: Kernels) -> list[Contest]:
        both, card = (shape.opening, shape.closing), kernels.device.capability
        floats = kernels.numbers in ("bfloat16", "float16") and not any(one.encoding for one in both)
        fp8_by_row = all(
            one.encoding and one.encoding.group == one.inputs and kernels.multiplies_fp8(one) for one in both
        )
        wide = [WIDE_TILE] if card == HOPPER and (floats or fp8_by_row) else []
        suits_library = not any(one.biased or one.inputs % 8 or one.outputs % 8 for one in both)
        has_library = floats and kernels.numbers == "bfloat16" and card in LIBRARY_CARDS
        library = [LIBRARY] if has_library and suits_library else []
        return [
            Contest(Work.EXPERTS, size, (first, *library, *wide * (size >= WIDE_TILE.rows), *others))
            for size, (first, *others) in TILES.items()
        ]

    def __init__(self, kernels: Kernels, weights: ExpertWeights) -> None:
        super().__init__()
        self.opening = TiledMatrices(kernels, weights.opening, weights.opening_bias)
        self.closing = TiledMatrices(kernels, weights.closing, weights.closing_bias)
        self.activation = weights.activation
        self._choice = kernels.choice(self, weights.shape)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Mix each token's experts into [tokens, width]. Their numbers and their weights are both [tokens, k]."""
        return mix(*self._multiply(hidden_states, top_k_index), top_k_weights)

    def add_to(self, total: Tensor, x: Tensor, chosen: Tensor, shares: Tensor) -> None:
        """Add what `forward` would give to `total`, which must be contiguous."""
        mix(*self._multiply(x, chosen), shares, total)

    def _multiply(self, x: Tensor, chosen: Tensor) -> tuple[Tensor, Routing]:
        """Return the experts' output for each choice, and the order that those are in."""
        experts = self.opening.count
        tile = self._choice.at(-(-chosen.numel() // experts), Work.EXPERTS)
        if tile == LIBRARY:
            routing = route(chosen, experts, WIDE_TILE.rows)
            units = _call_library(x.index_select(0, routing.sources), self.opening, routing)
            return _call_library((self.activation or gate)(units), self.closing, routing), routing
        routing = route(chosen, experts, tile.rows)
        units = self.opening.multiply(x, tile, routing=routing, gathers=True, gated=not self.activation)
        units = self.activation(units) if self.activation else units
        return self.closing.multiply(units, tile, routing=routing), routing


def _call_library(rows: Tensor, matrices: TiledMatrices, routing: Routing) -> Tensor:
    weights = matrices.numbers.view(matrices.count, matrices.outputs, matrices.inputs)
    return torch.nn.functional.grouped_mm(rows.contiguous(), weights.mT, offs=routing.starts[1:])
