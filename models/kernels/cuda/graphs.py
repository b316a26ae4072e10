"""Replay steps as CUDA graphs: one for each bucket of sizes, made when first needed.

Attention reads its spans from the device, and an empty span does nothing. So a step with chunks of prompts needs no
break in its graph, only padding.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import le

import torch
from torch import Tensor

from ...hardware.transfers import pinned
from ...step import Step
from ..stage_kernels import Forward
from .step import Bucket, DeviceStep, Fields, fill_in, flatten, lay_out, pad, unflatten

MAX_DECODES = 1024
_DECODING = (1, 2, 4, 8, 16, 24, 32, 48, *range(64, 256, 32), *range(256, MAX_DECODES + 1, 64))
# A larger step computes for longer than its launches take, and those are made while the last one runs.
_MIXED = (32, 64, *range(128, 1024, 128), *range(1024, 4097, 256))
FEW_ROWS = 64  # that a step of prompts wants
FEW_PASSES = 48  # are enough for a step with one prefix
BUFFER_INTS = 1 << 20  # page tables for 16 million tokens


def choose_bucket(fields: Fields) -> Bucket | None:
    """Return the bucket for a step, if there is one. Only tokens come in many sizes, as each needs a graph."""

    def room(name: str, *sizes: int) -> int | None:
        return next((size for size in sizes if len(fields.get(name, ())) <= size), None)

    only_decodes = not len(fields["prefills"]) and not len(fields["copies"])
    tokens = room("token_ids", *(_DECODING if only_decodes else ()), *_MIXED)
    if not tokens:
        return None
    rows, prefills, copies = tokens, 0, 0
    if not only_decodes:
        prefills = room("prefills", tokens // 24 + 4, tokens // 2)
        copies = room("copies", tokens // 4 + 32, 4 * tokens)
    if "wanted_decodes" in fields and not only_decodes:
        rows = min(max(room(name, FEW_ROWS, MAX_DECODES) or tokens for name in ("wanted", "decodes")), tokens)
    passes = room("passes", 0, FEW_PASSES, tokens // 2 + 64)
    tiles = 0
    if "tiles" in fields:
        tiles = room("tiles", *(min(tokens // 32 + adapters, tokens) for adapters in (2, 8, 64)))
    if prefills is None or copies is None or passes is None or tiles is None:
        return None
    return Bucket(tokens, rows, prefills, copies, passes, tiles)


@dataclass(frozen=True, slots=True)
class _Graph:
    """Hold one bucket's graph, and the inputs that it reads."""

    step: DeviceStep
    hidden: Tensor | None  # [bucket, width], for any stage but the first
    replay: Callable[[], Tensor]
    # This is the most that it adds up of each of the stage's low-rank updates, if it has adapters.
    ranks: Sequence[int]

    def reaches(self, ranks: Sequence[int]) -> bool:
        return len(ranks) == len(self.ranks) and all(map(le, ranks, self.ranks))


class Graphs:
    """Own a stage's graphs, which hold only while its weights and KV cache stay where they are.

    A graph reads and writes fixed addresses, so each step is padded and copied into the same buffers.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._flat = torch.zeros(BUFFER_INTS, dtype=torch.int32, device=device)
        self._pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None
        self.buckets: dict[Bucket, _Graph] = {}

    def run(
        self,
        forward: Forward,
        step: Step,
        hidden: Tensor | None,
        drawn: Tensor | None,
        tiles: Fields | None = None,
        ranks: Sequence[int] = (),
    ) -> Tensor | None:
        """Replay a step, and return its padded output, which the next overwrites. Returns None if no graph fits.

        A step with adapters has their `tiles`. Its graph finds the adapters through tables, so it is made again only
        if their `ranks` have outgrown it.
        """
        tokens = len(step.token_ids)
        if tokens > _MIXED[-1]:
            return None
        bare = (tiles or {}) | lay_out(step)
        bucket = choose_bucket(bare)
        if not bucket:
            return None
        fields = pad(bare, bucket)
        flat = flatten(fields)
        if len(flat) > BUFFER_INTS:
            return None
        if bucket not in self.buckets or not self.buckets[bucket].reaches(ranks):
            self.buckets[bucket] = self._prepare(forward, fields, hidden, ranks)
        graph = self.buckets[bucket]
        self._flat[: len(flat)].copy_(pinned(flat, self._device), non_blocking=True)
        if drawn is not None:
            fill_in(graph.step.token_ids, drawn)
        if graph.hidden is not None and hidden is not None:
            graph.hidden[:tokens] = hidden
            graph.hidden[tokens:].zero_()
        return graph.replay()

    def _prepare(
        self, forward: Forward, fields: Fields, hidden: Tensor | None, ranks: Sequence[int]
    ) -> _Graph:
        static = unflatten(self._flat, fields)
        incoming = None if hidden is None else hidden.new_zeros(len(static.slots), hidden.shape[1])
        # Making a graph runs the step. One that is all padding leaves the cache as it is.
        self._flat.zero_()
        for view in filter(None, (static, static.windowed)):
            view.slots.fill_(-1)
        return _Graph(static, incoming, self._capture(lambda: forward(static, incoming)), ranks)

    def _capture(self, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        run()  # compiles its kernels
        if self._device.type != "cuda" or _waits_for_device(run):
            return run
        graph = torch.cuda.CUDAGraph()
        # Other threads go on waiting for copies meanwhile.
        with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
            output = run()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


def _waits_for_device(run: Callable[[], Tensor]) -> bool:
    """Say whether a step reads a tensor's value, as some routers and dynamic RoPE do. No graph can."""
    with warnings.catch_warnings(record=True) as caught:
        torch.cuda.set_sync_debug_mode("warn")
        caught.clear()
        warnings.simplefilter("always")
        try:
            run()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return any("called a synchronizing" in str(warning.message) for warning in caught)
