"""Tiny mixtures of experts with random weights. transformers saves each in the layout that its family publishes."""

from unittest.mock import patch

from . import tiny

_SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "num_experts_per_tok": 2,
}
_QWEN = _SHAPE | {"num_experts": 5, "moe_intermediate_size": 96}
MIXTURES = {
    "mixtral": _SHAPE | {"num_local_experts": 4},
    "qwen3_moe": _QWEN | {"norm_topk_prob": True, "num_hidden_layers": 3, "mlp_only_layers": [1]},
    "qwen2_moe": _QWEN | {"shared_expert_intermediate_size": 32},
    "gpt_oss": _SHAPE
    | {
        "num_local_experts": 4,
        "head_dim": 16,
        "sliding_window": 20,
        "swiglu_limit": 1.5,
        "max_position_embeddings": 131072,
    },
    "granitemoe": _SHAPE | {"num_local_experts": 6, "residual_multiplier": 0.5, "attention_multiplier": 0.2},
    "olmoe": _QWEN | {"hidden_act": "gelu"},  # a gate that the kernels do not fuse
}


def make_mixture(folder, kind, **changes):
    with patch.dict(tiny.PAGED, {kind: (kind, MIXTURES[kind])}):
        return tiny.make_tiny(folder, kind, **changes)
