"""Make one stage's kernels on a GPU. Nothing in a step waits for the device, and nothing here imports Triton."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from ...cache_sizes import CacheSizes
from ...hardware.arena import arena
from ...hardware.transfers import upload
from ...operations import ExpertsShape, MatrixShape, Operation
from ...quantised import Matrix
from ...step import Step
from ..blocks import Selection
from ..plain.low_rank import LowRank
from ..stage_kernels import Forward, Kernels
from .graphs import Graphs
from .step import DeviceStep, Fields, fill_in, flatten, lay_out, unflatten
from .weights import Weights, spill_if_short


class CudaKernels(Kernels):
    """Keep a stage's weights on the host. From `allocate` to `vacate`, the arena holds a copy and the KV cache."""

    logit_bytes = 512 << 20
    weights: Weights
    graphs: Graphs | None = None
    _head_address = 0  # in the checkpoint, to tell whether the head is the embedding table
    _limit = 0  # of the arena, when `room` last looked
    _on_device = False

    @cached_property
    def _low_ranks(self) -> list[Any]:
        return []

    def make(self, operation: Operation, shape: Any, *arguments: Any) -> Any:
        kernel = super().make(operation, shape, *arguments)
        if isinstance(shape, MatrixShape | ExpertsShape):
            spill_if_short(kernel)
        if isinstance(kernel, LowRank):
            self._low_ranks.append(kernel)
        return kernel

    def head(self, weight: Matrix, bias: Tensor | None) -> nn.Module:
        if isinstance(weight, Tensor):
            self._head_address = weight.data_ptr()
        return super().head(weight, bias)

    def adopt(self, model: Any, layers: nn.ModuleList) -> None:
        table = getattr(model.get_input_embeddings(), "weight", None)
        tied = table is not None and table.data_ptr() == self._head_address and self.numbers != "int8"
        self.weights = Weights(model, layers, self.device.place, self.dtype, tied)

    def rehearse(self, largest_step: Callable[[], None]) -> None:
        if not self.device.is_interpreter:
            largest_step()
            torch.cuda.synchronize()

    def room(self) -> int:
        self._limit = arena.limit(self.device.place, self.device.sharers)
        return max(self._limit - self.weights.size, 0)

    @torch.inference_mode()
    def allocate(self, sizes: CacheSizes) -> None:
        self.vacate()
        parts = [self.weights.size, *(one.state_bytes * sizes.states for one in self.recurrences)]
        parts += [one.page_bytes * sizes.pages_of_layer(one.heads.window) for one in self.attentions]
        weights, *caches = arena.take(self.device.place, sum(parts), self._limit).split(parts)
        self.weights.enter(weights)
        for user, cache in zip([*self.recurrences, *self.attentions], caches, strict=True):
            user.use(cache if sizes.pages else None)
        in_every_step = [one for use, one in self.made.items() if use.operation is not Operation.LOW_RANK]
        if self._wants_graphs and sizes.pages and all(one.kernel.fits_graphs for one in in_every_step):
            self.graphs = Graphs(self.device.place)
        self._on_device = True

    def vacate(self) -> None:
        self.weights.leave()
        self.graphs = None
        self._on_device = False
        for user in (*self.recurrences, *self.attentions):
            user.use(None)

    def upload(self, step: Step, tiles: Fields | None = None) -> DeviceStep:
        fields = (tiles or {}) | lay_out(step)
        return unflatten(upload(flatten(fields), self.device.place), fields, step)

    def run(self, forward: Forward, step: Step, hidden: Tensor | None, drawn: Tensor | None) -> Tensor:
        if not self._on_device:
            self.allocate(CacheSizes(pages=0))
        if step.token_ids.min() >= 0:  # every token is known already
            drawn = None
        self.weights.await_copies(self.weights.before_layers)
        graphs = self.graphs if step.image_tokens is None else None  # a graph would keep its first images
        tiles, ranks = {}, []
        if step.adapters is not None and self.choose(Operation.LOW_RANK, None).kernel.fits_graphs:
            selection = self.shared[Selection]
            tiles = {"tiles": selection.tiles, "wanted_tiles": selection.wanted_tiles}
            ranks = [one.padded_rank for one in self._low_ranks]
            forward = partial(_with_tiles_on_device, forward, selection)
        elif step.adapters is not None:
            graphs = None
        output = graphs.run(forward, step, hidden, drawn, tiles, ranks) if graphs else None
        if output is not None:
            output = output[: len(step.token_ids)].clone()
        else:
            uploaded = self.upload(step, tiles)
            if drawn is not None:
                fill_in(uploaded.token_ids, drawn)
            output = forward(uploaded, hidden)
        self.weights.await_copies(self.weights.size)
        return output


def _with_tiles_on_device(
    forward: Forward, selection: Selection, step: DeviceStep, hidden: Tensor | None
) -> Tensor:
    """Run a step's layers, with its adapters' tiles read from the step's own buffer."""
    selection.tiles, selection.wanted_tiles = step.tiles, step.wanted_tiles
    return forward(step, hidden)
