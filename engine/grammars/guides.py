"""Find which tokens a row's schema, pattern or list of choices allows next."""

import json
import os
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np

from ...models.text.tokenizer import Tokenizer
from . import calls, patterns, schemas
from .literals import RECALLED_BYTES, Literals, Speller
from .validation import arguments_check, describe, output_check, unenforceable

_JSON_OPTIONS: Any = {
    # Free whitespace lets a model spend all its tokens on it.
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    # What these two leave out is checked when the output is whole.
    "lenient": True,
    "coerce_one_of": True,
}

MAX_THREADS = 16
MOST_CHOICE_TOKENS = 10_000  # a grammar of tokens takes half a second to build by here, and fails at 65,000


@lru_cache(maxsize=256)
def compile_grammar(described: str) -> str:
    """Translate a request's grammar from JSON to llguidance's form. Refuse one that cannot be enforced."""
    from llguidance import LLMatcher

    kind, shape = json.loads(described)
    # These refuse one that is past a limit, before it can exhaust llguidance's stack.
    if kind == "calls":
        for schema in shape["tools"].values():
            arguments_check(schema)
        output_check(describe(("json", shape["answer"] or {})))
    else:
        output_check(described)
    problem = ""
    for move_anchors in (False, True):  # which narrows a pattern, and so is done only if it has to be
        try:
            grammar = _translate(kind, shape, move_anchors)
            if not (problem := LLMatcher.validate_grammar(grammar)):
                return grammar
        except ValueError as error:
            problem = str(error)
        if "lookaround" not in problem:
            break
    raise unenforceable(kind, problem)


def _translate(kind: str, shape: Any, move_anchors: bool) -> str:
    from llguidance import LLMatcher

    if kind == "json":
        schema = json.dumps(schemas.for_grammar(shape, move_anchors) or {"enum": []})
        return LLMatcher.grammar_from_json_schema(schema, overrides=_JSON_OPTIONS)
    if kind == "calls":
        json_rule = partial(_json_rule, move_anchors=move_anchors)
        return LLMatcher.grammar_from_lark(calls.as_lark(shape, json_rule))
    if kind == "regex":
        return LLMatcher.grammar_from_regex(patterns.for_grammar(shape, True, move_anchors))
    choices = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in shape)
    return LLMatcher.grammar_from_lark(f"start: CHOICE\nCHOICE: {choices}")


@lru_cache(maxsize=256)
def _as_lark(compiled: str) -> str:
    if not compiled.startswith("{"):
        return compiled
    [grammar] = json.loads(compiled)["grammars"]
    return grammar.get("lark_grammar") or f"start: %json {json.dumps(grammar['json_schema'])}"


def _json_rule(schema: Any, move_anchors: bool) -> str:
    enforced = schemas.for_grammar(schema, move_anchors)
    rules = enforced if isinstance(enforced, dict) else {"enum": []}
    return f"%json {json.dumps(rules | {'x-guidance': _JSON_OPTIONS})}"


def _in_own_tokens(choices: list[str], index: Any) -> str | None:
    """Write a grammar that allows each choice only as the tokenizer spells it, if it can spell them all.

    Allowed any spelling, a model that wants to say "nice" draws "n", and must then go on to "negative".
    """
    from llguidance import LLMatcher

    spellings = [index.tokenize_str(choice) for choice in choices]
    if sum(map(len, spellings)) > MOST_CHOICE_TOKENS:
        return None
    for choice, tokens in zip(choices, spellings, strict=True):
        if index.decode_bytes(tokens) != choice.encode() or any(map(index.is_special_token, tokens)):
            return None
    rules = (" ".join(f"<[{token}]>" for token in tokens) or '""' for tokens in spellings)
    return LLMatcher.grammar_from_lark("start: " + " | ".join(rules))


@dataclass(slots=True)
class Guide:
    """Hold one sequence's place in its grammar."""

    matcher: Any  # llguidance's
    literals: Literals | None
    text: bytes = b""  # the end of the output so far, if there are literals

    def seems_to_allow(self, token: int) -> bool:
        """Tell, with no mask, whether a token fits the grammar and the literals. If not, only a mask can say."""
        following = self.literals.following(self.text) if self.literals else None
        return (following is None or token in following) and bool(self.matcher.validate_tokens([token]))


class Guides:
    """Own llguidance's index of one model's vocabulary, and an unused matcher for each recent grammar.

    Indexing takes a while, so make one only for a model that is asked for a grammar.
    """

    def __init__(self, tokenizer: Tokenizer, vocabulary: int) -> None:
        from llguidance import LLExecutor, LLMatcher, hf

        size = max(vocabulary, len(tokenizer.inner))
        end_tokens = sorted(token for token in tokenizer.end_tokens if token < size)
        index = hf.from_tokenizer(tokenizer.inner, size, end_tokens or None)

        self._words = -(-size // 32)
        self._threads = LLExecutor(num_threads=min(os.cpu_count() or 1, MAX_THREADS))

        speller = Speller(index)

        @lru_cache(maxsize=256)
        def compiled(described: str) -> str:
            kind, shape = json.loads(described)
            return (_in_own_tokens(shape, index) if kind == "choice" else None) or compile_grammar(described)

        @lru_cache(maxsize=256)
        def unused_guide(described: str) -> Guide:
            kind, shape = json.loads(described)
            matcher = LLMatcher(index, compiled(described), log_level=0)
            return Guide(matcher, (kind in ("json", "calls") and Literals(shape, speller)) or None)

        self._compiled = compiled
        self._unused_guide = unused_guide
        self._pieces = tokenizer.pieces

    def begin(self, described: str) -> Guide:
        """Make a sequence's guide, which must then be given every token that the sequence draws, in order."""
        unused = self._unused_guide(described)
        return Guide(unused.matcher.deep_copy(), unused.literals)

    def as_lark(self, described: str) -> str:
        """Write the grammar that a guide follows in llguidance's dialect of Lark, for another engine."""
        return _as_lark(self._compiled(described))

    def allowed(self, guides: list[Guide]) -> np.ndarray:
        """Ask the guides in parallel for int32 [guides, words], with a bit for each token that may come next."""
        bits = np.empty((len(guides), self._words), np.int32)
        rows = [(guide.matcher, row) for row, guide in enumerate(guides)]
        self._threads.unsafe_compute_mask_ptr(rows, bits.ctypes.data, bits[0].nbytes, len(bits))
        for guide, own in zip(guides, bits.view(np.uint32), strict=True):
            if guide.literals:
                guide.literals.narrow(guide.text, own)
        return bits

    def accept(self, guides: dict[int, Guide], tokens: list[int], errors: dict[int, str]) -> list[int]:
        """Give each row's guide its token. Returns the rows that are complete, and adds to `errors`."""
        complete = []
        for row, guide in guides.items():
            matcher = guide.matcher
            if tokens[row] >= 0 and not matcher.is_stopped():
                matcher.consume_token(tokens[row])
                if guide.literals:
                    guide.text = guide.text[-RECALLED_BYTES:] + self._pieces[tokens[row]]
            if matcher.is_error():
                cause = matcher.get_error().splitlines()[0][:300]
                errors[row] = f"the grammar could not be followed: {cause}."
            elif matcher.is_stopped():
                complete.append(row)
        return complete
