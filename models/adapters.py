"""Hold the LoRA adapters that one stage holds, and which of them each token of a step takes.

An update is added beside its linear layer, by a forward hook or by a fused block. So the base's weights are never
touched, and may be of any format.
"""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .errors import ModelError, WorkerLacks
from .kernels.blocks import FusedBlock, Selection
from .kernels.checking import try_backends
from .kernels.plain.low_rank import LowRank
from .kernels.stage_kernels import Kernels
from .loading.adapter import Target, Update
from .operations import Operation, Use
from .precision import Precision
from .splitting.tensor import Share, own_features, own_size
from .step import Step

MAX_ADAPTERS = 64  # that a stage holds at once
_USE = Use(Operation.LOW_RANK, None)

log = logging.getLogger(__name__)


class Adapters:
    """Own this rank's share of each adapter's updates of the stage's layers. Rank 0 gives adapters their numbers.

    A model that never gets an adapter runs no hook, and no step without one computes anything more.
    """

    def __init__(self, layers: nn.ModuleList, config: Any, kernels: Kernels, share: Share) -> None:
        self._layers = layers
        self._config = config
        self._kernels = kernels
        self._share = share
        self._selection = kernels.shared[Selection] = Selection()  # a GPU sends its tiles with the step
        self._tokens = 0  # in the running step
        self._steps = 0
        self._hookable: set[nn.Module] = set()
        self._low_ranks: dict[tuple[int, str], LowRank] = {}  # by layer, and its first linear layer
        self._slots: dict[int, int] = {}  # by adapter's number

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Run some steps in here, to learn which modules are called once in each, with all of its tokens.

        A hook on any other would be skipped, or give a token another's adapter.
        """
        calls = Counter[nn.Module]()

        def count(module: nn.Module, given: tuple[Any, ...]) -> None:
            if given and isinstance(given[0], Tensor) and given[0].shape[:-1].numel() == self._tokens:
                calls[module] += 1

        self._steps = 0
        with ExitStack() as hooks:
            for module in self._layers.modules():
                hooks.enter_context(module.register_forward_pre_hook(count))
            yield
        self._hookable = {module for module, times in calls.items() if times == self._steps}

    def select(self, step: Step) -> None:
        """Work out which adapter each token of a step takes. Call it before each step."""
        self._tokens = len(step.token_ids)
        self._steps += 1
        self._selection.tiles = None
        if step.adapters is not None:
            numbers, places = np.unique(step.adapters, return_inverse=True)
            slots = np.array([number and self._slots[number] for number in numbers.tolist()])[places]
            make_tiles = self._kernels.choose(*_USE).kernel.make_tiles
            self._selection.tiles = make_tiles(slots)
            self._selection.wanted_tiles = make_tiles(slots[step.wanted])

    def add(self, number: int, updates: list[Update], targets: Iterable[Target]) -> int:
        """Hold an adapter, and return the bytes that it takes. The first has its kernel compiled and checked."""
        if not self._low_ranks:
            self._check_kernel()
        slot = self._slots[number] = min(set(range(1, MAX_ADAPTERS + 1)) - set(self._slots.values()))
        by_place = {(target.layer, target.name): target for target in targets}
        return sum(self._hold(slot, update, by_place) for update in updates)

    def _check_kernel(self) -> None:
        """Rule out the back ends for adapters that are wrong here, unless a fused block is already built on one."""
        kernels = self._kernels
        dtype = str(kernels.dtype).removeprefix("torch.")
        faults = try_backends(kernels.device, Precision(dtype), frozenset([_USE]))
        for backend in [one for one in kernels.backends[Operation.LOW_RANK] if faults.get(one.name)]:
            log.warning("the %s kernel is replaced, since %s", backend.name, faults[backend.name])
            kernels.backends[Operation.LOW_RANK].remove(backend)
        if not all(one.kernel.supports(use.shape, kernels) for use, one in kernels.made.items()):
            raise WorkerLacks("the kernel for adapters gives wrong results here. Use --kernels plain")

    def drop(self, numbers: Iterable[int]) -> None:
        """Free some adapters' slots. An adapter may have been added only in part, or not at all."""
        for slot in [self._slots.pop(number) for number in numbers if number in self._slots]:
            for low_rank in self._low_ranks.values():
                low_rank.drop(slot)

    def _hold(self, slot: int, update: Update, targets: dict[tuple[int, str], Target]) -> int:
        target = update.target
        rows, columns = own_features(target.name, target.outputs, target.inputs, self._config, self._share)
        a = update.a[:, columns]
        b = torch.cat([update.b[span] for span in rows])
        if not all(factor.to(self._kernels.dtype).isfinite().all() for factor in (a, b)):
            kind = WorkerLacks if self._kernels.dtype == torch.float16 else ModelError
            raise kind(f"its numbers overflow in {str(self._kernels.dtype).removeprefix('torch.')}")
        for block in self._layers[target.layer].children():
            if isinstance(block, FusedBlock):
                for matmul, names in (("opening", block.names.opening), ("closing", (block.names.closing,))):
                    if target.name in names:
                        part = names.index(target.name)
                        column = sum(self._own_outputs(targets[target.layer, name]) for name in names[:part])
                        block.selection = self._selection
                        block.low_ranks[matmul] = self._low_rank(target.layer, names)
                        return block.low_ranks[matmul].hold(slot, part, a, b, column)
        if (target.layer, target.name) not in self._low_ranks:
            module = self._module_of(target)
            low_rank = self._low_rank(target.layer, (target.name,))
            module.register_forward_hook(partial(_add_update, low_rank, self._selection))
        return self._low_ranks[target.layer, target.name].hold(slot, 0, a, b, 0)

    def _low_rank(self, layer: int, stacked: tuple[str, ...]) -> LowRank:
        if (layer, stacked[0]) not in self._low_ranks:
            self._low_ranks[layer, stacked[0]] = self._kernels.make(*_USE, len(stacked), MAX_ADAPTERS + 1)
        return self._low_ranks[layer, stacked[0]]

    def _own_outputs(self, target: Target) -> int:
        return own_size(target.name, target.outputs, target.inputs, self._config, self._share)[0]

    def _module_of(self, target: Target) -> nn.Module:
        """Find the kernel in a linear layer's place. Its decoder layer may be wrapped, and so may its share."""
        ending = f".{target.name}.inner" if self._share.count > 1 else f".{target.name}"
        for name, module in self._layers[target.layer].named_modules():
            if f".{name}".endswith(ending) and module in self._hookable:
                return module
        raise ModelError(f"it adapts {target.name}, which its base does not run as a linear layer of its own")


def _add_update(
    low_rank: LowRank, selection: Selection, _module: nn.Module, given: tuple[Tensor, ...], out: Tensor
) -> None:
    if selection.tiles is not None and low_rank.held:
        x = given[0].reshape(-1, given[0].shape[-1]).contiguous()
        low_rank.add_to(out.view(len(x), -1), x, selection.tiles)
