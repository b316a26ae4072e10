"""Read a job's results a page at a time, in the order in which they were saved. Only that page's parts are read."""

import re
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from sqlalchemy import BigInteger, ColumnElement, literal, select, true

from ...storage.errors import Damaged, Refused
from ...storage.tables import parts, phases, shards
from ..backend import Backend
from ..labelling.calibration import Calibration, calibrated
from ..labelling.gold import calibrating_columns
from ..protocol.json_codec import Json
from ..protocol.options import JobOptions
from ..queue.phases import IS_LIVE
from ..results.outcomes import Outcome
from ..results.row_text import ShownAnswer, ShownInput, answers_of, input_of, prompt_of
from ..results.saved_parts import find_parts, of_job, read_parts

END = "end"  # as `before`, asks for the latest rows


class Cursor(NamedTuple):
    """Hold the place of one row among a job's results. Rows that are saved later have later places."""

    part: int  # or a piece of a phase's table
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
    phase: str = ""  # of a job of phases

    def __post_init__(self) -> None:
        if self.after and self.before:
            raise Refused("give either after or before, not both.")

    @property
    def backwards(self) -> bool:
        return bool(self.before)

    @property
    def start(self) -> Cursor | None:
        given = self.before or self.after
        return _parse_cursor(given) if given and self.before != END else None

    @property
    def most_parts(self) -> int:
        """Return how many parts are enough. Each has a row at least, but the cursor's own may have none beyond it."""
        return self.limit + 2

    def reaches(self, part: ColumnElement[int]) -> ColumnElement[bool]:
        """Match the numbers of the parts that may have a row beyond the cursor."""
        if not (start := self.start):
            return true()
        number = literal(start.part, BigInteger)
        return part <= number if self.backwards else part >= number

    def span_in(self, sizes: dict[int, int]) -> "Span":
        """Choose the page's rows, given how many rows each part that it reaches has, the nearest first."""
        start, step = self.start, -1 if self.backwards else 1
        every = (Cursor(part, position) for part, rows in sizes.items() for position in range(rows)[::step])
        beyond = (one for one in every if not start or (one < start if self.backwards else one > start))
        nearest = list(islice(beyond, self.limit + 1))
        has_more = len(nearest) > self.limit
        return Span(
            sorted(nearest[: self.limit]),
            has_earlier=has_more if self.backwards else bool(self.after),
            has_later=self.before != END if self.backwards else has_more,
        )


@dataclass(frozen=True)
class ResultRow:
    """Hold one row that has a result."""

    cursor: str
    file: str | None  # in a job of several
    line: int  # in that file or, after a query, in that query's table
    phase: str | None  # in a job of phases
    prompt: str
    input: ShownInput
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
class Span:
    """Hold the places of a page's rows, in order, and whether there are others on either side of them."""

    cursors: list[Cursor]
    has_earlier: bool
    has_later: bool


def read_page(
    backend: Backend,
    job_id: str,
    options: JobOptions,
    wanted: RowsWanted,
    calibrations: dict[str, Calibration],
) -> ResultPage:
    """Read a page of a job's outcomes. For a job of phases they are the failed rows, of one phase or of all."""
    names = _names_of_phases(backend, job_id, wanted.phase) if options.phases else {}
    own = (shards.c.job_id == job_id) & shards.c.phase.in_(names) if names else of_job(job_id)
    if wanted.only_failed:
        own &= parts.c.failed > 0
    with backend.database.read() as connection:
        nearest = find_parts(
            connection, own & wanted.reaches(parts.c.id), wanted.most_parts, wanted.backwards
        )
    found = {part.id: part for part in nearest}
    span = wanted.span_in({part.id: part.rows for part in nearest})
    try:
        read = read_parts(backend.store, {found[cursor.part] for cursor in span.cursors})
        outcomes = {part.id: list(rows) for part, rows in read}
    except Damaged as error:
        raise Damaged(f"{error}. Once the job has ended, a retry computes a damaged part again.") from None
    options_in = {phase.name: options.of_phase(phase) for phase in options.phases}
    rows = []
    for cursor in span.cursors:
        row = calibrated(outcomes[cursor.part][cursor.position], calibrations)
        phase = names.get(found[cursor.part].phase)
        rows.append(_describe(cursor, row, phase, options_in.get(phase or "", options)))
    awaits_calibration = bool(calibrating_columns(options).keys() - calibrations.keys())
    return ResultPage(rows, span.has_earlier, span.has_later, awaits_calibration)


def _names_of_phases(backend: Backend, job_id: str, only: str) -> dict[int, str]:
    """Map the number of each phase that counts, or of only the one of this name, to its name."""
    named = select(phases.c.number, phases.c.name).where(phases.c.job_id == job_id, IS_LIVE)
    found = {row.number: row.name for row in backend.database.rows(named)}
    if names := {number: name for number, name in found.items() if only.lower() in ("", name.lower())}:
        return names
    raise Refused(f"{job_id} has no phase {only!r}. Its phases are {', '.join(found.values())}.")


def _parse_cursor(given: str) -> Cursor:
    if not (match := re.fullmatch(r"([0-9]{1,18})-([0-9]{1,9})", given)):
        raise Refused(f"{given[:60]!r} is not a cursor. Use that of a row in an earlier answer.")
    return Cursor(int(match[1]), int(match[2]))


def _describe(cursor: Cursor, row: Outcome, phase: str | None, options: JobOptions) -> ResultRow:
    error = row.error["message"] if row.error else None
    return ResultRow(
        str(cursor),
        *row.place,
        phase,
        prompt_of(row, options),
        input_of(row, options),
        answers_of(row.ending),
        error,
        row.response(),
    )
