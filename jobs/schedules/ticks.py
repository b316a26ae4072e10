"""Firing schedules.

A tick is recorded in the transaction that moves its schedule on, so it exists once. Its jobs are submitted
afterwards, under keys, so another worker can finish what a dead one began.
"""

import logging
from itertools import takewhile
from typing import Any

from sqlalchemy import Connection, delete, insert, select, update

from ...storage.errors import Refused, Unavailable
from ...storage.locations import expand
from ...storage.tables import ACTIVE, jobs, outputs, schedules, ticks
from ..backend import Backend
from ..inputs.records import Warnings
from ..inputs.submission import spooled, submit
from ..protocol.options import JobOptions
from ..queue.leases import Changes, LeaseHolder, new_owner_id
from ..queue.waking import wake_workers
from .cron import local_time, ticks_after
from .definitions import describe_ticks, find_schedule
from .naming import fill, name_outputs

KEPT_TICKS = 400
PATIENCE_SECONDS = 900  # with an input that cannot be reached
_STARTING = ticks.c.outcome == "starting"

log = logging.getLogger("batchline")


def fire_due(backend: Backend, worker_id: str, now: float) -> None:
    database = backend.database
    with database.read() as connection:
        due = connection.execute(select(schedules).where(schedules.c.next_at <= now)).all()
    for schedule in due:
        passed = [
            schedule.next_at,
            *takewhile(lambda at: at <= now, ticks_after(schedule.cron, schedule.tz, schedule.next_at)),
        ]
        move = update(schedules).where(schedules.c.id == schedule.id, schedules.c.next_at == schedule.next_at)
        with database.write() as connection:
            if connection.execute(
                move.values(next_at=next(ticks_after(schedule.cron, schedule.tz, passed[-1]), None))
            ).rowcount:
                _record(connection, schedule, due_at=passed[-1], fired_at=now, missed=len(passed) - 1)

    LeaseHolder(backend, worker_id).work_through(ticks, _STARTING, lambda tick: _start(backend, tick.id, now))


def fire_now(backend: Backend, name: str) -> dict[str, Any]:
    now = backend.database.clock()
    holder = LeaseHolder(backend, new_owner_id())
    with backend.database.write() as connection:
        tick_id = _record(connection, find_schedule(connection, name), due_at=now, fired_at=now, missed=0)
        claimed = holder.claim(connection, ticks, _STARTING & (ticks.c.id == tick_id))
    if claimed:
        holder.work_on(claimed[0], lambda: _start(backend, tick_id, now))
    with backend.database.read() as connection:
        return describe_ticks(connection, ticks.c.id == tick_id)[0]


def _record(connection: Connection, schedule: Any, **times: float) -> int:
    own = ticks.c.schedule_id == schedule.id
    going = jobs.c.status.in_(ACTIVE) | (outputs.c.state == "due")
    # In this order: a tick stops being `starting` only after its jobs exist.
    starting = connection.scalar(select(ticks.c.id).where(own, ticks.c.outcome == "starting").limit(1))
    running = connection.scalar(
        select(jobs.c.id).outerjoin(outputs).where(jobs.c.schedule_id == schedule.id, going).limit(1)
    )
    detail = (
        f"the previous run is still going ({running or 'it is being submitted'})"
        if starting or running
        else None
    )
    if detail:
        log.warning("schedule %s: skipped, since %s", schedule.name, detail)
    kept = select(ticks.c.id).where(own).order_by(ticks.c.id.desc()).limit(KEPT_TICKS).correlate(None)
    connection.execute(delete(ticks).where(own, ticks.c.outcome != "starting", ticks.c.id.not_in(kept)))
    row = {
        "schedule_id": schedule.id,
        "outcome": "skipped" if detail else "starting",
        "detail": detail,
    }
    return connection.execute(insert(ticks).values(**row, **times).returning(ticks.c.id)).scalar_one()


def _start(backend: Backend, tick_id: int, now: float) -> Changes:
    """Submit a tick's files. If they cannot be reached, the tick stays `starting`, to be claimed again."""
    with backend.database.read() as connection:
        tick = connection.execute(
            select(schedules, ticks.c.due_at, ticks.c.fired_at).join(ticks).where(ticks.c.id == tick_id)
        ).first()
    if not tick:  # its schedule has been removed
        return {}
    submitted: list[str] = []
    try:
        outcome, problems = _submit_files(backend, tick, tick_id, submitted)
    except Refused as error:
        outcome, problems = "failed", [str(error)]
    except Unavailable as error:
        outcome, problems = "starting" if now - tick.fired_at < PATIENCE_SECONDS else "failed", [str(error)]
    detail = "\n".join(problems[:20]) or None
    log.log(
        logging.WARNING if detail else logging.INFO,
        "schedule %s: %s: %s",
        tick.name,
        outcome,
        detail or ", ".join(submitted),
    )
    return {"outcome": outcome, "detail": detail, "jobs": submitted}


def _submit_files(
    backend: Backend, schedule: Any, tick_id: int, submitted: list[str]
) -> tuple[str, list[str]]:
    moment, problems = local_time(schedule.due_at, schedule.tz), []
    if not (files := expand(pattern := fill(schedule.input, moment))):
        return "no_input", [f"there is no file in {pattern}"]
    options = JobOptions.checked(schedule.options)
    for file, output in zip(files, name_outputs(files, schedule.output, moment), strict=True):
        try:
            with spooled(file) as source:
                key = f"tick\n{tick_id}\n{file}"
                submitted.append(
                    submit(backend, source, options, Warnings(file), key, output, schedule_id=schedule.id)
                )
            wake_workers(backend, submitted[-1])
        except Refused as error:
            problems.append(str(error))
    return "failed" if problems else "submitted", problems
