"""gpt-oss's format, in which a reply is several messages, each on a channel."""

import re

from ..requests import ToolCall
from .calls import CallFormat
from .reply import Reply

NEXT_MESSAGE = "<|start|>assistant"
FINAL = "<|channel|>final<|message|>"
CALLS = CallFormat("<|channel|>commentary to=functions.", " <|constrain|>json<|message|>", None, "")
EFFORTS = ("low", "medium", "high")  # its template would print any other, too
_RECIPIENT = re.compile(r"to=functions\.([^\s<]+)")


def parse(text: str, names: list[str]) -> Reply:
    """`names` are the tools that may be called. Any other message that is not thinking counts as the answer."""
    thoughts = []
    answers = []
    calls = []
    for message in text.split("<|end|>"):
        header, found, body = message.partition("<|message|>")
        recipient = _RECIPIENT.search(header)
        if not found:  # a header that was cut short, or the rest of a message that the prompt began
            answers += [] if "<|channel|>" in message or "<|start|>" in message else [message]
        elif recipient and recipient[1] in names:
            calls.append(ToolCall(name=recipient[1], arguments=body.strip()))
        elif "<|channel|>analysis" in header:
            thoughts.append(body)
        else:
            answers.append(body)
    return Reply("\n".join(thoughts) if thoughts else None, "\n".join(filter(None, answers)), calls)
