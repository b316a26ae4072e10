"""Describe SGLang's server, which takes token ids at /generate."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from pydantic import AliasChoices, BaseModel, Field, FiniteFloat, JsonValue, TypeAdapter

from ....engine.requests import Request, Sampling, Score
from ....engine.requests.tasks import Generate
from ..calls import Call, Counts, unsupported
from ..connection import Connection
from ..responses import finite
from ..tokens.drawing import Drawing, Drawn, LookedUp, NextTokens, Scored, TokenServer, reader
from .openai import ModelCard, likely_tokens

ALLOWING_BIAS = 100.0  # which leaves every other token a chance of less than one in 10 ** 30
_NAN = "NaN happened"  # the stop that it names when it has put an end token in the place of a broken one
_SCHEMA_RULE = re.compile(r"^(\w+: %json )(.*)$", re.MULTILINE)

_Listed = tuple[float | None, int, str | None]  # a logprob, its token, and that token's text


class _Finish(BaseModel):
    """Read why a sample ended."""

    type: str
    matched: JsonValue = None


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
        finish = whole.meta_info.finish_reason
        if finish.type == "abort" or finish.matched == _NAN:
            raise ValueError("it was cut short")
        return whole

    @property
    def counts(self) -> Counts:
        facts = self.meta_info
        return Counts(facts.prompt_tokens, facts.cached_tokens, facts.completion_tokens)


class _Read(BaseModel):
    """Read the part of `meta_info` that a model which does not generate has."""

    prompt_tokens: int = 0


class _Output(BaseModel):
    """Read what the head gives for one input. A ranking has them sorted by score, so it numbers them."""

    index: int = 0
    numbers: list[FiniteFloat] | FiniteFloat = Field(validation_alias=AliasChoices("embedding", "score"))
    meta_info: _Read | None = None


_OUTPUTS = TypeAdapter(list[_Output])


class RawOutputs(NamedTuple):
    """Hold the vector or the logits of each of a call's inputs."""

    vectors: list[list[float]]
    counts: Counts

    @classmethod
    def of(cls, body: bytes, count: int) -> "RawOutputs":
        """Parse a body, or raise ValueError unless it answers so many inputs."""
        outputs = sorted(_OUTPUTS.validate_json(body), key=lambda one: one.index)
        if len(outputs) != count:
            raise ValueError("it was cut short")
        vectors: list[list[float]] = [
            one.numbers if isinstance(one.numbers, list) else [one.numbers] for one in outputs
        ]
        return cls(vectors, Counts(sum(one.meta_info.prompt_tokens for one in outputs if one.meta_info)))


