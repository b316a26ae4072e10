"""What the engine asks of whatever runs the model: the paged pipeline, the general path or an embedder."""

from dataclasses import dataclass
from typing import Any, Protocol

from ..requests import Score
from ..sampler import Draw
from ..scheduler import Sequence

Settings = dict[str, Any]  # what the sampler must be told of a sequence


@dataclass(frozen=True, slots=True)
class Advance:
    """What a step did for one sequence."""

    sequence: Sequence
    draw: Draw | None = None  # None for a sequence that generates nothing
    prompt_scores: list[Score] | None = None  # of every prompt token but the first, once
    embedding: list[float] | None = None


class Runner(Protocol):
    def add(self, sequences: list[tuple[Sequence, Settings]]) -> None: ...

    def finish(self, sequence: Sequence) -> None: ...

    def step(self) -> list[Advance]: ...

    def settle(self) -> list[Advance]:
        """Wait for the steps in flight, which leaves the ring empty."""
        ...

    def leave(self, for_now: bool) -> None:
        """Make way for another model. `for_now` says that some sequences are to go on afterwards."""

    def enter(self) -> None: ...

    def close(self) -> None: ...
