"""Fire schedules.

A tick is recorded in the transaction that moves its schedule on, so it exists once. Its jobs are submitted
afterwards, under keys, so another worker can finish what a dead one began.
"""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import takewhile

from sqlalchemy import ColumnElement, Connection, delete, exists, insert, select, update

from ...storage.database import Database, DatabaseRow
from ...storage.errors import Refused, Unavailable
from ...storage.locations import JOB_SCHEME
from ...storage.tables import ACTIVE, jobs, outputs, phases, schedules, ticks
from ...storage.totals import add_totals
from ..backend import Backend
from ..inputs import open_source
from ..leases import Changes, Lease, LeaseHolder, is_current, is_free, new_owner_id
from ..phases.submission import submit
from ..protocol.json_codec import digest
from ..protocol.options import JobOptions
from ..queue.names import record_submission
from ..queue.phases import HAS_OWN_ROWS
from ..queue.waking import wake_workers
from ..supervision import Supervisor, explain_failure
from ..webhooks.events import record_tick_failure
from .cron import local_time, ticks_after
from .definitions import TOGETHER, TickReport, describe_ticks, find_schedule
from .finding import for_schedule, inputs_in
from .naming import fill, name_output, name_outputs

KEPT_TICKS = 400
MAX_PROBLEMS = 20  # recorded for one tick
PATIENCE_SECONDS = 900  # with an input that cannot be reached
DATE_SECONDS = 2 * 86_400  # longer than any date lasts, whatever the clocks do
_STARTING = ticks.c.outcome == "starting"

log = logging.getLogger("batchline")


@dataclass
class _Submissions:
    """Say what has become of a tick's files so far. It is kept even if an outage cuts the work short."""

    jobs: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def any_due(database: Database) -> ColumnElement[bool]:
    """Say whether `fire_due` has anything to do."""
    unheld = exists().where(_STARTING, is_free(database, ticks))
    return exists().where(schedules.c.next_at <= database.now) | unheld


def fire_due(backend: Backend, worker_id: str, now: float) -> None:
    """Record a tick for each schedule that is due, and submit the files of every tick that nobody holds."""
    for schedule in backend.database.rows(select(schedules).where(schedules.c.next_at <= now)):
        with Supervisor(backend, f"schedule {schedule.name}").turn():  # one must not hold up the others
            _move_on(backend, schedule, now)
    LeaseHolder(backend, worker_id).work_through(ticks, _STARTING, lambda tick: _start(backend, tick, now))


def fire_now(backend: Backend, name: str, unless_since: float | None = None) -> TickReport:
    """Fire a schedule by hand. If that has been done since `unless_since`, describe that tick instead."""
    now = backend.database.clock()
    holder = LeaseHolder(backend, new_owner_id())
    with backend.database.write() as connection:
        schedule = find_schedule(connection, name)
        by_hand = (ticks.c.schedule_id == schedule.id) & (ticks.c.due_at == ticks.c.fired_at)
        if unless_since and (
            earlier := describe_ticks(connection, by_hand & (ticks.c.fired_at > unless_since))
        ):
            return earlier[0]
        tick_id = _record(connection, schedule, due_at=now, fired_at=now, missed=0)
        claimed = holder.claim(connection, ticks, _STARTING & (ticks.c.id == tick_id))
    if claimed:
        holder.work_on(claimed[0], lambda: _start(backend, claimed[1], now))
    with backend.database.read() as connection:
        return describe_ticks(connection, ticks.c.id == tick_id)[0]


def _move_on(backend: Backend, schedule: DatabaseRow, now: float) -> None:
    """Record the last of a schedule's ticks that have fallen due. Of several workers, only the first does it."""
    later = ticks_after(schedule.cron, schedule.tz, schedule.next_at)
    *missed, due_at = [schedule.next_at, *takewhile(lambda at: at <= now, later)]
    next_at = next(ticks_after(schedule.cron, schedule.tz, due_at), None)
    unmoved = (schedules.c.id == schedule.id) & (schedules.c.next_at == schedule.next_at)
    with backend.database.write() as connection:
        if connection.execute(update(schedules).where(unmoved).values(next_at=next_at)).rowcount:
            _record(connection, schedule, due_at=due_at, fired_at=now, missed=len(missed))


def _record(
    connection: Connection, schedule: DatabaseRow, due_at: float, fired_at: float, missed: int
) -> int:
    """Add a tick, forget the oldest, and return the new one's id."""
    if reason := _reason_to_skip(connection, schedule.id):
        log.warning("schedule %s: skipped, since %s", schedule.name, reason)
    own = ticks.c.schedule_id == schedule.id
    kept = select(ticks.c.id).where(own).order_by(ticks.c.id.desc()).limit(KEPT_TICKS).correlate(None)
    connection.execute(delete(ticks).where(own, ~_STARTING, ticks.c.id.not_in(kept)))
    add = insert(ticks).values(
        schedule_id=schedule.id,
        due_at=due_at,
        fired_at=fired_at,
        missed=missed,
        outcome="skipped" if reason else "starting",
        detail=reason,
    )
    return connection.execute(add.returning(ticks.c.id)).scalar_one()


