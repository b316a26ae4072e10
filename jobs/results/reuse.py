"""--reuse: which rows are the same, and what they were answered before."""

from collections.abc import Iterable
from datetime import date
from typing import NamedTuple

from sqlalchemy import select

from ...engine.requests import Request
from ...storage.database import Database
from ...storage.tables import answers
from ..protocol.json_codec import digest

VERSION = 2  # of the key. Raise it whenever a row's result changes, so that older answers are not served.
LOOKUP_KEYS = 1000
_DEFAULTS = vars(Request())


class StoredAnswer(NamedTuple):
    """A Result as JSON, and the latest job that used it."""

    result: bytes
    job_id: str


def describe_weights(fingerprint: str, precision: str, dated: bool) -> str:
    """All that decides a row's output, apart from the row."""
    return f"{fingerprint} {precision} {date.today() if dated else ''}"


def answer_key(weights: str, request: Request, seeded: bool) -> bytes | None:
    """None for a sampled row with no seed of its own, which is meant to come out differently each time."""
    if request.may_sample and not seeded:
        return None
    ignored = ("id", "job", "priority") if request.may_sample else ("id", "job", "priority", "seed")
    # Every field counts unless it is named above. Defaults are left out, so a new field keeps old keys good.
    asked = {
        name: value
        for name, value in vars(request).items()
        if name not in ignored and value != _DEFAULTS[name]
    }
    return digest([VERSION, weights, asked])


def look_up(database: Database, keys: Iterable[bytes]) -> dict[bytes, StoredAnswer]:
    """For each key that has one."""
    wanted = list(set(keys))
    found: dict[bytes, StoredAnswer] = {}
    for start in range(0, len(wanted), LOOKUP_KEYS):
        query = select(answers).where(answers.c.key.in_(wanted[start : start + LOOKUP_KEYS]))
        with database.read() as connection:
            found.update((row.key, StoredAnswer(row.result, row.job_id)) for row in connection.execute(query))
    return found
