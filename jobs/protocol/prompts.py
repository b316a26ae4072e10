"""A row's prompts or messages. Every row has its own, so they are checked by hand, which is several times faster."""

import json
from typing import Any

from ...engine.requests import Refusal


def check_text(name: str, text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise Refusal(f"{name} holds a lone surrogate, which is half of a character.", name) from None


def as_prompts(name: str, value: Any) -> list[Any]:
    if isinstance(value, str):
        check_text(name, value)
        return [value]
    if not isinstance(value, list) or not value:
        raise Refusal(
            f"{name}: should be a text, a list of token ids, or a list of either that is not empty.", name
        )
    prompts: list[Any] = [value] if type(value[0]) is int else value
    if all(isinstance(prompt, str) for prompt in prompts):
        check_text(name, "".join(prompts))
    elif not all(isinstance(prompt, list) and set(map(type, prompt)) == {int} for prompt in prompts):
        raise Refusal(f"{name}: should hold only texts, or only lists of token ids that are not empty.", name)
    return prompts


def as_messages(value: Any) -> list[dict[str, Any]]:
    if not isinstance(value, list) or not value:
        raise Refusal("messages: should be a list, and should not be empty.", "messages")
    return [_message(index, message) for index, message in enumerate(value)]


def _message(index: int, message: Any) -> dict[str, Any]:
    if not isinstance(message, dict) or not isinstance(role := message.get("role"), str) or not role:
        raise Refusal(f"messages.{index}: should be an object with a role and a content.", "messages")
    content = message.get("content")
    if isinstance(content, list):
        content = "\n".join(_part_text(index, number, part) for number, part in enumerate(content))
    elif content is None and message.get("tool_calls"):
        content = ""
    elif not isinstance(content, str):
        raise Refusal(f"messages.{index}.content: should be a text, or a list of text parts.", "messages")
    plain = {"role": role, "content": content}
    check_text("messages", role + content if len(message) <= 2 else json.dumps(message, ensure_ascii=False))
    return plain if len(message) <= 2 and "content" in message else message | plain


def _part_text(index: int, number: int, part: Any) -> str:
    kind = part.get("type") if isinstance(part, dict) else type(part).__name__
    if kind != "text" or not isinstance(part.get("text"), str):
        problem = f"part {number} is of type {str(kind)[:40]!r}, and only text parts are supported"
        raise Refusal(f"messages.{index}.content: {problem}.", "messages")
    return part["text"]
