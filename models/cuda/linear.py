"""Linear layers: cuBLAS for floats, and a kernel that widens int8 weights as it reads them."""

# Triton's language and launches do not follow Python's types.
# pyright: reportArgumentType=false, reportAttributeAccessIssue=false, reportCallIssue=false

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from ..loading.quantise import to_int8

STREAMED_ROWS = 64  # beyond this a matmul is bound by arithmetic, and widening the weights first costs little
COLUMNS = 32


@triton.jit(do_not_specialize=["rows"])
def _multiply_int8(
    x: tl.tensor, weight: tl.tensor, scales: tl.tensor, out: tl.tensor, rows: tl.tensor,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.arange(0, ROWS)
    column = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, INPUTS, DEPTH):
        k = start + tl.arange(0, DEPTH)[None, :]
        left = tl.load(x + row[:, None] * INPUTS + k, (row < rows)[:, None] & (k < INPUTS), 0.0)
        right = tl.load(weight + column[:, None] * INPUTS + k, (column < OUTPUTS)[:, None] & (k < INPUTS), 0)
        sums = tl.dot(left, tl.trans(right.to(left.dtype)), sums, input_precision="ieee")
    sums *= tl.load(scales + column, column < OUTPUTS, 0.0)[None, :]
    real = (row < rows)[:, None] & (column < OUTPUTS)[None, :]
    tl.store(out + row[:, None] * OUTPUTS + column[None, :], sums.to(out.dtype.element_ty), real)


class Linear(nn.Module):
    """`nn.Linear`, with its weight in the activations' type or, if quantised, in int8."""

    weight: Tensor  # [outputs, inputs]
    scales: Tensor | None  # [outputs], for int8
    bias: Tensor | None

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, quantize: bool) -> None:
        super().__init__()
        scales = None
        if quantize:
            weight, scales = to_int8(weight)
        else:
            weight = weight.to(dtype)
        self.register_buffer("weight", weight.contiguous())
        self.register_buffer("scales", scales)
        self.register_buffer("bias", None if bias is None else bias.to(dtype))

    def forward(self, x: Tensor) -> Tensor:
        if self.scales is None:
            return nn.functional.linear(x, self.weight, self.bias)
        outputs, inputs = self.weight.shape
        rows = x.numel() // inputs
        if rows > STREAMED_ROWS:
            wide = torch.mul(self.weight, self.scales[:, None], out=x.new_empty(outputs, inputs))
            return nn.functional.linear(x, wide, self.bias)
        out = x.new_empty(*x.shape[:-1], outputs)
        _multiply_int8[(triton.cdiv(outputs, COLUMNS),)](
            x.contiguous(), self.weight, self.scales, out, rows,
            inputs, outputs, 16 if rows <= 16 else STREAMED_ROWS, COLUMNS, 256 // x.itemsize,
        )  # fmt: skip
        return out if self.bias is None else out.add_(self.bias)

    def add_to(self, total: Tensor, x: Tensor) -> None:
        """total += self(x), in one call where cuBLAS can."""
        if self.scales is None and self.bias is None:
            total.addmm_(x, self.weight.T)
        else:
            total.add_(self(x))
