"""What a checkpoint's configuration says about the model."""

import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto import modeling_auto

from ..errors import ModelError, NotPageable, WorkerLacks
from ..pooling.tasks import pooling_task
from .files import read_json
from .quantisation import read_scheme

DEFAULT_CONTEXT = 2048  # for models that state no limit, such as those with ALiBi
# Models that also see, and whose text model is whole without the rest.
WRAPPERS = ("gemma3", "mistral3")
_OTHER_TASKS = re.compile("MaskedLM|Classification|Answering|PreTraining|Reward")  # in an architecture's name


def load_config(folder: Path, trust_remote_code: bool) -> Any:
    """The config of the model that we run. Raises ModelError for one that we cannot, and reads no weights."""
    stated = read_json(folder / "config.json")
    scheme = read_scheme(folder)
    own_code = _needs_own_code(stated)
    if own_code and not trust_remote_code:
        raise WorkerLacks(
            "it brings its own code, which runs only on a worker started with --trust-remote-code"
        )
    if not own_code and not _is_known(stated):
        kind = stated.get("model_type")
        if not kind:
            raise ModelError("its config.json has no model_type, so it is not a transformers checkpoint")
        raise ModelError(
            f"transformers {transformers.__version__} does not know its type, {str(kind)[:60]!r}"
        )
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=own_code)
    if not own_code:
        vars(config).pop("auto_map", None)  # or a worker that trusts it would prefer it to transformers' own
    config.quantisation = config.get_text_config().quantisation = scheme and asdict(scheme)  # for sizing
    if pooling_task(folder, config):
        return config
    if config.model_type in WRAPPERS:
        config = _text_model_of(config)
    if _OTHER_TASKS.search(str(config.architectures)) or not (own_code or _generates_text(config)):
        name = (config.architectures or [config.model_type])[0]
        raise ModelError(
            f"it is a {name}, which neither continues nor classifies text, and is no sentence-transformers checkpoint"
        )
    return config


def _is_known(stated: dict[str, Any]) -> bool:
    return str(stated.get("model_type")) in transformers.CONFIG_MAPPING


def _needs_own_code(stated: dict[str, Any]) -> bool:
    """Many checkpoints still carry the code that they needed before transformers had their model."""
    is_native = _is_known(stated) and all(
        hasattr(transformers, name) for name in stated.get("architectures") or ()
    )
    return bool(stated.get("auto_map")) and not is_native


def _text_model_of(wrapper: Any) -> Any:
    text = wrapper.get_text_config()
    text.dtype = text.dtype or wrapper.dtype
    text.eos_token_id = getattr(wrapper, "eos_token_id", None) or text.eos_token_id
    # How the wrapper's weights are named: as published, and as transformers has them.
    text.wrapped_names = {
        r"^language_model\.model\.": "model.",
        r"^language_model\.lm_head\.": "lm_head.",
        r"^model\.language_model\.": "model.",
    }
    return text


def _generates_text(config: Any) -> bool:
    if config.is_encoder_decoder:
        return config.model_type in modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
    is_encoder = config.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    if is_encoder and not getattr(config, "is_decoder", False):
        return False
    return config.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES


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
