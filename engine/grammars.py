"""Structured output: which tokens a row's schema, pattern or list of choices allows next."""

import json
from functools import lru_cache
from typing import Any

import numpy as np

from ..models.tokenizer import Tokenizer
from .requests import Refusal

# Free whitespace lets a model spend all its tokens on it. The rest keeps a schema from loosening itself.
_JSON_OPTIONS: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_JSON_OPTIONS |= {"lenient": False, "coerce_one_of": False}

MOST_CHOICE_TOKENS = 10_000  # a grammar of tokens takes half a second to build by here, and fails at 65,000


@lru_cache(maxsize=256)
def compile_grammar(described: str) -> str:
    """From a request's grammar as JSON, to llguidance's form of it."""
    from llguidance import LLMatcher

    kind, shape = json.loads(described)
    try:
        if kind == "json":
            grammar = LLMatcher.grammar_from_json_schema(shape, overrides=_JSON_OPTIONS)
        elif kind == "regex":
            grammar = LLMatcher.grammar_from_regex(shape)
        else:
            choices = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in shape)
            grammar = LLMatcher.grammar_from_lark(f"start: CHOICE\nCHOICE: {choices}")
        problem = LLMatcher.validate_grammar(grammar)
    except ValueError as error:
        grammar, problem = "", str(error)
    if problem:
        param = "response_format" if kind == "json" else f"guided_{kind}"
        raise Refusal(f"{param} cannot be enforced: {' '.join(problem.split())[:300]}.", param)
    return grammar


def _in_own_tokens(choices: list[str], index: Any) -> str | None:
    """A grammar that allows each choice only as the tokenizer spells it, if it can spell them all.

    Allowed any spelling, a model that wants to say "nice" draws "n", and must then go on to "negative".
    """
    from llguidance import LLMatcher

    spellings = [index.tokenize_str(choice) for choice in choices]
    if sum(map(len, spellings)) > MOST_CHOICE_TOKENS or any(
        index.decode_bytes(tokens) != choice.encode() or any(map(index.is_special_token, tokens))
        for choice, tokens in zip(choices, spellings, strict=True)
    ):
        return None
    rules = (" ".join(f"<[{token}]>" for token in tokens) or '""' for tokens in spellings)
    return LLMatcher.grammar_from_lark("start: " + " | ".join(rules))


class Guide:
    """One sample's way through its grammar."""

    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher

    def forbidden(self, vocabulary: int) -> np.ndarray:
        allowed = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        return np.unpackbits(~allowed, count=vocabulary, bitorder="little").view(bool)

    def accept(self, token: int) -> None:
        if token >= 0:
            self._matcher.consume_token(token)

    @property
    def error(self) -> str | None:
        return self._matcher.get_error().partition("\n")[0][:300] if self._matcher.is_error() else None

    @property
    def complete(self) -> bool:
        return self._matcher.is_stopped()


class Guides:
    """Indexing a vocabulary takes a while, so it is done only for a model that is asked for a grammar."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int) -> None:
        from llguidance import LLMatcher, hf

        size, ends = max(vocabulary, len(tokenizer.inner)), sorted(tokenizer.end_tokens)
        index = hf.from_tokenizer(tokenizer.inner, size, [end for end in ends if end < size] or None)

        @lru_cache(maxsize=256)
        def fresh(described: str) -> Any:
            kind, shape = json.loads(described)
            grammar = _in_own_tokens(shape, index) if kind == "choice" else None
            return LLMatcher(index, grammar or compile_grammar(described), log_level=0)

        self._fresh = fresh

    def begin(self, described: str) -> Guide:
        return Guide(self._fresh(described).deep_copy())
