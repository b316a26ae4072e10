"""Define a prompt that is ready to run."""

from collections.abc import Callable
from dataclasses import dataclass

from ..decoding.generate import Decoding
from ..decoding.labels.search import LabelTree
from ..replies.formats import ReplyPlan
from ..sampling.steering import Rules
from ..scheduling.plans import PlacedImage


@dataclass(frozen=True, slots=True)
class Prompt:
    """Hold one prompt that the model can run. With `max_tokens` more, it still fits the context."""

    text: str | None  # shielded. None if it came as token ids, or was cut
    tokens: list[int]
    max_tokens: int
    limited_by: str | None = None  # the flag that holds max_tokens below what the model has room for
    token_types: list[int] | None = None  # None where they are all 0
    grammar: str | None = None  # as JSON
    rules: Rules | None = None
    reply: ReplyPlan | None = None
    images: tuple[PlacedImage, ...] = ()
    decoding: Callable[[], Decoding] = Decoding  # makes each sample's
    labels: LabelTree | None = None  # that may follow it, if they are to be scored
