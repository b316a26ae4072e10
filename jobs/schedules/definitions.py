"""Add, change and show schedules."""

import re
from collections import Counter
from contextlib import suppress
from itertools import islice
from typing import Any, TypedDict

from sqlalchemy import ColumnElement, Connection, delete, insert, select, update
from sqlalchemy.exc import IntegrityError

from ...storage.database import DatabaseRow, timestamp
from ...storage.errors import Refused, Unavailable
from ...storage.locations import (
    JOB_SCHEME,
    absolute,
    absolute_output,
    is_folder,
    is_hidden,
    is_pattern,
    is_remote,
    matches,
)
from ...storage.tables import jobs, outputs, schedules, ticks
from ..backend import Backend
from ..labelling.task_files import OWN_TABLE
from ..outputs.export import check_names
from ..phases.aliases import resolve_model
from ..protocol.options import MODEL_OPTIONS, QUEUE_NAME, JobOptions
from ..queue.phases import progress_of
from ..sources.reading import load_template
from ..webhooks.events import WebhookReport, check_notify, reports_of_tick, shown_receiver
from .cron import check_cron, local_time, ticks_after
from .finding import inputs_in, on_any_day
from .naming import fill, is_dated
from .trying_out import try_out

TOGETHER = "together"  # a key that a schedule stores among its jobs' options
SHOWN_TICKS = 10
OVERDUE_SECONDS = 60
_SOME_FAILED = "finished with failed rows"


class TickReport(TypedDict):
    """Hold one firing of a schedule, as users see it."""

    due_at: str
    outcome: str
    detail: str | None
    missed: int  # earlier ticks that fell due while no worker was running
    jobs: list[str]
    job_statuses: dict[str, int]  # how many of those jobs have each
    webhooks: list[WebhookReport]  # for its own failure, and for its jobs' ends


class ScheduleReport(TypedDict):
    """Hold a schedule, as `schedule list --json` prints it."""

    name: str
    input: str
    output: str | None
    notify: str | None  # its URL, without the path and the query
    cron: str
    tz: str
    options: dict[str, Any]
    paused: bool
    next_tick: str | None
    trouble: str | None  # why it needs attention: a tick is overdue or lost, or its last run failed
    ticks: list[TickReport]  # the newest first


def add(
    backend: Backend,
    name: str,
    input: str,
    output: str | None,
    cron: str,
    tz: str,
    options: JobOptions,
    check: bool,
    notify: str | None = None,
    together: bool = False,
) -> None:
    check_notify(backend.settings, notify)
    if not re.fullmatch(QUEUE_NAME, name):
        raise Refused(f"the name {name!r} should be made of letters, digits, '_', '.' and '-'.")
    cron, tz = check_cron(cron, tz)
    if OWN_TABLE in options.example_files:
        raise Refused("a schedule reads its examples at each tick, so name a file of them, and not a table.")
    for location in filter(None, (input, output, *options.example_files)):
        is_shared = is_remote(location) or (location != output and location.startswith(JOB_SCHEME))
        if location == "-" or not (is_shared or backend.workers_see_local_files):
            raise Refused(
                f"any worker may fire a schedule, and {location} may not be the same on each. Use s3://. "
                "If every worker has that path, set BATCHLINE_SHARED_DISK=true."
            )
    now = backend.database.clock()
    input = absolute(input)
    output = output and absolute_output(output)
    fill(input, local_time(now, tz))  # which refuses a placeholder that it does not know
    if output:
        _check_output(output, input, cron, tz, now, together or options.documents)
    load_template(options)  # a mistake in it is better told now than at the first tick
    if check:
        try_out(backend, input, options, output, together)
    stored = options.stored() | ({TOGETHER: True} if together else {})
    # The worker that fires has its own aliases and working directory.
    for option in stored.keys() & MODEL_OPTIONS:
        stored[option] = resolve_model(getattr(options, option), backend.settings.aliases)
    for phase in stored.get("phases", ()):
        if model := phase.get("options", {}).get("model"):
            phase["options"]["model"] = resolve_model(model, backend.settings.aliases)
    row = {"name": name, "input": input, "output": output, "cron": cron, "tz": tz, "options": stored}
    row["notify"] = notify
    try:
        backend.database.change(insert(schedules).values(**row, next_at=next(ticks_after(cron, tz, now))))
    except IntegrityError:
        raise Refused(f"there is already a schedule {name!r}. Remove it first.") from None


def _check_output(output: str, input: str, cron: str, tz: str, now: float, together: bool) -> None:
    """Refuse an output that two inputs or two ticks would share, or that would lie among the inputs."""
    today = fill(input, local_time(now, tz))
    is_one_output = "{name}" not in output and not together
    if is_one_output and (is_pattern(today) or (is_folder(today) and not _is_table(input, output))):
        raise Refused("the input may be several files, so put {name} in --output, or pass --together.")
    written = fill(output, local_time(now, tz), "name")
    folder, _, last = written.rpartition("/")
    if written == today or (not is_hidden(last) and (matches(written, today) or folder == today.rstrip("/"))):
        raise Refused("the output would be read as input at the next tick. Put it somewhere else.")
    if is_dated(output) or "{time}" in output:  # a name with neither means the latest
        named = output.replace("{name}", input.rstrip("/").rpartition("/")[2])
        dates = [local_time(due, tz).date() for due in islice(ticks_after(cron, tz, now), 5)]
        if not is_dated(named):
            raise Refused(
                "each day's ticks would overwrite the day before's results. Put {date} in --output."
            )
        if "{time}" not in named and len(set(dates)) < len(dates):
            raise Refused(
                f"--cron {cron!r} falls due several times a day, and those ticks would overwrite one another's "
                "results. Put {time} in --output, or take {date} out to keep only the latest."
            )
    check_names(output)


