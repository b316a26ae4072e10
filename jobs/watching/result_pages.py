"""Read a job's results a page at a time, in the order in which they were saved. Only that page's parts are read."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from sqlalchemy import ColumnElement

from ...storage.errors import Damaged, Refused
from ...storage.tables import parts
from ..backend import Backend
from ..labelling.calibration import Calibration, calibrated
from ..labelling.gold import calibrating_columns
from ..protocol.json_codec import Json
from ..protocol.options import JobOptions
from ..results.outcomes import Outcome
from ..results.row_text import ShownAnswer, answers_of, prompt_of
from ..results.saved_parts import SavedPart, find_parts, of_job, read_parts

END = "end"  # as `before`, asks for the latest rows


class Cursor(NamedTuple):
    """Hold the place of one row among a job's results. Rows that are saved later have later places."""

    part: int
    position: int  # within the part

    def __str__(self) -> str:
        return f"{self.part}-{self.position}"


@dataclass(frozen=True)
class RowsWanted:
    """Ask for the rows that follow the cursor `after`, or precede `before`. With neither, ask for the first ones."""

    limit: int
    after: str = ""
    before: str = ""
    only_failed: bool = False


@dataclass(frozen=True)
class ResultRow:
    """Hold one row that has a result."""

    cursor: str
    file: str | None  # in a job of several
    line: int  # in that file
    prompt: str
    answers: list[ShownAnswer]
    error: str | None
    response: Json


@dataclass(frozen=True)
class ResultPage:
    """Hold adjacent rows, and whether there are others on either side of them just now."""

    rows: list[ResultRow]
    has_earlier: bool
    has_later: bool
    awaits_calibration: bool  # its answers are the model's own, since the job's calibration is not fitted yet


@dataclass(frozen=True)
class _Place:
    cursor: Cursor
    part: SavedPart


def read_page(
    backend: Backend,
    job_id: str,
    options: JobOptions,
    wanted: RowsWanted,
    calibrations: dict[str, Calibration],
) -> ResultPage:
    if wanted.after and wanted.before:
        raise Refused("give either after or before, not both.")
    own = of_job(job_id) & (parts.c.failed > 0) if wanted.only_failed else of_job(job_id)
    places = _places_beyond_cursor(backend, own, wanted)
    has_more = len(places) > wanted.limit
    places = sorted(places[: wanted.limit], key=lambda place: place.cursor)
    try:
        read = read_parts(backend.store, {place.part for place in places})
        outcomes = {part: list(rows) for part, rows in read}
    except Damaged as error:
        raise Damaged(f"{error}. Once the job has ended, a retry computes a damaged part again.") from None
    rows = [
        _describe(place.cursor, outcomes[place.part][place.cursor.position], options, calibrations)
        for place in places
    ]
    return ResultPage(
        rows,
        has_earlier=has_more if wanted.before else bool(wanted.after),
        has_later=wanted.before != END if wanted.before else has_more,
        awaits_calibration=bool(calibrating_columns(options).keys() - calibrations.keys()),
    )


def _places_beyond_cursor(backend: Backend, own: ColumnElement[bool], wanted: RowsWanted) -> list[_Place]:
    """List the places beyond the cursor, the nearest first, and more than the limit if there are more."""
    backwards = bool(wanted.before)
    given = wanted.before or wanted.after
    start = _parse_cursor(given) if given and wanted.before != END else None
    if start:
        own &= parts.c.id <= start.part if backwards else parts.c.id >= start.part
    with backend.database.read() as connection:
        # Each part has a row at least, but the cursor's own may have none beyond it.
        found = find_parts(connection, own, wanted.limit + 2, newest_first=backwards)
    places: list[_Place] = []
    for part in found:
        cursors = [Cursor(part.id, position) for position in range(part.rows)]
        for cursor in reversed(cursors) if backwards else cursors:
            if not start or (cursor < start if backwards else cursor > start):
                places.append(_Place(cursor, part))
        if len(places) > wanted.limit:
            break
    return places


def _parse_cursor(given: str) -> Cursor:
    if not (match := re.fullmatch(r"([0-9]{1,18})-([0-9]{1,9})", given)):
        raise Refused(f"{given[:60]!r} is not a cursor. Use that of a row in an earlier answer.")
    return Cursor(int(match[1]), int(match[2]))


def _describe(
    cursor: Cursor, row: Outcome, options: JobOptions, calibrations: dict[str, Calibration]
) -> ResultRow:
    row = calibrated(row, calibrations)
    error = row.error["message"] if row.error else None
    return ResultRow(
        str(cursor), *row.place, prompt_of(row, options), answers_of(row.ending), error, row.response()
    )
