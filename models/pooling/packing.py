"""Run a padded batch through a transformers model, with no padding inside its layers.

The embeddings and the head see the batch as they always do, so every family's positions and pooling stay its own. Hooks
take the padding out before the first layer, and put it back after the last.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

from ..hardware.transfers import upload

ATTENTION = "batchline_packed"  # its name to transformers
_WINDOWS = ("sliding_window", "local_attention", "attention_window", "attention_chunk_size", "window_size")


class Packing:
    """Say where the tokens of texts that are padded on the right lie, once they are put end to end.

    All of it is worked out on the host, so nothing waits for a GPU.
    """

    def __init__(self, lengths: list[int], place: torch.device) -> None:
        self.longest = max(lengths)
        self._real = np.arange(self.longest) < np.array(lengths)[:, None]
        self.real = upload(self._real, place)  # [texts, longest]
        self.starts = upload(np.cumsum([0, *lengths], dtype=np.int32), place)  # [texts + 1], when packed
        self._places = upload(np.flatnonzero(self._real), place)  # [tokens], when padded

    def pad(self, rows: list[list[int]], filler: int) -> Tensor:
        """Put a number for each token of each text on the device, as [texts, longest]."""
        padded = np.full(self._real.shape, filler, np.int64)
        padded[self._real] = list(chain.from_iterable(rows))
        return upload(padded, self.real.device)

    def pack(self, padded: Tensor) -> Tensor:
        """Take the padding out, from [texts or 1, longest, …] to [tokens, …]."""
        return padded.expand(*self.real.shape, *padded.shape[2:]).flatten(0, 1).index_select(0, self._places)

    def unpack(self, packed: Tensor) -> Tensor:
        """Put zeros back as padding, from [tokens, …] to [texts, longest, …]."""
        padded = packed.new_zeros(self._real.size, *packed.shape[1:])
        return padded.index_copy_(0, self._places, packed).unflatten(0, self.real.shape)


class Window(NamedTuple):
    """Say how many tokens before and after its own a token attends to. -1 stands for all that its text has."""

    before: int
    after: int


WHOLE_TEXT = Window(-1, -1)
CAUSAL = Window(-1, 0)
# Attends within each text. It takes queries, keys and values as [tokens, heads, size], and last the scale of the
# scores. It returns [tokens, heads, size].
Attention = Callable[[Tensor, Tensor, Tensor, Packing, Window, float], Tensor]


def windows_of(config: Any) -> list[int]:
    """List the sizes of any windows that a model's attention has, by whatever names its family gives them."""
    windows = [getattr(config, name, None) for name in _WINDOWS]
    return [window for window in windows if isinstance(window, int) and window > 0]


@contextmanager
def packed(model: Any, layers: nn.ModuleList, packing: Packing, attention: Attention) -> Iterator[None]:
    """Pack the layers' tokens for one call of a model. A family that mixes them otherwise goes wrong, so try it."""
    tables: dict[Tensor, Tensor] = {}  # each rotary table, packed

    def enter(layer: nn.Module, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if layer is layers[0]:
            args = (packing.pack(args[0])[None], *args[1:])
        if rotary := options.get("position_embeddings"):
            tables.update({table: packing.pack(table)[None] for table in rotary if table not in tables})
            options["position_embeddings"] = tuple(tables[table] for table in rotary)
        return args, options | {"packing": packing, "packed_attention": attention}

    def leave(_layer: nn.Module, _args: Any, output: Any) -> Any:
        if isinstance(output, Tensor):
            return packing.unpack(output[0])
        return (packing.unpack(output[0][0]), *output[1:])

    config = model.config.get_text_config()
    with ExitStack() as hooks:
        hooks.callback(setattr, config, "_attn_implementation", config._attn_implementation)
        config._attn_implementation = ATTENTION
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(enter, with_kwargs=True))
        hooks.enter_context(layers[-1].register_forward_hook(leave))
        yield


@contextmanager
def masks_unread() -> Iterator[None]:
    """Have transformers always build a padded batch's mask. To see that it needs none, it would wait for the GPU."""
    always = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    with ExitStack() as overrides:
        for name in ("sdpa", "eager"):
            build = ALL_MASK_ATTENTION_FUNCTIONS[name]
            ALL_MASK_ATTENTION_FUNCTIONS[name] = lambda build=build, **options: build(**options | always)
            overrides.callback(ALL_MASK_ATTENTION_FUNCTIONS.pop, name)
        yield


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, packing: Packing, **options: Any
) -> tuple[Tensor, None]:
    """Attend within each text, for transformers: from [1, heads, tokens, size] to [1, tokens, heads, size]."""
    if options.get("softcap") or options.get("s_aux") is not None:
        raise NotImplementedError("packed attention is plain attention")
    causal = module.is_causal if options.get("is_causal") is None else options["is_causal"]
    window = CAUSAL if causal else WHOLE_TEXT
    if (size := options.get("sliding_window")) and size < packing.longest:  # it counts a token's own place
        window = Window(size - 1, 0 if causal else size - 1)
    scale = options.get("scaling") or query.shape[3] ** -0.5
    parts = (part[0].transpose(0, 1) for part in (query, key, value))
    return options["packed_attention"](*parts, packing, window, scale)[None], None


AttentionInterface.register(ATTENTION, _attend)
