"""Write what a labelling job adds to a row's prompt: the question, the list of its labels, and examples."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from ...engine.requests import Input, Span
from ..protocol.lessons import Example
from ..protocol.options import JobOptions, Question
from .learning.texts import as_text, frame_of, own_text

# In characters. A longer list goes before the row's text, and longer instructions before the first example alone,
# so that they are a prefix that all rows share.
SHORT = 200
LONGEST_LIST = 4000  # of bare labels. A longer one would fill a small model's context
BARE_CUE = "\nLabel:"  # after each text of a bare prompt whose template ends with a column
_NO_SPACE_AFTER = tuple(" \t\n([{\"'>")


@dataclass(frozen=True)
class _Text:
    """Hold a piece of a prompt, with the stretches of it that are data, and so never spell a control token."""

    text: str = ""
    spans: tuple[Span, ...] = ()

    def __add__(self, other: "_Text | str") -> "_Text":
        other = _Text(other) if isinstance(other, str) else other
        moved = tuple((start + len(self.text), end + len(self.text)) for start, end in other.spans)
        return _Text(self.text + other.text, self.spans + moved)


def _data(text: str) -> _Text:
    return _Text(text, tuple(as_text(text)))


def worded(input: Input, question: Question, options: JobOptions, examples: Sequence[Example]) -> Input:
    """Return a row's input as the model is to read it for one question. The nearest example comes last."""
    if examples:
        return _with_examples(input, question, options, examples)
    if not input.messages or input.messages[-1]["role"] != "user":
        return input
    *earlier, last = input.messages
    listing = label_listing(question, options, input)
    text = _Text(last["content"], tuple(input.text_spans[-1]) if input.text_spans else ())
    if question.ask:  # it comes last, so that the row's text is a prefix of all its prompts
        text += f"\n\n{question.ask}"
    if listing and (question.ask or len(listing) <= SHORT):
        text += _Text("\n") + _data(listing)
    elif listing:
        text = _data(listing) + "\n\n" + text
    spans = input.text_spans and [*input.text_spans[:-1], list(text.spans)]
    return replace(input, messages=[*earlier, last | {"content": text.text}], text_spans=spans)


def label_listing(question: Question, options: JobOptions, input: Input) -> str:
    """Write the sentence that names a question's labels, or nothing if the prompt names them and none is described."""
    if not question.labels:
        return ""
    if described := question.descriptions:
        lines = (
            f"- {label}: {described[label]}" if label in described else f"- {label}"
            for label in question.labels
        )
        return "\n".join(["Answer with one of:", *lines])
    listing = f"Answer with one of: {', '.join(question.labels)}."
    if len(listing) > LONGEST_LIST and not question.ask:
        return ""
    if options.template:
        wording = f"{options.system or ''} {options.template} {question.ask}"
    else:
        wording = " ".join(message["content"] for message in input.messages or ())
    return "" if _names_all(wording, tuple(question.labels)) else listing


@lru_cache(maxsize=128)
def _names_all(wording: str, labels: tuple[str, ...]) -> bool:
    """Say whether a text has each label as a word of its own: "note" does not name "no"."""
    wording = re.sub(r"\{\{[\w\s]*\}\}", " ", wording).casefold()
    return all(
        re.search(rf"(?<!\w){re.escape(label.casefold())}(?!\w)", wording, re.ASCII) for label in labels
    )


def _with_examples(
    input: Input, question: Question, options: JobOptions, examples: Sequence[Example]
) -> Input:
    """Make each example a turn of the chat, or a paragraph of the bare prompt, in the template's own words."""
    frame = frame_of(options.template)
    instructions, opening = _split_instructions(frame.opening)
    closing = frame.closing + (f"\n\n{question.ask}" if question.ask else "")
    if not input.messages and not closing.strip():
        closing = BARE_CUE
    texts = [*(example.text for example in examples), own_text(input, options.template)]
    turns = [_Text(opening) + _data(text) + closing for text in texts]
    listing = label_listing(question, options, input)
    # The examples show the labels that matter, and a long list distracts a small model from them.
    if not question.descriptions and (len(listing) > SHORT or not input.messages):
        listing = ""
    turns[0] = (_data(listing) + "\n\n" if listing else _Text()) + instructions + turns[0]
    if not input.messages:
        prompt, space = _Text(), "" if closing.endswith(_NO_SPACE_AFTER) else " "
        for turn, example in zip(turns, examples, strict=False):
            prompt += turn + space + _data(example.label) + "\n\n"
        prompt += turns[-1]
        return replace(input, prompts=[prompt.text], text_spans=[list(prompt.spans)])
    added = []
    for turn, example in zip(turns, examples, strict=False):
        added += [("user", turn), ("assistant", _data(example.label))]
    added.append(("user", turns[-1]))
    messages: list[dict[str, Any]] = [{"role": role, "content": turn.text} for role, turn in added]
    spans = [*(input.text_spans or [])[:-1], *(list(turn.spans) for _, turn in added)]
    return replace(input, messages=[*input.messages[:-1], *messages], text_spans=spans)


def repeated_length(question: Question, options: JobOptions) -> int:
    """Count the characters of the template and the question that are said again with each example."""
    frame = frame_of(options.template)
    return len(_split_instructions(frame.opening)[1] + frame.closing + question.ask)


def _split_instructions(opening: str) -> tuple[str, str]:
    """Split a template's opening into what is said once, and the short last line that each example repeats."""
    if len(opening) <= SHORT:
        return "", opening
    cut = opening.rstrip().rfind("\n") + 1
    return (opening[:cut], opening[cut:]) if len(opening) - cut <= SHORT else (opening.rstrip() + "\n", "")
