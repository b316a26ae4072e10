"""Results in loom's normalised shape."""

from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import accumulate
from typing import Any

from ...engine.requests import Request
from ..protocol.options import JobOptions
from ..protocol.rows import parse_row


def loom_lines(given: Any, answer: dict[str, Any], options: JobOptions) -> Iterator[dict[str, Any]]:
    """One line for each prompt of a row. A failed row has no completions, and its error."""
    request = parse_row(given, options).request if "choices" in answer else Request()
    prompts = request.prompts or [None]
    choices = answer.get("choices", [])
    each = len(choices) // len(prompts)
    made = answer.get("created") and datetime.fromtimestamp(answer["created"], UTC).strftime(
        "%Y-%m-%d-%H.%M.%S"
    )
    for index, prompt in enumerate(prompts):
        shown = {"text": prompt if isinstance(prompt, str) else None, "tokens": None}
        completions = []
        for choice in choices[index * each : (index + 1) * each]:
            text = choice["message"]["content"] if "message" in choice else choice["text"]
            tokens = _tokens(choice["logprobs"])
            if request.echo:
                shown, text, tokens = _split_echo(prompt, text, tokens)
            completions.append({"text": text, "tokens": tokens, "finishReason": choice["finish_reason"]})
        line = {
            "completions": completions,
            "prompt": shown,
            "id": answer.get("id"),
            "model": answer.get("model"),
            "timestamp": made,
        }
        yield line | ({"error": answer["error"]} if "error" in answer else {})


def _tokens(logprobs: dict[str, Any] | None) -> list[dict[str, Any]] | None:
    if not logprobs:
        return None
    if chat := logprobs.get("content"):
        texts, values = [token["token"] for token in chat], [token["logprob"] for token in chat]
        others = [{other["token"]: other["logprob"] for other in token["top_logprobs"]} for token in chat]
        starts = list(accumulate((_characters(token["bytes"]) for token in chat), initial=0))
    else:
        texts, values, others = (
            logprobs.get(name, []) for name in ("tokens", "token_logprobs", "top_logprobs")
        )
        starts = logprobs.get("text_offset", [])
        starts = [*starts, starts[-1] + len(texts[-1])] if starts else []
    return [
        {
            "generatedToken": {"token": text, "logprob": value},
            "position": {"start": start, "end": end},
            "counterfactuals": other,
        }
        for text, value, other, start, end in zip(texts, values, others, starts, starts[1:], strict=False)
    ]


def _characters(piece: list[int]) -> int:
    return sum(byte & 0xC0 != 0x80 for byte in piece)


def _split_echo(
    prompt: Any, text: str, tokens: list[dict[str, Any]] | None
) -> tuple[dict[str, Any], str, Any]:
    if isinstance(prompt, str):
        length = len(prompt)
        count = sum(token["position"]["start"] < length for token in tokens or ())
    elif isinstance(prompt, list) and tokens:
        count = len(prompt)
        length = tokens[count - 1]["position"]["end"]
    else:
        return {"text": None, "tokens": None}, text, tokens
    return (
        {"text": text[:length], "tokens": tokens and tokens[:count]},
        text[length:],
        tokens and tokens[count:],
    )
