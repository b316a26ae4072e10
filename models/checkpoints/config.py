"""What a checkpoint's configuration says about the model."""

from pathlib import Path
from typing import Any

from transformers import AutoConfig

from ..errors import NotPageable, WorkerLacks

DEFAULT_CONTEXT = 2048  # for models that state no limit, such as those with ALiBi


def load_config(folder: Path, trust_remote_code: bool) -> Any:
    try:
        return AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except ValueError as error:
        if "trust_remote_code" not in str(error):
            raise
        raise WorkerLacks(
            "it brings its own code, which runs only on a worker started with --trust-remote-code"
        ) from error


def context_length(config: Any) -> int:
    config = config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Beyond this length LongRoPE switches frequencies for the whole batch, short rows included.
        return rope.get("original_max_position_embeddings") or config.original_max_position_embeddings
    for name in ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length"):
        if length := getattr(config, name, None):
            return length
    return DEFAULT_CONTEXT


def sliding_window(config: Any, layer: int) -> int | None:
    """Read from the config, since some families do not pass the window to their attention function."""
    kinds = getattr(config, "layer_types", None)
    if kinds and kinds[layer] == "full_attention":
        return None
    if kinds and kinds[layer] != "sliding_attention":
        raise NotPageable(f"it has {kinds[layer]} layers")
    return getattr(config, "sliding_window", None)
