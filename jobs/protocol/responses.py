"""An engine's Result as the body of a response, in the shapes of OpenAI's API."""

import base64
import struct
import time
from dataclasses import dataclass
from typing import NotRequired, TypedDict, final

from ...engine.requests import Choice, Result, Token


@dataclass(frozen=True, slots=True)
class FinishedRow:
    """All that a response is made from."""

    row_id: str
    model: str  # as the row named it
    result: Result
    base64: bool  # whether embeddings are packed


class PromptDetails(TypedDict):
    """How many of the prompt's tokens were found in the cache."""

    cached_tokens: int


class Usage(TypedDict):
    """The tokens of all of a row's prompts and samples. Embeddings have only the first two fields."""

    prompt_tokens: int
    total_tokens: int
    completion_tokens: NotRequired[int]
    prompt_tokens_details: NotRequired[PromptDetails]


@final
class TextLogprobs(TypedDict):
    """Each list has one item for each token. A prompt's first token has no logprob."""

    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float]]
    text_offset: list[int]


@final
class TextChoice(TypedDict):
    """One sample of a text completion. A row's choices are numbered through all of its prompts."""

    text: str
    index: int
    finish_reason: str
    logprobs: TextLogprobs | None


class ChatAlternative(TypedDict):
    """A token that could stand at some place, with its bytes in case it is only part of a character."""

    token: str
    logprob: float | None
    bytes: list[int]


class ChatToken(ChatAlternative):
    """The token that was chosen, and the likeliest ones in its place."""

    top_logprobs: list[ChatAlternative]


@final
class ChatLogprobs(TypedDict):
    """The tokens of a reply, in order."""

    content: list[ChatToken]
    refusal: None


class ChatMessage(TypedDict):
    """The assistant's reply."""

    role: str
    content: str
    refusal: None


@final
class ChatChoice(TypedDict):
    """One sample of a chat completion."""

    index: int
    message: ChatMessage
    finish_reason: str
    logprobs: ChatLogprobs | None


@final
class Completion(TypedDict):
    """The response to a prompt or a chat."""

    id: str
    object: NotRequired[str]  # the native dialect leaves it out
    created: int
    model: str
    choices: list[TextChoice] | list[ChatChoice]
    usage: Usage


class Embedding(TypedDict):
    """One input's vector: numbers, or little-endian float32 in base64."""

    object: str
    index: int
    embedding: list[float] | str


@final
class EmbeddingList(TypedDict):
    """The response of the embeddings endpoint, in the order of its inputs."""

    object: str
    data: list[Embedding]
    model: str
    usage: Usage


class LineError(TypedDict):
    """Why a row failed. The message starts with the row's line in the input."""

    code: str
    message: str


@final
class ErrorResponse(TypedDict):
    """What a failed row has in place of a response."""

    error: LineError


Response = Completion | EmbeddingList
ResponseOrError = Response | ErrorResponse


def text_completion(row: FinishedRow) -> Completion:
    choices = [_text_choice(index, choice) for index, choice in enumerate(row.result.get("choices", []))]
    return _completion(row, "cmpl", "text_completion", choices)


def chat_completion(row: FinishedRow) -> Completion:
    choices = [_chat_choice(index, choice) for index, choice in enumerate(row.result.get("choices", []))]
    return _completion(row, "chatcmpl", "chat.completion", choices)


def embedding_list(row: FinishedRow) -> EmbeddingList:
    data: list[Embedding] = [
        {"object": "embedding", "index": index, "embedding": _packed(vector) if row.base64 else vector}
        for index, vector in enumerate(row.result.get("embeddings", []))
    ]
    return {"object": "list", "data": data, "model": row.model, "usage": _usage(row.result)}


def text_of(choice: TextChoice | ChatChoice) -> str:
    return choice["message"]["content"] if "message" in choice else choice["text"]


def _completion(
    row: FinishedRow, id_prefix: str, kind: str, choices: list[TextChoice] | list[ChatChoice]
) -> Completion:
    usage = _usage(row.result)
    usage["completion_tokens"] = row.result.get("completion_tokens", 0)
    usage["prompt_tokens_details"] = {"cached_tokens": row.result.get("cached_tokens", 0)}
    return {
        "id": f"{id_prefix}-{row.row_id}",
        "object": kind,
        "created": int(time.time()),
        "model": row.model,
        "choices": choices,
        "usage": usage,
    }


def _usage(result: Result) -> Usage:
    prompt = result.get("prompt_tokens", 0)
    return {"prompt_tokens": prompt, "total_tokens": prompt + result.get("completion_tokens", 0)}


def _packed(vector: list[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()


def _text_choice(index: int, choice: Choice) -> TextChoice:
    logprobs: TextLogprobs | None = None
    if (tokens := choice.get("tokens")) is not None:
        logprobs = {
            "tokens": [_spell(token["piece"]) for token in tokens],
            "token_logprobs": [token["logprob"] for token in tokens],
            "top_logprobs": [_alternatives(token) for token in tokens],
            "text_offset": [token["offset"] for token in tokens],
        }
    return {
        "text": choice["text"],
        "index": index,
        "finish_reason": choice["finish_reason"],
        "logprobs": logprobs,
    }


def _alternatives(token: Token) -> dict[str, float]:
    """The likeliest tokens, and the chosen one. Of two that are spelled alike, the likelier stands."""
    found: dict[str, float] = {}
    if token["logprob"] is not None:
        for piece, logprob in [*(token["top"] or ()), (token["piece"], token["logprob"])]:
            found.setdefault(_spell(piece), logprob)
    return found


def _chat_choice(index: int, choice: Choice) -> ChatChoice:
    logprobs: ChatLogprobs | None = None
    if (tokens := choice.get("tokens")) is not None:
        logprobs = {"content": [_chat_token(token) for token in tokens], "refusal": None}
    return {
        "index": index,
        "message": {"role": "assistant", "content": choice["text"], "refusal": None},
        "finish_reason": choice["finish_reason"],
        "logprobs": logprobs,
    }


def _chat_token(token: Token) -> ChatToken:
    others = [_chat_alternative(piece, logprob) for piece, logprob in token["top"] or ()]
    return {**_chat_alternative(token["piece"], token["logprob"]), "top_logprobs": others}


def _chat_alternative(piece: str, logprob: float | None) -> ChatAlternative:
    return {"token": _spell(piece), "logprob": logprob, "bytes": list(piece.encode("latin-1"))}


def _spell(piece: str) -> str:
    """A token that is only part of a character is written as OpenAI writes it."""
    try:
        return piece.encode("latin-1").decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{ord(byte):02x}" for byte in piece)
