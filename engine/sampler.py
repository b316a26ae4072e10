"""The last stage's work: from logits to tokens and logprobs."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..models.devices import Device
from ..models.tokenizer import Tokenizer
from ..models.transfers import download, upload
from .grammars import Guide, Guides
from .requests import Request, Score

LOWEST_LOGPROB = -9999.0  # as OpenAI has it; JSON has no infinity

_FIELDS = ("temperature", "top_k", "top_p", "min_p", "logprobs", "logit_bias")
_PENALTIES = ("presence_penalty", "frequency_penalty", "repetition_penalty")


class Draw(NamedTuple):
    token: int
    score: Score | None
    complete: bool  # the grammar is satisfied, and allows nothing more
    error: str | None


def sampling_settings(request: Request, prompt: list[int], prompt_index: int, sample: int) -> dict[str, Any]:
    """What the sampler must be told of a sequence before its first token."""
    settings = {name: getattr(request, name) for name in _FIELDS + _PENALTIES}
    if request.best_of > request.n:
        settings["logprobs"] = request.logprobs or 0
    repeated = sorted(set(prompt)) if request.repetition_penalty != 1 else []
    settings["grammar"] = request.grammar and json.dumps(request.grammar)
    return settings | {"seed": f"{request.seed}/{prompt_index}/{sample}", "prompt_tokens": repeated}


@dataclass(slots=True)
class _State:
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    logprobs: int | None
    logit_bias: dict[str, float]
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    seed: str
    prompt_tokens: list[int]
    grammar: str | None
    guide: Guide | None = None
    awaited: Callable[[], object] | None = None  # accepts its last token
    position: int = 0
    generated: Counter[int] = field(default_factory=Counter)

    def draw_seed(self) -> int:
        """Randomness belongs to the row, the sample and the position, so batching cannot change it."""
        return int.from_bytes(
            hashlib.blake2b(f"{self.seed}/{self.position}".encode(), digest_size=8).digest()
        )

    @property
    def remembers(self) -> bool:
        """Its next token depends on which one it drew last."""
        return bool(
            self.guide or self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1
        )

    def edits(self) -> np.ndarray:
        """[tokens, 4]: a token, its bias, its repetition penalty, and what is then taken off."""
        found = {int(token): [int(token), bias, 1, 0] for token, bias in self.logit_bias.items()}
        if self.repetition_penalty != 1:
            for token in (*self.prompt_tokens, *self.generated):
                found.setdefault(token, [token, 0, 1, 0])[2] = self.repetition_penalty
        if self.presence_penalty or self.frequency_penalty:
            for token, count in self.generated.items():
                found.setdefault(token, [token, 0, 1, 0])[3] = (
                    self.presence_penalty + self.frequency_penalty * count
                )
        return np.array([*found.values()], np.float64).reshape(-1, 4)

    def accept(self, token: int, score: Score | None) -> Draw:
        if token >= 0:
            self.generated[token] += 1
        if self.guide:
            self.guide.accept(token)
            if error := self.guide.error:
                return Draw(token, score, False, f"the grammar could not be followed: {error}.")
        error = "the model gave no finite logit for this row." if token < 0 else None
        return Draw(token, score, bool(self.guide and self.guide.complete), error)


def _adjust(logits: Tensor, states: list[_State]) -> None:
    """Apply biases, penalties and grammars, in a few operations however many rows have them."""
    device = logits.device
    edits = {row: state.edits() for row, state in enumerate(states) if state.logit_bias or state.remembers}
    if any(map(len, edits.values())):
        places = np.concatenate([own[:, 0] + row * logits.shape[1] for row, own in edits.items()])
        at = upload(places.astype(np.int64), device)
        bias, penalty, taken = upload(
            np.concatenate([*edits.values()])[:, 1:].astype(np.float32), device
        ).unbind(1)
        values = logits.view(-1)[at] + bias
        logits.view(-1)[at] = torch.where(values > 0, values / penalty, values * penalty) - taken
    if guides := {row: state.guide for row, state in enumerate(states) if state.guide}:
        forbidden = np.zeros(logits.shape, bool)
        for row, guide in guides.items():
            forbidden[row] = guide.forbidden(logits.shape[1])
        logits.masked_fill_(upload(forbidden, device), -torch.inf)


def _scores(logprobs: Tensor, tokens: Tensor, alternatives: list[int]) -> Callable[[], list[Score]]:
    def finite(values: Tensor) -> Tensor:
        return values.nan_to_num(LOWEST_LOGPROB).clamp(min=LOWEST_LOGPROB)

    top = logprobs.topk(min(max(alternatives), logprobs.shape[1]))
    arrival = download(
        finite(logprobs.gather(1, tokens[:, None].clamp(min=0))[:, 0]), top.indices, finite(top.values)
    )

    def scores() -> list[Score]:
        rows = zip(*(part.tolist() for part in arrival()), alternatives, strict=True)
        return [
            (logprob, list(zip(ids, values, strict=True))[:count]) for logprob, ids, values, count in rows
        ]

    return scores


@torch.inference_mode()
def score(logits: Tensor, tokens: list[int], alternatives: list[int]) -> Callable[[], list[Score]]:
    """The logprobs of given tokens, once the device has them. The logits are overwritten."""
    return _scores(
        torch.log_softmax(logits, 1, out=logits), upload(np.array(tokens), logits.device), alternatives
    )


class Sampler:
    def __init__(self, device: Device, tokenizer: Callable[[], Tokenizer], vocabulary: int) -> None:
        self._device, self._tokenizer, self._vocabulary = device, tokenizer, vocabulary
        self._states: dict[int, _State] = {}

    @cached_property
    def _guides(self) -> Guides:
        return Guides(self._tokenizer(), self._vocabulary)

    def begin(self, sequence: int, settings: dict[str, Any]) -> None:
        state = self._states[sequence] = _State(**settings)
        if state.grammar:
            state.guide = self._guides.begin(state.grammar)

    def forget(self, sequence: int) -> None:
        self._states.pop(sequence, None)

    @torch.inference_mode()
    def sample(self, logits: Tensor, sequences: list[int]) -> tuple[Tensor, Callable[[], list[Draw]]]:
        """A token for each row of logits, which are overwritten: on the device at once, and as draws later.

        Logprobs are the model's, before any setting.
        """
        states = [self._states[sequence] for sequence in sequences]
        for state in states:
            if state.awaited:  # by now this step's layers are queued, so the device has work meanwhile
                state.awaited()
        scored = [row for row, state in enumerate(states) if state.logprobs is not None]
        rows = upload(np.array(scored), logits.device) if scored else None
        logprobs = None if rows is None else logits[rows].log_softmax(1)
        _adjust(logits, states)
        settings = np.array([(s.temperature, s.top_k, s.top_p, s.min_p) for s in states], np.float64)
        seeds = np.array([state.draw_seed() if state.temperature else 0 for state in states], np.uint64)
        tokens = self._device.choose_tokens(logits, settings, seeds)
        scores = (
            list
            if logprobs is None
            else _scores(logprobs, tokens[rows], [states[row].logprobs or 0 for row in scored])
        )
        arrival = download(tokens)

        @cache
        def draws() -> list[Draw]:
            found = dict(zip(scored, scores(), strict=True))
            return [
                states[row].accept(token, found.get(row)) for row, token in enumerate(arrival()[0].tolist())
            ]

        for state in states:
            state.position += 1
            state.awaited = draws if state.remembers else None
        return tokens, draws
