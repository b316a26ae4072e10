"""Tensor parallelism: the ranks of a stage each hold some of its attention heads and MLP units."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..errors import ModelError

# Between their linear layers, nothing in these mixes one head or unit with another.
FAMILIES = (
    *("bloom", "gemma", "gemma2", "gemma3_text", "gpt2", "gpt_neox", "gptj", "llama", "mistral", "opt"),
    *("persimmon", "phi", "phi3", "qwen2", "qwen3"),
)
# What a linear layer's outputs are made of, end to end: query heads, key heads or MLP units.
_OPENING = {
    **dict.fromkeys(("q_proj", "query_key_value"), "q"),
    **dict.fromkeys(("k_proj", "v_proj"), "k"),
    **dict.fromkeys(("qkv_proj", "c_attn"), "qkk"),
    **dict.fromkeys(("gate_proj", "up_proj", "fc1", "fc_in", "c_fc", "dense_h_to_4h"), "u"),
    "gate_up_proj": "uu",
}


@dataclass(frozen=True)
class Share:
    """A rank's place among its stage's."""

    index: int = 0
    count: int = 1
    reduce: Callable[[Tensor], object] | None = None

    def of(self, total: int) -> slice:
        """With fewer key heads than ranks, several ranks hold the same one."""
        start = total * self.index // self.count
        return slice(start, max(total * (self.index + 1) // self.count, start + 1))

    def size(self, total: int) -> int:
        return len(range(total)[self.of(total)])

    def add_up(self, tensor: Tensor) -> Tensor:
        """Sum it over the stage's ranks, in place."""
        if self.reduce and tensor.numel():
            self.reduce(tensor)
        return tensor


WHOLE = Share()


def _heads(config: Any) -> tuple[int, int]:
    return config.num_attention_heads, getattr(
        config, "num_key_value_heads", None
    ) or config.num_attention_heads


def check_split(config: Any, ranks: int) -> None:
    if ranks == 1:
        return
    config = config.get_text_config()
    if config.model_type not in FAMILIES:
        raise ModelError(
            f"--tensor {ranks} cannot split a {config.model_type} model. Only --tensor 1 would work"
        )
    heads, keys = _heads(config)
    sizes = [n for n in range(1, heads + 1) if not heads % n and not (keys % n and n % keys)]
    if ranks not in sizes:
        raise ModelError(
            f"--tensor {ranks} does not divide its {heads} attention heads and {keys} key heads. "
            f"These sizes would work: {', '.join(map(str, sizes))}"
        )


class _Spread(nn.Module):
    """Puts this rank's outputs among zeros, so that the model's own code sees the shapes that it expects."""

    def __init__(self, inner: nn.Module, spans: list[slice], width: int) -> None:
        super().__init__()
        self.inner, self.spans, self.width = inner, spans, width

    def forward(self, x: Tensor) -> Tensor:
        own = self.inner(x)
        whole = own.new_zeros(*own.shape[:-1], self.width)
        for span, part in zip(self.spans, own.split([s.stop - s.start for s in self.spans], -1), strict=True):
            whole[..., span] = part
        return whole


class _Gather(nn.Module):
    def __init__(self, inner: nn.Module, span: slice, share: Share) -> None:
        super().__init__()
        self.inner, self.span, self.share = inner, span, share

    def forward(self, x: Tensor) -> Tensor:
        return self.share.add_up(self.inner(x[..., self.span]))


def _linear(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    linear = nn.Linear(1, 1, bias=False, device="meta")
    linear.weight = nn.Parameter(weight, requires_grad=False)
    linear.register_parameter("bias", None if bias is None else nn.Parameter(bias, requires_grad=False))
    return linear


def _spans(parts: str, width: int, config: Any, share: Share) -> list[slice]:
    heads, keys = _heads(config)
    counts = [{"q": heads, "k": keys, "u": width // len(parts)}[part] for part in parts]
    unit, spans = width // sum(counts), []
    for index, count in enumerate(counts):
        own, before = share.of(count), sum(counts[:index])
        spans.append(slice((before + own.start) * unit, (before + own.stop) * unit))
    return spans


def shard_layer(layer: nn.Module, config: Any, share: Share, fused: bool) -> None:
    """A fused layer takes the bare slices. Any other goes on running its own code."""
    for name, module in list(layer.named_modules()):
        if share.count == 1 or type(module) not in (nn.Linear, Conv1D):
            continue
        source: Any = module
        weight, bias = source.weight.T if type(module) is Conv1D else source.weight, source.bias
        if parts := _OPENING.get(name.rpartition(".")[2]):
            spans = _spans(parts, len(weight), config, share)
            own = [
                None if one is None else torch.cat([one[span] for span in spans]) for one in (weight, bias)
            ]
            inner = _linear(*own)  # pyright: ignore[reportArgumentType]
            wrapped = _Spread(inner, spans, len(weight))
        else:  # it closes the attention or the MLP, and one rank adds its bias
            [span] = _spans("q" if "att" in name else "u", weight.shape[1], config, share)
            inner = _linear(weight[:, span].clone(), None if share.index else bias)
            wrapped = _Gather(inner, span, share)
        layer.set_submodule(name, inner if fused else wrapped)


def shard_embedding(table: Any, share: Share) -> None:
    """Each rank looks up its own part of the vocabulary."""
    if share.count == 1 or not isinstance(table, nn.Embedding):
        return
    own, look_up = share.of(table.num_embeddings), table.forward
    table.weight, table.padding_idx = nn.Parameter(table.weight[own], requires_grad=False), None

    def forward(input: Tensor) -> Tensor:
        held = input.clamp(own.start, own.stop - 1)
        return share.add_up(look_up(held - own.start).float() * (held == input)[..., None]).to(
            table.weight.dtype
        )

    table.forward = forward
