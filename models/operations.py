"""Name the operations that batchline computes itself, and the shapes by which a back end is chosen for each.

Shapes with the same `str` take equally long to compute, and so share their timings.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

from torch import Tensor

from .quantised import Encoding, Matrix, encoding_of


class Operation(StrEnum):
    """Name one thing that a kernel computes. Each may be built from those above it, so they are checked in order."""

    ATTENTION = "attention"  # whose shape is Heads
    LINEAR = "linear"  # MatrixShape
    HEAD = "head"  # MatrixShape
    EXPERTS = "experts"  # ExpertsShape
    RECURRENCE = "recurrence"  # StateShape
    LOW_RANK = "low rank"  # None, since adapters of any shape come and go
    NORM = "norm"  # the BlockShape of the block that it opens
    ATTENTION_BLOCK = "attention block"  # BlockShape
    MLP_BLOCK = "MLP block"  # BlockShape
    MIXTURE_BLOCK = "mixture block"  # BlockShape, whose matrices are those of one expert
    SAMPLING = "sampling"  # the size of the vocabulary


BLOCKS = (Operation.ATTENTION_BLOCK, Operation.MLP_BLOCK)  # those that a back end may fuse


class Use(NamedTuple):
    """Name an operation at one shape."""

    operation: Operation
    shape: Any


@dataclass(frozen=True)
class Heads:
    """Hold the shape of one layer's attention on one rank, and how it scores keys."""

    queries: int
    keys: int  # and as many for values
    size: int
    scale: float
    window: int | None = None
    softcap: float | None = None
    slopes: tuple[float, ...] = ()  # of ALiBi, for each query head
    sinks: tuple[float, ...] = ()  # for each query head, the score of a key that has no value

    def __str__(self) -> str:
        extras = {
            "a window": self.window,
            "a soft cap": self.softcap,
            "ALiBi": self.slopes,
            "sinks": self.sinks,
        }
        described = [f"{self.queries} heads of {self.size} on {self.keys}"]
        return ", ".join(described + [name for name, value in extras.items() if value])


@dataclass(frozen=True)
class MatrixShape:
    """Hold the shape of one linear layer on one rank."""

    outputs: int
    inputs: int
    encoding: Encoding | None = None  # if the checkpoint has quantised it
    biased: bool = False

    @classmethod
    def of(cls, weight: Matrix, bias: Tensor | None) -> "MatrixShape":
        outputs, inputs = weight.shape
        return cls(outputs, inputs, encoding_of(weight), bias is not None)

    def __str__(self) -> str:
        described = f"{self.outputs:,} by {self.inputs:,}"
        if encoding := self.encoding:
            scaled = "row" if encoding.group >= self.inputs else encoding.group
            described += f" in {encoding.code.name.lower()} by {scaled}{', reordered' * encoding.reordered}"
        return described + ", biased" * self.biased


@dataclass(frozen=True)
class ExpertsShape:
    """Hold the shape of each of one layer's experts."""

    opening: MatrixShape
    closing: MatrixShape
    gated: bool  # by the gate that the kernels fuse

    def __str__(self) -> str:
        return f"{self.opening} and {self.closing}{', gated' * self.gated}"


@dataclass(frozen=True)
class StateShape:
    """Say what one recurrent layer remembers: the last inputs of a convolution, and perhaps a matrix for each head."""

    channels: int
    taps: int
    activated: bool  # SiLU follows the convolution
    heads: int = 0
    key_heads: int = 0  # each serves several heads
    key_size: int = 0
    value_size: int = 0
    delta: bool = False  # writing a key first erases what the state held for it

    @property
    def numbers(self) -> int:
        return (self.taps - 1) * self.channels + self.heads * self.key_size * self.value_size

    def __str__(self) -> str:
        scan = f"{self.heads} heads of {self.key_size} by {self.value_size} on {self.key_heads}"
        return f"{self.channels:,} channels{f', {scan}' * bool(self.heads)}{', the delta rule' * self.delta}"


@dataclass(frozen=True)
class BlockNames:
    """Say where a decoder layer keeps the modules of one block, which computes x + module(norm(x))."""

    norm: str
    module: str
    opening: tuple[str, ...]  # the linear layers that read the norm's output, and so can be stacked
    closing: str


@dataclass(frozen=True)
class BlockShape:
    """Hold the shape of one block on one rank, and the transformers layer that defines what it computes."""

    names: BlockNames
    opening: MatrixShape  # stacked
    closing: MatrixShape
    heads: Heads | None  # of an attention block
    family: type  # the class of its layer
    blank_layer: Callable[[], Any] = field(compare=False)  # builds such a layer, with no weights