def _is_table(input: str, output: str) -> bool:
    with suppress(Unavailable):  # the workers may have keys that this machine lacks
        if found := list(inputs_in(on_any_day(input), output)):
            return found[-1].endswith("/") and found[-1].count("/") == input.rstrip("/").count("/") + 1
    return False


def find_schedule(connection: Connection, name: str) -> DatabaseRow:
    """Find a schedule, whose row then stays locked until the transaction ends."""
    query = select(schedules).where(schedules.c.name == name).with_for_update(key_share=True)
    if not (schedule := name.isprintable() and connection.execute(query).first()):
        raise Refused(f"there is no schedule {name!r}. `batchline schedule list` shows the schedules.")
    return schedule


def pause(backend: Backend, name: str) -> None:
    with backend.database.write() as connection:
        connection.execute(
            update(schedules).where(schedules.c.id == find_schedule(connection, name).id).values(next_at=None)
        )


def resume(backend: Backend, name: str) -> None:
    """Resume a schedule. Ticks that fell within the pause are not made up for."""
    now = backend.database.clock()
    with backend.database.write() as connection:
        schedule = find_schedule(connection, name)
        next_at = schedule.next_at or next(ticks_after(schedule.cron, schedule.tz, now))
        connection.execute(update(schedules).where(schedules.c.id == schedule.id).values(next_at=next_at))


def remove(backend: Backend, name: str) -> None:
    """Remove a schedule. Its jobs stay."""
    with backend.database.write() as connection:
        connection.execute(delete(schedules).where(schedules.c.id == find_schedule(connection, name).id))


def describe(backend: Backend) -> list[ScheduleReport]:
    now = backend.database.clock()
    with backend.database.read() as connection:
        found = connection.execute(select(schedules).order_by(schedules.c.name)).all()
        return [_report(connection, schedule, now) for schedule in found]


def _report(connection: Connection, schedule: DatabaseRow, now: float) -> ScheduleReport:
    own_ticks = describe_ticks(connection, ticks.c.schedule_id == schedule.id)
    return ScheduleReport(
        name=schedule.name,
        input=schedule.input,
        output=schedule.output,
        notify=shown_receiver(schedule.notify),
        cron=schedule.cron,
        tz=schedule.tz,
        options=schedule.options,
        paused=not schedule.next_at,
        next_tick=timestamp(schedule.next_at) if schedule.next_at else None,
        trouble=_trouble(schedule, own_ticks, now) if schedule.next_at else None,
        ticks=own_ticks,
    )


def _trouble(schedule: DatabaseRow, newest_first: list[TickReport], now: float) -> str | None:
    if now - schedule.next_at > OVERDUE_SECONDS:
        return f"its tick of {timestamp(schedule.next_at)} is overdue. Is a worker running?"
    names = f"{schedule.input} {schedule.output}"
    is_timed = is_dated(names) or "{time}" in names
    if is_timed and newest_first and newest_first[0]["outcome"] == "skipped":  # no later tick makes up for it
        return f"its tick of {newest_first[0]['due_at']} has no results, since {newest_first[0]['detail']}"
    # A tick is skipped while the run before it goes on, and that run may since have failed.
    last = next((tick for tick in newest_first if tick["outcome"] != "skipped"), None)
    if last is None:
        return None
    if last["outcome"] in ("failed", "no_input") or last["detail"]:
        return f"its last run failed: {last['detail']}"
    tolerates_failed_rows = schedule.options.get("max_failed") is not None
    for status in ("failed", "output not written", *([] if tolerates_failed_rows else [_SOME_FAILED])):
        if count := last["job_statuses"].get(status):
            return f"its last run failed: {count} of its jobs ended as {status!r}"
    if lost := [webhook for webhook in last["webhooks"] if webhook["state"] == "failed"]:
        return f"a webhook of its last run was given up: {lost[0]['error']}"
    return None


def describe_ticks(connection: Connection, which: ColumnElement[bool]) -> list[TickReport]:
    """Describe some ticks, the newest first."""
    with_notify = select(ticks, schedules.c.notify).join(schedules)
    latest = with_notify.where(which).order_by(ticks.c.id.desc()).limit(SHOWN_TICKS)
    return [
        TickReport(
            due_at=timestamp(tick.due_at),
            outcome=tick.outcome,
            detail=tick.detail,
            missed=tick.missed,
            jobs=tick.jobs or [],
            job_statuses=_job_statuses(connection, tick.jobs or []),
            webhooks=reports_of_tick(connection, tick) if tick.notify else [],
        )
        for tick in connection.execute(latest).all()
    ]


def _job_statuses(connection: Connection, ids: list[str]) -> dict[str, int]:
    query = (
        select(jobs.c.id, jobs.c.status, jobs.c.failed, outputs.c.state)
        .outerjoin(outputs)
        .where(jobs.c.id.in_(ids))
    )
    counts = Counter[str]()
    for job_id, status, failed_rows, output_state in connection.execute(query).all():
        if output_state == "failed":
            counts["output not written"] += 1
        elif status == "finished" and failed_rows and progress_of(connection, job_id).failed:
            counts[_SOME_FAILED] += 1
        else:
            counts[status] += 1
    return counts
