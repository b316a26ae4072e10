"""Text to vectors, as a sentence-transformers checkpoint describes it."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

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


def _read(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.exists() else {}


def embeds(folder: Path) -> bool:
    """Whether it is a sentence-transformers checkpoint."""
    return (folder / "modules.json").exists()


class TextRules:
    """What sentence-transformers does to a text before it is tokenised, and how long it may then be."""

    def __init__(self, folder: Path) -> None:
        own = _read(folder / "sentence_bert_config.json")
        shared = _read(folder / "config_sentence_transformers.json")
        self.longest: int | None = own.get("max_seq_length")
        self.prefix: str = (shared.get("prompts") or {}).get(shared.get("default_prompt_name"), "")
        self._lower = own.get("do_lower_case")

    def apply(self, text: str) -> str:
        text = self.prefix + text
        return text.lower() if self._lower else text


class Embedder:
    """A transformer, followed by the pooling and the other modules that its checkpoint lists."""

    def __init__(self, folder: Path, model: Any) -> None:
        self.model = model
        self._poolings: list[str] = []
        self._after: list[Callable[[Tensor], Tensor]] = []
        for module in _read(folder / "modules.json"):
            kind = module["type"].rpartition(".")[2]
            place = folder / Path(module["path"]).name
            config = _read(place / "config.json")
            if kind == "Pooling" and (config.get("include_prompt", True) or not TextRules(folder).prefix):
                self._poolings = _poolings(config)
            elif kind == "Dense":
                self._after.append(_dense(place, config).to(model.device))
            elif kind == "Normalize":
                self._after.append(nn.functional.normalize)
            elif kind != "Transformer":
                raise ModelError(f"its {kind} module is not supported")
        if not self._poolings:
            raise ModelError("it has no Pooling module")

    @torch.inference_mode()
    def __call__(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        """[texts, width], from tokens that are padded on the right."""
        tokens = self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state.float()
        real = attention_mask[..., None].float()
        vectors = torch.cat([_POOLINGS[name](tokens, real) for name in self._poolings], 1)
        for module in self._after:
            vectors = module(vectors)
        return vectors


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
    activation = config["activation_function"].rpartition(".")[2]
    if activation not in _ACTIVATIONS or config.get("use_residual"):
        raise ModelError("its Dense module is of a kind that is not supported")
    linear = nn.Linear(config["in_features"], config["out_features"], config["bias"])
    weights = load_file(place / "model.safetensors")
    linear.load_state_dict({name.removeprefix("linear."): value for name, value in weights.items()})
    return nn.Sequential(linear, _ACTIVATIONS[activation]())
