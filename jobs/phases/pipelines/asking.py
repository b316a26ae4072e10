"""Plan a phase that asks a model about each row.

Piece n of its source becomes window n of its shards, and once that has ended, piece n of its own table. So its rows
run, and go on to the next phase, while the phase before it is still at work.
"""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

from sqlalchemy import exists, select

from ....storage.tables import shards
from ...results.merging import outcomes
from ...results.pieces import KEY, LINE, ROWS_APART, PhaseTable, records_of, visible
from ..filing import PhasePlan
from ..phase import DuePhase
from .answers import AnswerColumns
from .queueing import Queuer, judge
from .writing import TableWriter

PLANS_IN_A_TURN = 8  # after which the job's other phases have theirs


def plan(phase: DuePhase) -> Iterator[PhasePlan]:
    source = PhaseTable.of(phase.backend, phase.job_id, phase.stated.source)
    writer = TableWriter(phase.backend.store, phase.job_id, PhaseTable(phase.backend, phase.row))
    queued = (phase.row.note or {}).get("queued", 0)  # pieces of the source
    with closing(Queuer(phase)) as queuer:
        # To index the answers of the phases that it replaces is slow, so it is done once, for all the rows.
        if queuer.replaces and not source.is_whole:
            return
        for _ in range(2 * source.count if queuer.replaces else PLANS_IN_A_TURN):
            if source.is_whole and queued == source.count:
                judge(phase)
            if writer.count < queued and _has_ended(phase, writer.count):
                piece = writer.write(_answered(phase, source, writer.count))
                step = PhasePlan([], pieces=[piece])
            elif queued < source.count:
                step = _queue(queuer, source.piece(queued), queued)
                queued += 1
            else:
                break
            yield replace(step, note={"queued": queued, "pieces": writer.count}, is_last=False)
    if source.is_whole and writer.count == source.count:
        judge(phase)
        yield PhasePlan([], {"queued": queued, "pieces": writer.count})


def _queue(queuer: Queuer, piece: Any, number: int) -> PhasePlan:
    used = [name for name in visible(piece.schema).names if queuer.template.uses(name)]
    keys = piece[KEY].to_pylist() if queuer.needs_seeds else [None] * len(piece)
    records = map(queuer.record, piece[LINE].to_pylist(), records_of(piece, used), keys)
    return queuer.queue(records, number, number * ROWS_APART)


def _has_ended(phase: DuePhase, window: int) -> bool:
    own = (
        (shards.c.job_id == phase.job_id) & (shards.c.window == window) & (shards.c.phase == phase.row.number)
    )
    return not phase.backend.database.value(select(exists().where(own, shards.c.open)))


def _answered(phase: DuePhase, source: PhaseTable, number: int) -> Any:
    piece = source.piece(number)
    columns = AnswerColumns(phase.row.name, phase.options, piece.column_names, phase.job_options.wording)
    rows = outcomes(phase.backend, phase.job_id, False, phase.row.number, range(number, number + 1))
    return columns.added_to(piece, ((row.given.row % ROWS_APART, row) for row in rows))
