"""Turn each text's tokens into one vector."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..checkpoints.pooling_tasks import is_classifier, scoring_tokens
from ..families.sentence_transformers import Embedder, last_tokens
from .packing import Attention, Packing, masks_unread, packed


class Pooler(nn.Module):
    """Own a whole embedding model or classifier, which transformers runs. A classifier's vector is its logits.

    It runs padded batches until `tuning.py` gives it an attention for packed ones. No call waits for a GPU.
    """

    def __init__(self, folder: Path, model: Any) -> None:
        super().__init__()
        self.model = model
        self.attention: Attention | None = None
        self.longest_packed = torch.inf  # a batch with a text of more tokens is padded all the same
        config = model.config.get_text_config()
        config.use_cache = False
        self._scoring_tokens = scoring_tokens(folder)
        if self._scoring_tokens:
            _narrow_head(model, self._scoring_tokens)
        embeds = not (is_classifier(model.config) or self._scoring_tokens)
        self._embedder = Embedder(folder, model.device) if embeds else None
        self._padding: int | None = getattr(config, "pad_token_id", None)
        lists = [one for one in model.modules() if isinstance(one, nn.ModuleList)]
        count = getattr(config, "num_hidden_layers", None)
        # ALBERT has fewer layers than it runs.
        self.layers = next(
            (one for one in lists if len(one) == count), lists[0] if lists else nn.ModuleList()
        )

    @torch.inference_mode()
    def forward(self, texts: list[list[int]], token_types: list[list[int] | None]) -> Tensor:
        """Pool each text into float32 [texts, width], on the model's device."""
        if self.model.config.is_encoder_decoder and not self._embedder and len(texts) > 1:
            # Their heads need every text of a batch to hold equally many end tokens.
            return torch.cat([self([text], [types]) for text, types in zip(texts, token_types, strict=True)])
        packing = Packing(list(map(len, texts)), self.model.device)
        inputs = {"input_ids": packing.pad(texts, self._filler(texts)), "attention_mask": packing.real.long()}
        if any(token_types):
            given = [types or [0] * len(text) for types, text in zip(token_types, texts, strict=True)]
            inputs["token_type_ids"] = packing.pad(given, 0)
        with self._arranged(packing):
            output = self.model(**inputs)
        if self._embedder:
            return self._embedder(output.last_hidden_state.float(), packing.real)
        if not self._scoring_tokens:
            return output.logits.float()
        last = last_tokens(output.logits.float(), packing.real)
        return last[:, :1] - last[:, 1:].sum(1, keepdim=True)

    def _arranged(self, packing: Packing) -> AbstractContextManager[None]:
        """Choose how the model sees one batch: packed if it can be, and otherwise padded."""
        if self.attention and packing.longest <= self.longest_packed:
            return packed(self.model, self.layers, packing, self.attention)
        return nullcontext() if packing.real.is_cpu else masks_unread()

    def _filler(self, texts: list[list[int]]) -> int:
        """Choose the padding token. A decoder's head reads the last other token, so one with none is lent one."""
        if self._padding is not None and self._padding >= 0:
            return self._padding
        filler = min(set(range(len(texts) + 1)) - {text[-1] for text in texts})
        self.model.config.get_text_config().pad_token_id = filler
        return filler


def _narrow_head(model: Any, tokens: list[int]) -> None:
    """Have a language model compute only these tokens' logits."""
    head = model.get_output_embeddings()
    head.weight = nn.Parameter(head.weight[tokens], requires_grad=False)
    if head.bias is not None:
        head.bias = nn.Parameter(head.bias[tokens], requires_grad=False)
