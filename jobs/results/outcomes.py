"""Pair a row with how it ended, and make its line in the results."""

from dataclasses import dataclass
from typing import Any

from ..places import ONE_FILE, Place, Places
from ..protocol.dialects import native
from ..protocol.endings import Answered, Ending, Failed, FailedRow, Skipped, read_ending
from ..protocol.json_codec import DECODER, Json, encode
from ..protocol.responses import response_of
from ..protocol.rows import DIALECTS
from ..queue.shards import Entry
from .old_parts import read_line


@dataclass(slots=True)
class Outcome:
    """Hold a row as it came, and its ending. Its dialect turns the two into its line."""

    job_id: str
    given: Entry  # from its shard
    dialect: str
    ending: Ending
    is_runnable: bool = True  # false if it was refused or skipped as it was submitted
    places: Places = ONE_FILE

    @property
    def id(self) -> str:
        return f"{self.job_id.removeprefix('job_')}_{self.given.row}"

    @property
    def line(self) -> int:
        """Return the number that stands for the row's file and line. It rises in input order."""
        return self.given.line

    @property
    def place(self) -> Place:
        return self.places.of(self.given.line)

    @property
    def failed(self) -> bool:
        return isinstance(self.ending, Failed)

    @property
    def error(self) -> Json | None:
        """Return the error as it is shown, with the row's place."""
        return self._failure(self.ending).error if isinstance(self.ending, Failed) else None

    def _failure(self, ending: Failed) -> FailedRow:
        error = ending.error
        return FailedRow(
            error["code"], f"{self.place}: {error['message']}", error["param"], self.id, ending.ran
        )

    def input_row(self) -> Any:
        return DECODER.decode(self.given.json.decode())

    def shown(self) -> bytes:
        """Make the row's line in the results."""
        dialect, value, ending = DIALECTS[self.dialect], self.input_row(), self.ending
        if isinstance(ending, Answered):
            return encode(dialect.success(value, self.id, ending))
        if isinstance(ending, Skipped):
            return encode(native.skipped(value, ending.why))
        return encode(dialect.failure(value, self._failure(ending)))

    def response(self) -> Json:
        """Make the row's response in OpenAI's shape, whatever its dialect."""
        if isinstance(self.ending, Answered):
            return response_of(self.id, self.ending)
        return (
            {"choices": [], "skipped": self.ending.why}
            if isinstance(self.ending, Skipped)
            else {"error": self.error}
        )


def ending_in(stored: bytes, is_old_line: bool) -> tuple[str, Ending]:
    """Read one entry of a part, as the name of its dialect and its ending."""
    return read_line(stored) if is_old_line else read_ending(stored)
