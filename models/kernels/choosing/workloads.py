"""Make up the work that a contest's candidates are checked and timed on."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import ceil

import numpy as np
from torch import Tensor, nn

from ...experts import ExpertWeights
from ...operations import ExpertsShape, Heads, MatrixShape, Operation, StateShape
from ...step import PAGE, StatePlaces, Step
from ..trials import Trial
from .candidates import Work

CPU_OUTPUTS = 2048  # of a matrix, since a CPU's time goes by them and packing takes long
CACHED_TOKENS = 1 << 17  # that decoding rows have between them
CONTEXTS = (128, 2048)  # the shortest and the longest of a decoding row. A shared prefix is the longest
PROMPT = 1024  # tokens
EXPERT_NUMBERS = 1 << 29  # in the opening matrices of a made-up mixture, unless two have more
MOST_EXPERTS = 32


@dataclass(frozen=True)
class Workload:
    """Hold one call of a kernel, which gives the same [rows, numbers] each time, and the least that it must do."""

    call: Callable[[], Tensor]
    operations: float
    bytes: float


Workloads = Callable[[Work, int], Workload]  # makes one kernel's work, of a kind and a size


class TimedTrial(Trial):
    """Make a kernel once, at a model's whole shape, and give it work of any size."""

    def workloads(self) -> Workloads:
        make = {
            Operation.ATTENTION: self._attention_work,
            Operation.LINEAR: self._linear_work,
            Operation.HEAD: self._linear_work,
            Operation.EXPERTS: self._experts_work,
            Operation.RECURRENCE: self._recurrence_work,
        }[self._use.operation]
        work_of = make(self._use.shape)

        def seeded(work: Work, size: int) -> Workload:
            # Two trials must get the same numbers for this work, whatever else either has drawn before it.
            self._generator.manual_seed(size)
            return work_of(work, size)

        return seeded

    def _linear_work(self, shape: MatrixShape) -> Workloads:
        if self._kernels.device.kind == "cpu":
            shape = replace(shape, outputs=min(shape.outputs, CPU_OUTPUTS))
        linear = self._make(*self._weights(shape))

        def make(_work: Work, tokens: int) -> Workload:
            x = self._activations(tokens, shape.inputs)
            moved = self._bytes_of(shape) + tokens * (shape.inputs + shape.outputs) * x.itemsize
            return Workload(lambda: linear(x), 2 * tokens * shape.inputs * shape.outputs, moved)

        return make

    def _experts_work(self, shape: ExpertsShape) -> Workloads:
        both = (shape.opening, shape.closing)
        count = min(max(EXPERT_NUMBERS // (shape.opening.outputs * shape.opening.inputs), 2), MOST_EXPERTS)
        opening, closing = ([self._weights(one, seed)[0] for seed in (0, 1)] * (count // 2) for one in both)
        biases = [self._noise(len(opening), one.outputs) / 4 if one.biased else None for one in both]
        activation = (
            None if shape.gated else nn.Tanh() if len(opening[0]) == closing[0].shape[1] else nn.GLU()
        )
        experts = self._make(ExpertWeights(opening, closing, biases[0], biases[1], activation))

        def make(_work: Work, each: int) -> Workload:
            x = self._activations(each * len(opening) // 2, shape.opening.inputs)
            scores, chosen = self._noise(len(x), len(opening)).topk(2)
            shares = scores.softmax(1).to(x.dtype)
            operations = 2 * chosen.numel() * sum(one.inputs * one.outputs for one in both)
            moved = len(opening) * sum(map(self._bytes_of, both)) + 2 * x.nbytes
            return Workload(lambda: experts(x, chosen, shares), operations, moved)

        return make

    def _attention_work(self, heads: Heads) -> Workloads:
        attention = self._make(heads)

        def make(work: Work, size: int) -> Workload:
            step = _attention_step(work, size)
            pages = int(step.pages.max()) + 1
            attention.allocate(pages)
            attention.cache.copy_(self._noise(*attention.cache.shape))
            qkv = self._activations(len(step.slots), (heads.queries + 2 * heads.keys) * heads.size)
            uploaded = self._kernels.upload(step)
            pairs = int(np.minimum(step.positions + 1, heads.window or 1 << 30).sum())  # of a query and a key
            moved = min(pages, pairs / PAGE) * attention.page_bytes + 2 * qkv.nbytes
            return Workload(lambda: attention(qkv, uploaded), 4 * pairs * heads.queries * heads.size, moved)

        return make

    def _recurrence_work(self, shape: StateShape) -> Workloads:
        recurrence = self._make(shape)

        def make(_work: Work, tokens: int) -> Workload:
            step = _attention_step(Work.PROMPTS, tokens)
            places = StatePlaces.in_one_place(step)
            places.chunks[:, 3] = range(len(places.chunks))
            recurrence.allocate(len(places.chunks))
            uploaded = self._kernels.upload(replace(step, states=places))
            query, key = self._noise(2, tokens, shape.key_heads, shape.key_size) * shape.key_size**-0.5
            value = self._activations(tokens, shape.heads, shape.value_size)
            decay, rate = (self._noise(2, tokens, shape.heads) + 2).sigmoid()
            return Workload(
                lambda: recurrence.scan(query, key, value, decay, rate, uploaded).flatten(1),
                operations=(6 if shape.delta else 4) * value.numel() * shape.key_size,
                bytes=2 * (query.nbytes + value.nbytes),
            )

        return make

    def _bytes_of(self, shape: MatrixShape) -> float:
        plain = 1 if self._kernels.numbers == "int8" else self._kernels.stored_dtype.itemsize
        return shape.outputs * shape.inputs * (shape.encoding.code.bits / 8 if shape.encoding else plain)


def _attention_step(work: Work, size: int) -> Step:
    """Lay out a step of this kind, in which no two rows have a page in common unless they share a prefix."""
    shortest, longest = CONTEXTS
    shared = 0
    if work is Work.PROMPTS:
        chunks = [[0, min(PROMPT, size - start)] for start in range(0, size, PROMPT)]
    elif work is Work.DECODING:
        chunks = [[min(max(CACHED_TOKENS // size, shortest), longest) - 1, 1]] * size
    else:
        shared = longest // PAGE
        chunks = [[longest + shortest // 2, 1]] * size
    own = [ceil(sum(chunk) / PAGE) - shared for chunk in chunks]
    ends = shared + np.cumsum(own)
    tables = [[*range(shared), *range(end - count, end)] for count, end in zip(own, ends, strict=True)]
    return Step.pack([0] * size, chunks, np.concatenate(tables), [])
