"""Text to vectors, as a sentence-transformers checkpoint describes it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from ..checkpoints.files import embeds, read_json
from ..errors import ModelError

# Each takes the tokens' vectors [texts, tokens, width] and which of them are real [texts, tokens, 1].
_POOLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda x, _: x[:, 0],
    "max": lambda x, real: x.masked_fill(real == 0, -torch.inf).amax(1),
    "mean": lambda x, real: (x * real).sum(1) / real.sum(1),
    "mean_sqrt_len": lambda x, real: (x * real).sum(1) / real.sum(1).sqrt(),
    "weightedmean": lambda x, real: (x * real * real.cumsum(1)).sum(1) / (real * real.cumsum(1)).sum(1),
    "lasttoken": lambda x, real: x[torch.arange(len(x)), real.sum(1)[:, 0].long() - 1],
}
_ACTIVATIONS = {"Identity": nn.Identity, "Tanh": nn.Tanh, "ReLU": nn.ReLU, "GELU": nn.GELU}


class TextRules:
    """What sentence-transformers does to a text before it is tokenised, and how long it may be."""

    def __init__(self, folder: Path) -> None:
        own = read_json(folder / "sentence_bert_config.json")
        self.longest: int | None = own.get("max_seq_length")
        self.prefix = _default_prompt(folder)
        self.lower = bool(own.get("do_lower_case"))
        # For its chat template, if texts go through that.
        self.chat_options: dict[str, Any] | None = None
        if "message" in (own.get("modality_config") or ()):
            stated = (own.get("processing_kwargs") or {}).get("chat_template") or {}
            self.chat_options = {"add_generation_prompt": False} | stated


class VectorShape:
    """How wide an embedding model's vectors are, and whether they have the length 1."""

    def __init__(self, folder: Path, config: Any) -> None:
        self.width = _width(folder) or config.get_text_config().hidden_size
        self.normalised = any(kind == "Normalize" for kind, _, _ in _modules(folder))


class Embedder:
    """A transformer, followed by the pooling and the other modules that its checkpoint lists."""

    def __init__(self, folder: Path, model: Any) -> None:
        self.model = model
        self._poolings: list[str] = []
        self._after: list[Callable[[Tensor], Tensor]] = []
        for kind, place, config in _modules(folder):
            if kind == "Pooling":
                self._poolings = _poolings(config)
            elif kind == "Dense":
                self._after.append(_dense(place, config).to(model.device))
            elif kind == "LayerNorm":
                self._after.append(_layer_norm(place, config).to(model.device))
            elif kind == "Normalize":
                self._after.append(nn.functional.normalize)

    @torch.inference_mode()
    def __call__(self, inputs: dict[str, Tensor]) -> Tensor:
        """[texts, width], from the transformer's arguments, which are padded on the right."""
        tokens = self.model(**inputs).last_hidden_state.float()
        real = inputs["attention_mask"][..., None].float()
        vectors = torch.cat([_POOLINGS[name](tokens, real) for name in self._poolings], 1)
        for module in self._after:
            vectors = module(vectors)
        return vectors


def _modules(folder: Path) -> list[tuple[str, Path, dict[str, Any]]]:
    """Each one's kind, folder and config. Refuses a checkpoint that has one which we do not compute."""
    if not embeds(folder):  # a bare decoder, which is pooled as vLLM pools it
        return [("Pooling", folder, {"pooling_mode": "lasttoken"}), ("Normalize", folder, {})]
    modules = []
    for module in read_json(folder / "modules.json"):
        kind = module["type"].rpartition(".")[2]
        place = folder / Path(module["path"]).name
        config = read_json(place / "config.json")
        unusual = {
            "Transformer": False,
            "Normalize": False,
            "LayerNorm": False,
            "Pooling": not config.get("include_prompt", True) and bool(_default_prompt(folder)),
            "Dense": _activation(config) not in _ACTIVATIONS or config.get("use_residual"),
        }
        if unusual.get(kind, True):
            raise ModelError(f"its {kind} module is of a kind that is not supported")
        modules.append((kind, place, config))
    if not any(kind == "Pooling" and _poolings(config) for kind, _, config in modules):
        raise ModelError("it has no Pooling module")
    return modules


def _default_prompt(folder: Path) -> str:
    shared = read_json(folder / "config_sentence_transformers.json")
    return (shared.get("prompts") or {}).get(shared.get("default_prompt_name"), "")


def _width(folder: Path) -> int:
    width = 0
    for kind, _, config in _modules(folder):
        if kind == "Pooling":
            each = config.get("word_embedding_dimension") or config.get("embedding_dimension", 0)
            width = each * len(_poolings(config))
        elif kind == "Dense":
            width = config["out_features"]
    return width


def _activation(config: dict[str, Any]) -> str:
    return config.get("activation_function", "").rpartition(".")[2]


def _poolings(config: dict[str, Any]) -> list[str]:
    """Newer checkpoints name their poolings, and older ones have a flag for each."""
    if stated := config.get("pooling_mode"):
        names = [stated] if isinstance(stated, str) else stated
        return [name.removesuffix("_tokens") for name in names]
    return [
        name
        for name in _POOLINGS
        if any(config.get(f"pooling_mode_{name}{end}") for end in ("", "_token", "_tokens"))
    ]


def _dense(place: Path, config: dict[str, Any]) -> nn.Module:
    linear = nn.Linear(config["in_features"], config["out_features"], config["bias"])
    weights = load_file(place / "model.safetensors")
    linear.load_state_dict({name.removeprefix("linear."): value for name, value in weights.items()})
    return nn.Sequential(linear, _ACTIVATIONS[_activation(config)]())


def _layer_norm(place: Path, config: dict[str, Any]) -> nn.Module:
    norm = nn.ModuleDict({"norm": nn.LayerNorm(config["dimension"])})
    norm.load_state_dict(load_file(place / "model.safetensors"))
    return norm["norm"]
