"""Launch a step's attention: write its keys, pass over shared prefixes, and then attend from each span."""

# Triton's launches do not follow Python's types.
# pyright: reportArgumentType=false, reportCallIssue=false

from typing import NamedTuple

import torch
import triton
from torch import Tensor

from ....operations import Heads
from ....quantised import FP8, FP8_MAX
from ....step import PAGE
from ...choosing.candidates import Contest, Work
from ...plain import attention as plain
from ...stage_kernels import Kernels
from ..step import DeviceStep
from . import programs
from .prefixes import SPARE_PARTS
from .spans import COLUMNS, SPAN_TOKENS
from .tiles import NO_PASS, Tile, attention_contests, width_of

BUSY_PROGRAMS = 1024  # enough to fill a large card several times over
MAX_SPLITS = 16
SPLIT_KEYS = 256  # the fewest that are worth a program of their own
HEADS_AT_ONCE = 8
NO_WINDOW = 1 << 30

# cos and sin [tokens, size]; the weights of q's and k's norms [2, size], if any; epsilon
Rotary = tuple[Tensor, Tensor, Tensor | None, float]


class _Parts(NamedTuple):
    """Hold attention over some of each token's keys, and how much of it those keys drew."""

    values: Tensor  # [parts, queries * size]
    log_weights: Tensor  # float32 [parts, queries], to the base 2


class PagedAttention(plain.PagedAttention):
    """Attend with Triton's kernels, over the plain attention's KV cache."""

    fits_graphs = True

    @classmethod
    def contests(cls, shape: Heads, kernels: Kernels) -> list[Contest]:
        return attention_contests(shape, kernels.dtype.itemsize, kernels.device.capability)

    def __init__(self, kernels: Kernels, heads: Heads) -> None:
        super().__init__(kernels, heads)
        self._choice = kernels.choice(self, heads)
        self._width = width_of(heads)

    def __call__(
        self, qkv: Tensor, step: DeviceStep, rotary: Rotary | None = None, only_wanted: bool = False
    ) -> Tensor:
        """Cache every token's keys, and attend. With `only_wanted`, the other tokens' outputs may mean nothing."""
        heads = self.heads
        queries = qkv.new_empty(len(qkv), heads.queries * heads.size)
        programs.write[(len(qkv), triton.cdiv(heads.queries + 2 * heads.keys, HEADS_AT_ONCE))](
            qkv, queries, self.cache, step.slots, *(rotary or (None, None, None, 0.0)),
            heads.queries, heads.keys, heads.size, self._width, HEADS_AT_ONCE, FP8_MAX if self._dtype == FP8 else None,
        )  # fmt: skip
        self._copy_slots(step.copies)
        shared = self._pass_over_prefixes(queries, step)

        # From here on a program reads only the queries that it answers, so the answers can take their place.
        decodes, prefills = step.spans(only_wanted)
        if len(prefills):
            tile = self._choice.at(len(qkv), Work.PROMPTS)
            self._launch(queries, step, prefills, SPAN_TOKENS, tile, shared)
        if len(decodes):
            self._decode(queries, step, decodes, shared)
        return queries

    def _pass_over_prefixes(self, queries: Tensor, step: DeviceStep) -> _Parts | None:
        """Run the step's passes, unless this layer does without. In a window, each token has other keys."""
        if not len(step.passes) or self.heads.window:
            return None
        tile = self._choice.at(len(queries), Work.SHARED_PREFIX)
        if tile == NO_PASS:
            return None
        parts = self._new_parts(queries, len(step.sharers) + SPARE_PARTS)
        self._launch(queries, step, step.passes, SPAN_TOKENS, tile, None, parts, sharers=step.sharers)
        return parts

    def _decode(self, queries: Tensor, step: DeviceStep, spans: Tensor, shared: _Parts | None) -> None:
        """Attend from spans of one token. If they are too few to fill a card, split their keys among programs."""
        heads = self.heads
        tile = self._choice.at(len(spans), Work.DECODING)
        splits = min(BUSY_PROGRAMS // (len(spans) * heads.keys), MAX_SPLITS)
        if splits <= 1:
            self._launch(queries, step, spans, 1, tile, shared)
            return
        parts = self._new_parts(queries, len(spans) * splits)
        self._launch(queries, step, spans, 1, tile, shared, parts, splits)
        programs.merge[(len(spans), heads.queries)](
            *parts, queries, spans, splits, heads.queries, heads.size, self._width, MAX_SPLITS, COLUMNS
        )

    def _new_parts(self, queries: Tensor, count: int) -> _Parts:
        log_weights = queries.new_empty(count, self.heads.queries, dtype=torch.float32)
        return _Parts(queries.new_empty(count, queries.shape[1]), log_weights)

    def _launch(
        self,
        queries: Tensor,
        step: DeviceStep,
        spans: Tensor,
        tokens: int,
        tile: Tile,
        shared: _Parts | None,
        out: _Parts | None = None,
        splits: int = 1,
        sharers: Tensor | None = None,
    ) -> None:
        """Attend from spans of up to `tokens`, going on from their `shared` parts, into `out` or else in place."""
        heads = self.heads
        tiles = triton.cdiv(tokens * heads.queries // heads.keys, tile.rows)
        # Buffers that are never touched stand in for missing ones, so that one compilation serves all these cases.
        in_place = _Parts(queries, step.slots.view(torch.float32))
        programs.attend[(len(spans) * heads.keys * tiles, splits)](
            queries, self.cache, spans, step.pages, sharers, step.positions, *(shared or in_place), *(out or in_place),
            self._slopes, self._sinks, float(heads.scale), float(heads.softcap) if heads.softcap else None,
            heads.window or NO_WINDOW, int(shared is not None),
            heads.queries, heads.keys, heads.size, self._width, PAGE, COLUMNS, tokens, tiles, tile.rows, tile.keys,
            SPLIT_KEYS, num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
