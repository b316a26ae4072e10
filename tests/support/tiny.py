"""Tiny checkpoints with random weights, made without the network."""

from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

VOCABULARY = 400
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}[{{ message.role }}] {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
_TEXT = (
    "The quick brown fox jumps over the lazy dog. A farmer carried the basket to the market near the river, "
    "and then the teacher opened the window. Classify this review as positive or negative: row number one."
)
_SHAPE = {"hidden_size": 48, "num_hidden_layers": 4, "num_attention_heads": 4, "max_position_embeddings": 512}
_MLP = _SHAPE | {"intermediate_size": 88}
_GROUPED = _MLP | {"num_key_value_heads": 2}

PAGED = {
    "llama": ("llama", _GROUPED | {"attention_bias": True}),
    "llama3-rope": (
        "llama",
        _GROUPED
        | {
            "tie_word_embeddings": True,
            "head_dim": 80,
            "rope_parameters": {
                "rope_type": "llama3",
                "rope_theta": 5e5,
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 64,
            },
        },
    ),
    "qwen2": ("qwen2", _GROUPED | {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 2}),
    "qwen3": ("qwen3", _GROUPED | {"head_dim": 32}),
    "mistral": ("mistral", _GROUPED | {"sliding_window": 19}),
    "mixtral": ("mixtral", _GROUPED | {"num_local_experts": 4}),
    "qwen3-moe": (
        "qwen3_moe",
        _GROUPED
        | {
            "head_dim": 16,
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 20,
            "norm_topk_prob": True,
        },
    ),
    "gemma": ("gemma", _MLP | {"num_key_value_heads": 1, "head_dim": 16}),
    "gemma2": (
        "gemma2",
        _GROUPED
        | {
            "head_dim": 16,
            "sliding_window": 24,
            "attn_logit_softcapping": 2.0,
            "final_logit_softcapping": 3.0,
            "query_pre_attn_scalar": 8,
        },
    ),
    "gemma3": (
        "gemma3_text",
        _GROUPED
        | {"head_dim": 16, "sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"] * 2},
    ),
    "phi": ("phi", _MLP),
    "phi3": ("phi3", _GROUPED),
    "gpt2": ("gpt2", _SHAPE),
    "gpt-neox": ("gpt_neox", _MLP | {"hidden_size": 64}),
    "gpt-j": ("gptj", _SHAPE | {"rotary_dim": 8}),
    "opt": ("opt", _SHAPE | {"ffn_dim": 88}),
    "opt-projected": (
        "opt",
        _SHAPE | {"ffn_dim": 88, "word_embed_proj_dim": 32, "do_layer_norm_before": False},
    ),
    "persimmon": ("persimmon", _MLP),
    "bloom": ("bloom", {"hidden_size": 48, "n_layer": 4, "n_head": 6}),  # not a power of two, for its slopes
}
_DELTA = _GROUPED | {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 20,
}
_SHARED_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 40,
}
_MAMBA = {"mamba_n_heads": 6, "mamba_d_head": 16, "mamba_d_state": 10, "mamba_chunk_size": 16}
_GEMMA4 = _GROUPED | {
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 24,
    "final_logit_softcapping": 3.0,
    "vocab_size_per_layer_input": VOCABULARY,
}
HYBRIDS = {
    "qwen3.5": ("qwen3_5_text", _DELTA),
    "qwen3.5-moe": ("qwen3_5_moe_text", _DELTA | _SHARED_EXPERTS),
    "qwen3-next": ("qwen3_next", _DELTA | _SHARED_EXPERTS),
    "granite4": (
        "granitemoehybrid",
        _GROUPED
        | _MAMBA
        | {"layer_types": ["mamba", "mamba", "attention", "mamba"], "shared_intermediate_size": 40},
    ),
    "nemotron-h": (
        "nemotron_h",
        {name: value for name, value in _GROUPED.items() if name != "num_hidden_layers"}
        | {"hybrid_override_pattern": "M-*M", "head_dim": 16, "chunk_size": 16}
        | {"mamba_num_heads": 6, "mamba_head_dim": 16, "ssm_state_size": 10, "n_groups": 2},
    ),
    "lfm2": (
        "lfm2",
        _GROUPED | {"layer_types": ["conv", "conv", "full_attention", "conv"], "conv_bias": True},
    ),
}
PAGED |= HYBRIDS | {
    # As the small ones are: embeddings for each layer, and last layers that use earlier ones' keys.
    "gemma4": (
        "gemma4_text",
        _GEMMA4
        | {
            "num_hidden_layers": 6,
            "layer_types": ["sliding_attention", "full_attention"] * 3,
            "hidden_size_per_layer_input": 8,
            "num_kv_shared_layers": 2,
        },
    ),
    "gemma4-moe": (
        "gemma4_text",
        _GEMMA4
        | {"layer_types": ["sliding_attention", "full_attention"] * 2, "hidden_size_per_layer_input": 0}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 24},
    ),
}
GENERAL = {
    "falcon": ("falcon", _SHAPE),
    "gpt-neo": ("gpt_neo", _SHAPE | {"attention_types": [[["global", "local"], 2]], "window_size": 16}),
    "mamba": ("mamba", {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4}),
}


def make_tokenizer():
    inner = Tokenizer(models.BPE())
    inner.pre_tokenizer, inner.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY - 30,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=alphabet,
        show_progress=False,
    )
    inner.train_from_iterator([_TEXT], trainer)
    inner.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )


def save_sentencepiece(folder):
    bytes_ = [f"<0x{byte:02X}>" for byte in range(256)]
    words = ["<unk>", "</s>", *bytes_, *"▁abcdefghijklmnopqrstuvwxyz", "▁t", "he", "▁the"]
    vocabulary = {word: index for index, word in enumerate(words)}
    backend = Tokenizer(models.BPE(vocabulary, [("▁", "t"), ("h", "e"), ("▁t", "he")], byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(folder)
    return folder


def make_tiny(folder: Path, family: str = "llama", seed: int = 0, **changes) -> Path:
    kind, shape = (PAGED | GENERAL)[family]
    changes = {name: list(value) if type(value) is tuple else value for name, value in changes.items()}
    ids = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **shape | ids | changes)
    )
    with torch.no_grad():
        # As initialised, attention is flat and every norm and bias is neutral, which would hide mistakes.
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * (
                0.2 if parameter.ndim == 1 else parameter.shape[-1] ** -0.5
            )
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder
