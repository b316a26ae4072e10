"""Hold matrices of one shape as a module's buffers, so that they move to a device with it."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from ...errors import ModelError
from ...precision import Precision
from ...quantised import Code, Matrix, QuantisedWeight, as_int8, through_fp8

WIDENED_NUMBERS = 1 << 22  # of a quantised matrix at a time, so that a step takes little memory


def alike(matrices: Sequence[Matrix]) -> Iterator[Matrix]:
    """Yield each expert's matrix, and refuse any that one kernel could not multiply. Only their order may differ."""
    forms = set()
    for matrix in matrices:
        is_quantised = isinstance(matrix, QuantisedWeight)
        forms.add((matrix.code, matrix.group, matrix.scales.dtype) if is_quantised else None)
        if len(forms) > 1:
            raise ModelError("the experts of one of its layers are not all quantised in the same way")
        yield matrix


class Matrices(nn.Module):
    """Own a copy of each matrix, one below the other. Quantised ones stay packed.

    The others are kept in the precision's `numbers`.
    """

    numbers: Tensor  # [matrices * outputs, ...]: floats, or a QuantisedWeight's codes
    scales: Tensor | None  # and its other parts
    zeros: Tensor | None
    orders: Tensor | None  # [matrices, inputs]
    bias: Tensor | None  # [matrices, outputs]

    def __init__(self, matrices: Sequence[Matrix], bias: Tensor | None, precision: Precision) -> None:
        super().__init__()
        self.count = len(matrices)
        self.multiplies_fp8 = False  # inputs are rounded to FP8 first, in the weights' groups
        self._dtype = dtype = getattr(torch, precision.dtype)
        for name in ("numbers", "scales", "zeros", "orders"):
            self.register_buffer(name, None)
        self.register_buffer("bias", None if bias is None else bias.to(dtype, copy=True).view(self.count, -1))
        for index, matrix in enumerate(alike(matrices)):
            self.outputs, self.inputs = matrix.shape
            if isinstance(matrix, QuantisedWeight):
                self._put_quantised(index, matrix)
                self.multiplies_fp8 = precision.multiplies_fp8 and matrix.code is Code.FP8
            elif precision.numbers == "int8":
                self._put_quantised(index, as_int8(matrix))
            else:
                self._put("numbers", index, matrix.to(dtype))

    def _put_quantised(self, index: int, matrix: QuantisedWeight) -> None:
        self.code = matrix.code
        self.group = matrix.group
        self._put("numbers", index, matrix.codes)
        self._put("scales", index, matrix.scales)
        if matrix.zeros is not None:
            self._put("zeros", index, matrix.zeros)
        if matrix.order is not None:
            if self.orders is None:
                self.orders = torch.arange(self.inputs, dtype=torch.int32).repeat(self.count, 1)
            self.orders[index] = matrix.order

    def _put(self, name: str, index: int, part: Tensor) -> None:
        if getattr(self, name) is None:
            setattr(self, name, part.new_empty(self.count * len(part), part.shape[1]))
        getattr(self, name)[index * len(part) : (index + 1) * len(part)] = part

    def multiply(self, x: Tensor, index: int = 0) -> Tensor:
        """Multiply x [..., inputs] by one of the matrices, and add its bias."""
        own = slice(index * self.outputs, (index + 1) * self.outputs)
        rows = x.to(self._dtype)
        if self.scales is None:
            out = rows @ self.numbers[own].T
        else:
            order = None if self.orders is None else self.orders[index]
            every = QuantisedWeight(self.code, self.inputs, self.group, self.numbers, self.scales, self.zeros)
            rows = rows if order is None else rows[..., order]
            if self.multiplies_fp8:
                rows = through_fp8(rows, self.group).to(self._dtype)
            size = max(WIDENED_NUMBERS // self.inputs, 1)
            blocks = (every[own][start : start + size] for start in range(0, self.outputs, size))
            out = torch.cat([rows @ block.widened(self._dtype).T for block in blocks], dim=-1)
        return (out if self.bias is None else out + self.bias[index]).to(x.dtype)
