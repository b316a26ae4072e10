"""The last stage's work: from logits to tokens and logprobs."""

import hashlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..models.devices import Device
from ..models.tokenizer import Tokenizer
from ..models.transfers import download, upload
from .grammars.guides import Guide, Guides
from .grammars.validation import describe
from .requests import Request, Score

LOWEST_LOGPROB = -9999.0  # as OpenAI has it; JSON has no infinity
_TOKEN, _BIAS, _REPETITION, _DEDUCTION = range(4)  # the columns of a sequence's edits


@dataclass(frozen=True, slots=True)
class SamplingSettings:
    """What the sampler must be told of a sequence before its first token. Most are the request's own fields."""

    temperature: float
    top_k: int
    top_p: float
    min_p: float
    logprobs: int | None
    logit_bias: dict[str, float]
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    seed: str  # differs for each sample of each prompt of a row
    prompt_tokens: list[int]  # the distinct ones, if there is a repetition penalty
    grammar: str | None  # as JSON

    @classmethod
    def of(cls, request: Request, prompt: list[int], prompt_index: int) -> "SamplingSettings":
        """Of a prompt's first sample."""
        logprobs = request.logprobs
        if logprobs is None and request.best_of > request.n:  # the samples are ranked by their logprobs
            logprobs = 0
        return cls(
            temperature=request.temperature,
            top_k=request.top_k,
            top_p=request.top_p,
            min_p=request.min_p,
            logprobs=logprobs,
            logit_bias=request.logit_bias,
            presence_penalty=request.presence_penalty,
            frequency_penalty=request.frequency_penalty,
            repetition_penalty=request.repetition_penalty,
            seed=f"{request.seed}/{prompt_index}/0",
            prompt_tokens=sorted(set(prompt)) if request.repetition_penalty != 1 else [],
            grammar=describe(request.grammar) if request.grammar else None,
        )

    def for_sample(self, sample: int) -> "SamplingSettings":
        return replace(self, seed=f"{self.seed.rpartition('/')[0]}/{sample}") if sample else self

    @property
    def has_memory(self) -> bool:
        """Whether the next token depends on the tokens drawn so far, other than through the model."""
        return bool(
            self.grammar or self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1
        )


class Draw(NamedTuple):
    """One sampled token of one sequence."""

    token: int  # negative if no logit was finite
    score: Score | None
    complete: bool  # the grammar is satisfied, and allows nothing more
    error: str | None


class Sampled(NamedTuple):
    """One token for each of several sequences."""

    tokens: Tensor  # [sequences], on the device, for work that is queued there
    draws: Callable[[], list[Draw]]  # waits for the device


@dataclass(slots=True)
class _SequenceState:
    """What the sampler remembers of one sequence. Before a draw that depends on it, the last token is accepted."""

    settings: SamplingSettings
    guide: Guide | None
    accept_last: Callable[[], object] | None = None  # waits for its last token, and has `accept` called once
    position: int = 0  # draws so far
    generated: Counter[int] = field(default_factory=Counter)

    def draw_seed(self) -> int:
        """Randomness belongs to the row, the sample and the position, so batching cannot change it."""
        if not self.settings.temperature:
            return 0
        digest = hashlib.blake2b(f"{self.settings.seed}/{self.position}".encode(), digest_size=8).digest()
        return int.from_bytes(digest)

    def edits(self) -> np.ndarray:
        """[tokens, 4]: a token, its bias, its repetition penalty, and what is then deducted."""
        settings = self.settings
        edits = {int(token): [int(token), bias, 1, 0] for token, bias in settings.logit_bias.items()}
        if settings.repetition_penalty != 1:
            for token in (*settings.prompt_tokens, *self.generated):
                edits.setdefault(token, [token, 0, 1, 0])[_REPETITION] = settings.repetition_penalty
        if settings.presence_penalty or settings.frequency_penalty:
            for token, count in self.generated.items():
                deduction = settings.presence_penalty + settings.frequency_penalty * count
                edits.setdefault(token, [token, 0, 1, 0])[_DEDUCTION] = deduction
        return np.array([*edits.values()], np.float64).reshape(-1, 4)

    def accept(self, token: int, score: Score | None) -> Draw:
        if token >= 0:
            self.generated[token] += 1
        if self.guide:
            self.guide.accept(token)
            if error := self.guide.error:
                return Draw(token, score, False, f"the grammar could not be followed: {error}.")
        error = "the model gave no finite logit for this row." if token < 0 else None
        return Draw(token, score, bool(self.guide and self.guide.complete), error)


