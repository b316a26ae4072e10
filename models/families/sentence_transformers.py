"""Turn text into vectors, as a sentence-transformers checkpoint describes it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from ..checkpoints.contents import embeds
from ..checkpoints.pooling_settings import Module, SavedSettings
from ..errors import ModelError


def last_tokens(x: Tensor, real: Tensor) -> Tensor:
    """Pick each text's last token from x [texts, tokens, width], given which tokens are real [texts, tokens]."""
    return x[torch.arange(len(x), device=x.device), real.sum(1) - 1]


def _weighted_sum(x: Tensor, weights: Tensor) -> Tensor:
    """Add up each text's tokens one after another. The order of torch's `sum` would follow the batch's shape."""
    places = torch.arange(weights.numel(), device=x.device).view(weights.shape)
    return nn.functional.embedding_bag(
        places, x.flatten(0, 1), per_sample_weights=weights.float(), mode="sum"
    )


def _weighted_mean(x: Tensor, weights: Tensor) -> Tensor:
    return _weighted_sum(x, weights) / weights.sum(1, keepdim=True)


# Each takes the tokens' vectors [texts, tokens, width] and which of them are real [texts, tokens].
_POOLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda x, _: x[:, 0],
    "max": lambda x, real: x.masked_fill(~real[..., None], -torch.inf).amax(1),
    "mean": _weighted_mean,
    "mean_sqrt_len": lambda x, real: _weighted_sum(x, real) / real.sum(1, keepdim=True).float().sqrt(),
    "weightedmean": lambda x, real: _weighted_mean(x, real * real.cumsum(1)),
    "lasttoken": last_tokens,
}
_ACTIVATIONS = {"Identity": nn.Identity, "Tanh": nn.Tanh, "ReLU": nn.ReLU, "GELU": nn.GELU}


class VectorShape:
    """Say how wide an embedding model's vectors are, and whether they have the length 1."""

    def __init__(self, folder: Path, config: Any) -> None:
        pooling, *later = _modules(folder)
        each = pooling.config.get("word_embedding_dimension") or pooling.config.get("embedding_dimension")
        self.width: int = (each or config.get_text_config().hidden_size) * len(pooling.poolings)
        for module in later:
            self.width = module.config.get("out_features", self.width)
        self.normalised = any(module.kind == "Normalize" for module in later)


class Embedder(nn.Module):
    """Own the pooling, and the other modules that a checkpoint lists after its transformer."""

    def __init__(self, folder: Path, place: torch.device) -> None:
        super().__init__()
        pooling, *later = _modules(folder)
        self._poolings = pooling.poolings
        makers = {"Dense": _dense, "LayerNorm": _layer_norm, "Normalize": lambda _: _Normalize()}
        self._after = nn.Sequential(*(makers[module.kind](module) for module in later))
        self.requires_grad_(False).to(place)

    def forward(self, tokens: Tensor, real: Tensor) -> Tensor:
        """Embed texts as [texts, width], from their tokens' vectors, which are padded on the right."""
        return self._after(torch.cat([_POOLINGS[name](tokens, real) for name in self._poolings], 1))


class _Normalize(nn.Module):
    """Scale each vector to the length 1."""

    def forward(self, vectors: Tensor) -> Tensor:
        return nn.functional.normalize(vectors)


def _modules(folder: Path) -> list[Module]:
    """List the Pooling module and those after it. Refuses a checkpoint that has one which we do not compute."""
    if not embeds(folder):  # a bare decoder, which is pooled as vLLM pools it
        return [Module("Pooling", folder, {"pooling_mode": "lasttoken"}), Module("Normalize", folder, {})]
    modules = SavedSettings(folder).modules
    if not modules:
        raise ModelError("it has no Pooling module")
    for module in modules:
        if module.kind == "Dense" and _activation(module) not in _ACTIVATIONS:
            raise ModelError(
                f"its Dense module goes through {_activation(module)[:60]!r}, which is not supported"
            )
    return modules


def _activation(dense: Module) -> str:
    return dense.config.get("activation_function", "Tanh").rpartition(".")[2]


# Both state their type, since a load on another thread changes torch's default for the whole process.
def _dense(module: Module) -> nn.Module:
    config = module.config
    linear = nn.Linear(config["in_features"], config["out_features"], config["bias"], dtype=torch.float32)
    weights = load_file(module.folder / "model.safetensors")
    linear.load_state_dict({name.removeprefix("linear."): value for name, value in weights.items()})
    return nn.Sequential(linear, _ACTIVATIONS[_activation(module)]())


def _layer_norm(module: Module) -> nn.Module:
    norm = nn.ModuleDict({"norm": nn.LayerNorm(module.config["dimension"], dtype=torch.float32)})
    norm.load_state_dict(load_file(module.folder / "model.safetensors"))
    return norm["norm"]
