"""A step as the GPU kernels read it. It travels in one buffer, and so in one copy."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..step import Step

SPAN_TOKENS = 64  # of one chunk that share each pass over its keys


@dataclass(frozen=True, slots=True)
class DeviceStep:
    """As in Step. A span is [first token, tokens, its position, where its page table starts]."""

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens]; -1 for padding, whose keys go nowhere
    wanted: Tensor  # [outputs]
    copies: Tensor  # [copies, 2]
    decodes: Tensor  # [spans, 4] the chunks of one token; padding has no tokens
    prefills: Tensor  # [spans, 4] the other chunks, cut up
    pages: Tensor  # [pages], last so that its length moves nothing else
    source: Step | None = None  # as the host has it, for plain attention


@dataclass(frozen=True, slots=True)
class Bucket:
    """The sizes that a step is padded to, so that one graph serves many steps."""

    tokens: int
    decodes: int
    prefills: int = 0
    copies: int = 0


def lay_out(step: Step) -> list[np.ndarray]:
    """DeviceStep's tensors."""
    counts = np.diff(step.starts)
    pieces = (counts + SPAN_TOKENS - 1) // SPAN_TOKENS
    chunks = np.repeat(np.arange(len(counts)), pieces)
    offsets = (np.arange(len(chunks)) - np.repeat(pieces.cumsum() - pieces, pieces)) * SPAN_TOKENS
    first = step.starts[chunks] + offsets
    tokens = np.minimum(counts[chunks] - offsets, SPAN_TOKENS)
    spans = np.stack([first, tokens, step.positions[first], step.page_starts[chunks]], axis=1)
    spans = spans[np.argsort(-spans[:, 2], kind="stable")]  # the latest, and so slowest, start first
    decodes = spans[spans[:, 1] == 1]
    prefills = spans[spans[:, 1] > 1]
    return [
        step.token_ids,
        step.positions,
        step.slots,
        step.wanted,
        step.copies,
        decodes,
        prefills,
        step.pages,
    ]


def pad(fields: list[np.ndarray], bucket: Bucket) -> list[np.ndarray] | None:
    """None if they do not fit the bucket. A copy is padded by making the first again, or one that changes nothing."""
    copies = fields[4]
    sizes = [bucket.tokens] * 4 + [bucket.copies, bucket.decodes, bucket.prefills, len(fields[-1])]
    fillers = [0, 0, -1, 0, copies[0] if len(copies) else 0, 0, 0, 0]
    if any(len(field) > size for field, size in zip(fields, sizes, strict=True)):
        return None
    return [
        np.concatenate([field, np.full((size - len(field), *field.shape[1:]), filler, np.int32)])
        for field, size, filler in zip(fields, sizes, fillers, strict=True)
    ]


def _aligned(count: int) -> int:
    """Triton compiles a kernel again for a pointer that is not a multiple of 16 bytes."""
    return (count + 3) // 4 * 4


def flatten(fields: list[np.ndarray]) -> np.ndarray:
    """The fields end to end, for one copy to the device."""
    flat = np.zeros(sum(_aligned(field.size) for field in fields), np.int32)
    at = 0
    for field in fields:
        flat[at : at + field.size] = field.ravel()
        at += _aligned(field.size)
    return flat


def unflatten(flat: Tensor, fields: list[np.ndarray], source: Step | None = None) -> DeviceStep:
    """Views of `flat`, in the fields' shapes."""
    views = []
    at = 0
    for field in fields[:-1]:
        views.append(flat[at : at + field.size].view(field.shape))
        at += _aligned(field.size)
    views.append(flat[at:])
    return DeviceStep(*views, source=source)


def fill_in(token_ids: Tensor, drawn: Tensor) -> None:
    """Put the last step's tokens where this one was planned without them."""
    known = drawn[(-1 - token_ids).clamp(min=0)].clamp(min=0)
    token_ids.copy_(torch.where(token_ids < 0, known, token_ids))
