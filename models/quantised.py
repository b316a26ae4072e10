"""Hold a quantised matrix in the one form that every checkpoint format is read into and every kernel takes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

import torch
from torch import Tensor, nn

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
LEAST_PEAK = 1e-20  # that a scale is made for, so that a row of zeros is not divided by zero


class Code(IntEnum):
    """Say what the bits of one weight mean. Integers are unsigned, and count from their group's zero."""

    INT4 = 0
    INT8 = 1
    FP4 = 2  # E2M1
    FP8 = 3  # E4M3

    @property
    def bits(self) -> int:
        return 4 if self in (Code.INT4, Code.FP4) else 8

    @property
    def is_integer(self) -> bool:
        return self in (Code.INT4, Code.INT8)


@dataclass(frozen=True)
class Encoding:
    """Hold all that a kernel must know of a quantised matrix, apart from its shape and its numbers."""

    code: Code
    group: int  # adjacent inputs that share a scale: a multiple of 8, or all of them
    scale_dtype: torch.dtype
    reordered: bool


@dataclass(frozen=True, eq=False)
class QuantisedWeight:
    """Hold a matrix [outputs, inputs], each of whose numbers is (code - zero) * scale.

    It stands where a linear layer's weight would, and like a tensor it has a shape and gives slices of its rows.
    """

    code: Code
    inputs: int
    group: int
    codes: Tensor  # uint8 [outputs, bytes]; of two 4-bit codes, the first is in the low half of the byte
    scales: Tensor  # [outputs, groups], in the checkpoint's type
    zeros: Tensor | None = None  # for integers: one for each group, packed as the codes are
    order: Tensor | None = None  # int32 [inputs], the input that each column takes, after GPTQ's act-order

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.inputs

    @property
    def encoding(self) -> Encoding:
        return Encoding(self.code, self.group, self.scales.dtype, self.order is not None)

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice) -> "QuantisedWeight":
        zeros = None if self.zeros is None else self.zeros[rows]
        return replace(self, codes=self.codes[rows], scales=self.scales[rows], zeros=zeros)

    def can_cut(self, columns: slice) -> bool:
        """Say whether these inputs are whole groups, or a part of the only one."""
        unit = 8 if self.group == self.inputs else self.group
        ends_well = columns.stop == self.inputs or columns.stop % unit == 0
        return self.order is None and columns.start % unit == 0 and ends_well

    def cut(self, columns: slice) -> "QuantisedWeight":
        """Copy the matrix with only these inputs, for which `can_cut` must hold."""
        bits = self.code.bits
        inputs = columns.stop - columns.start
        groups = slice(columns.start // self.group, -(-columns.stop // self.group))
        return replace(
            self,
            inputs=inputs,
            group=min(self.group, inputs),
            codes=self.codes[:, columns.start * bits // 8 : -(-columns.stop * bits // 8)].clone(),
            scales=self.scales[:, groups].clone(),
            zeros=None if self.zeros is None else pack(unpack(self.zeros, bits)[:, groups], bits),
        )

    def widened(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Decode the matrix into floats. This is what the tuned kernels are held against."""
        outputs, groups = self.scales.shape
        codes = unpack(self.codes, self.code.bits)[:, : self.inputs]
        if self.code is Code.FP8:
            # By way of float16, since not every device has float8. The sign is extended, and so comes twice.
            values = (codes.view(torch.int8).to(torch.int16) << 7 & ~0x4000).view(torch.float16).float() * 256
        elif self.code is Code.FP4:
            # Steps of a half up to 2, of one up to 4, and then of two.
            steps = (codes & 7).float()
            magnitudes = torch.maximum(torch.maximum(steps / 2, steps - 2), 2 * steps - 8)
            values = torch.where(codes >= 8, -magnitudes, magnitudes)
        else:
            values = codes.float()
        if missing := groups * self.group - self.inputs:
            values = nn.functional.pad(values, (0, missing))
        values = values.reshape(outputs, groups, self.group)
        if self.zeros is not None:
            values -= unpack(self.zeros, self.code.bits)[:, :groups, None]
        matrix = values.mul_(self.scales[:, :, None]).flatten(1)[:, : self.inputs].to(dtype)
        return matrix if self.order is None else matrix[:, self.order.argsort()]


Matrix = Tensor | QuantisedWeight  # [outputs, inputs]


def unpack(packed: Tensor, bits: int) -> Tensor:
    """Spread uint8 [rows, bytes] to one code in each byte."""
    return packed if bits == 8 else torch.stack([packed & 15, packed >> 4], dim=2).flatten(1)


def pack(codes: Tensor, bits: int) -> Tensor:
    """Pack codes, given one in each byte, into uint8 [rows, bytes]."""
    if bits == 8:
        return codes.contiguous()
    codes = nn.functional.pad(codes, (0, codes.shape[1] % 2))
    return (codes[:, ::2] | codes[:, 1::2] << 4).contiguous()


def to_int8(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Round a weight [outputs, inputs] to whole numbers, with a scale for each output."""
    weight = weight.float()
    scales = weight.abs().amax(1).clamp(min=1e-30) / 127
    return (weight / scales[:, None]).round_().to(torch.int8), scales


def as_int8(weight: Tensor) -> QuantisedWeight:
    """Round a weight to int8, in the form that a checkpoint's int8 matrix would have."""
    numbers, scales = to_int8(weight)
    inputs = weight.shape[1]
    zeros = torch.full((len(weight), 1), 128, dtype=torch.uint8, device=weight.device)
    return QuantisedWeight(Code.INT8, inputs, inputs, numbers.view(torch.uint8) ^ 128, scales[:, None], zeros)


def to_fp8(values: Tensor, group: int) -> tuple[Tensor, Tensor]:
    """Round [rows, inputs] to FP8 [rows, groups, group], with a scale for each group. The last is filled with zeros."""
    groups = nn.functional.pad(values.float(), (0, -values.shape[1] % group)).unflatten(1, (-1, group))
    scales = groups.abs().amax(2, keepdim=True).clamp(min=LEAST_PEAK) / FP8_MAX
    return (groups / scales).to(FP8), scales


def as_fp8(weight: Tensor) -> QuantisedWeight:
    """Round a weight to FP8, with a scale for each output."""
    inputs = weight.shape[1]
    codes, scales = to_fp8(weight, inputs)
    return QuantisedWeight(Code.FP8, inputs, inputs, codes[:, 0].view(torch.uint8).contiguous(), scales[:, 0])


def through_fp8(x: Tensor, group: int) -> Tensor:
    """Return activations [..., inputs] in float32, as they are once they have been rounded to FP8."""
    codes, scales = to_fp8(x.reshape(-1, x.shape[-1]), group)
    return (codes.float() * scales).flatten(1)[:, : x.shape[-1]].reshape(x.shape)


def widened(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    return matrix.widened(dtype) if isinstance(matrix, QuantisedWeight) else matrix.to(dtype)


def stored_in(matrix: Matrix) -> Tensor:
    """Return the tensor that holds nearly all of a matrix's bytes."""
    return matrix.codes if isinstance(matrix, QuantisedWeight) else matrix


def encoding_of(matrix: Matrix) -> Encoding | None:
    return matrix.encoding if isinstance(matrix, QuantisedWeight) else None


def can_join(matrices: Sequence[Matrix]) -> bool:
    """Say whether some matrices are stored alike, so that one can hold the rows of all."""
    if len({encoding_of(matrix) for matrix in matrices}) > 1:
        return False
    orders = [one.order for one in matrices if isinstance(one, QuantisedWeight) and one.order is not None]
    return all(torch.equal(order, orders[0]) for order in orders)


def join(matrices: Sequence[Matrix]) -> Matrix:
    """Make one matrix with the rows of all, for which `can_join` must hold."""
    parts = [matrix for matrix in matrices if isinstance(matrix, QuantisedWeight)]
    if not parts:
        return torch.cat([matrix for matrix in matrices if isinstance(matrix, Tensor)])
    assert can_join(matrices)
    zeros = [part.zeros for part in parts if part.zeros is not None]
    return replace(
        parts[0],
        codes=torch.cat([part.codes for part in parts]),
        scales=torch.cat([part.scales for part in parts]),
        zeros=torch.cat(zeros) if zeros else None,
    )
