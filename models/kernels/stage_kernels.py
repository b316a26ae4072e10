"""Say what a back end is, and how one stage chooses among them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..cache_sizes import CacheSizes
from ..errors import WorkerLacks
from ..experts import ExpertWeights
from ..hardware.devices import Device
from ..hardware.host_memory import free_memory, keep_freed_memory
from ..hardware.mapping import copied
from ..operations import BLOCKS, Heads, MatrixShape, Operation, StateShape, Use
from ..precision import Precision
from ..quantised import Code, Matrix
from ..step import Step
from .choosing.candidates import Candidate, Choice, Contest
from .choosing.timings import key_of, timings_of

KV_MEMORY_SHARE = 0.3  # of the free memory, for all of a machine's ranks together

# A stage's layers, from a step in the kernels' own form and the activations that came with it.
Forward = Callable[[Any, Tensor | None], Tensor]


class Kernel:
    """Compute an operation in one back end's way. It is made and called as the operation's plain back end is."""

    fits_graphs = True  # it reads no value on the host, and its shapes follow only the step's bucket

    @classmethod
    def supports(cls, shape: Any, kernels: "Kernels") -> bool:
        """Say whether this back end takes a shape, at the stage's precision and on its device."""
        return True

    @classmethod
    def contests(cls, shape: Any, kernels: "Kernels") -> list[Contest]:
        """List what the device should choose between at a shape. Most back ends have only one way."""
        return []


class KernelBackend(NamedTuple):
    """Hold one entry in an operation's list."""

    name: str
    kernel: Any  # a subclass of Kernel
    is_plain: bool


Backends = dict[Operation, list[KernelBackend]]  # each list ends with the plain one


class Kernels:
    """Choose and make one stage's kernels, own their caches, and run its steps.

    Loading makes the kernels, and then calls `adopt` once. This class is for a device that shares the host's memory.
    """

    logit_bytes = 32 << 20  # to compute at a time, so that scoring a long prompt takes bounded memory

    def __init__(self, device: Device, backends: Backends, precision: Precision, graphs: bool) -> None:
        if precision.dtype == "float16" and device.kind == "cpu":
            raise WorkerLacks("--dtype float16 needs a GPU. On a CPU, use bfloat16")
        if (
            (precision.quantize == "fp8" or precision.fp8_kv_cache)
            and device.kind != "cpu"
            and not device.fp8
        ):
            raise WorkerLacks("FP8 needs an NVIDIA card from the L4, the RTX 40 series or the H100 on")
        self.device = device
        self.precision = precision
        self.numbers = precision.numbers
        self.stored_dtype: torch.dtype = getattr(torch, precision.dtype)
        self.dtype = torch.float32 if device.kind == "cpu" else self.stored_dtype  # of activations
        self.backends = backends
        self.made: dict[Use, KernelBackend] = {}
        self.choices: dict[tuple[type, Any], Choice] = {}  # by kernel and shape
        self.shared: dict[Any, Any] = {}  # what the kernels of several layers work out only once
        self._wants_graphs = graphs
        self.attentions: list[Any] = []
        self.recurrences: list[Any] = []

    @property
    def fuses(self) -> bool:
        """Say whether it may fuse a block, which changes what the ranks of a stage send each other to sum."""
        return any(not backend.is_plain for operation in BLOCKS for backend in self.backends[operation])

    def choose(self, operation: Operation, shape: Any) -> KernelBackend:
        """Return the first of an operation's back ends that supports a shape. The plain one supports all."""
        return next(backend for backend in self.backends[operation] if backend.kernel.supports(shape, self))

    def make(self, operation: Operation, shape: Any, *arguments: Any) -> Any:
        """Make a kernel with the back end that is chosen for a shape, and note the use so that it is checked."""
        backend = self.made[Use(operation, shape)] = self.choose(operation, shape)
        return backend.kernel(self, *arguments)

    def attention(self, heads: Heads) -> Any:
        self.attentions.append(self.make(Operation.ATTENTION, heads, heads))
        return self.attentions[-1]

    def recurrence(self, shape: StateShape) -> Any:
        self.recurrences.append(self.make(Operation.RECURRENCE, shape, shape))
        return self.recurrences[-1]

    def choice(self, kernel: Kernel, shape: Any) -> Choice:
        """Return what tells a kernel which of its candidates to run in each step."""
        kind, device, precision = type(kernel), self.device, self.precision

        def find_winner(contest: Contest) -> Candidate:
            return timings_of(device).choose(key_of(kind, shape, precision, contest), contest)

        if (kind, shape) not in self.choices:
            self.choices[kind, shape] = Choice(kind.contests(shape, self), find_winner)
        return self.choices[kind, shape]

    def multiplies_fp8(self, shape: MatrixShape) -> bool:
        """Say whether a matrix's inputs are rounded to FP8, in the same groups as its weights are."""
        return self.precision.multiplies_fp8 and bool(shape.encoding and shape.encoding.code is Code.FP8)

    def linear(self, weight: Matrix, bias: Tensor | None) -> Any:
        return self.make(Operation.LINEAR, MatrixShape.of(weight, bias), weight, bias)

    def head(self, weight: Matrix, bias: Tensor | None) -> nn.Module:
        return self.make(Operation.HEAD, MatrixShape.of(weight, bias), weight, bias)

    def experts(self, weights: ExpertWeights) -> nn.Module:
        return self.make(Operation.EXPERTS, weights.shape, weights)

    def adopt(self, model: Any, layers: nn.ModuleList) -> None:
        """Take what is left of the model off its file, and make it ready to run."""
        dtype = self.dtype
        for module in model.modules():
            if type(module) is nn.Embedding:
                # A plain table is as exact in its stored type, which may be half the size.
                module.weight.data = copied(module.weight.data)
                module.register_forward_hook(lambda _module, _ids, rows: rows.to(dtype))
            else:
                for parameter in module.parameters(recurse=False):
                    parameter.data = parameter.data.to(dtype, copy=True)
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, copied(buffer) if buffer.ndim == 2 else buffer.clone())
        model.to(self.device.place)
        keep_freed_memory()

    def rehearse(self, largest_step: Callable[[], None]) -> None:
        """Run the largest step where memory is scarce, to learn how much it takes. The host's leaves plenty."""
        keep_freed_memory()  # checking the kernels has freed some

    def room(self) -> int:
        """Return the bytes that the KV cache should take."""
        return int(free_memory() * KV_MEMORY_SHARE / self.device.sharers)

    def allocate(self, sizes: CacheSizes) -> None:
        """Give every layer an empty cache."""
        for attention in self.attentions:
            attention.allocate(sizes.pages_of_layer(attention.heads.window))
        for recurrence in self.recurrences:
            recurrence.allocate(sizes.states)

    def vacate(self) -> None:
        """Make way for another model, until the next `allocate`."""
        self.allocate(CacheSizes(pages=1, states=1))

    def upload(self, step: Step) -> Any:
        """Put a step into the form that this device's kernels take."""
        return step

    def run(self, forward: Forward, step: Step, hidden: Tensor | None, drawn: Tensor | None) -> Tensor:
        """Upload a step and call `forward` on it, or replay what that did."""
        return forward(step, hidden)
