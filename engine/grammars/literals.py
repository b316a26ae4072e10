"""Keep a schema's enums and booleans to the tokens that the tokenizer gives them.

A grammar allows any spelling. A model that wants to say "nice" then draws "n", and has to go on to "negative".
"""

import json
import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

MOST_VALUES = 10_000  # in one schema
NARROW = 4096  # tokens. Where a grammar allows more, it is in free text, whatever the key is called
RECALLED_BYTES = 4096
MAX_REFERENCES = 20  # followed from one property
_ROOT = b""  # the key of a schema that is itself an enum
# After a key's colon: a string that has begun, alone or in a list.
_IN_STRING = re.compile(rb' (?:\[(?:"[^"]*", )*)?"([^"]*)')


@dataclass
class _Spellings:
    """Hold some values, as the tokens that may follow each start of one."""

    following: dict[bytes, list[int]] = field(default_factory=lambda: defaultdict(list))
    whole: set[bytes] = field(default_factory=set)


class Speller:
    """Spell values in one model's tokens. `index` is llguidance's, of its vocabulary."""

    def __init__(self, index: Any) -> None:
        self.index = index

    @cached_property
    def closing(self) -> np.ndarray:
        """List the tokens that end a string."""
        pieces = (self.index.decode_bytes([token]) for token in range(self.index.vocab_size))
        return np.flatnonzero([piece.startswith(b'"') for piece in pieces])

    def spell(self, texts: set[str]) -> _Spellings:
        """Spell some texts in tokens. None of them is held to its spelling if the tokenizer would alter any."""
        spellings = _Spellings()
        for text in texts:
            written = b""
            for token in self.index.tokenize_str(text):
                spellings.following[written].append(token)
                written += self.index.decode_bytes([token])
            if written != text.encode():
                return _Spellings()
            spellings.whole.add(written)
        return spellings


class Literals:
    """Hold one schema's values for each key that can have only literals."""

    def __init__(self, schema: Any, speller: Speller) -> None:
        self.speller = speller
        self._strings: dict[bytes, _Spellings] = {}
        self._words: dict[bytes, _Spellings] = {}  # true, false and null, each with its space
        values_by_key = _values_by_key(schema)
        if sum(map(len, values_by_key.values())) > MOST_VALUES:
            return
        for key, values in values_by_key.items():
            if strings := {text[1:-1] for text in values if text.startswith('"')}:
                self._strings[key] = speller.spell(strings)
            elif values <= {"true", "false", "null"}:
                self._words[key] = speller.spell({f" {text}" for text in values})

    def __bool__(self) -> bool:
        return bool(self._strings or self._words)

    def following(self, text: bytes) -> Any:
        """List the tokens that go on with a value, or return None unless the output so far may stand within one."""
        before, colon, rest = text.rpartition(b'":')
        key, rest = (before.rpartition(b'"')[2], rest) if colon else (_ROOT, b" " + rest)
        tokens: Any = None
        if key in self._words:
            tokens = self._words[key].following.get(rest)
        elif key in self._strings and (begun := _IN_STRING.fullmatch(rest)):
            spellings = self._strings[key]
            tokens = spellings.following.get(begun[1])
            if begun[1] in spellings.whole:
                tokens = np.append(self.speller.closing, tokens or [])
        return tokens

    def narrow(self, text: bytes, allowed: np.ndarray) -> None:
        """Clear bits of allowed, uint32 [words], if the output so far stands within one of the values."""
        tokens = self.following(text)
        if tokens is None or np.bitwise_count(allowed).sum() > NARROW:
            return
        tokens = np.asarray(tokens, np.uint32)
        own = np.zeros_like(allowed)
        np.bitwise_or.at(own, tokens // 32, np.uint32(1) << tokens % 32)
        if (own & allowed).any():
            allowed &= own


def _values_by_key(schema: Any) -> dict[bytes, set[str]]:
    """Find each key's values, as JSON. A key counts only if it has nothing but literals wherever it stands."""
    found: dict[bytes, list[set[str] | None]] = defaultdict(list)
    found[_ROOT].append(_values(schema, schema, MAX_REFERENCES))
    unseen = [schema]
    while unseen:
        node = unseen.pop()
        if isinstance(node, dict) and isinstance(properties := node.get("properties"), dict):
            for name, own in properties.items():
                key = json.dumps(name, ensure_ascii=False)[1:-1].encode()
                found[key].append(_values(own, schema, MAX_REFERENCES))
        unseen += node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    return {key: values for key, each in found.items() if (values := _union(each))}


def _values(node: Any, root: Any, references: int) -> set[str] | None:
    """List the values of a schema, or of a list's items. None unless they are all literals."""
    if not isinstance(node, dict) or not references:
        return None
    if "enum" in node or "const" in node:
        return {json.dumps(value, ensure_ascii=False) for value in node.get("enum") or [node.get("const")]}
    if str(reference := node.get("$ref")).startswith("#/"):
        target = root
        for step in str(reference).split("/")[1:]:
            target = target.get(step) if isinstance(target, dict) else None
        return _values(target, root, references - 1)
    if options := node.get("anyOf") or node.get("oneOf") or node.get("allOf"):
        return _union([_values(option, root, references // 2) for option in options])
    kinds = node["type"] if isinstance(node.get("type"), list) else [node.get("type")]
    words = {"boolean": {"true", "false"}, "null": {"null"}}
    items = _values(node.get("items"), root, references - 1)
    return _union([items if kind == "array" else words.get(str(kind)) for kind in kinds])


def _union(each: list[set[str] | None]) -> set[str] | None:
    return None if None in each else set[str]().union(*filter(None, each))
