"""Say what a call to another engine is. A row is answered by an exchange of them, which itself sends nothing."""

from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

from ...engine.requests import Refusal

T = TypeVar("T")


class Counts(NamedTuple):
    """Count the tokens of one call, as its server reports them."""

    prompt: int = 0
    cached: int = 0
    generated: int = 0


class Answer(Protocol):
    """Hold what was read from a good answer."""

    @property
    def counts(self) -> Counts: ...


@dataclass(frozen=True, slots=True)
class Call:
    """Describe one POST, and how its answer is read."""

    path: str  # after the engine's URL. One that starts with "/.." lies beside its /v1
    body: dict[str, Any]
    read: Callable[[bytes], Answer | None]  # None for a body that is no whole answer, as after a shutdown
    prompt_tokens: int = 0  # roughly
    output_tokens: int | None = 0  # at most, or None if only the context limits them


# It yields calls that may all go at once, and is sent their answers. If one is refused, EngineRefusal is raised in it.
Exchange = Generator[list[Call], list[Any], T]


class EngineRefusal(Refusal):
    """Say that the server has found fault with one of a row's calls."""

    def __init__(self, said: str) -> None:
        super().__init__(f"the engine refused the row: {said}.")
        self.said = said


def together(exchanges: Iterable[Exchange[T]]) -> Exchange[list[T]]:
    """Run several exchanges side by side, a round of calls at a time, and return what each returns."""
    every = list(exchanges)
    results: dict[Exchange[T], T] = {}
    answers: dict[Exchange[T], Any] = dict.fromkeys(every)
    while True:
        calls: dict[Exchange[T], list[Call]] = {}
        for exchange, own in answers.items():
            try:
                calls[exchange] = exchange.send(own)
            except StopIteration as end:
                results[exchange] = end.value
        if not calls:
            return [results[exchange] for exchange in every]
        given = iter((yield [call for own in calls.values() for call in own]))
        answers = {exchange: [next(given) for _ in own] for exchange, own in calls.items()}


def unsupported(name: str, problem: str) -> Refusal:
    """Refuse a parameter that this engine cannot honour."""
    return Refusal(f"{problem}.", name, "unsupported_parameter")


def ignored(name: str) -> Refusal:
    return unsupported(name, f"the engine does not honour {name}")
