"""The shapes of published models, for compiling kernels and for benchmarks on random weights."""

import transformers

_QWEN = {"vocab_size": 151_936, "head_dim": 128, "num_key_value_heads": 8, "max_position_embeddings": 40_960}
_MIXTURE = {
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}
# The family, the width, the MLP's width, the layers, the heads, and whatever else differs from the family's defaults.
SHAPES = {
    "llama-8b": ("llama", 4096, 14_336, 32, 32, _QWEN | {"vocab_size": 128_256}),
    "qwen3-0.6b": ("qwen3", 1024, 3072, 28, 16, _QWEN | {"tie_word_embeddings": True}),
    "qwen3-4b": ("qwen3", 2560, 9728, 36, 32, _QWEN | {"tie_word_embeddings": True}),
    "qwen3-8b": ("qwen3", 4096, 12_288, 36, 32, _QWEN),
    "qwen2-7b": ("qwen2", 3584, 18_944, 28, 28, _QWEN | {"num_key_value_heads": 4}),
    "phi3-mini": ("phi3", 3072, 8192, 32, 32, {}),
    "qwen3-30b-a3b": ("qwen3_moe", 2048, 6144, 48, 32, _QWEN | _MIXTURE),
    "gpt-oss-20b": ("gpt_oss", 2880, 2880, 24, 64, {"num_local_experts": 32}),
    "gemma3-4b": ("gemma3_text", 2560, 10_240, 34, 8, {"num_key_value_heads": 4, "sliding_window": 1024}),
    "gemma4": ("gemma4_text", 2304, 9216, 30, 8, {}),
    "qwen3.5-4b": ("qwen3_5_text", 2560, 9216, 32, 16, {"num_key_value_heads": 4}),
}


def published_config(name, **changes):
    family, *sizes, others = SHAPES[name]
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    return transformers.AutoConfig.for_model(
        family, **dict(zip(names, sizes, strict=True)) | others | changes
    )
