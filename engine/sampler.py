"""The last stage's work: from logits to tokens and logprobs."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..models.cpu.memory import scratch
from ..models.cpu.sampling import choose
from ..models.tokenizer import Tokenizer
from .grammars import Guide, Guides, compile_grammar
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
    position: int = 0
    generated: Counter[int] = field(default_factory=Counter)

    def draw_seed(self) -> int:
        """Randomness belongs to the row, the sample and the position, so batching cannot change it."""
        return int.from_bytes(
            hashlib.blake2b(f"{self.seed}/{self.position}".encode(), digest_size=8).digest()
        )

    def adjust(self, logits: np.ndarray) -> None:
        if self.logit_bias:
            logits[[int(token) for token in self.logit_bias]] += list(self.logit_bias.values())
        if self.repetition_penalty != 1:
            seen = [*self.prompt_tokens, *self.generated]
            values = logits[seen]
            logits[seen] = np.where(
                values > 0, values / self.repetition_penalty, values * self.repetition_penalty
            )
        if self.generated and (self.presence_penalty or self.frequency_penalty):
            counts = np.fromiter(self.generated.values(), np.float32)
            logits[list(self.generated)] -= self.presence_penalty + self.frequency_penalty * counts
        if self.guide:
            np.copyto(logits, -np.inf, where=self.guide.forbidden(len(logits)))

    def accept(self, token: int, score: Score | None) -> Draw:
        self.position += 1
        self.generated[token] += 1
        if self.guide:
            self.guide.accept(token)
            if error := self.guide.error:
                return Draw(token, score, False, f"the grammar could not be followed: {error}.")
        error = "the model gave no finite logit for this row." if token < 0 else None
        return Draw(token, score, bool(self.guide and self.guide.complete), error)


def _scores(logprobs: Tensor, tokens: list[int], alternatives: list[int]) -> list[Score]:
    def finite(values: Tensor) -> Any:
        return values.nan_to_num(LOWEST_LOGPROB).clamp(min=LOWEST_LOGPROB).tolist()

    own = finite(logprobs[torch.arange(len(tokens)), tokens])
    top = logprobs.topk(min(max(alternatives), logprobs.shape[1]))
    rows = zip(own, top.indices.tolist(), finite(top.values), alternatives, strict=True)
    return [(logprob, list(zip(ids, values, strict=True))[:count]) for logprob, ids, values, count in rows]


@torch.inference_mode()
def score(logits: Tensor, tokens: list[int], alternatives: list[int]) -> list[Score]:
    """The logprobs of given tokens. The logits are overwritten."""
    return _scores(torch.log_softmax(logits, 1, out=logits), tokens, alternatives)


class Sampler:
    def __init__(self, tokenizer: Callable[[], Tokenizer], vocabulary: int) -> None:
        self._tokenizer, self._vocabulary = tokenizer, vocabulary
        self._states: dict[int, _State] = {}

    @cached_property
    def _guides(self) -> Guides:
        return Guides(self._tokenizer(), self._vocabulary)

    def begin(self, sequence: int, settings: dict[str, Any]) -> None:
        state = self._states[sequence] = _State(**settings)
        if state.grammar:
            state.guide = self._guides.begin(compile_grammar(state.grammar))

    def forget(self, sequence: int) -> None:
        self._states.pop(sequence, None)

    def sample(self, logits: Tensor, sequences: list[int]) -> list[Draw]:
        """A token for each row of logits, which are overwritten. Logprobs are the model's, before any setting."""
        states = [self._states[sequence] for sequence in sequences]
        scored = [row for row, state in enumerate(states) if state.logprobs is not None]
        logprobs = logits[scored].log_softmax(1)
        values = logits.numpy()
        for row, state in enumerate(states):
            state.adjust(values[row])
        settings = np.array([(s.temperature, s.top_k, s.top_p, s.min_p) for s in states], np.float64)
        seeds = np.array([state.draw_seed() if state.temperature else 0 for state in states], np.uint64)
        chosen = np.empty(len(states), np.int64)
        choose(
            values, settings, seeds, scratch("sampling", torch.get_num_threads(), values.shape[1] + 1), chosen
        )

        tokens = chosen.tolist()
        scores: dict[int, Score] = {}
        if scored:
            found = _scores(
                logprobs, [tokens[row] for row in scored], [states[row].logprobs or 0 for row in scored]
            )
            scores = dict(zip(scored, found, strict=True))
        return [states[row].accept(token, scores.get(row)) for row, token in enumerate(tokens)]
