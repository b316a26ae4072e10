"""A row's line in the results, in the dialect that the row came in."""

import base64
import struct
import time
from typing import Any

from ...engine.requests import Choice, Result, RowError, Token
from .rows import CHAT, EMBEDDINGS, Row, is_openai, is_wrapped


def success(row: Row, result: Result, row_id: str) -> dict[str, Any]:
    prompt, completion = result.get("prompt_tokens", 0), result.get("completion_tokens", 0)
    usage: dict[str, Any] = {"prompt_tokens": prompt, "total_tokens": prompt + completion}
    if row.endpoint == EMBEDDINGS:
        data = [_embedding(index, vector, row) for index, vector in enumerate(result.get("embeddings", []))]
        return _openai(
            row.value, row_id, 200, {"object": "list", "data": data, "model": row.model, "usage": usage}
        )

    usage |= {
        "completion_tokens": completion,
        "prompt_tokens_details": {"cached_tokens": result.get("cached_tokens", 0)},
    }
    chat = row.endpoint == CHAT and is_openai(row.value)
    choices = [
        (_chat_choice if chat else _text_choice)(*pair) for pair in enumerate(result.get("choices", []))
    ]
    shared = {"created": int(time.time()), "model": row.model, "choices": choices, "usage": usage}
    if not is_openai(row.value):
        timing = {"batch_time": result.get("batch_time", 0.0), "batch_size": result.get("batch_size", 1)}
        return _plain(row.value, "result", {"id": f"cmpl-{row_id}", **shared, "request_time": timing})
    prefix, kind = ("chatcmpl", "chat.completion") if chat else ("cmpl", "text_completion")
    return _openai(row.value, row_id, 200, {"id": f"{prefix}-{row_id}", "object": kind, **shared})


def failure(
    value: Any, error: RowError, line: int, row_id: str, openai: bool, ran: bool = True
) -> dict[str, Any]:
    """`ran` is false for a row that was never answered: it is unreadable, or its job or its rank ended first."""
    brief = {"code": error["code"], "message": f"line {line}: {error['message']}"}
    if not openai:
        return _plain(value, "error", brief)
    if not ran:
        return {"id": f"batch_req_{row_id}", "custom_id": _custom_id(value), "response": None, "error": brief}
    status, kind = (
        (500, "server_error") if error["code"] == "server_error" else (400, "invalid_request_error")
    )
    return _openai(value, row_id, status, {"error": {**brief, "type": kind, "param": error["param"]}})


def _custom_id(value: Any) -> Any:
    return value.get("custom_id") if isinstance(value, dict) else None


def _openai(value: Any, row_id: str, status: int, body: dict[str, Any]) -> dict[str, Any]:
    response = {"status_code": status, "request_id": f"req_{row_id}", "body": body}
    return {"id": f"batch_req_{row_id}", "custom_id": _custom_id(value), "response": response, "error": None}


def _plain(value: Any, outcome: str, content: dict[str, Any]) -> dict[str, Any]:
    wrapper = value if is_wrapped(value) else {"request": value}
    return {name: item for name, item in wrapper.items() if name not in ("result", "error")} | {
        outcome: content
    }


def _embedding(index: int, vector: list[float], row: Row) -> dict[str, Any]:
    value = base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode() if row.base64 else vector
    return {"object": "embedding", "index": index, "embedding": value}


def _spell(piece: str) -> str:
    """A token that is only part of a character is written as OpenAI writes it."""
    try:
        return piece.encode("latin-1").decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{ord(byte):02x}" for byte in piece)


def _alternatives(token: Token) -> dict[str, float]:
    """The likeliest tokens, and the chosen one. Of two that are spelled alike, the likelier stands."""
    found: dict[str, float] = {}
    if token["logprob"] is not None:
        for piece, logprob in [*(token["top"] or ()), (token["piece"], token["logprob"])]:
            found.setdefault(_spell(piece), logprob)
    return found


def _text_choice(index: int, choice: Choice) -> dict[str, Any]:
    logprobs = None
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


def _chat_choice(index: int, choice: Choice) -> dict[str, Any]:
    def entry(piece: str, logprob: float | None) -> dict[str, Any]:
        return {"token": _spell(piece), "logprob": logprob, "bytes": list(piece.encode("latin-1"))}

    logprobs = None
    if (tokens := choice.get("tokens")) is not None:
        content = [
            entry(token["piece"], token["logprob"])
            | {"top_logprobs": [entry(*other) for other in token["top"] or ()]}
            for token in tokens
        ]
        logprobs = {"content": content, "refusal": None}
    message = {"role": "assistant", "content": choice["text"], "refusal": None}
    return {
        "index": index,
        "message": message,
        "finish_reason": choice["finish_reason"],
        "logprobs": logprobs,
    }
