"""Swapping a model's hot modules for faster kernels, by what they compute."""

from typing import Any

from torch import nn
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from ..checkpoints.config import sliding_window
from ..families.llama import is_llama_shaped
from ..kernels import Attention, Heads, Kernels
from ..splitting.tensor import Share, shard_embedding, shard_layer
from .mapping import consuming


def swap_modules(model: Any, layers: nn.ModuleList, kernels: Kernels, share: Share) -> dict[int, Attention]:
    """Leave the model holding only this rank's share, and nothing of the file. Returns the fused layers' attention."""
    config = model.config.get_text_config()
    _drop_idle_key_bias(layers)
    attentions = {}
    for index in range(len(layers)):
        layer: Any = layers[index]
        with consuming(layer.parameters()):
            shard_layer(layer, config, share, fused := is_llama_shaped(layer))
            if fused:
                counts = share.size(config.num_attention_heads), share.size(config.num_key_value_heads)
                source, window = layer.self_attn, sliding_window(config, index)
                attentions[index] = kernels.attention(Heads(*counts, source.head_dim, source.scaling, window))
                layers[index] = kernels.fused_layer(layer, attentions[index], index == len(layers) - 1, share)
            else:
                _swap_linears(layer, kernels, None)

    _swap_linears(model, kernels, model.get_output_embeddings())
    shard_embedding(model.get_input_embeddings(), share)
    kernels.adopt(model, layers)
    return attentions


def _swap_linears(parent: nn.Module, kernels: Kernels, head: nn.Module | None) -> None:
    for name in [name for name, _ in parent.named_modules()]:
        module: Any = parent.get_submodule(name)
        if type(module) in (nn.Linear, Conv1D):
            with consuming([module.weight]):
                weight = module.weight.T if type(module) is Conv1D else module.weight
                parent.set_submodule(name, kernels.linear(weight, module.bias, module is head))
        elif type(module) is NewGELUActivation:
            parent.set_submodule(name, nn.GELU(approximate="tanh"))


def _drop_idle_key_bias(layers: nn.Module) -> None:
    """A key's bias outside its rotary part adds the same to every score, so it changes only the rounding.
    In Pythia it adds tens of thousands."""
    for module in layers.modules():
        attention: Any = module
        if (
            type(module).__name__ == "GPTNeoXAttention"
            and (bias := attention.query_key_value.bias) is not None
        ):
            bias.data = bias.clone()  # off the file, whose pages may be dropped
            bias.view(-1, 3, attention.head_size)[:, 1, attention.rotary_ndims :] = 0
