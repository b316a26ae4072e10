"""Read another engine's answer as a result. A server may skip a parameter without a word, so check what can be."""

import json
import re
from contextlib import suppress
from itertools import accumulate

from pydantic import AliasChoices, AliasPath, BaseModel, Field, FiniteFloat, JsonValue, NonNegativeInt

from ...engine.replies.reply import Reply, separates_thinking
from ...engine.replies.thinking import THINK
from ...engine.requests import LOWEST_LOGPROB, Choice, Refusal, Request, Result
from ...engine.requests.result import Classification, PromptLogprobs, RankedToken, Token, ToolCall
from ...engine.requests.tasks import Classify, Embed, Generate, Pool, ScorePairs
from .calls import Counts, ignored

_CACHED_TOKENS = AliasPath("prompt_tokens_details", "cached_tokens")


class _Alternative(BaseModel):
    """Read a token, as chats list them."""

    token: str
    logprob: float | None = None
    bytes: list[NonNegativeInt] | None = None

    @property
    def piece(self) -> str:
        return "".join(chr(byte % 256) for byte in self.bytes) if self.bytes else _piece(self.token)


class _ChatToken(_Alternative):
    """Read a token that was chosen."""

    top_logprobs: list[_Alternative] | None = None


class _Logprobs(BaseModel):
    """Read logprobs in a chat's form or in a text completion's. llama.cpp uses the first for both."""

    content: list[_ChatToken] | None = None
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float | None] | None] | None = None


class _Function(BaseModel):
    """Read the function that a call names. Some servers give its arguments as an object."""

    name: str
    arguments: str | dict[str, JsonValue] = "{}"

    @property
    def call(self) -> ToolCall:
        given = self.arguments
        text = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
        return ToolCall(name=self.name, arguments=text)


class _ToolCall(BaseModel):
    """Read a call of a tool. Its id is not kept, since every result gets ours."""

    function: _Function


class _RankedToken(BaseModel):
    """Read one of a prompt's tokens, or an alternative to it."""

    logprob: float | None = None
    rank: int | None = None
    decoded_token: str | None = None

    @property
    def ranked(self) -> RankedToken:
        return RankedToken(logprob=finite(self.logprob), rank=self.rank, decoded_token=self.decoded_token)


_PromptLogprobs = list[dict[int, _RankedToken] | None]


class _Message(BaseModel):
    """Read an assistant's reply."""

    content: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # vLLM's newer name for it
    tool_calls: list[_ToolCall] | None = None


class _Choice(BaseModel):
    """Read one sample."""

    text: str | None = None
    message: _Message | None = None
    finish_reason: str | None = None
    # The stop that it met, as vLLM and SGLang name that.
    stop: JsonValue = Field(None, validation_alias=AliasChoices("stop_reason", "matched_stop"))
    logprobs: _Logprobs | None = None
    prompt_logprobs: _PromptLogprobs | None = None


class _Pooled(BaseModel):
    """Read one input's vector, its classes or its score."""

    index: int = 0
    vector: list[FiniteFloat] | None = Field(None, validation_alias=AliasChoices("embedding", "probs"))
    label: str | None = None
    score: FiniteFloat | None = Field(None, validation_alias=AliasChoices("score", "relevance_score"))


class Usage(BaseModel):
    """Read the counts of tokens. A server that counts nothing has used nothing."""

    prompt_tokens: NonNegativeInt | None = None
    completion_tokens: NonNegativeInt | None = None
    cached: NonNegativeInt | None = Field(default=None, validation_alias=_CACHED_TOKENS)

    @property
    def counts(self) -> Counts:
        return Counts(self.prompt_tokens or 0, self.cached or 0, self.completion_tokens or 0)


