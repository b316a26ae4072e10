"""Read the parts that releases up to 84a985a stored, which hold each row's finished line in its dialect."""

import json
import re
import sys
from operator import itemgetter
from typing import Any

from ...engine.requests import Choice, Classification, Result, RowError, Token, numbers_of
from ..protocol.endings import Answered, Ending, Failed, Skipped

UNRANKED = -sys.float_info.max  # the score of a document that its ranking left out


def read_line(stored: bytes) -> tuple[str, Ending]:
    """Return the name of a line's dialect, and the ending from which that dialect makes the same line again."""
    line = json.loads(stored)
    dialect = "plain"
    if isinstance(line, list):  # a vendor's, which was stored with OpenAI's response
        dialect, line = line
    elif "request" not in line:
        dialect = "openai"
        body = line["response"]["body"] if line["response"] else {"error": line["error"] | {"ran": False}}
        line = body if "error" in body else {"result": body}
    if error := line.get("error"):
        message = re.sub(r"^line \d+: ", "", error["message"])
        cause = RowError(code=error["code"], message=message, param=error.get("param"))
        return dialect, Failed(cause, error.get("ran", True))
    response = line["result"]
    return dialect, Skipped(response["skipped"]) if "skipped" in response else _answered(response)


def _answered(response: Any) -> Answered:
    usage = response["usage"]
    result = Result(id=0, prompt_tokens=usage["prompt_tokens"])
    shown: dict[str, Any] = {}
    if "choices" in response:
        result |= response.get("request_time", {})
        result["completion_tokens"] = usage["completion_tokens"]
        result["cached_tokens"] = usage["prompt_tokens_details"]["cached_tokens"]
        result["choices"] = [
            _choice(choice, response.get("prompt_logprobs")) for choice in response["choices"]
        ]
        shown["is_chat"] = "message" in response["choices"][0]
    elif "results" in response:  # only the best documents were stored
        ranked = {one["index"]: one for one in response["results"]}
        every = [ranked.get(index) for index in range(max(ranked) + 1)]
        result["scores"] = [one["relevance_score"] if one else UNRANKED for one in every]
        shown = {"documents": [one["document"]["text"] if one else "" for one in every], "top_n": len(ranked)}
    elif "embedding" in (data := response["data"])[0]:
        result["embeddings"] = [numbers_of(one["embedding"]) for one in data]
        shown["base64"] = isinstance(data[0]["embedding"], str)
    elif "score" in data[0]:
        result["scores"] = [one["score"] for one in data]
    else:
        result["classes"] = [Classification(label=one["label"], probs=one["probs"]) for one in data]
    return Answered(response["model"], response.get("created", 0), result, **shown)


def _choice(shown: Any, prompt_logprobs: Any) -> Choice:
    said = shown | shown.get("message", {})
    choice: Any = {
        "text": said.get("text") or said.get("content") or "",
        "finish_reason": said["finish_reason"],
        "token_ids": [],
    }
    names = {"reasoning_content": "reasoning", "stop_reason": "stop_string"}
    for name in ("prompt_logprobs", "question", "probabilities", *names):
        if name in said:
            choice[names.get(name, name)] = said[name]
    if prompt_logprobs:
        choice["prompt_logprobs"] = prompt_logprobs
    if "tool_calls" in said:
        choice["tool_calls"] = [call["function"] for call in said["tool_calls"]]
    if logprobs := said["logprobs"]:
        choice["tokens"] = _tokens(logprobs)
    return choice


def _tokens(logprobs: Any) -> list[Token]:
    def token(text: str, logprob: float | None, top: Any, offset: int = 0) -> Token:
        return Token(piece=_piece(text), offset=offset, logprob=logprob, top=[(_piece(a), b) for a, b in top])

    if "content" in logprobs:  # of a chat, which showed no offsets
        pair = itemgetter("token", "logprob")
        return [
            token(one["token"], one["logprob"], map(pair, one["top_logprobs"])) for one in logprobs["content"]
        ]
    tops = map(dict.items, logprobs["top_logprobs"])
    return list(map(token, logprobs["tokens"], logprobs["token_logprobs"], tops, logprobs["text_offset"]))


def _piece(spelt: str) -> str:
    is_part = re.fullmatch(r"bytes:(\\x[0-9a-f]{2})+", spelt)
    return (bytes.fromhex(spelt[6:].replace("\\x", "")) if is_part else spelt.encode()).decode("latin-1")
