"""Swapping a model's hot modules for the CPU kernels."""

from typing import Any

import numba
import torch
from torch import nn
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from ..config import sliding_window
from .attention import PagedAttention
from .layer import FusedLayer
from .matmul import PackedHead, PackedLinear
from .memory import keep_freed_memory


def use_threads(count: int) -> None:
    numba.set_num_threads(min(count, numba.config.NUMBA_NUM_THREADS))  # pyright: ignore
    torch.set_num_threads(numba.get_num_threads())


def swap_modules(model: Any, layers: nn.ModuleList) -> dict[int, PagedAttention]:
    """Leave the model computing in float32 and holding nothing of the file. Returns the fused layers' attention."""
    config = model.config.get_text_config()
    attentions = {}
    for index in range(len(layers)):
        if FusedLayer.can_replace(layers[index]):
            source: Any = layers[index].self_attn
            shape = (config.num_attention_heads, config.num_key_value_heads, source.head_dim)
            attentions[index] = PagedAttention(*shape, source.scaling, sliding_window(config, index), None)
            layers[index] = FusedLayer(layers[index], attentions[index])

    head = model.get_output_embeddings()
    for name in [name for name, _ in model.named_modules()]:
        module = model.get_submodule(name)
        if type(module) is nn.Linear and module is head:
            model.set_submodule(name, PackedHead(module.weight, module.bias))
        elif type(module) is nn.Linear:
            model.set_submodule(name, PackedLinear(module.weight, module.bias))
        elif type(module) is Conv1D:
            model.set_submodule(name, PackedLinear(module.weight.T, module.bias))
        elif type(module) is NewGELUActivation:
            model.set_submodule(name, nn.GELU(approximate="tanh"))

    for module in model.modules():
        # A plain table is as exact in its stored type, at half the size.
        narrow = type(module) is nn.Embedding
        if narrow:
            module.register_forward_hook(lambda _module, _ids, rows: rows.float())
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            widen = tensor.is_floating_point() and not narrow
            tensor.data = tensor.data.to(torch.float32 if widen else tensor.dtype, copy=True)
    keep_freed_memory()
    return attentions
