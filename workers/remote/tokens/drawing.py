"""Say what is asked of a server that takes token ids: to draw tokens, to score them, and to look up the next ones."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from ....engine.requests import Sampling, Score
from ..calls import Answer, Call, Counts
from ..connection import Connection
from ..servers.openai import ModelCard, Server, every_setting

# A run may bias or allow so many tokens. vLLM's sampler has room for no more.
MOST_LISTED = 1024

_PROBE = "The 12,345 naïve rows\n\n  of 東京's table"


@dataclass(frozen=True, slots=True)
class Drawing:
    """Ask for one run of tokens. It may go on beyond where the sample ends, and is then cut.

    Only a run of one token with no grammar may allow more than MOST_LISTED.
    """

    prompt: list[int]
    max_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    seed: int = 0
    stop: list[str] = field(default_factory=list)
    stop_tokens: list[int] = field(default_factory=list)
    ignore_eos: bool = False
    grammar: str | None = None  # in llguidance's dialect of Lark
    logprobs: int | None = None


class Drawn(NamedTuple):
    """Hold a run of tokens, and their scores if those were asked for and are the model's own."""

    tokens: list[int]
    scores: list[Score] | None
    counts: Counts


class Scored(NamedTuple):
    """Hold the score of each token but the first."""

    scores: list[Score]
    counts: Counts


class NextTokens(NamedTuple):
    """Ask how likely each of some tokens is to follow a prompt."""

    key: Any  # which the answer repeats
    prompt: list[int]
    candidates: list[int]


class LookedUp(NamedTuple):
    """Hold logprobs by token, for each key that one call asked about. A key's may be spread over several calls."""

    found: list[tuple[Any, dict[int, float]]]
    counts: Counts


class TokenServer(Server):
    """Write the calls of a server that takes token ids. Rows with images still go to it as text."""

    lists_all = has_own_defaults = takes_tokens = takes_template_options = True
    context_flag: ClassVar[str]  # with which its operator limits the context

    async def sources(self, connection: Connection, card: ModelCard, seconds: float) -> list[str]:
        """List the folders and the names on the hub where a model's tokenizer may be, the likeliest first."""
        base = (card.parent and self.card_of(card.parent)) or card
        return [base.root or base.id, base.id]

    async def tokenises_alike(
        self, connection: Connection, card: ModelCard, encode: Callable[[str], list[int]], seconds: float
    ) -> bool:
        """Tell whether the server's tokenizer could be the one that was found."""
        body = {"model": card.id, "prompt": _PROBE, "add_special_tokens": False}
        reply = await connection.request("/../tokenize", body, seconds)
        with suppress(ValueError, LookupError, TypeError):
            return json.loads(reply.body)["tokens"] == encode(_PROBE)
        return True  # a proxy may pass on only /v1

    def sampling(self, sampling: Sampling) -> dict[str, Any]:
        return every_setting(sampling)

    def label_grammar(self, labels: list[str]) -> tuple[str, Any]:
        return "choice", labels

    def draw(self, model: str, drawing: Drawing) -> Call:
        """Write the call whose answer is a `Drawn`."""
        raise NotImplementedError

    def score(self, model: str, tokens: list[int], alternatives: int) -> Call:
        """Write the call whose answer is a `Scored`."""
        raise NotImplementedError

    def look_up(self, model: str, wanted: list[NextTokens]) -> list[Call]:
        """Write calls whose answers are each a `LookedUp`."""
        raise NotImplementedError


def reader(read: Callable[[bytes], Answer]) -> Callable[[bytes], Answer | None]:
    """Make a call's reader, from a function that raises ValueError or LookupError for a body that is no answer."""

    def read_or_not(body: bytes) -> Answer | None:
        try:
            return read(body)
        except (ValueError, LookupError):
            return None

    return read_or_not
