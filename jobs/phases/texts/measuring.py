"""Say what a planner needs of a model's tokenizer. Workers provide it, since `jobs` loads no model's files."""

from collections.abc import Callable
from typing import Protocol


class Ruler(Protocol):
    """Measure texts in one model's tokens.

    No special tokens are added, and a control token's spelling in a text stays text, as it does in a cell.
    """

    context: int | None  # tokens that the model takes, its special ones included, if known

    def token_ends(self, texts: list[str]) -> list[list[int]]:
        """List, for each text, the character offset at which each token ends. The offsets never fall."""
        ...

    def count(self, texts: list[str]) -> list[int]:
        """Count each text's tokens."""
        ...


# By a model's resolved name and its revision. Raises Refused, with advice, if the model has no tokenizer that can be
# had, and Unavailable if a later try or another worker may do better.
RulerOf = Callable[[str, str | None], Ruler]
