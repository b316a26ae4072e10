"""Lay out a step as the GPU kernels read it. It travels in one buffer, and so in one copy."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...step import Step
from .attention.prefixes import LEVELS, plan_sharing
from .attention.spans import COLUMNS, TABLE, TOKENS, cut_spans, trim_spans

WINDOWED = "windowed "

Fields = dict[str, np.ndarray]  # DeviceStep's tensors by name, while they are on the host


@dataclass(frozen=True, slots=True)
class DeviceStep:
    """Hold a Step on the device. `attention/spans.py` says what spans, passes and sharers are."""

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens]; -1 for padding, whose keys go nowhere
    wanted: Tensor  # [outputs]
    copies: Tensor  # [copies, 2]
    decodes: Tensor  # [spans, COLUMNS] of one token
    prefills: Tensor  # [spans, COLUMNS] of several
    passes: Tensor  # [passes, COLUMNS]
    sharers: Tensor  # [sharers, 2]
    pages: Tensor  # [pages], last so that its length moves nothing else
    wanted_decodes: Tensor | None = None  # the spans that the last layer needs, if it can skip any token
    wanted_prefills: Tensor | None = None
    tiles: Tensor | None = None  # these two as in Selection, if the step has adapters; padding is in slot 0
    wanted_tiles: Tensor | None = None
    state_chunks: Tensor | None = None  # these two as in StatePlaces; padding has no tokens
    saves: Tensor | None = None
    windowed: "DeviceStep | None" = None
    source: Step | None = None  # as the host has it, for the plain kernels

    @property
    def has_unwanted(self) -> bool:
        return self.wanted_decodes is not None

    def spans(self, only_wanted: bool) -> tuple[Tensor, Tensor]:
        """Return the spans of one token, and those of several."""
        if only_wanted and self.wanted_decodes is not None and self.wanted_prefills is not None:
            return self.wanted_decodes, self.wanted_prefills
        return self.decodes, self.prefills


@dataclass(frozen=True, slots=True)
class Bucket:
    """Hold the sizes that a step is padded to, so that one graph serves many steps."""

    tokens: int
    rows: int  # wanted tokens, and also spans of one token
    prefills: int = 0
    copies: int = 0
    passes: int = 0
    tiles: int = 0


def lay_out(step: Step) -> Fields:
    """Make DeviceStep's tensors on the host. Those that differ in its `windowed` have names starting with WINDOWED."""
    sharing = plan_sharing(step)
    every = cut_spans(step, sharing)
    spans = _by_kind(every)
    if len(step.wanted) < len(step.token_ids):
        spans |= _by_kind(trim_spans(every, step.wanted), "wanted_")
    fields = {
        "token_ids": step.token_ids,
        "positions": step.positions,
        "slots": step.slots,
        "wanted": step.wanted,
        "copies": step.copies,
        "passes": sharing.passes,
        "sharers": sharing.sharers,
        **spans,
    }
    pages = step.pages
    if step.states:
        fields |= {"state_chunks": step.states.chunks, "saves": step.states.saves}
    if step.windowed:  # its page tables follow the others
        fields[WINDOWED + "slots"] = step.windowed.slots
        for name, own in spans.items():
            fields[WINDOWED + name] = own + len(pages) * (np.arange(COLUMNS) == TABLE)
        pages = np.concatenate([pages, step.windowed.pages])
    return fields | {"pages": pages}


def _by_kind(spans: np.ndarray, prefix: str = "") -> Fields:
    is_single = spans[:, TOKENS] == 1
    return {prefix + "decodes": spans[is_single], prefix + "prefills": spans[~is_single]}


def pad(fields: Fields, bucket: Bucket) -> Fields:
    """Pad a step to a bucket that it fits. Padded spans have no tokens, and padded copies change nothing."""
    sizes = {
        **dict.fromkeys(["wanted", "decodes", "wanted_decodes"], bucket.rows),
        **dict.fromkeys(["prefills", "wanted_prefills"], bucket.prefills),
        **dict.fromkeys(["tiles", "wanted_tiles"], bucket.tiles),
        "copies": bucket.copies,
        "passes": bucket.passes,
        "sharers": LEVELS * bucket.tokens if bucket.passes else 0,
        "state_chunks": bucket.rows + bucket.prefills,
    }
    fillers = {"slots": -1, "copies": fields["copies"][0] if len(fields["copies"]) else 0}
    skips = bucket.rows < bucket.tokens
    if skips:  # the last layer writes the wanted tokens back, so none may come twice
        is_spare = np.ones(bucket.tokens, bool)
        is_spare[fields["wanted"]] = False
        fillers["wanted"] = np.flatnonzero(is_spare)[: bucket.rows - len(fields["wanted"])]
    padded = {}
    for name, field in fields.items():
        kind = name.removeprefix(WINDOWED)
        if kind == "pages":
            padded[name] = field
        elif skips or kind not in ("wanted_decodes", "wanted_prefills"):
            padded[name] = np.empty((sizes.get(kind, bucket.tokens), *field.shape[1:]), np.int32)
            padded[name][: len(field)] = field
            padded[name][len(field) :] = fillers.get(kind, 0)
    return padded


def _aligned(count: int) -> int:
    """Round a count up to 16 bytes, since Triton compiles a kernel again for a pointer that is not so aligned."""
    return (count + 3) // 4 * 4


def flatten(fields: Fields) -> np.ndarray:
    """Put a step's fields end to end, for one copy to the device."""
    flat = np.zeros(sum(_aligned(field.size) for field in fields.values()), np.int32)
    at = 0
    for field in fields.values():
        flat[at : at + field.size] = field.ravel()
        at += _aligned(field.size)
    return flat


def unflatten(flat: Tensor, fields: Fields, source: Step | None = None) -> DeviceStep:
    """Make a step of views of `flat`, in the fields' shapes."""
    views: dict[str, Any] = {}
    at = 0
    for name, field in fields.items():
        views[name] = flat[at:] if name == "pages" else flat[at : at + field.size].view(field.shape)
        at += _aligned(field.size)
    own = {name.removeprefix(WINDOWED): views.pop(name) for name in fields if name.startswith(WINDOWED)}
    windowed = DeviceStep(**views | own, source=source and source.windowed) if own else None
    return DeviceStep(**views, windowed=windowed, source=source)


def fill_in(token_ids: Tensor, drawn: Tensor) -> None:
    """Put the last step's tokens where this one was planned without them."""
    known = drawn[(-1 - token_ids).clamp(min=0)].clamp(min=0)
    token_ids.copy_(torch.where(token_ids < 0, known, token_ids))
