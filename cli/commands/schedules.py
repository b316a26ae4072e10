"""Define `batchline schedule`."""

import sys
from collections import Counter
from datetime import datetime
from functools import partial
from typing import Any

import click

from ...jobs.backend import Backend
from ...jobs.phases.aliases import resolve_model
from ...jobs.protocol.options import JobOptions
from ...jobs.schedules import definitions
from ...jobs.schedules.cron import check_cron, local_time
from ...jobs.schedules.definitions import ScheduleReport, TickReport
from ...jobs.schedules.trying_out import try_out
from ...jobs.webhooks.events import check_notify
from ...storage.errors import Refused
from ...storage.locations import absolute
from ...workers.fetching import why_unusable
from ..help import CommandWithHeadings, Option
from ..options import (
    job_options,
    json_option,
    notify_option,
    pick_job_options,
    result_option,
    together_option,
)
from ..terminal import say, say_json, say_table
from .jobs import client


@click.group()
def schedule() -> None:
    """Run jobs on a cron schedule."""


def _when(moment: str, tz: str) -> str:
    return f"{local_time(datetime.fromisoformat(moment).timestamp(), tz):%Y-%m-%d %H:%M %Z}"


def _say_next(name: str) -> None:
    [found] = (one for one in client().schedules() if one["name"] == name)
    if next_tick := found["next_tick"]:
        when = _when(next_tick, found["tz"])
        say(f"{name} next falls due at {when}, and any running worker will fire it.", err=True)


_when_option = partial(click.option, cls=Option, heading="When")


@schedule.command(cls=CommandWithHeadings)
@click.argument("schedule_name", metavar="NAME")  # --name is its jobs'
@click.argument("input")
@_when_option(
    "--cron", required=True, metavar="EXPR", help="Five fields, as in '0 2 * * *', or a word such as @daily."
)
@_when_option("--tz", default="UTC", metavar="ZONE", show_default=True)
@result_option(
    "-o",
    "--output",
    metavar="FILE",
    help="For each job's results. May hold {name}, {date}, {yesterday} and {time}.",
)
@notify_option
@job_options
@together_option
@click.option(
    "--check/--no-check", default=True, help="Try it on the input's latest file, and look for its model."
)
def add(
    schedule_name: str,
    input: str,
    cron: str,
    tz: str,
    output: str | None,
    notify: str | None,
    together: bool,
    check: bool,
    **given: Any,
) -> None:
    """Add a schedule. INPUT is a file, a folder, a pattern or job:NAME.

    It may hold {date}, {yesterday} and {time}.
    """
    jobs = client()
    options = jobs._read_options(pick_job_options(given))
    check_cron(cron, tz)  # before the checks that take time
    check_notify(jobs._backend.settings, notify)
    if check:
        _check(jobs._backend, input, output and absolute(output), options, together)
    definitions.add(
        jobs._backend,
        schedule_name,
        input,
        output,
        cron,
        tz,
        options,
        check=False,
        notify=notify,
        together=together,
    )
    _say_next(schedule_name)


def _check(backend: Backend, input: str, output: str | None, options: JobOptions, together: bool) -> None:
    tried = try_out(backend, absolute(input), options, output, together)
    for own in options.asking:
        if not (named := tried or own.model or own.default.get("model")):
            continue
        model = resolve_model(str(named), backend.settings.aliases)
        if problem := why_unusable(model, own.revision, backend.workers_see_local_files):
            raise Refused(
                f"cannot use {model}: {problem}.\nIf the workers can, add the schedule with --no-check."
            )


def _outcome(tick: TickReport) -> str:
    facts = [f"{count} {status}" for status, count in tick["job_statuses"].items()]
    if tick["detail"]:
        facts.append(tick["detail"].partition("\n")[0])
    states = Counter(webhook["state"] for webhook in tick["webhooks"])
    facts += [f"{count} {'webhook' if count == 1 else 'webhooks'} {state}" for state, count in states.items()]
    if tick["missed"]:
        facts.append(f"{tick['missed']} earlier ticks missed")
    outcome = tick["outcome"].replace("_", " ")
    return f"{outcome}: {'; '.join(facts)}" if facts else outcome


@schedule.command("list")
@json_option
@click.option("--check", is_flag=True, help="Exit with code 1 if any schedule has a warning.")
def list_(as_json: bool, check: bool) -> None:
    """Show each schedule's next tick and last outcome."""
    found = client().schedules()
    if as_json:
        say_json(found)
    else:
        _say_schedules(found)
    troubled = [one for one in found if one["trouble"]]
    for one in troubled:
        say(f"warning: {one['name']}: {one['trouble']}", err=True)
    sys.exit(1 if check and troubled else 0)


def _say_schedules(found: list[ScheduleReport]) -> None:
    rows = []
    for one in found:
        next_tick = _when(one["next_tick"], one["tz"]) if one["next_tick"] else "paused"
        last_tick = outcome = None
        if one["ticks"]:
            last_tick = _when(one["ticks"][0]["due_at"], one["tz"])
            outcome = _outcome(one["ticks"][0])
        rows.append((one["name"], one["cron"], next_tick, last_tick, outcome))
    say_table(("NAME", "CRON", "NEXT TICK", "LAST TICK", "OUTCOME"), rows)


@schedule.command()
@click.argument("name")
def run(name: str) -> None:
    """Fire a schedule now, and print its jobs' ids."""
    jobs = client()
    tick = jobs.run_schedule(name)
    for job in tick["jobs"]:
        say(job)
        if output := jobs.status(job)["output"]:
            say(f"Its results go to {output['location']}.", err=True)
    sys.exit(0 if tick["outcome"] == "submitted" else 1)


@schedule.command()
@click.argument("name")
def pause(name: str) -> None:
    """Stop firing a schedule."""
    client().pause_schedule(name)


@schedule.command()
@click.argument("name")
def resume(name: str) -> None:
    """Fire a paused schedule again, from its next tick."""
    client().resume_schedule(name)
    _say_next(name)


@schedule.command()
@click.argument("name")
def remove(name: str) -> None:
    """Remove a schedule. Its jobs stay."""
    client().remove_schedule(name)