class Response(BaseModel):
    """Read the body of an answer with the status 200."""

    choices: list[_Choice] = Field(default_factory=list)
    data: list[_Pooled] = Field(default_factory=list, validation_alias=AliasChoices("data", "results"))
    prompt_logprobs: _PromptLogprobs | None = None  # of a chat
    usage: Usage | None = None

    @property
    def counts(self) -> Counts:
        return self.usage.counts if self.usage else Counts()

    @property
    def text(self) -> str:
        """Return the first sample's answer, without any thinking."""
        choice = self.choices[0]
        return THINK.split((choice.message and choice.message.content) or choice.text or "", begun=False)[1]

    def remove_start(self, begun: str) -> None:
        """Take the start of an answer, which the row itself gave, out of each sample."""
        for message in (choice.message for choice in self.choices):
            if message and message.content:
                message.content = message.content.removeprefix(begun)

    def joined(self, others: "list[Response]") -> "Response":
        """Make one answer of this and others, each of which is for the next of a request's inputs."""
        if not others:
            return self
        every = [self, *others]
        items = [item.model_copy(update={"index": at}) for at, one in enumerate(every) for item in one.data]
        usage = Usage(prompt_tokens=sum(one.counts.prompt for one in every))
        return self.model_copy(update={"data": items, "usage": usage})

    def pooled(self, request: Request, task: Pool) -> Result:
        """Make the result of a pooling task. Raises a Refusal if it is not what the request asked for."""
        items = sorted(self.data, key=lambda one: one.index)
        if len(items) != len(request.input.prompts):
            kind = "embeddings" if isinstance(task, Embed) else "results"
            message = f"the engine gave {len(items)} {kind} for {len(request.input.prompts)} inputs."
            raise Refusal(message, "input")
        result = Result(id=request.id, prompt_tokens=self.counts.prompt)
        if isinstance(task, ScorePairs):
            return {**result, "scores": [one.score or 0.0 for one in items]}
        self._check_truncated(request, len(items))
        if isinstance(task, Classify):
            classes = [Classification(label=one.label, probs=one.vector or []) for one in items]
            return {**result, "classes": classes}
        vectors = [one.vector or [] for one in items]
        if task.dimensions and any(len(vector) != task.dimensions for vector in vectors):
            raise ignored("dimensions")
        return {**result, "embeddings": vectors}

    def samples(self, request: Request, task: Generate, prompt: int) -> list[Choice]:
        """Make one prompt's choices. Raises a Refusal for one that is not what the request asked for."""
        self._check_truncated(request, 1)
        if not task.grammar and 0 < self.counts.generated < task.min_tokens * len(self.choices):
            raise ignored("min_tokens")
        samples = [_sample(choice, request, task, prompt) for choice in self.choices]
        if task.prompt_logprobs is not None:
            for sample, choice in zip(samples, self.choices, strict=True):
                sample["prompt_logprobs"] = _prompt_logprobs(choice.prompt_logprobs or self.prompt_logprobs)
        return samples

    def _check_truncated(self, request: Request, prompts: int) -> None:
        if 0 < (request.input.truncate_prompt_tokens or 0) * prompts < self.counts.prompt:
            raise ignored("truncate_prompt_tokens")


def parse(body: bytes, request: Request) -> Response | None:
    """Parse a body. None if it is no whole answer to such a request, as vLLM's "abort" is when it shuts down."""
    try:
        is_bare_list = request.input.queries and body.lstrip().startswith(b"[")  # as SGLang's ranking is
        response = Response.model_validate_json(b'{"data": %b}' % body if is_bare_list else body)
    except ValueError:
        return None
    for choice in response.choices:
        if choice.finish_reason in ("abort", "error") or (choice.text is None and choice.message is None):
            return None
    if any((item.score if request.input.queries else item.vector) is None for item in response.data):
        return None
    return response if (response.data if isinstance(request.task, Pool) else response.choices) else None


def error_message(body: bytes) -> str:
    """Find the message in an error's body. Servers differ in where they put it."""
    found = body.decode(errors="replace")
    with suppress(ValueError, RecursionError):
        found = json.loads(found)
        for name in ("error", "detail", "message"):
            if isinstance(found, dict):
                found = found.get(name) or found
    return " ".join(str(found).encode(errors="replace").decode().split())


