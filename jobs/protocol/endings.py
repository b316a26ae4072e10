"""Say how a row ended, in no dialect. A part stores this, so the names of the fields are a stored format."""

import json
from dataclasses import dataclass

from ...engine.requests import Result, RowError
from .json_codec import Json, encode


@dataclass(frozen=True)
class Answered:
    """Hold the result of a row that succeeded, and what else its response needs."""

    model: str  # as the row or its phase named it
    created: int
    result: Result
    is_chat: bool = False  # its choices are shown as messages
    base64: bool = False  # its embeddings are shown packed
    documents: list[str] | None = None  # if its scores are shown as a ranking of these
    top_n: int | None = None  # documents that the ranking lists


@dataclass(frozen=True)
class Failed:
    """Hold the error that a row has in place of an answer."""

    error: RowError
    ran: bool = True  # false if it was never answered: it is unreadable, or its job or its rank ended first


@dataclass(frozen=True)
class Skipped:
    """Say why a row was left unanswered on purpose. It counts as succeeded."""

    why: str


Ending = Answered | Failed | Skipped
_KINDS = {kind.__name__: kind for kind in (Answered, Failed, Skipped)}


@dataclass(frozen=True)
class FailedRow:
    """Hold what a dialect needs to show a row that has failed."""

    code: str
    message: str  # which starts with the row's line in the input
    param: str | None
    row_id: str
    ran: bool

    @property
    def error(self) -> Json:
        return {"code": self.code, "message": self.message}

    @property
    def status(self) -> int:
        """Return the HTTP status that would say the same."""
        return 500 if self.code == "server_error" else 400


def is_cut_off(ending: Ending) -> bool:
    """Say whether a row generated text that reached its limit. One that only scores its prompt ends the same way."""
    if not isinstance(ending, Answered) or not ending.result.get("completion_tokens"):
        return False
    return any(choice["finish_reason"] == "length" for choice in ending.result.get("choices", ()))


def write_ending(dialect: str, ending: Ending) -> bytes:
    """Spell an ending for a part, with the name of the dialect in which it is to be shown. Defaults are left out."""
    stated = {
        name: value for name, value in vars(ending).items() if value != getattr(type(ending), name, ...)
    }
    return encode([dialect, type(ending).__name__, stated])


def read_ending(stored: bytes) -> tuple[str, Ending]:
    dialect, kind, stated = json.loads(stored)
    return dialect, _KINDS[kind](**stated)
