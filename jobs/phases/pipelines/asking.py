"""Plan a phase that asks a model about each row.

Piece n of its source becomes window n of its shards, and once that has ended, piece n of its own table. So its rows
run, and go on to the next phase, while the phase before it is still at work.
"""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import cache
from typing import Any

from sqlalchemy import exists, select

from ....storage.tables import shards
from ...labelling.calibration import Calibration, calibrated, fit_all
from ...labelling.gold import GoldCheck, calibrating_columns
from ...results.kept_input import JobInput
from ...results.merging import outcomes
from ...results.outcomes import Outcome
from ...results.pieces import KEY, LINE, ROWS_APART, PhaseTable, records_of, visible
from ...sources.records import Record, Warnings
from ..filing import PhasePlan
from ..phase import DuePhase
from .answers import AnswerColumns
from .chunking import column_called
from .queueing import Queuer, judge
from .writing import TableWriter

PLANS_IN_A_TURN = 8  # after which the job's other phases have theirs


def plan(phase: DuePhase) -> Iterator[PhasePlan]:
    source = PhaseTable.of(phase.backend, phase.job_id, phase.stated.source)
    writer = TableWriter(phase.backend.store, phase.job_id, PhaseTable(phase.backend, phase.row))
    queued = (phase.row.note or {}).get("queued", 0)  # pieces of the source
    gold = [column.name for column in calibrating_columns(phase.options).values()]
    calibrations = cache(lambda: _fit(phase) if gold else {})

    def can_add_piece() -> bool:
        if gold:  # a calibration is fitted to all the rows
            return source.is_whole and writer.count < queued == source.count and _has_ended(phase, None)
        return writer.count < queued and _has_ended(phase, writer.count)

    with closing(Queuer(phase)) as queuer:
        # To index the answers of the phases that it replaces is slow, as is a fit, so each is done in one turn.
        if queuer.replaces and not source.is_whole:
            return
        for _ in range(2 * source.count if queuer.replaces or gold else PLANS_IN_A_TURN):
            if source.is_whole and queued == source.count:
                judge(phase)
            if can_add_piece():
                piece = writer.write(_answered(phase, source, writer.count, calibrations()))
                step = PhasePlan([], pieces=[piece])
            elif queued < source.count:
                step = _queue(queuer, source.piece(queued), queued, gold)
                queued += 1
            else:
                break
            yield replace(step, note={"queued": queued, "pieces": writer.count}, is_last=False)
    if source.is_whole and writer.count == source.count:
        judge(phase)
        yield PhasePlan([], {"queued": queued, "pieces": writer.count})


def _queue(queuer: Queuer, piece: Any, number: int, gold: list[str]) -> PhasePlan:
    """Queue the rows of a piece. Each is stored with its cells in the gold columns."""
    used = [name for name in visible(piece.schema).names if queuer.template.uses(name)]
    keys = piece[KEY].to_pylist() if queuer.needs_seeds else [None] * len(piece)
    about = records_of(piece, [column_called(name, piece.schema) for name in gold])
    records = map(queuer.record, piece[LINE].to_pylist(), records_of(piece, used), keys, about)
    return queuer.queue(records, number, number * ROWS_APART)


def _has_ended(phase: DuePhase, window: int | None) -> bool:
    """Say whether every row of a window has ended, or with None every row that has been queued."""
    own = (shards.c.job_id == phase.job_id) & (shards.c.phase == phase.row.number)
    if window is not None:
        own &= shards.c.window == window
    return not phase.backend.database.value(select(exists().where(own, shards.c.open)))


def _fit(phase: DuePhase) -> dict[str, Calibration]:
    """Fit the phase's calibrations, or raise Refused if some label has no gold row."""
    check = GoldCheck(phase.options, phase.stated.source, lambda _: None)

    def noted() -> Iterator[Outcome]:
        for row in outcomes(phase.backend, phase.job_id, False, phase.row.number):
            check.note(Record(row.line, row.input_row()))
            yield row

    calibrations = fit_all(noted(), JobInput(phase.options, phase.backend.store, phase.job_id))
    check.finish(Warnings(""))
    return calibrations


def _answered(phase: DuePhase, source: PhaseTable, number: int, calibrations: dict[str, Calibration]) -> Any:
    piece = source.piece(number)
    columns = AnswerColumns(phase.row.name, phase.options, piece.column_names, phase.job_options.wording)
    rows = outcomes(phase.backend, phase.job_id, False, phase.row.number, range(number, number + 1))
    return columns.added_to(
        piece, ((row.given.row % ROWS_APART, calibrated(row, calibrations)) for row in rows)
    )