def _sample(given: _Choice, request: Request, task: Generate, prompt: int) -> Choice:
    if given.message and given.message.refusal and not given.message.content:
        return Choice(text=given.message.refusal, finish_reason="refusal", token_ids=[])
    text = (given.message and given.message.content) or given.text or ""
    echoed = request.input.prompts[prompt] if task.echo and request.input.prompts else ""
    if isinstance(echoed, str) and not text.startswith(echoed):
        raise ignored("echo")
    start = len(echoed) if isinstance(echoed, str) else len(text)  # of the output, where that can be told
    reason = "stop" if given.finish_reason in (None, "", "tool_calls") else given.finish_reason
    stop = given.stop
    cut_stops = [] if task.min_tokens else task.stop  # within its first tokens, a stop is only text
    if stops := [at for stop in cut_stops if (at := text.find(stop, start)) >= 0]:
        stop = next(one for one in cut_stops if text.startswith(one, min(stops)))
        text = text[: min(stops)]
        reason = "length" if task.grammar else "stop"
    choice = Choice(text=text, finish_reason=reason, token_ids=[])
    if reason == "stop" and isinstance(stop, str) and stop in task.stop:
        choice["stop_string"] = stop
    is_chat = bool(request.input.messages)
    reply = _reply(given.message or _Message(), task, is_chat, text[start:], is_cut=reason == "length")
    # What the server has already taken out of the text stays out of it.
    reply.fill_in(choice, task, separates_thinking(task) or reply.answer == text)
    if any(_holds_word(text[start:], word.strip()) for word in request.sampling.bad_words):
        raise ignored("bad_words")
    if task.logprobs is not None:
        own_prompt = "" if task.echo or request.input.messages else request.input.prompts[prompt]
        offset = len(own_prompt) if isinstance(own_prompt, str) else 0
        choice["tokens"] = _tokens(given.logprobs or _Logprobs(), task.logprobs, offset)
        if text and not choice["tokens"]:
            raise ignored("logprobs")
    return choice


def _reply(message: _Message, task: Generate, is_chat: bool, text: str, is_cut: bool) -> Reply:
    """Take a message apart. A server may leave the thinking in the text, where only the commonest marks are known."""
    thinking = message.reasoning_content or message.reasoning
    has_only_thought = bool(thinking and not text and not message.tool_calls)
    in_thinking = has_only_thought or (is_chat and THINK.is_unfinished(text, begun=False))
    if thinking is None and (task.separate_reasoning or task.grammar or task.tool_use.tools):
        is_data = bool(task.grammar) and text.startswith(("{", "[", '"'))
        is_begun = THINK.closer in text and THINK.opener not in text and not is_data
        thinking, text = THINK.split(text, is_begun)
    calls = [call.function.call for call in message.tool_calls or ()] if task.tool_use.tools else []
    # A server's parser drops half a call, so any reply that could have had one and is cut off may have.
    in_call = is_cut and bool(task.tool_use.callable())
    return Reply(thinking, text, calls, in_thinking, in_call)


def _holds_word(text: str, word: str) -> bool:
    return bool(word and word in text and re.search(rf"(?<!\w){re.escape(word)}(?!\w)", text))


def _prompt_logprobs(given: _PromptLogprobs | None) -> PromptLogprobs:
    if not given:
        raise ignored("prompt_logprobs")
    return [{str(token): one.ranked for token, one in place.items()} if place else None for place in given]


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
            logprob=None if logprob is None else finite(logprob),
            top=sorted(((other, finite(value)) for other, value in top), key=lambda pair: -pair[1])[
                :alternatives
            ],
        )
        for piece, at, logprob, top in zip(pieces, offsets, logprobs, tops, strict=False)
    ]


def _piece(text: str) -> str:
    return text.encode().decode("latin-1")


def finite(logprob: float | None) -> float:
    return min(logprob, 0.0) if logprob is not None and logprob > LOWEST_LOGPROB else LOWEST_LOGPROB
