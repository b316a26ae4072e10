"""Find a row's own text in its prompt, which is what is embedded, shown as an example, and compared with examples."""

import re
from dataclasses import dataclass
from functools import lru_cache
from hashlib import blake2b

from ....engine.requests import Input, Refusal, Span

# As a CSV of ours has it, to keep a spreadsheet from computing a cell.
_BEFORE_FORMULA = re.compile(r"'(?=\s*[-+=@])")
_MARK = re.compile(r"[<\[|]")  # with which control tokens are spelt


@dataclass(frozen=True)
class Frame:
    """Hold the fixed text of a template that comes before its first column, and after its last.

    Instructions would outweigh a short row in its vector, or push it out of an embedding model's context.
    """

    opening: str = ""
    closing: str = ""

    def inside(self, prompt: str) -> str:
        return prompt.strip().removeprefix(self.opening.strip()).removesuffix(self.closing.strip()).strip()


@lru_cache(maxsize=64)
def frame_of(template: str | None) -> Frame:
    if not template:
        return Frame()
    from ...sources.templates import fixed_ends  # which loads Jinja

    return Frame(*fixed_ends(template))


def own_text(input: Input, template: str | None) -> str:
    """Return a row's prompt or last message, without the template's frame. Raise a Refusal if it is not one text."""
    if input.images:
        raise Refusal("examples and embedding models go by a row's text, and this row has an image.")
    prompt = input.messages[-1]["content"] if input.messages else input.prompts[0]
    if not isinstance(prompt, str) or len(input.prompts) > 1:
        raise Refusal(
            "an embedding model labels a row by its text, so its prompt should be one text.", "prompt"
        )
    return frame_of(template).inside(prompt)


def text_key(text: str) -> int:
    """Hash a text, without its letter case and spacing. A row with an example's key counts as that example."""
    plain = " ".join(_BEFORE_FORMULA.sub("", text).casefold().split()).encode(errors="surrogatepass")
    return int.from_bytes(blake2b(plain, digest_size=8).digest(), signed=True)


def as_text(text: str, start: int = 0) -> list[Span]:
    """List the span that keeps a text, which stands at `start` in a prompt, from spelling a control token."""
    return [(start, start + len(text))] if _MARK.search(text) else []
