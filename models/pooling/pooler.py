"""Turn each text's tokens into one vector, as fast as the model can be shown to allow."""

from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..checkpoints.pooling_tasks import is_classifier, scoring_tokens
from ..errors import out_of_memory
from ..families.sentence_transformers import Embedder
from ..hardware.devices import Device
from ..kernels.backends import open_kernels
from ..kernels.stage_kernels import Kernels
from ..operations import MatrixShape, Operation
from ..precision import Precision
from .packing import Packing, longest_packed, packed

TRIAL_LENGTHS = (13, 6, 6, 3)
# By the model's type: how far each token's state in a trial may be from transformers' own, as a share of its norm.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 4e-2}


class Pooler:
    """Own a whole embedding model or classifier. A classifier's vector is its logits.

    transformers runs the model. Packing and the CPU's tuned matmul are each used only if a trial batch comes out with
    them as it does without.
    """

    def __init__(self, folder: Path, model: Any, device: Device) -> None:
        self.model = model
        self.packs = False
        self.is_tuned = False
        config = model.config.get_text_config()
        config.use_cache = False
        self._scoring_tokens = scoring_tokens(folder)
        if self._scoring_tokens:
            _narrow_head(model, self._scoring_tokens)
        self._embedder = (
            None if is_classifier(model.config) or self._scoring_tokens else Embedder(folder, model)
        )
        self._padding: int | None = getattr(config, "pad_token_id", None)
        self._longest_packed = longest_packed(config)
        count = getattr(config, "num_hidden_layers", None)
        lists = (one for one in model.modules() if isinstance(one, nn.ModuleList) and len(one) == count)
        self._layers = next(lists, nn.ModuleList())
        if self._layers and not model.config.is_encoder_decoder:
            self._speed_up(device)

    @torch.inference_mode()
    def __call__(self, texts: list[list[int]], token_types: list[list[int] | None]) -> Tensor:
        """Pool each text into float32 [texts, width]. Texts of one length should be adjacent."""
        if self.model.config.is_encoder_decoder and not self._embedder and len(texts) > 1:
            # Their heads need every text of a batch to hold equally many end tokens.
            return torch.cat([self([text], [types]) for text, types in zip(texts, token_types, strict=True)])
        lengths = list(map(len, texts))
        place = self.model.device
        packing = Packing(lengths, place)
        inputs = {
            "input_ids": _padded(texts, self._filler(texts), place),
            "attention_mask": packing.real.long(),
        }
        if any(token_types):
            inputs["token_type_ids"] = _padded(
                [types or [0] * length for types, length in zip(token_types, lengths, strict=True)], 0, place
            )
        packs = self.packs and max(lengths) <= self._longest_packed
        with packed(self.model, self._layers, packing) if packs else nullcontext():
            if self._embedder:
                return self._embedder(inputs)
            logits = self.model(**inputs).logits.float()
        if not self._scoring_tokens:
            return logits
        last = logits[range(len(texts)), [length - 1 for length in lengths]]
        return last[:, :1] - last[:, 1:].sum(1, keepdim=True)

    def _filler(self, texts: list[list[int]]) -> int:
        """Choose the padding token. A decoder's head reads the last other token, so one with none is lent one."""
        if self._padding is not None and self._padding >= 0:
            return self._padding
        filler = min(set(range(len(texts) + 1)) - {text[-1] for text in texts})
        self.model.config.get_text_config().pad_token_id = filler
        return filler

    def _speed_up(self, device: Device) -> None:
        texts = [[5 + (7 * index + length) % 31 for index in range(length)] for length in TRIAL_LENGTHS]
        tolerance = TOLERANCES[self.model.dtype]

        def last_states() -> Tensor:
            """Return the last layer's [1, tokens, width] whole, since a mistake can be lost in the pooling."""
            seen: list[Any] = []
            with self._layers[-1].register_forward_hook(lambda _layer, _args, output: seen.append(output)):
                self(texts, [None] * len(texts))
            states = seen[0] if isinstance(seen[0], Tensor) else seen[0][0]
            if not self.packs:
                states = Packing(list(TRIAL_LENGTHS), states.device).pack(states)
            return states.float()

        def agrees(expected: Tensor) -> bool:
            return bool(((last_states() - expected).norm(dim=2) <= tolerance * expected.norm(dim=2)).all())

        if (expected := _attempt(last_states)) is None:
            return
        self.packs = True
        self.packs = bool(_attempt(lambda: agrees(expected)))
        if device.kind != "cpu" or self.model.dtype != torch.float32:
            return
        kernels = open_kernels(device, Precision())
        first = self._layers[0]
        originals = _linears(first)
        shapes = [MatrixShape.of(linear.weight, linear.bias) for linear in originals.values()]
        if all(kernels.choose(Operation.LINEAR, shape).is_plain for shape in shapes):
            return
        _swap_linears(first, kernels)
        self.is_tuned = bool(_attempt(lambda: agrees(expected)))
        if self.is_tuned:
            for layer in self._layers[1:]:
                _swap_linears(layer, kernels)
        else:
            for name, original in originals.items():
                first.set_submodule(name, original)


def _narrow_head(model: Any, tokens: list[int]) -> None:
    """Have a language model compute only these tokens' logits."""
    head = model.get_output_embeddings()
    head.weight = nn.Parameter(head.weight[tokens], requires_grad=False)
    if head.bias is not None:
        head.bias = nn.Parameter(head.bias[tokens], requires_grad=False)


def _attempt(trial: Callable[[], Any]) -> Any:
    """Run a trial, and return None if it fails, which a family that does things its own way may do in any way."""
    try:
        return trial()
    except Exception as error:
        if out_of_memory(error):
            raise
        return None


def _linears(layer: nn.Module) -> dict[str, nn.Linear]:
    return {name: module for name, module in layer.named_modules() if type(module) is nn.Linear}


def _swap_linears(layer: nn.Module, kernels: Kernels) -> None:
    for name, module in _linears(layer).items():
        layer.set_submodule(name, kernels.linear(module.weight, module.bias))


def _padded(rows: list[list[int]], filler: int, place: torch.device) -> Tensor:
    longest = max(map(len, rows))
    return torch.tensor([row + [filler] * (longest - len(row)) for row in rows]).to(place)