class Sampler:
    """Owns the sampling state of one model's sequences, each from `begin` to `forget`.

    A sequence's tokens never depend on which others are sampled with it.
    """

    def __init__(self, device: Device, tokenizer: Callable[[], Tokenizer], vocabulary: int) -> None:
        """`tokenizer` is called only once a sequence has a grammar, since this rank may not have loaded one."""
        self._device = device
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._states: dict[int, _SequenceState] = {}

    @cached_property
    def _guides(self) -> Guides:
        return Guides(self._tokenizer(), self._vocabulary)

    def begin(self, sequence: int, settings: SamplingSettings) -> None:
        guide = self._guides.begin(settings.grammar) if settings.grammar else None
        self._states[sequence] = _SequenceState(settings, guide)

    def forget(self, sequence: int) -> None:
        self._states.pop(sequence, None)

    @torch.inference_mode()
    def sample(self, logits: Tensor, sequences: list[int]) -> Sampled:
        """Draw a token from each row of logits [sequences, vocabulary], which are overwritten."""
        states = [self._states[sequence] for sequence in sequences]
        for state in states:
            if state.accept_last:  # by now this step's layers are queued, so the device has work meanwhile
                state.accept_last()
        logprobs = _Logprobs(logits, states)
        _apply_edits(logits, states)
        _apply_grammars(logits, states)
        tokens = self._choose_tokens(logits, states)
        await_scores = logprobs.score(tokens)
        await_tokens = download(tokens)

        @cache
        def draws() -> list[Draw]:
            scores = await_scores()
            [drawn] = await_tokens()
            return [states[row].accept(token, scores.get(row)) for row, token in enumerate(drawn.tolist())]

        for state in states:
            state.position += 1
            state.accept_last = draws if state.settings.has_memory else None
        return Sampled(tokens, draws)

    def _choose_tokens(self, logits: Tensor, states: list[_SequenceState]) -> Tensor:
        settings = [state.settings for state in states]
        filters = np.array(
            [(one.temperature, one.top_k, one.top_p, one.min_p) for one in settings], np.float64
        )
        seeds = np.array([state.draw_seed() for state in states], np.uint64)
        return self._device.choose_tokens(logits, filters, seeds)


class _Logprobs:
    """The logprobs of those rows of a step that ask for them. They are the model's own, before any setting."""

    def __init__(self, logits: Tensor, states: list[_SequenceState]) -> None:
        self._alternatives = {
            row: state.settings.logprobs
            for row, state in enumerate(states)
            if state.settings.logprobs is not None
        }
        if self._alternatives:
            self._rows = upload(np.array([*self._alternatives]), logits.device)
            self._logprobs = logits[self._rows].log_softmax(1)

    def score(self, tokens: Tensor) -> Callable[[], dict[int, Score]]:
        """Of tokens [sequences]. What it returns waits for the device, and gives the scores by row."""
        rows = [*self._alternatives]
        if not rows:
            return lambda: {}
        await_scores = _download_scores(self._logprobs, tokens[self._rows], [*self._alternatives.values()])
        return lambda: dict(zip(rows, await_scores(), strict=True))


def _apply_edits(logits: Tensor, states: list[_SequenceState]) -> None:
    """Apply biases and penalties, in a few operations however many rows have them."""
    edits = {
        row: state.edits()
        for row, state in enumerate(states)
        if state.settings.logit_bias or state.settings.has_memory
    }
    if not any(map(len, edits.values())):
        return
    vocabulary = logits.shape[1]
    places = np.concatenate([own[:, _TOKEN] + row * vocabulary for row, own in edits.items()])
    amounts = np.concatenate([*edits.values()])[:, _BIAS:]
    at = upload(places.astype(np.int64), logits.device)
    bias, repetition, deduction = upload(amounts.astype(np.float32), logits.device).unbind(1)
    values = logits.view(-1)[at] + bias
    logits.view(-1)[at] = torch.where(values > 0, values / repetition, values * repetition) - deduction


def _apply_grammars(logits: Tensor, states: list[_SequenceState]) -> None:
    guides = {row: state.guide for row, state in enumerate(states) if state.guide}
    if not guides:
        return
    forbidden = np.zeros(logits.shape, bool)
    for row, guide in guides.items():
        forbidden[row] = guide.forbidden(logits.shape[1])
    logits.masked_fill_(upload(forbidden, logits.device), -torch.inf)


@torch.inference_mode()
def score(logits: Tensor, tokens: list[int], alternatives: list[int]) -> Callable[[], list[Score]]:
    """Score known tokens, overwriting logits [tokens, vocabulary]. What it returns waits for the device."""
    logprobs = torch.log_softmax(logits, 1, out=logits)
    return _download_scores(logprobs, upload(np.array(tokens), logits.device), alternatives)


def _download_scores(logprobs: Tensor, tokens: Tensor, alternatives: list[int]) -> Callable[[], list[Score]]:
    def finite(values: Tensor) -> Tensor:
        return values.nan_to_num(LOWEST_LOGPROB).clamp(min=LOWEST_LOGPROB)

    top = logprobs.topk(min(max(alternatives), logprobs.shape[1]))
    own = logprobs.gather(1, tokens[:, None].clamp(min=0))[:, 0]
    arrival = download(finite(own), top.indices, finite(top.values))

    def scores() -> list[Score]:
        rows = zip(*(part.tolist() for part in arrival()), alternatives, strict=True)
        return [
            (logprob, list(zip(ids, values, strict=True))[:count]) for logprob, ids, values, count in rows
        ]

    return scores
