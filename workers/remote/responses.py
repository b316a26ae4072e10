"""Another engine's answer as a result. A server may skip a parameter without a word, so what can be checked is."""

import json
from contextlib import suppress
from itertools import accumulate

from pydantic import BaseModel, FiniteFloat, NonNegativeInt, ValidationError

from ...engine.grammars.validation import check_output, describe
from ...engine.requests import LOWEST_LOGPROB, Choice, Refusal, Request, Token


class _Alternative(BaseModel):
    """A token, as chats list them."""

    token: str
    logprob: float | None = None
    bytes: list[NonNegativeInt] | None = None

    @property
    def piece(self) -> str:
        return "".join(chr(byte % 256) for byte in self.bytes) if self.bytes else _piece(self.token)


class _ChatToken(_Alternative):
    """A token that was chosen."""

    top_logprobs: list[_Alternative] | None = None


class _Logprobs(BaseModel):
    """Either in a chat's form or in a text completion's. llama.cpp uses the first for both."""

    content: list[_ChatToken] | None = None
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float | None] | None] | None = None


class _Message(BaseModel):
    """An assistant's reply."""

    content: str | None = None
    refusal: str | None = None


class _Choice(BaseModel):
    """One sample."""

    text: str | None = None
    message: _Message | None = None
    finish_reason: str | None = None
    logprobs: _Logprobs | None = None


class _Embedding(BaseModel):
    """One input's vector."""

    index: int = 0
    embedding: list[FiniteFloat]


class _PromptDetails(BaseModel):
    """The part of a prompt that the server had cached."""

    cached_tokens: NonNegativeInt | None = None


class _Usage(BaseModel):
    """A server that counts nothing has used nothing."""

    prompt_tokens: NonNegativeInt | None = None
    completion_tokens: NonNegativeInt | None = None
    prompt_tokens_details: _PromptDetails | None = None


class Response(BaseModel):
    """The body of an answer with the status 200."""

    choices: list[_Choice] = []
    data: list[_Embedding] = []
    usage: _Usage | None = None

    @property
    def counts(self) -> tuple[int, int, int]:
        """The prompt's tokens, those of them that were cached, and the generated ones."""
        usage = self.usage or _Usage()
        cached = usage.prompt_tokens_details and usage.prompt_tokens_details.cached_tokens
        return usage.prompt_tokens or 0, cached or 0, usage.completion_tokens or 0

    def embeddings(self, request: Request) -> list[list[float]]:
        vectors = [one.embedding for one in sorted(self.data, key=lambda one: one.index)]
        if len(vectors) != len(request.prompts):
            raise Refusal(
                f"the engine gave {len(vectors)} embeddings for {len(request.prompts)} inputs.", "input"
            )
        if request.dimensions and any(len(vector) != request.dimensions for vector in vectors):
            raise _ignored("dimensions")
        return vectors

    def samples(self, request: Request, prompt: int) -> list[Choice]:
        """Raises a Refusal for one that is not what the request asked for."""
        return [_sample(choice, request, prompt) for choice in self.choices]


def parse(body: bytes, request: Request) -> Response | None:
    """None if it is no whole answer to such a request. vLLM ends its rows with "abort" as it shuts down."""
    try:
        response = Response.model_validate_json(body)
    except ValidationError:
        return None
    for choice in response.choices:
        if choice.finish_reason in ("abort", "error") or (choice.text is None and choice.message is None):
            return None
    return response if (response.data if request.embed else response.choices) else None


def error_message(body: bytes) -> str:
    """Servers differ in where they put it."""
    found = body.decode(errors="replace")
    with suppress(ValueError, RecursionError):
        found = json.loads(found)
        for name in ("error", "detail", "message"):
            if isinstance(found, dict):
                found = found.get(name) or found
    return " ".join(str(found).encode(errors="replace").decode().split())


def _sample(given: _Choice, request: Request, prompt: int) -> Choice:
    text = (given.message and (given.message.content or given.message.refusal)) or given.text or ""
    echoed = request.prompts[prompt] if request.echo and request.prompts else ""
    if isinstance(echoed, str) and not text.startswith(echoed):
        raise _ignored("echo")
    start = len(echoed) if isinstance(echoed, str) else len(text)  # of the output, where that can be told
    reason = given.finish_reason or "stop"
    if stops := [at for stop in request.stop if (at := text.find(stop, start)) >= 0]:
        text = text[: min(stops)]
        reason = "length" if request.grammar else "stop"
    if request.grammar and reason == "stop":
        check_output(describe(request.grammar), text[start:])
    choice = Choice(text=text, finish_reason=reason, token_ids=[])
    if request.logprobs is not None:
        own_prompt = "" if request.echo or request.messages else request.prompts[prompt]
        offset = len(own_prompt) if isinstance(own_prompt, str) else 0
        choice["tokens"] = _tokens(given.logprobs or _Logprobs(), request.logprobs, offset)
        if text and not choice["tokens"]:
            raise _ignored("logprobs")
    return choice


def _tokens(given: _Logprobs, alternatives: int, offset: int) -> list[Token]:
    if given.content:
        texts = [token.token for token in given.content]
        pieces = [token.piece for token in given.content]
        logprobs = [token.logprob for token in given.content]
        tops = [[(one.piece, one.logprob) for one in token.top_logprobs or ()] for token in given.content]
    else:
        texts = given.tokens or []
        pieces = list(map(_piece, texts))
        logprobs = given.token_logprobs or []
        listed = given.top_logprobs or [None] * len(texts)
        tops = [[(_piece(text), logprob) for text, logprob in (top or {}).items()] for top in listed]
    offsets = accumulate(map(len, texts), initial=offset)
    return [
        Token(
            piece=piece,
            offset=at,
            logprob=None if logprob is None else _finite(logprob),
            top=sorted(((other, _finite(value)) for other, value in top), key=lambda pair: -pair[1])[
                :alternatives
            ],
        )
        for piece, at, logprob, top in zip(pieces, offsets, logprobs, tops, strict=False)
    ]


def _piece(text: str) -> str:
    return text.encode().decode("latin-1")


def _finite(logprob: float | None) -> float:
    return min(logprob, 0.0) if logprob is not None and logprob > LOWEST_LOGPROB else LOWEST_LOGPROB


def _ignored(name: str) -> Refusal:
    return Refusal(f"the engine does not honour {name}.", name, "unsupported_parameter")
