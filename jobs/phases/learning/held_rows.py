"""Bring the rows that a job's first phase holds into a later phase."""

from collections.abc import Iterable, Iterator
from itertools import islice

from sqlalchemy import select

from ....storage.tables import shards
from ...results.merging import outcomes
from ...results.outcomes import Outcome
from ..filing import StoredShard, store_window
from ..phase import DuePhase
from ..sharding import shards_of_ended

ROWS_AT_ONCE = 512


def held_shards(phase: DuePhase) -> list[StoredShard]:
    """List the held shards again, for the phase's model. Their objects are shared, and not copied."""
    held = select(shards).where(shards.c.job_id == phase.job_id, shards.c.phase == 0, shards.c.saved == 0)
    return [
        StoredShard(shard.window, shard.key, shard.sha256, shard.rows, phase.options.model, None)
        for shard in phase.backend.database.rows(held.order_by(shards.c.id))
    ]


def window_numbers(phase: DuePhase, of_ended: bool = False) -> list[int]:
    """List the job's windows that hold rows which can run, or else rows that were refused or skipped."""
    own = (shards.c.job_id == phase.job_id) & (shards.c.phase == 0)
    own &= shards.c.saved > 0 if of_ended else shards.c.saved == 0
    return phase.backend.database.column(
        select(shards.c.window).where(own).distinct().order_by(shards.c.window)
    )


def window_of(phase: DuePhase, number: int, window: int) -> Iterator[Outcome]:
    """Yield the saved rows of one window of the phase that has this number."""
    return outcomes(phase.backend, phase.job_id, phase=number, among=range(window, window + 1))


def unrunnable_shards(phase: DuePhase) -> list[StoredShard]:
    """Copy the rows that were refused or skipped as the job was submitted."""
    stored = []
    for window in window_numbers(phase, of_ended=True):
        for some in in_batches(row for row in window_of(phase, 0, window) if not row.is_runnable):
            stored += store_window(phase.backend, phase.job_id, window, shards_of_ended(some, None))
    return stored


def in_batches(rows: Iterable[Outcome], size: int = ROWS_AT_ONCE) -> Iterator[list[Outcome]]:
    left = iter(rows)
    while some := list(islice(left, size)):
        yield some