class SGLang(TokenServer):
    """Write SGLang's calls, and read their answers."""

    name = "SGLang"
    context_flag = "--context-length"
    most_stops = 32
    classify_path = "/classify"

    def card_of(self, model: str) -> ModelCard | None:
        """Find a model. OpenAI's routes would answer for an adapter with its base, unless it is called base:adapter."""
        for card in self.cards:
            if card.parent and model in (card.id, whole := f"{card.parent}:{card.id}"):
                context = (super().card_of(card.parent) or card).max_model_len
                return card.model_copy(update={"id": whole, "aliases": (card.id,), "max_model_len": context})
        return super().card_of(model)

    async def sources(self, connection: Connection, card: ModelCard, seconds: float) -> list[str]:
        """List where the tokenizer may be. SGLang's list of models has only the names that they are served under."""
        reply = await connection.request("/../model_info", None, seconds)
        with suppress(ValueError, LookupError, TypeError):
            info = json.loads(reply.body)
            return [str(info["tokenizer_path"] or info["model_path"]), card.parent or card.id]
        return [card.parent or card.id]

    def check(self, sampling: Sampling, task: Generate) -> None:
        if sampling.repetition_penalty != 1:
            problem = "SGLang's repetition_penalty leaves out the prompt's tokens. Use presence_penalty"
            raise unsupported("repetition_penalty", problem)

    def structure(self, kind: str, shape: Any) -> dict[str, Any]:
        own = ("regex", "ebnf", "response_format")
        shape = _opened(shape) if kind == "json" else shape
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

    def encode(self, model: str, inputs: list[list[int]]) -> Call:
        """Write the call whose answer is the `RawOutputs` of some lists of token ids."""
        body = {"input_ids": inputs} | self._adapter(model)
        return Call(
            "/../encode", body, reader(lambda body: RawOutputs.of(body, len(inputs))), likely_tokens(inputs)
        )

    def rank(self, query: str, texts: list[Any]) -> Call:
        """Write the call whose answer is the `RawOutputs` of some pairs. No other gives their tokens types."""
        body = {"query": query, "documents": texts, "return_documents": False}
        return Call(
            "/rerank", body, reader(lambda body: RawOutputs.of(body, len(texts))), likely_tokens(texts)
        )

    def draw(self, model: str, drawing: Drawing) -> Call:
        sampling = drawing.sampling
        bias = dict(sampling.logit_bias)
        if sampling.allowed_token_ids:
            own = {str(token): bias.get(str(token), 0.0) for token in sampling.allowed_token_ids}
            lift = ALLOWING_BIAS * max(sampling.temperature, 1) - max(own.values())
            bias = {token: value + lift for token, value in own.items()}
        settings = self.sampling(sampling) | {
            "max_new_tokens": drawing.max_tokens,
            "sampling_seed": drawing.seed,
            "stop": drawing.stop,
            "stop_token_ids": drawing.stop_tokens,
            "ignore_eos": drawing.ignore_eos,
            "logit_bias": bias or None,
            "ebnf": drawing.grammar and _for_xgrammar(drawing.grammar),
            "skip_special_tokens": False,  # so that a stop may spell one
            "no_stop_trim": True,
        }
        # Its logprobs are those that it draws from, and ours are the model's own. Where they differ, none is asked for.
        penalises = sampling.presence_penalty or sampling.frequency_penalty
        is_raw = sampling.temperature in (0, 1) and not (penalises or bias or drawing.grammar)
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
        return {"input_ids": tokens, "sampling_params": settings} | self._adapter(model)

    def _adapter(self, model: str) -> dict[str, str]:
        card = self.card_of(model)
        return {"lora_path": card.aliases[0]} if card and card.parent else {}


@lru_cache(maxsize=256)
def _for_xgrammar(lark: str) -> str:
    """Rewrite a grammar so that SGLang's usual back end allows all that llguidance does."""
    return _SCHEMA_RULE.sub(lambda rule: rule[1] + json.dumps(_opened(json.loads(rule[2]))), lark)


def _opened(schema: Any) -> Any:
    """State JSON Schema's defaults. XGrammar would allow no property or item that a schema does not describe."""
    if isinstance(schema, list):
        return list(map(_opened, schema))
    if not isinstance(schema, dict):
        return schema
    opened = dict(schema)
    for name in schema.keys() & {"items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"}:
        opened[name] = _opened(schema[name])
    for name in schema.keys() & {"properties", "patternProperties", "$defs", "definitions"}:
        opened[name] = {key: _opened(one) for key, one in schema[name].items()}
    types = schema.get("type") or ()
    if "object" in types and "unevaluatedProperties" not in schema:
        opened.setdefault("additionalProperties", True)
    if "array" in types and "unevaluatedItems" not in schema:
        opened.setdefault("items", True)
    return opened


def _scores(own: list[_Listed] | None, tops: list[list[_Listed] | None] | None) -> list[Score]:
    """Pair tokens with the likeliest in their places. SGLang gives no ranks, so only theirs are known."""
    scores: list[Score] = []
    for (logprob, token, _), top in zip(own or (), tops or [None] * len(own or ()), strict=True):
        likeliest = [(other, finite(value)) for value, other, _ in top or ()]
        rank = next((at for at, (other, _) in enumerate(likeliest, 1) if other == token), 0)
        scores.append((finite(logprob), likeliest, rank))
    return scores
