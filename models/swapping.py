"""Swapping a model's hot modules for faster kernels, by what they compute."""

from typing import Any

from torch import nn
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from .config import sliding_window
from .kernels import Attention, Heads, Kernels
from .llama import is_llama_shaped
from .mapping import consuming


def swap_modules(model: Any, layers: nn.ModuleList, kernels: Kernels) -> dict[int, Attention]:
    """Leave the model holding nothing of the file. Returns the fused layers' attention."""
    config = model.config.get_text_config()
    _drop_idle_key_bias(layers)
    attentions = {}
    for index in range(len(layers)):
        if is_llama_shaped(layers[index]):
            source: Any = layers[index].self_attn
            shape = (config.num_attention_heads, config.num_key_value_heads, source.head_dim)
            attentions[index] = kernels.attention(
                Heads(*shape, source.scaling, sliding_window(config, index))
            )
            with consuming(layers[index].parameters()):
                layers[index] = kernels.fused_layer(
                    layers[index], attentions[index], index == len(layers) - 1
                )

    head = model.get_output_embeddings()
    for name in [name for name, _ in model.named_modules()]:
        module = model.get_submodule(name)
        if type(module) in (nn.Linear, Conv1D):
            with consuming([module.weight]):
                weight = module.weight.T if type(module) is Conv1D else module.weight
                model.set_submodule(name, kernels.linear(weight, module.bias, module is head))
        elif type(module) is NewGELUActivation:
            model.set_submodule(name, nn.GELU(approximate="tanh"))

    kernels.adopt(model, layers)
    return attentions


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
