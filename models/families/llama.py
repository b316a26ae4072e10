"""Recognise the decoder layer that Llama, Mistral, Qwen and their mixtures share, which can run as two blocks."""

from typing import Any

from ..experts import is_experts
from ..operations import BlockNames, Operation
from ..quantised import can_join

_FAMILIES = ("Llama", "Mistral", "Mixtral", "Qwen2", "Qwen2Moe", "Qwen3", "Qwen3Moe")
_CLASSES = {f"{family}DecoderLayer" for family in _FAMILIES}
_NAMES = {
    Operation.ATTENTION_BLOCK: BlockNames(
        norm="input_layernorm",
        module="self_attn",
        opening=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        closing="self_attn.o_proj",
    ),
    Operation.MLP_BLOCK: BlockNames(
        norm="post_attention_layernorm",
        module="mlp",
        opening=("mlp.gate_proj", "mlp.up_proj"),
        closing="mlp.down_proj",
    ),
    Operation.MIXTURE_BLOCK: BlockNames(
        norm="post_attention_layernorm", module="mlp", opening=(), closing="mlp.experts"
    ),
}


def block_names(layer: Any) -> dict[Operation, BlockNames]:
    """Name a layer's two blocks in their order, or none if it must run as transformers' own code."""
    kind = type(layer)
    if kind.__name__ not in _CLASSES or not kind.__module__.startswith("transformers."):
        return {}
    if hasattr(layer.mlp, "experts"):
        second, known = Operation.MIXTURE_BLOCK, is_experts(layer.mlp.experts)
    else:
        second, known = Operation.MLP_BLOCK, layer.self_attn.config.hidden_act == "silu"
    blocks = {operation: _NAMES[operation] for operation in (Operation.ATTENTION_BLOCK, second)}
    stacks = ([layer.get_submodule(name).weight for name in names.opening] for names in blocks.values())
    return blocks if known and all(map(can_join, stacks)) else {}
