"""Run a linear layer."""

from torch import Tensor, nn

from ...quantised import Matrix, QuantisedWeight
from ..stage_kernels import Kernel, Kernels
from .matrices import Matrices


class Linear(nn.Module, Kernel):
    """Compute `nn.Linear` with its weight in the stage's format, unless the checkpoint has quantised it already."""

    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None
    quantised: Matrices | None  # in the place of those two

    def __init__(self, kernels: Kernels, weight: Matrix, bias: Tensor | None) -> None:
        super().__init__()
        self._dtype = dtype = kernels.stored_dtype
        if isinstance(weight, QuantisedWeight) or kernels.numbers == "int8":
            self.quantised = Matrices([weight], bias, kernels.precision)
            return
        self.quantised = None
        self.register_buffer("weight", weight.to(dtype).contiguous())
        self.register_buffer("bias", None if bias is None else bias.to(dtype))

    def forward(self, x: Tensor) -> Tensor:
        if self.quantised:
            return self.quantised.multiply(x)
        return nn.functional.linear(x.to(self._dtype), self.weight, self.bias).to(x.dtype)

    def add_to(self, total: Tensor, x: Tensor) -> None:
        """Add this layer's output for x to `total`, in one call where torch can."""
        if not self.quantised and self.bias is None:
            total.addmm_(x, self.weight.T)
        else:
            total.add_(self(x))
