"""Run one back end on made-up numbers, with one model's shapes."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..experts import ExpertWeights
from ..hardware.transfers import upload
from ..linears import linear_with
from ..operations import BlockShape, ExpertsShape, Heads, MatrixShape, Operation, StateShape, Use
from ..quantised import Code, Encoding, Matrix, QuantisedWeight, pack
from ..splitting.tensor import WHOLE
from ..step import PAGE, StatePlaces, Step
from .blocks import BlockSource
from .stage_kernels import Kernels

# The CPU's kernels are not compiled for each shape, and packing a matrix is slow, so there the outputs are cut to this.
CPU_OUTPUTS = 512
ROWS = (1, 19, 83)  # of a matmul: one for each size of tile
EXPERTS = 3  # in a made-up mixture, of which a token takes two
EXPERT_ROWS = (1, 83, 250)
LONG_CONTEXT = 300  # enough for a GPU to split a row's keys
MANY_DECODES = 512  # rows times KV heads, beyond which it does not
SHARERS = 16  # enough for a GPU to pass over their prefix once
_PAGES = LONG_CONTEXT // PAGE + 2
_DISTINCT_ROWS = 251  # a larger quantised matrix repeats them, since making each afresh would take seconds
_SPREADS = {Code.INT4: 6, Code.INT8: 100, Code.FP4: 3, Code.FP8: 100}  # of the values of random codes

Outputs = Iterator[Tensor]  # each is [rows, numbers], or else integers that must be exactly equal


class Trial:
    """Run the back end that some kernels choose for a use. Every trial of a use gets the same numbers."""

    def __init__(self, kernels: Kernels, use: Use) -> None:
        self._kernels = kernels
        self._use = use
        self._backend = kernels.choose(*use)
        self._place = kernels.device.place
        self._generator = torch.Generator().manual_seed(0)

    def outputs(self) -> Outputs:
        """Make the kernel, and yield what it gives for each of a few batches."""
        run = {
            Operation.ATTENTION: self._attention,
            Operation.LINEAR: self._linear,
            Operation.HEAD: self._linear,
            Operation.EXPERTS: self._experts,
            Operation.RECURRENCE: self._recurrence,
            Operation.LOW_RANK: self._low_rank,
            Operation.NORM: self._norm,
            Operation.ATTENTION_BLOCK: self._block,
            Operation.MLP_BLOCK: self._block,
            Operation.SAMPLING: self._sampling,
        }[self._use.operation]
        return run(self._use.shape)

    def _attention(self, heads: Heads) -> Outputs:
        attention = self._make(replace(heads, window=heads.window and min(heads.window, LONG_CONTEXT // 3)))
        is_gpu = self._kernels.device.kind == "cuda"
        steps = list(_attention_steps(MANY_DECODES // heads.keys + 1 if is_gpu else 3))
        steps += [_sharing_step()] if is_gpu else []
        attention.allocate(max(int(step.pages.max()) for step in steps) + 1)
        for step in steps:
            qkv = self._activations(len(step.slots), (heads.queries + 2 * heads.keys) * heads.size)
            yield attention(qkv, self._kernels.upload(step))

    def _linear(self, shape: MatrixShape) -> Outputs:
        linear = self._make(*self._weights(replace(shape, outputs=self._cut(shape.outputs))))
        for rows in ROWS:
            yield linear(self._activations(rows, shape.inputs))

    def _experts(self, shape: ExpertsShape) -> Outputs:
        units = self._cut(shape.closing.inputs)
        opening = replace(shape.opening, outputs=units * (2 if shape.gated else 1))
        closing = replace(shape.closing, inputs=units)
        matrices = [[self._weights(one, seed)[0] for seed in range(EXPERTS)] for one in (opening, closing)]
        biases = [self._noise(EXPERTS, one.outputs) / 4 if one.biased else None for one in (opening, closing)]
        activation = None if shape.gated else nn.Tanh()
        experts = self._make(ExpertWeights(matrices[0], matrices[1], biases[0], biases[1], activation))
        for rows in EXPERT_ROWS:
            scores, chosen = self._noise(rows, EXPERTS).topk(2)
            yield experts(self._activations(rows, opening.inputs), chosen, scores.softmax(1))

    def _recurrence(self, shape: StateShape) -> Outputs:
        recurrence = self._make(shape)
        recurrence.allocate(4)
        weight, bias = self._activations(shape.taps + 1, shape.channels).split(shape.taps)
        for step in map(self._kernels.upload, _recurrent_steps()):
            count = len(step.slots)
            yield recurrence.convolve(self._activations(count, shape.channels), weight, bias[0], step)
            if shape.heads:
                query, key = self._noise(2, count, shape.key_heads, shape.key_size) * shape.key_size**-0.5
                value = self._activations(count, shape.heads, shape.value_size)
                decay, rate = self._noise(2, count, shape.heads).sigmoid()
                yield recurrence.scan(query, key, value, decay, rate, step).flatten(1)

    def _low_rank(self, _shape: None) -> Outputs:
        """Add two adapters' updates of two stacked layers, in sizes that fill no tile evenly."""
        low_rank = self._make(2, 3)
        for slot, part, rank in ((1, 0, 20), (1, 1, 4), (2, 1, 8)):
            low_rank.hold(slot, part, self._noise(rank, 136) / 12, self._noise(72, rank) / 4, 72 * part)
        slots = np.repeat([1, 0, 2], [37, 2, 5])
        out, x = (self._activations(len(slots), width) for width in (144, 136))
        tiles = np.pad(low_rank.make_tiles(slots), [(0, 1), (0, 0)])  # as a graph pads them
        low_rank.add_to(out, x, upload(tiles, self._place) if self._kernels.device.kind == "cuda" else tiles)
        yield out

    def _norm(self, shape: BlockShape) -> Outputs:
        norm = self._make(BlockSource(self._layer(shape), shape))
        yield norm(self._activations(ROWS[1], shape.opening.inputs))

    def _block(self, shape: BlockShape) -> Outputs:
        layer = self._layer(shape)
        closing = shape.closing
        if heads := shape.heads:
            sizes = [count * heads.size for count in (heads.queries, heads.keys, heads.keys)]
        else:
            closing = replace(closing, inputs=self._cut(closing.inputs))
            sizes = [closing.inputs] * 2
        matrices = [*(replace(shape.opening, outputs=size) for size in sizes), closing]
        for name, matrix in zip((*shape.names.opening, shape.names.closing), matrices, strict=True):
            weight, bias = self._weights(matrix)
            is_plain = self._backend.is_plain  # and so runs whatever is in a linear layer's place
            layer.set_submodule(name, (self._kernels.linear if is_plain else linear_with)(weight, bias))
        block = self._make(BlockSource(layer, shape, last=True))

        options = {"attention_mask": None, "share": WHOLE}
        if heads:
            block.attention.allocate(_PAGES)
            angles = self._noise(21, heads.size // 2).repeat(1, 2)[None]
            rotary = (angles.cos().to(self._kernels.dtype), angles.sin().to(self._kernels.dtype))
            options |= {"attentions": {0: block.attention}, "position_embeddings": rotary}
        hidden = self._activations(1, 21, closing.outputs)
        for wanted in (list(range(21)), [19, 20]):  # as any layer runs, and as the last does
            step = self._kernels.upload(Step.pack([0] * 21, [[0, 20], [0, 1]], [2, 0, 1], wanted))
            yield (block(hidden.clone(), step=step, **options) - hidden)[0, wanted]

    def _sampling(self, vocabulary: int) -> Outputs:
        sampling = self._make()
        kinds = [(0, 0, 1, 0), (1, 0, 1, 0), (1.5, 9, 1, 0), (1, 0, 0.7, 0), (1, 40, 0.9, 0.05)]
        seeds = np.random.default_rng(0).integers(2**64, size=2 * len(kinds), dtype=np.uint64)
        logits = self._noise(len(seeds), vocabulary) * 4
        words = np.random.default_rng(1).integers(2**32, size=(3, -(-vocabulary // 32)), dtype=np.uint32)
        allowed = torch.from_numpy(words.view(np.int32)).to(self._place)
        sampling.mask_logits(logits, torch.tensor([0, 3, 4], device=self._place), allowed)
        yield logits.view(torch.int32)
        yield sampling.choose_tokens(logits, np.array(kinds * 2), seeds)

    def _make(self, *arguments: Any) -> Any:
        """Make the kernel, and ready a module as a stage would: on the device, with parameters in its type."""
        kernel = self._backend.kernel(self._kernels, *arguments)
        if isinstance(kernel, nn.Module):
            for parameter in kernel.to(self._place).parameters():
                parameter.data = parameter.data.to(self._kernels.dtype)
        return kernel

    def _cut(self, outputs: int) -> int:
        """Limit a matrix's outputs, but keep the remainder, which is what a tile's edge must handle."""
        most = CPU_OUTPUTS if self._kernels.device.kind == "cpu" else 1 << 15
        return min(outputs, most + outputs % 64)

    def _layer(self, shape: BlockShape) -> Any:
        """Build the block's transformers layer, with weights for its norms but none for its matrices."""
        layer = shape.blank_layer()
        norms = {
            name: 1 + self._noise(len(one)) / 4 for name, one in layer.named_parameters() if one.ndim == 1
        }
        layer.load_state_dict(norms, strict=False, assign=True)
        return layer.requires_grad_(False)

    def _weights(self, shape: MatrixShape, seed: int = 0) -> tuple[Matrix, Tensor | None]:
        bias = self._noise(shape.outputs) / 4 if shape.biased else None
        if shape.encoding:
            return made_up(shape.outputs, shape.inputs, shape.encoding, seed), bias
        return self._noise(shape.outputs, shape.inputs) * shape.inputs**-0.5, bias

    def _activations(self, *shape: int) -> Tensor:
        return self._noise(*shape).to(self._kernels.dtype)

    def _noise(self, *shape: int) -> Tensor:
        """Draw float32 noise. A large tensor repeats a prime number of values, since more would take seconds."""
        count = math.prod(shape)
        values = torch.randn(min(count, 1_000_003), generator=self._generator, dtype=torch.float32)
        return values.to(self._place).repeat(-(-count // len(values)))[:count].view(shape)


def made_up(outputs: int, inputs: int, encoding: Encoding, seed: int = 0) -> QuantisedWeight:
    """Draw random codes, scaled so that outputs are about as large as inputs. Matrices of one seed can be joined."""
    generator = torch.Generator().manual_seed(seed)
    code = encoding.code
    group = inputs if encoding.group % 8 else min(encoding.group, inputs)
    groups = -(-inputs // group)
    order = torch.randperm(inputs, generator=generator).int() if encoding.reordered else None
    rows = torch.arange(outputs) % _DISTINCT_ROWS

    def random_codes(columns: int) -> Tensor:
        size = (_DISTINCT_ROWS, columns)
        codes = torch.randint(1 << code.bits, size, generator=generator, dtype=torch.uint8)
        if code is Code.FP8:
            codes[codes & 127 == 127] = 0  # these two are NaN
        return pack(codes, code.bits)[rows]

    noise = torch.rand(_DISTINCT_ROWS, groups, generator=generator, dtype=torch.float32)
    scales = ((noise + 0.5) / (_SPREADS[code] * inputs**0.5)).to(encoding.scale_dtype)
    scale_rows = rows
    if code is Code.FP8 and group == 128:  # published checkpoints have these in square blocks
        scale_rows = torch.arange(outputs) // group % _DISTINCT_ROWS
    zeros = random_codes(groups) if code.is_integer else None
    return QuantisedWeight(code, inputs, group, random_codes(inputs), scales[scale_rows], zeros, order)


def _recurrent_steps() -> Iterator[Step]:
    """Start two rows, of which one saves its state on the way. Then go on, beside a third that starts from that."""
    for chunks, saved in (
        ([[0, 41, -1, 2], [41, 1, -1, 0]], {34: 1}),
        ([[0, 1, 2, 2], [1, 2, 0, 0], [3, 9, 1, 3]], {}),
    ):
        counts = [count for _, count, _, _ in chunks]
        step = Step.pack([0] * sum(counts), [[0, count] for count in counts], [0] * sum(counts), [])
        saves = [saved.get(token, -1) for token in range(sum(counts))]
        yield replace(step, states=StatePlaces(np.array(chunks, np.int32), np.array(saves, np.int32)))


def _attention_steps(rows: int) -> Iterator[Step]:
    """Yield a long prompt on scattered pages, its decoding beside a row that shares and copies, and many short rows."""
    pages = list(range(LONG_CONTEXT // PAGE + 1))[::-1]
    yield Step.pack([0] * LONG_CONTEXT, [[0, LONG_CONTEXT]], pages, [])
    shared = [pages[0], len(pages)]
    copies = [[pages[1] * PAGE, len(pages) * PAGE]]
    yield Step.pack([0] * 6, [[LONG_CONTEXT, 1], [PAGE + 1, 5]], [*pages, *shared], [], copies)
    yield Step.pack([0] * 2, [[LONG_CONTEXT + 1, 1], [PAGE + 6, 1]], [*pages, *shared], [])
    yield Step.pack([0] * 2 * rows, [[0, 2]] * rows, range(rows), [])
    yield Step.pack([0] * rows, [[2, 1]] * rows, range(rows), [])


def _sharing_step() -> Step:
    """Lay out a prompt that is long enough to be cut into pieces, and chunks of each kind that share its pages."""
    shared = 2 * LONG_CONTEXT // PAGE
    counts = [PAGE, 3, *[1] * (SHARERS - 2)]
    chunks = [[0, shared * PAGE], *([shared * PAGE, count] for count in counts)]
    tables = [page for own in range(SHARERS) for page in (*range(shared), shared + own)]
    return Step.pack([0] * (shared * PAGE + sum(counts)), chunks, [*range(shared), *tables], [])
