"""Show an answered row as the body of a response, in OpenAI's shapes, or in vLLM's for what OpenAI's API lacks."""

from hashlib import sha256

from ...engine.requests import Choice, Token, numbers_of, packed
from .endings import Answered
from .json_codec import Json


def response_of(row_id: str, row: Answered) -> Json:
    """Make the response that suits what the model gave, which for a template's row is known only now."""
    result = row.result
    prompt, completion = result.get("prompt_tokens", 0), result.get("completion_tokens", 0)
    usage = {"prompt_tokens": prompt, "total_tokens": prompt + completion}
    if "choices" in result:
        cached = {"cached_tokens": result.get("cached_tokens", 0)}
        usage = usage | {"completion_tokens": completion, "prompt_tokens_details": cached}
        return _completion(row_id, row, result["choices"], usage)
    if "embeddings" in result:
        vectors = enumerate(embeddings_of(row))
        data = [{"object": "embedding", "index": index, "embedding": vector} for index, vector in vectors]
        return {"object": "list", "data": data, "model": row.model, "usage": usage}
    if row.documents:
        return {"id": f"rerank-{row_id}", "model": row.model, "usage": usage, "results": ranking_of(row)}
    if "classes" in result:
        id, items = (
            f"classify-{row_id}",
            [{**one, "num_classes": len(one["probs"])} for one in result["classes"]],
        )
    else:
        id, items = f"score-{row_id}", [{"object": "score", "score": one} for one in result.get("scores", [])]
    data = [{"index": index, **item} for index, item in enumerate(items)]
    head = {"id": id, "object": "list", "created": row.created, "model": row.model}
    return head | {"data": data, "usage": usage | {"completion_tokens": 0}}


def embeddings_of(row: Answered) -> list[list[float]] | list[str]:
    """List a row's vectors as it asked for them: as numbers, or as little-endian float32 in base64."""
    vectors = row.result.get("embeddings", [])
    return list(map(packed, vectors)) if row.base64 else list(map(numbers_of, vectors))


def ranking_of(row: Answered) -> list[Json]:
    """List a row's best documents, the most relevant first, each with its place among those of the row."""
    scored = zip(row.result.get("scores", []), row.documents or [], strict=True)
    ranked = [
        {"index": index, "document": {"text": text}, "relevance_score": score}
        for index, (score, text) in enumerate(scored)
    ]
    return sorted(ranked, key=lambda one: -one["relevance_score"])[: row.top_n]


def completion_id(row_id: str, row: Answered) -> str:
    return f"chatcmpl-{row_id}" if row.is_chat else f"cmpl-{row_id}"


def _completion(row_id: str, row: Answered, choices: list[Choice], usage: Json) -> Json:
    show = _chat_choice if row.is_chat else _text_choice
    completion = {
        "id": completion_id(row_id, row),
        "object": "chat.completion" if row.is_chat else "text_completion",
        "created": row.created,
        "model": row.model,
        "choices": [show(row_id, index, choice) for index, choice in enumerate(choices)],
        "usage": usage,
    }
    return completion | _present(choices[0], "prompt_logprobs") if row.is_chat and choices else completion


def _text_choice(row_id: str, index: int, choice: Choice) -> Json:
    return {
        "text": choice["text"],
        "index": index,
        "finish_reason": choice["finish_reason"],
        "logprobs": logprobs_of(choice, is_chat=False),
        **_present(choice, "prompt_logprobs", "question", "probabilities"),
        **thinking_and_calls(row_id, index, choice),
    }


def _chat_choice(row_id: str, index: int, choice: Choice) -> Json:
    reason = choice["finish_reason"]
    content = (choice["text"] or None) if "tool_calls" in choice else choice["text"]
    message = {
        "role": "assistant",
        "content": content,
        "refusal": None,
        **thinking_and_calls(row_id, index, choice),
    }
    if reason == "refusal":  # OpenAI has a field for it, and no such reason
        message["content"], message["refusal"], reason = None, choice["text"], "stop"
    shown = {"index": index, "message": message, "finish_reason": reason}
    return shown | {"logprobs": logprobs_of(choice, is_chat=True)} | _present(choice, "probabilities")


def _present(choice: Choice, *names: str) -> Json:
    return {name: choice[name] for name in names if name in choice}


def thinking_and_calls(row_id: str, index: int, choice: Choice) -> Json:
    """Show whichever of those a choice has. A call's id is the same each time that it is shown."""
    shown: Json = {"reasoning_content": choice["reasoning"]} if "reasoning" in choice else {}
    for number, call in enumerate(choice.get("tool_calls", ())):
        id = sha256(f"{row_id}/{index}/{number}".encode()).hexdigest()[:24]
        shown.setdefault("tool_calls", []).append({"id": f"call_{id}", "type": "function", "function": call})
    return shown


def logprobs_of(choice: Choice, is_chat: bool) -> Json | None:
    if (tokens := choice.get("tokens")) is None:
        return None
    if is_chat:
        return {"content": [_chat_token(token) for token in tokens], "refusal": None}
    return {
        "tokens": [spell(token["piece"]) for token in tokens],
        "token_logprobs": [token["logprob"] for token in tokens],
        "top_logprobs": [alternatives(token) for token in tokens],
        "text_offset": [token["offset"] for token in tokens],
    }


def alternatives(token: Token) -> dict[str, float]:
    """List the likeliest tokens, and the chosen one. Of two that are spelled alike, the likelier stands."""
    found: dict[str, float] = {}
    if token["logprob"] is not None:
        for piece, logprob in [*(token["top"] or ()), (token["piece"], token["logprob"])]:
            found.setdefault(spell(piece), logprob)
    return found


def _chat_token(token: Token) -> Json:
    def shown(piece: str, logprob: float | None) -> Json:
        return {"token": spell(piece), "logprob": logprob, "bytes": list(piece.encode("latin-1"))}

    return shown(token["piece"], token["logprob"]) | {
        "top_logprobs": [shown(*one) for one in token["top"] or ()]
    }


def spell(piece: str) -> str:
    """Write a token as text. One that is only part of a character is written as OpenAI writes it."""
    try:
        return piece.encode("latin-1").decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{ord(byte):02x}" for byte in piece)
