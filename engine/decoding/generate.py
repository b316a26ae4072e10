"""Define what the scheduler and the runners ask of a way of decoding, and the usual one, which only generates."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ..requests import Choice, Score
from ..scheduling.cache.pages import Page

MAX_DEPTH = 128  # of any decoding. The cache keeps room for one sequence that is this deep

Path = tuple[int, ...]  # tokens that a decoding puts behind the prompt

# Takes one chunk's share of a step's reply: from the scored tokens' scores, and from the candidates' logprobs.
Reader = Callable[[Iterator[Score], Iterator[list[float]]], None]


def shared_length(one: Path, other: Path) -> int:
    """Count the tokens that two paths both start with."""
    differing = (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))


@dataclass(slots=True)
class WantedLogprobs:
    """Collect the logprobs that decodings want of one step. Each follows a token, known by its index in the step."""

    scored: list[int] = field(default_factory=list)  # the indices of tokens whose next token is known
    targets: list[int] = field(default_factory=list)  # for each of those, that next token
    alternatives: list[int] = field(default_factory=list)  # and how many others to list beside it
    looked_up: list[int] = field(default_factory=list)  # the indices of tokens that any of several may follow
    candidates: list[list[int]] = field(default_factory=list)  # for each of those, the several
    # And whether their logprobs may all be off by one constant, which spares the rest of the head.
    relative: list[bool] = field(default_factory=list)

    def score(self, first: int, targets: list[int], alternatives: int) -> None:
        self.scored += range(first, first + len(targets))
        self.targets += targets
        self.alternatives += [alternatives] * len(targets)

    def look_up(self, index: int, candidates: list[int], is_relative: bool) -> None:
        self.looked_up.append(index)
        self.candidates.append(candidates)
        self.relative.append(is_relative)


class Decoding:
    """Own one sequence's way of decoding. In this one, its tokens are drawn, up to its max_tokens, and that is all.

    A subclass may want more logits, and may choose the tokens after the prompt itself. Runners call `want_logits` or
    `run_whole_model` only while `wants_logits` is set, so that generating costs no call.
    """

    def __init__(self) -> None:
        self.wants_logits = False
        self.rewinds = False  # it puts paths behind the prompt until it `has_ended`, and draws nothing
        self.first_path: Path = ()
        self.depth = 0  # the length of its longest path
        self.extra_tokens = 0  # about the most that it computes on all its paths
        # While the prompt is being scored, how many alternatives its pages keep for each token.
        self.scoring: int | None = None
        self.prompt_scores: list[Score] = []  # of every token but the first, once they have been scored

    @property
    def has_ended(self) -> bool:
        """Tell whether it has read the logits of its last path."""
        return False

    @property
    def has_paths(self) -> bool:
        """Tell whether it has a path to hand out now. Reading the logits of earlier ones may bring more."""
        return False

    def path_near(self, path: Path) -> Path | None:
        """Hand out the path that goes on from the longest start of this one, if any does."""

    def any_path(self) -> Path:
        """Hand out a path, while it `has_paths`."""
        raise NotImplementedError

    def want_logits(
        self, wanted: WantedLogprobs, tokens: list[int], positions: range, first: int, pages: list[Page]
    ) -> Reader:
        """Ask for the logits of a chunk: these positions of a sequence's tokens, from the step's `first` token on."""
        raise NotImplementedError

    def run_whole_model(self, model: Any) -> None:
        """Get all the logits that it wants from one of transformers' models, on the general path."""
        raise NotImplementedError

    def fill_in(self, choice: Choice) -> None:
        """Add what it has found to the finished sequence's choice, or raise a Refusal."""
