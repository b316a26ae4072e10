"""List each operation's back ends, in the order in which they are preferred."""

from importlib import import_module
from typing import Any

from ..errors import summary_of
from ..hardware.devices import Device
from ..operations import Operation
from ..precision import Precision
from .cpu.kernels import CpuKernels
from .cuda.kernels import CudaKernels
from .stage_kernels import Backends, Kernel, KernelBackend, Kernels

# A line is a back end's name in messages, and its subclass of `Kernel`. The folder says which kind of device it is
# for. Classes are named and not imported, since a GPU may have no Numba and a CPU no Triton.
_LINEAR = {
    "oneDNN linear": "cpu.matmul.onednn.OneDnnLinear",
    "Numba linear": "cpu.matmul.linear.PackedLinear",
    "FP8 linear": "cuda.matmul.fp8.Fp8Linear",
    "Triton quantised linear": "cuda.matmul.quantised.QuantisedLinear",
    "plain linear": "plain.linear.Linear",
}
BACKENDS = {
    Operation.ATTENTION: {
        "Numba attention": "cpu.attention.PagedAttention",
        "Triton attention": "cuda.attention.paged.PagedAttention",
        "plain attention": "plain.attention.PagedAttention",
    },
    Operation.LINEAR: _LINEAR,
    Operation.HEAD: {"Numba head": "cpu.matmul.head.PackedHead", **_LINEAR},
    Operation.EXPERTS: {
        "Numba experts": "cpu.matmul.experts.PackedExperts",
        "Triton experts": "cuda.matmul.experts.GroupedExperts",
        "plain experts": "plain.experts.Experts",
    },
    Operation.RECURRENCE: {
        "Numba recurrence": "cpu.recurrence.Recurrence",
        "Triton recurrence": "cuda.recurrence.Recurrence",
        "plain recurrence": "plain.recurrence.Recurrence",
    },
    Operation.LOW_RANK: {
        "Numba low rank": "cpu.low_rank.LowRank",
        "Triton low rank": "cuda.low_rank.LowRank",
        "plain low rank": "plain.low_rank.LowRank",
    },
    Operation.NORM: {"Triton norm": "cuda.pointwise.RmsNorm", "plain norm": "plain.blocks.Norm"},
    Operation.ATTENTION_BLOCK: {
        "Numba attention block": "cpu.blocks.AttentionBlock",
        "Triton attention block": "cuda.blocks.AttentionBlock",
        "plain attention block": "plain.blocks.AttentionBlock",
    },
    Operation.MLP_BLOCK: {
        "Numba MLP block": "cpu.blocks.MlpBlock",
        "Triton MLP block": "cuda.blocks.MlpBlock",
        "plain MLP block": "plain.blocks.MlpBlock",
    },
    Operation.MIXTURE_BLOCK: {"plain mixture block": "plain.blocks.MixtureBlock"},
    Operation.SAMPLING: {
        "Numba sampling": "cpu.sampling.Sampling",
        "Triton sampling": "cuda.sampling.Sampling",
        "plain sampling": "plain.sampling.Sampling",
    },
}
_KERNELS_BY_DEVICE = {"cpu": CpuKernels, "cuda": CudaKernels, "mps": Kernels}


def open_kernels(device: Device, precision: Precision, graphs: bool = True) -> Kernels:
    """Make the `Kernels` of one stage on a device."""
    backends, _ = load_backends(device)
    return _KERNELS_BY_DEVICE[device.kind](device, backends, precision, graphs)


def open_sampling(device: Device, vocabulary: int) -> Any:
    """Make the kernel that masks a device's logits and draws tokens from them."""
    return open_kernels(device, Precision()).make(Operation.SAMPLING, vocabulary)


def load_backends(device: Device) -> tuple[Backends, dict[str, str]]:
    """Import the back ends that are for a device and not ruled out. Also say why any could not be, by its name."""
    assert device.ruled_out <= set(BACKENDS).union(*BACKENDS.values()), device.ruled_out
    backends: Backends = {operation: [] for operation in BACKENDS}
    faults = {}
    for operation, paths in BACKENDS.items():
        for name, path in paths.items():
            if path.startswith("plain."):
                backends[operation].append(KernelBackend(name, _import(path), is_plain=True))
            elif path.startswith(f"{device.kind}.") and device.ruled_out.isdisjoint([operation, name]):
                try:
                    backends[operation].append(KernelBackend(name, _import(path), is_plain=False))
                except Exception as error:  # a compiler's modules can raise anything
                    faults[name] = f"it failed with {summary_of(error, 200)}"
    return backends, faults


def _import(path: str) -> type[Kernel]:
    module, _, name = path.rpartition(".")
    return getattr(import_module(f".{module}", __package__), name)
