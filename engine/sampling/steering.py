"""Decide which tokens a sequence may draw next, by its grammar, its row's limits and where it is in its thinking."""

from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

import numpy as np

from ..grammars.guides import Guide


@dataclass(frozen=True, slots=True)
class Thinking:
    """Say how one sequence's thinking starts and ends. Each mark is watched for as text, and forced as tokens."""

    start: str  # "begun" in the prompt, "optional" or "certain"
    opener: str
    opener_tokens: list[int]
    closer: str
    closer_tokens: list[int]
    lead_tokens: list[int]  # that stand between the closer and the answer
    line_breaks: list[int]  # one of which may come before the answer, outside its grammar
    budget: int | None  # tokens between the marks


@dataclass(frozen=True, slots=True)
class Rules:
    """Hold all that limits a sequence's tokens, apart from its grammar."""

    min_tokens: int
    ending_tokens: list[int]
    allowed_tokens: list[int] | None
    bad_words: list[list[int]]
    thinking: Thinking | None


class Phase(Enum):
    """Say where a sequence is in its reply."""

    OPENING = auto()  # it may yet begin to think
    THINKING = auto()
    CLOSED = auto()  # a line break may come
    ANSWERING = auto()


class Steering:
    """Own one sequence's place in its rules. It must be shown every token that the sequence draws, in order.

    Its guide sees only the answer. A token that is forced comes before any other rule.
    """

    def __init__(self, rules: Rules, guide: Guide | None, pieces: Mapping[int, bytes]) -> None:
        self.guide = guide
        self._rules = rules
        self._pieces = pieces
        self._drawn: list[int] = []
        self.forced = deque[int]()
        self._allowed: np.ndarray | None = None
        # By the length of a bad word's start, and then by that start: the tokens that would finish a word.
        self._finishing: dict[int, dict[tuple[int, ...], list[int]]] = defaultdict(dict)
        for *start, last in rules.bad_words:
            self._finishing[len(start)].setdefault(tuple(start), []).append(last)
        self._text = b""  # as much of the output's end as may be part of a mark
        self._thought = 0  # tokens
        self.phase = Phase.OPENING if rules.thinking else Phase.ANSWERING
        if rules.thinking and rules.thinking.start != "optional":
            forced = rules.thinking.opener_tokens if rules.thinking.start == "certain" else []
            self._open(rules.thinking, forced)

    @property
    def asks_guide(self) -> bool:
        return bool(self.guide) and not self.forced and self.phase is not Phase.THINKING

    @property
    def is_spent(self) -> bool:
        """Tell whether no rule has any more to say, so that only the guide is still needed."""
        rules = self._rules
        lasting = rules.allowed_tokens is not None or rules.bad_words
        is_answering = self.phase is Phase.ANSWERING and not self.forced
        return is_answering and not lasting and len(self._drawn) >= rules.min_tokens

    @property
    def outside_grammar(self) -> list[int] | None:
        """List the tokens that may come in the place of its grammar's first. None unless that may come next."""
        if not (thinking := self._rules.thinking):
            return None
        return {Phase.OPENING: thinking.opener_tokens[:1], Phase.CLOSED: thinking.line_breaks}.get(self.phase)

    @property
    def thinking_left(self) -> int | None:
        """Count the most tokens that may be drawn before its budget closes the thinking. None if nothing will."""
        thinking = self._rules.thinking
        if not thinking or thinking.budget is None or self.phase not in (Phase.OPENING, Phase.THINKING):
            return None
        return thinking.budget - self._thought + len(thinking.opener_tokens) * (self.phase is Phase.OPENING)

    def begin_answer(self) -> None:
        """Take note that the next token will be the first of the answer."""
        self.phase = Phase.ANSWERING

    def may_forbid(self, token: int) -> bool:
        """Tell quickly whether a rule could keep a token from coming next. Only `restrict` says whether one does."""
        if self._allowed_tokens is not None and token not in self._allowed_tokens:
            return True
        is_too_soon = self._must_go_on and token in self._rules.ending_tokens
        return is_too_soon or token in self._finishing_bad_words()

    @cached_property
    def _allowed_tokens(self) -> frozenset[int] | None:
        return None if self._rules.allowed_tokens is None else frozenset(self._rules.allowed_tokens)

    @property
    def _must_go_on(self) -> bool:
        owes_answer = bool(self.guide) and self.phase is Phase.THINKING
        return owes_answer or len(self._drawn) < self._rules.min_tokens

    def _finishing_bad_words(self) -> list[int]:
        """List the tokens that would finish a bad word if they came next."""
        return [
            token
            for length, finishing in self._finishing.items()
            for token in finishing.get(tuple(self._drawn[-length:]) if length else (), ())
        ]

    def restrict(self, bits: np.ndarray) -> None:
        """Apply the rules to uint32 [words], a bit for each token: the guide's if it was asked, or else all set."""
        rules = self._rules
        if self.forced:
            bits[:] = 0
            _allow(bits, [self.forced[0]])
            return
        if outside := self.outside_grammar:
            _allow(bits, outside)
        if rules.allowed_tokens is not None:
            if self._allowed is None:
                self._allowed = np.zeros_like(bits)
                _allow(self._allowed, rules.allowed_tokens)
            bits &= self._allowed
        if self._finishing:
            _forbid(bits, self._finishing_bad_words())
        if self._must_go_on:
            going_on = bits.copy()
            _forbid(going_on, rules.ending_tokens)
            if going_on.any():  # or its grammar is complete
                bits[:] = going_on

    def accept(self, token: int) -> bool:
        """Take a drawn token, and return whether it is part of the answer, and so is for the guide."""
        self._drawn.append(token)
        thinking = self._rules.thinking
        if self.forced:
            self.forced.popleft()
            return False
        if not thinking or self.phase is Phase.ANSWERING:
            return True
        if self.phase is Phase.OPENING:
            return self._watch_opening(thinking, token)
        if self.phase is Phase.THINKING:
            self._watch_thinking(thinking, token)
            return False
        self.phase = Phase.ANSWERING
        return token not in thinking.line_breaks

    def _watch_opening(self, thinking: Thinking, token: int) -> bool:
        opener = thinking.opener.encode()
        self._text = (self._text + self._pieces[token]).lstrip()
        if self.guide and token == thinking.opener_tokens[0]:  # which its grammar would not go on from
            self._open(thinking, thinking.opener_tokens[1:])
        elif not self.guide and self._text.startswith(opener):
            self._open(thinking, [])
        elif self.guide or not opener.startswith(self._text):
            self.phase = Phase.ANSWERING
        return self.phase is Phase.ANSWERING

    def _watch_thinking(self, thinking: Thinking, token: int) -> None:
        closer = thinking.closer.encode()
        self._text = self._text[-len(closer) :] + self._pieces[token]
        self._thought += 1
        if closer in self._text:
            self._close(thinking.lead_tokens if self.guide else [])
        elif self._thought == thinking.budget:
            self._close(thinking.closer_tokens + thinking.lead_tokens)

    def _open(self, thinking: Thinking, forced: list[int]) -> None:
        self.forced += forced
        self.phase = Phase.THINKING
        self._text = b""
        if thinking.budget == 0:
            self._close(thinking.closer_tokens + thinking.lead_tokens)

    def _close(self, forced: list[int]) -> None:
        self.forced += forced
        self.phase = Phase.CLOSED


def _allow(bits: np.ndarray, tokens: Iterable[int]) -> None:
    ids = np.fromiter(tokens, np.uint32)
    np.bitwise_or.at(bits, ids >> 5, np.uint32(1) << (ids & 31))


def _forbid(bits: np.ndarray, tokens: Iterable[int]) -> None:
    ids = np.fromiter(tokens, np.uint32)
    np.bitwise_and.at(bits, ids >> 5, ~(np.uint32(1) << (ids & 31)))
