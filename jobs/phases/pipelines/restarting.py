"""Have all that follows from a retried row made again.

A phase with such a row gives up its table from that row's piece on. Each phase that reads it, however indirectly, is
superseded by a new one of the same name, which takes over every answer whose prompt has not changed.
"""

from typing import Any

from sqlalchemy import Connection, delete, func, insert, select, update

from ....storage.database import DatabaseRow
from ....storage.tables import phases, pieces, shards
from ...labelling.gold import calibrating_columns
from ...leases import UNOWNED
from ...protocol.options import JobOptions
from ...protocol.parameters import overlay_parameters
from ...queue.phases import IS_LIVE
from .querying import sources_of


def restart_from(
    connection: Connection,
    reopened: dict[int, int],
    job_id: str,
    options: JobOptions,
    parameters: dict[str, Any],
) -> None:
    """Restart the phases, given the first window that was reopened in each, by its number. Those get the parameters."""
    own = phases.c.job_id == job_id
    live = {row.name: row for row in connection.execute(select(phases).where(own, IS_LIVE))}
    number = connection.execute(select(func.max(phases.c.number)).where(own)).scalar_one()
    changed: set[str] = set()
    for phase in options.phases:
        row = live[phase.name]
        overlay = row.options
        if row.number in reopened:
            overlay = overlay | {"set": overlay_parameters(overlay.get("set", {}), parameters)}
            connection.execute(update(phases).where(phases.c.id == row.id).values(options=overlay))
        if changed.intersection(sources_of(phase, options)) or (phase.reduce and row.number in reopened):
            number += 1
            _supersede(connection, row, number, overlay)
            changed.add(phase.name)
        elif row.number in reopened and reopened[row.number] < row.note["pieces"]:
            is_fitted = bool(calibrating_columns(options.of_phase(phase)))  # to all its rows
            _rewind(connection, row, 0 if is_fitted else reopened[row.number])
            changed.add(phase.name)


def _rewind(connection: Connection, row: DatabaseRow, window: int) -> None:
    own = pieces.c.phase_id == row.id
    connection.execute(delete(pieces).where(own, pieces.c.number >= window))
    rows = select(func.coalesce(func.sum(pieces.c.rows), 0)).where(own).scalar_subquery()
    rewound = {"state": "waiting", "note": row.note | {"pieces": window}, "table_rows": rows}
    connection.execute(update(phases).where(phases.c.id == row.id).values(**rewound, news=phases.c.news + 1))


def _supersede(connection: Connection, row: DatabaseRow, number: int, overlay: dict[str, Any]) -> None:
    connection.execute(update(phases).where(phases.c.id == row.id).values(state="superseded"))
    connection.execute(delete(pieces).where(pieces.c.phase_id == row.id))
    own = (shards.c.job_id == row.job_id) & (shards.c.phase == row.number)
    connection.execute(update(shards).where(own).values(open=False, **UNOWNED))
    same = {name: getattr(row, name) for name in ("job_id", "name", "kind", "interim")}
    connection.execute(insert(phases).values(**same, number=number, options=overlay, state="waiting"))
