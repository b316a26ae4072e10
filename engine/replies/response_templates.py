"""transformers' own parsing of a reply, by a response template."""

import json
from typing import Any

from ..requests import ToolCall
from .reply import Reply
from .thinking import Marks

ResponseTemplate = dict[str, Any]
_THINKING_FIELDS = ("reasoning_content", "thinking", "reasoning")

_CALL = {"repeats": True, "transform": {"function": {"name": "{name}", "arguments": "{content}"}}}
_XML_CALL = _CALL | {"close": "</tool_call>", "content": "xml-inline"}
# How calls are read where their arguments are not JSON, by a text that only such a family's chat template holds.
_CALL_FIELDS: dict[str, dict[str, Any]] = {
    "<parameter=": {  # Qwen3.5, Qwen3-Coder and Nemotron
        **_XML_CALL,
        "open_pattern": r"<tool_call>\s*<function=(?P<name>[^<>\s]+)>",
        "content_args": {"tag_pattern": r"<parameter=(?P<key>[^<>]+)>\n?(?P<value>.*?)\n?</parameter>"},
    },
    "<arg_key>": {  # GLM
        **_XML_CALL,
        "open_pattern": r"<tool_call>\s*(?P<name>[^<>\s]+)",
        "content_args": {
            "tag_pattern": r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"
        },
    },
    "<tool_call|>": {  # Gemma 4
        **_CALL,
        "open_pattern": r"<\|tool_call>call:(?P<name>[^{\s]+)",
        "close": "<tool_call|>",
        "content": "json",
        "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>'] * 2]},
    },
}


def for_calls(chat_template: str) -> ResponseTemplate | None:
    """For a checkpoint that brings none, if its family's markup is known. It is to be given only the answer."""
    for sign, calls in _CALL_FIELDS.items():
        if sign in chat_template:
            return {
                "start_anchor": "\0",
                "fields": {"content": {"repeats": True, "join": "\n"}, "tool_calls": calls},
            }
    return None


def marks_of(template: ResponseTemplate) -> Marks | None:
    """Where it states them as plain texts."""
    for name in _THINKING_FIELDS:
        field = template.get("fields", {}).get(name, {})
        if isinstance(field.get("open"), str) and isinstance(field.get("close"), str):
            return Marks(field["open"], field["close"])
    return None


def parse(
    tokenizer: Any, template: ResponseTemplate, prompt: str, text: str, tools: list[dict[str, Any]]
) -> Reply | None:
    """None if the text does not follow the template, or calls an unknown tool. `tokenizer` is transformers'."""
    try:
        message = tokenizer.parse_response(text, template, prefix=prompt, tools=tools)
        functions = [call.get("function", call) for call in message.get("tool_calls") or ()]
        calls = [
            ToolCall(name=one["name"], arguments=_as_text(one.get("arguments", {}))) for one in functions
        ]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):  # a model can write anything
        return None
    names = [tool["function"]["name"] for tool in tools]
    if any(call["name"] not in names for call in calls):
        return None
    thinking = next((str(message[name]) for name in _THINKING_FIELDS if name in message), None)
    return Reply(thinking, _as_text(message.get("content") or "").strip(), calls)


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, allow_nan=False)
