"""Describe SGLang's server, which takes token ids at /generate."""

import json
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pydantic import BaseModel

from ....engine.requests import Request, Sampling, Score
from ....engine.requests.tasks import Generate
from ..calls import Call, Counts, unsupported
from ..connection import Connection
from ..responses import finite
from ..tokens.drawing import Drawing, Drawn, LookedUp, NextTokens, Scored, TokenServer, reader
from .openai import ModelCard

MOST_REPETITION_PENALTY = 2
ALLOWING_BIAS = 100.0  # which leaves every other token a chance of less than one in 10 ** 30

_Listed = tuple[float | None, int, str | None]  # a logprob, its token, and that token's text


class _Finish(BaseModel):
    """Read why a sample ended."""

    type: str


class _Facts(BaseModel):
    """Read what SGLang calls `meta_info`."""

    finish_reason: _Finish
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    input_token_logprobs: list[_Listed] | None = None
    input_top_logprobs: list[list[_Listed] | None] | None = None
    output_token_logprobs: list[_Listed] | None = None
    output_top_logprobs: list[list[_Listed] | None] | None = None
    output_token_ids_logprobs: list[list[_Listed] | None] | None = None


class _Generated(BaseModel):
    """Read a whole answer."""

    output_ids: list[int] = []
    meta_info: _Facts

    @classmethod
    def of(cls, body: bytes) -> "_Generated":
        """Parse a body, or raise ValueError if it is no whole answer."""
        whole = cls.model_validate_json(body)
        if whole.meta_info.finish_reason.type == "abort":
            raise ValueError("it was cut short")
        return whole

    @property
    def counts(self) -> Counts:
        facts = self.meta_info
        return Counts(facts.prompt_tokens, facts.cached_tokens, facts.completion_tokens)


class SGLang(TokenServer):
    """Write SGLang's calls, and read their answers."""

    name = "SGLang"
    context_flag = "--context-length"
    most_stops = 32
    classify_path = "/classify"

    async def sources(self, connection: Connection, card: ModelCard, seconds: float) -> list[str]:
        """List where the tokenizer may be. SGLang's list of models has only the names that they are served under."""
        reply = await connection.request("/../model_info", None, seconds)
        with suppress(ValueError, LookupError, TypeError):
            info = json.loads(reply.body)
            return [str(info["tokenizer_path"] or info["model_path"]), card.parent or card.id]
        return [card.parent or card.id]

    def check(self, sampling: Sampling, task: Generate) -> None:
        if sampling.repetition_penalty > MOST_REPETITION_PENALTY:
            raise unsupported(
                "repetition_penalty", f"SGLang takes no repetition_penalty over {MOST_REPETITION_PENALTY}"
            )

    def structure(self, kind: str, shape: Any) -> dict[str, Any]:
        own = ("regex", "ebnf", "response_format")
        return {name: value for name, value in super().structure(kind, shape).items() if name in own}

    def pooling_calls(self, model: str, request: Request) -> list[Call]:
        """Write a request's calls. SGLang's /score is for language models, so each pair of several is a ranking."""
        input = request.input
        if len(input.queries) <= 1:
            return super().pooling_calls(model, request)
        pairs = zip(input.queries, input.prompts, strict=True)
        return [
            self._pooling_call(
                "/rerank",
                model,
                replace(request, input=replace(input, prompts=[text])),
                query=query,
                documents=[text],
            )
            for query, text in pairs
        ]

    def draw(self, model: str, drawing: Drawing) -> Call:
        sampling = drawing.sampling
        bias = dict(sampling.logit_bias)
        if sampling.allowed_token_ids:
            own = {str(token): bias.get(str(token), 0.0) for token in sampling.allowed_token_ids}
            bias = {token: value - max(own.values()) + ALLOWING_BIAS for token, value in own.items()}
        settings = self.sampling(sampling) | {
            "max_new_tokens": drawing.max_tokens,
            "min_new_tokens": drawing.min_tokens,
            "sampling_seed": drawing.seed,
            "stop": drawing.stop,
            "stop_token_ids": drawing.stop_tokens,
            "ignore_eos": drawing.ignore_eos,
            "logit_bias": bias or None,
            "ebnf": drawing.grammar,
            "skip_special_tokens": False,  # so that a stop may spell one
            "no_stop_trim": True,
        }
        # Its logprobs are those that it draws from, and ours are the model's own. Where they differ, none is asked for.
        penalises = (
            sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1
        )
        is_raw = sampling.temperature in (0, 1) and not (
            penalises or bias or drawing.grammar or drawing.min_tokens
        )
        scores = drawing.logprobs is not None and is_raw

        def read(answer: bytes) -> Drawn:
            whole = _Generated.of(answer)
            facts = whole.meta_info
            listed = _scores(facts.output_token_logprobs, facts.output_top_logprobs) if scores else None
            return Drawn(whole.output_ids, listed, whole.counts)

        body = self._body(model, drawing.prompt, settings)
        if scores:
            body |= {"return_logprob": True, "top_logprobs_num": drawing.logprobs}
        return Call("/../generate", body, reader(read), len(drawing.prompt), drawing.max_tokens)

    def score(self, model: str, tokens: list[int], alternatives: int) -> Call:
        def read(answer: bytes) -> Scored:
            whole = _Generated.of(answer)
            return Scored(
                _scores(whole.meta_info.input_token_logprobs, whole.meta_info.input_top_logprobs)[1:],
                whole.counts,
            )

        body = self._body(model, tokens, self.sampling(Sampling()) | {"max_new_tokens": 0})
        body |= {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": alternatives}
        return Call("/../generate", body, reader(read), len(tokens))

    def look_up(self, model: str, wanted: list[NextTokens]) -> list[Call]:
        return [self._look_up(model, one) for one in wanted]

    def _look_up(self, model: str, wanted: NextTokens) -> Call:
        def read(answer: bytes) -> LookedUp:
            whole = _Generated.of(answer)
            [listed, *_] = whole.meta_info.output_token_ids_logprobs or [None]
            logprobs = {token: finite(logprob) for logprob, token, _ in listed or ()}
            return LookedUp([(wanted.key, logprobs)], Counts(*whole.counts[:2]))

        body = self._body(model, wanted.prompt, self.sampling(Sampling()) | {"max_new_tokens": 1})
        body |= {"return_logprob": True, "token_ids_logprob": wanted.candidates}
        return Call("/../generate", body, reader(read), len(wanted.prompt), 1)

    def _body(self, model: str, tokens: list[int], settings: dict[str, Any]) -> dict[str, Any]:
        card = self.card_of(model)
        return {"input_ids": tokens, "sampling_params": settings} | (
            {"lora_path": model} if card and card.parent else {}
        )


def _scores(own: list[_Listed] | None, tops: list[list[_Listed] | None] | None) -> list[Score]:
    """Pair tokens with the likeliest in their places. SGLang gives no ranks, so only theirs are known."""
    scores: list[Score] = []
    for (logprob, token, _), top in zip(own or (), tops or [None] * len(own or ()), strict=True):
        likeliest = [(other, finite(value)) for value, other, _ in top or ()]
        rank = next((at for at, (other, _) in enumerate(likeliest, 1) if other == token), 0)
        scores.append((finite(logprob), likeliest, rank))
    return scores
