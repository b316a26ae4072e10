"""Tiny checkpoints, laid out as their families' makers publish them: older key names, shards and 16-bit weights."""

import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from .tiny import PAGED, make_tiny

_OWN_CODE = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
_LONGROPE = {"type": "longrope", "short_factor": [1.0] * 6, "long_factor": [2.0] * 6}
# What a family's config.json says otherwise than transformers now writes it. None removes a key.
CONFIGS = {
    "qwen2": {"use_sliding_window": False, "sliding_window": 32768},
    "gemma": {"hidden_act": "gelu", "hidden_activation": None},
    "gemma3": {
        "sliding_window_pattern": 2,
        "rope_local_base_freq": 10000.0,
        "rope_theta": 1e6,
        "rope_scaling": None,
    },
    "phi": {"partial_rotary_factor": 0.5},
    "phi3": _OWN_CODE
    | {"rope_scaling": _LONGROPE, "original_max_position_embeddings": 256, "sliding_window": 2047},
    "gpt-neox": {"rotary_pct": 0.25, "rotary_emb_base": 10000, "rope_theta": None},
    "bloom": {"n_embed": 48, "hidden_size": None, "num_attention_heads": 6, "n_head": None},
    "falcon": _OWN_CODE,
    "qwen3-next": {"full_attention_interval": 2},
    "lfm2": {"full_attn_idxs": [2]},
    **{
        name: {"layer_types": PAGED[name][1]["layer_types"]}
        for name in ("qwen3.5", "qwen3.5-moe", "granite4")
    },
}
# These were saved from the model without its head.
PREFIXES = {"gpt2": "transformer.", "bloom": "transformer.", "opt": "model."}
MASKS = {
    "gpt2": "h.0.attn.bias",
    "gpt-neox": "gpt_neox.layers.0.attention.bias",
    "gpt-j": "transformer.h.0.attn.bias",
}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2}
_QWEN_VISION = {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 16, "out_hidden_size": 48}
_PATCHES = _VISION | {"image_size": 16, "patch_size": 4}
# For each, the family of its text model, and the rest of its config.
WRAPPERS = {
    "gemma3": ("gemma3", {"vision_config": _PATCHES, "mm_tokens_per_image": 4}),
    "gemma4": ("gemma4", {"vision_config": _VISION | {"num_key_value_heads": 2, "head_dim": 8}}),
    "mistral3": ("mistral", {"vision_config": _PATCHES | {"model_type": "pixtral", "head_dim": 8}}),
    "idefics3": ("llama", {"vision_config": _PATCHES}),
    "smolvlm": ("llama", {"vision_config": _PATCHES}),
    "llava": ("llama", {"vision_config": _PATCHES | {"model_type": "clip_vision_model"}}),
    "qwen2_vl": (
        "qwen2",
        {"vision_config": {"depth": 1, "embed_dim": 16, "num_heads": 2, "hidden_size": 48}},
    ),
    "qwen2_5_vl": ("qwen2", {"vision_config": _QWEN_VISION}),
    "qwen3_vl": ("qwen3", {"vision_config": _QWEN_VISION}),
    "qwen3_vl_moe": ("qwen3-moe", {"vision_config": _QWEN_VISION}),
    "qwen3_5": ("qwen3.5", {"vision_config": _QWEN_VISION}),
    "qwen3_5_moe": ("qwen3.5-moe", {"vision_config": _QWEN_VISION}),
}


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    kept = {name: value for name, value in config.items() if name not in changes or value is not None}
    (folder / "config.json").write_text(json.dumps(kept))
    return folder


def make_published(folder: Path, family: str) -> Path:
    make_tiny(folder, family)
    rope = json.loads((folder / "config.json").read_text()).get("rope_parameters") or {}
    scaling = {name: value for name, value in rope.items() if name != "rope_theta"}
    older = {"dtype": None, "torch_dtype": "bfloat16", "layer_types": None, "rope_parameters": None}
    older |= {"rope_theta": rope.get("rope_theta"), "rope_scaling": scaling if "factor" in scaling else None}
    if family.startswith("gemma4"):  # which is newer than those names
        older = {"dtype": "bfloat16"}
    edit_config(folder, **older | CONFIGS.get(family, {}))
    (folder / "own.py").write_text(
        "raise SystemExit('transformers has this model, so its own code must not run')"
    )

    weights = load_file(folder / "model.safetensors")
    weights = {name.removeprefix(PREFIXES.get(family, "")): one.bfloat16() for name, one in weights.items()}
    if family in MASKS:
        weights[MASKS[family]] = torch.ones(1, 1, 8, 8, dtype=torch.uint8).tril()
    _save_in_shards(weights, folder)
    return folder


def make_wrapped(folder: Path, kind: str, text_changes=None, **changes) -> Path:
    """A model that also sees, around the tiny text model of its family."""
    family, rest = WRAPPERS[kind]
    text = transformers.AutoModelForCausalLM.from_pretrained(make_tiny(folder, family, **text_changes or {}))
    stated = text.config.to_dict() | {"architectures": None, "pad_token_id": 1}
    if "_vl" in kind:
        del stated["model_type"]
        half = (stated.get("head_dim") or 12) // 2
        stated["rope_parameters"] |= {"mrope_section": [half - 4, 2, 2]}
    tied = {"tie_word_embeddings": text.config.tie_word_embeddings}
    config = transformers.AutoConfig.for_model(kind, text_config=stated, **rest | tied | changes)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * 0.2
    model.get_decoder().load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    model.save_pretrained(folder)
    weights = load_file(folder / "model.safetensors")
    if kind == "qwen3_vl_moe":
        weights |= {
            name: one.mT.contiguous() for name, one in model.state_dict().items() if ".experts." in name
        }
    _save_in_shards(weights, folder)
    return folder


def _save_in_shards(weights, folder):
    (folder / "model.safetensors").unlink()
    files = {name: f"model-0000{index % 2 + 1}-of-00002.safetensors" for index, name in enumerate(weights)}
    for file in set(files.values()):
        save_file(
            {name: weights[name] for name in files if files[name] == file}, folder / file, {"format": "pt"}
        )
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