def _reason_to_skip(connection: Connection, schedule_id: int) -> str | None:
    # In this order: a tick stops being `starting` only after its jobs exist.
    starting = connection.scalar(
        select(ticks.c.id).where(ticks.c.schedule_id == schedule_id, _STARTING).limit(1)
    )
    going = jobs.c.status.in_(ACTIVE) | (outputs.c.state == "due")
    running = connection.scalar(
        select(jobs.c.id).outerjoin(outputs).where(jobs.c.schedule_id == schedule_id, going).limit(1)
    )
    if starting or running:
        return f"the previous run is still going ({running or 'it is being submitted'})"
    return None


def _start(backend: Backend, tick: DatabaseRow, now: float) -> Changes:
    """Submit a tick's files. If they cannot be reached, the tick stays `starting`, to be claimed again."""
    with_schedule = (
        select(schedules, ticks.c.due_at, ticks.c.fired_at).join(ticks).where(ticks.c.id == tick.id)
    )
    with backend.database.read() as connection:
        schedule = connection.execute(with_schedule).first()
    if not schedule:  # it has been removed
        return {}
    done = _Submissions()
    try:
        outcome = _submit_files(backend, schedule, tick.id, done)
    except Exception as error:
        worth_retrying = isinstance(error, Unavailable) and now - schedule.fired_at < PATIENCE_SECONDS
        outcome = "starting" if worth_retrying else "failed"
        done.problems = [explain_failure(backend, error)]
    detail = "\n".join(done.problems[:MAX_PROBLEMS]) or None
    level = logging.WARNING if detail else logging.INFO
    log.log(level, "schedule %s: %s: %s", schedule.name, outcome, detail or ", ".join(done.jobs))
    changes = {"outcome": outcome, "detail": detail, "jobs": done.jobs}
    if outcome in ("failed", "no_input"):
        _fail(backend, schedule, Lease(ticks, tick.id, tick.attempt), changes)
    return changes


def _fail(backend: Backend, schedule: DatabaseRow, lease: Lease, changes: Changes) -> None:
    """End a tick and record its webhook in one transaction, so that neither happens twice or without the other."""
    end = update(ticks).where(is_current(ticks, [lease])).values(**changes).returning(ticks)
    with backend.database.write() as connection:
        if tick := connection.execute(end).first():
            if schedule.notify:
                record_tick_failure(connection, backend.database, schedule, tick)
            add_totals(connection, {"failed_ticks": int(tick.outcome == "failed")})


def _submit_files(backend: Backend, schedule: DatabaseRow, tick_id: int, done: _Submissions) -> str:
    """Submit a tick's files, and return its outcome. A file that is refused does not keep the others from running."""
    moment = local_time(schedule.due_at, schedule.tz)
    pattern = fill(schedule.input, moment)
    stored = dict(schedule.options)
    together = stored.pop(TOGETHER, False)
    options = JobOptions.checked(stored)
    if (together or options.documents) and not pattern.startswith(JOB_SCHEME):
        whole = for_schedule(pattern, options.documents, schedule.output)
        inputs = {pattern: whole.output_name} if whole.has_files() else {}
    else:
        inputs = inputs_in(pattern, schedule.output)
    if not inputs:
        done.problems.append(f"there is no file in {pattern}")
        return "no_input"
    keys = {file: f"tick\n{tick_id}\n{file}" for file in inputs}
    taken = _earlier_outputs(backend, schedule, keys.values()) | _next_outputs(schedule, inputs.values())
    for file, output in zip(inputs, name_outputs(inputs, schedule.output, moment, taken), strict=True):
        try:
            named = replace(
                for_schedule(file, options.documents, schedule.output), examples=options.example_files
            )
            with open_source(backend, named) as source:
                job_id = submit(
                    backend,
                    source,
                    options,
                    source.new_warnings(),
                    keys[file],
                    output,
                    schedule_id=schedule.id,
                    notify=schedule.notify,
                )
        except Refused as error:
            done.problems.append(str(error))
        else:
            if options.name:
                record_submission(backend.database, f"tick {tick_id}", len(done.jobs), job_id)
            done.jobs.append(job_id)
            wake_workers(backend, job_id)
    return "failed" if done.problems else "submitted"


def _earlier_outputs(backend: Backend, schedule: DatabaseRow, own_keys: Iterable[str]) -> set[str]:
    """Find where a schedule's recent ticks wrote answers. A tick that is taken over does not count its own jobs."""
    own = {digest(key).hex() for key in own_keys}
    recent = jobs.c.created_at > backend.database.now - DATE_SECONDS
    written = select(jobs.c.key, outputs.c.location).join(outputs)
    has_answers = exists().where(phases.c.job_id == jobs.c.id, HAS_OWN_ROWS, phases.c.succeeded > 0)
    written = written.where(
        jobs.c.schedule_id == schedule.id, recent, has_answers, outputs.c.state == "written"
    )
    return {location for key, location in backend.database.rows(written) if key not in own}


def _next_outputs(schedule: DatabaseRow, names: Iterable[str]) -> set[str]:
    """Name the outputs that a tick which is fired by hand must leave to the next regular one, whose readers wait."""
    regular = next(ticks_after(schedule.cron, schedule.tz, schedule.due_at - 1), None)
    if not (schedule.output and schedule.next_at and regular) or regular == schedule.due_at:
        return set()
    return {name_output(schedule.output, local_time(schedule.next_at, schedule.tz), name) for name in names}
