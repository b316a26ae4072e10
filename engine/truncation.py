"""Cutting a prompt to `truncate_prompt_tokens`, and putting a tokenizer's special tokens round what is left."""

from dataclasses import dataclass
from typing import Any, TypeVar

_Items = TypeVar("_Items", str, list[int])


def cut(items: _Items, length: int, side: str) -> _Items:
    """`side` is the end that is lost."""
    return items[:length] if side == "right" else items[max(len(items) - length, 0) :]


@dataclass(frozen=True)
class Frame:
    """The special tokens that a tokenizer adds to one text, or to a pair: [CLS] … [SEP] … [SEP]."""

    marks: list[list[int]]  # before the first text, and after each
    mark_types: list[list[int]]  # their token types
    text_types: list[int]

    @classmethod
    def of(cls, tokenizer: Any, texts: int) -> "Frame":
        """`tokenizer` is transformers' own. The frame is read off what it makes of a short text."""
        length = len(tokenizer.encode("a", add_special_tokens=False))
        encoded = tokenizer(*["a"] * texts, return_special_tokens_mask=True)
        tokens = encoded["input_ids"]
        types = encoded.get("token_type_ids") or [0] * len(tokens)
        starts = [at for at, special in enumerate(encoded["special_tokens_mask"]) if not special][::length]
        gaps = list(map(slice, [0, *(start + length for start in starts)], [*starts, None]))
        return cls([tokens[gap] for gap in gaps], [types[gap] for gap in gaps], [types[at] for at in starts])

    @property
    def size(self) -> int:
        return sum(map(len, self.marks))

    def cut(self, texts: list[list[int]], length: int, side: str) -> list[list[int]]:
        """So that with the frame they have `length` tokens at most. The longer of two loses its tokens first."""
        room = max(length - self.size, 0)
        shorter = min(range(len(texts)), key=lambda index: len(texts[index]))
        kept = min(len(texts[shorter]), room // len(texts))
        return [
            cut(text, kept if index == shorter else room - kept, side) for index, text in enumerate(texts)
        ]

    def fill(self, texts: list[list[int]]) -> tuple[list[int], list[int]]:
        """The tokens, and their types."""
        tokens = list(self.marks[0])
        types = list(self.mark_types[0])
        for index, text in enumerate(texts):
            tokens += text + self.marks[index + 1]
            types += [self.text_types[index]] * len(text) + self.mark_types[index + 1]
        return tokens, types
