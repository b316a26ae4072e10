"""Define what a query's process is asked, and how it says that it failed."""

from dataclasses import dataclass
from enum import IntEnum


@dataclass(frozen=True)
class Order:
    """What the child is to do. It comes as JSON on standard input, and the result leaves as an Arrow stream."""

    sql: str
    views: dict[str, str]  # by table, the query that reads it from its files
    files: list[str]  # all that DuckDB may open
    binds_only: bool
    seed: int
    memory: int  # bytes, beyond which DuckDB spills
    disk: int


class Exit(IntEnum):
    """The child's exit status after a failure, whose cause is on its standard error."""

    BAD_QUERY = 10
    BAD_TYPES = 11
    OUT_OF_MEMORY = 12
    OUT_OF_DISK = 13
    BAD_MACHINE = 14


def quoted(text: str, mark: str) -> str:
    """Write a name (between double quotes) or a string (between single ones) as SQL."""
    return mark + text.replace(mark, mark * 2) + mark
