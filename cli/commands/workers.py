"""Define the commands that run workers, list them, and set up what they need."""

import math
import re
from functools import partial
from typing import Any

import click

from ...jobs.backend import Backend
from ...jobs.leases import new_owner_id
from ...jobs.phases.aliases import resolve_model
from ...jobs.protocol.options import QUEUE_NAME
from ...jobs.queue.roster import WorkerReport
from ...jobs.settings import load_settings
from ...workers.engines.starting import start_engine
from ...workers.fetching import Fetcher
from ...workers.group.membership import Membership
from ...workers.options import WorkerOptions
from ...workers.service import serve
from ...workers.worker import Worker
from ..help import CommandWithHeadings, Option
from ..hosts import refuse_host_options, this_host
from ..options import engine_options, host_option, host_options, json_option
from ..remote import pick_engine, remote_options
from ..terminal import log_to_stderr, say, say_json, say_table
from ..values import POSITIVE
from .jobs import client

_work_option = partial(click.option, cls=Option, heading="Its work")


@click.command(cls=CommandWithHeadings)
@_work_option(
    "--queue", "queues", multiple=True, default=["default"], metavar="Q", help="Repeat it to serve several."
)
@_work_option(
    "--allow-model",
    multiple=True,
    metavar="PATTERN",
    help="Load only these models, as in 'Qwen/*'. Repeatable.",
)
@_work_option("--preload", multiple=True, metavar="MODEL", help="Load this model at the start. Repeatable.")
@_work_option("--idle-command", metavar="COMMAND", help="Run this in a shell while there is no job.")
@_work_option(
    "--idle-grace",
    type=click.FloatRange(0, 86_400),
    default=10,
    metavar="SECONDS",
    help="From its SIGTERM to its SIGKILL.",
)
@engine_options
@remote_options
@host_option("--group", metavar="NAME", help="Join other hosts, to run one model together.")
@host_option("--ranks", type=POSITIVE, help="That this host brings to its group.  [default: 1]")
@host_options
def worker(queues: tuple[str, ...], group: str | None, **given: Any) -> None:
    """Work on queued jobs until stopped."""
    for queue in queues:
        _check_name("--queue", queue)
    if group is not None:
        _check_name("--group", group)
    log_to_stderr(timed=True)
    settings = load_settings(click.get_current_context().obj)
    backend = Backend(settings)
    choice = pick_engine(given, settings)

    allowed = tuple(resolve_model(name, settings.aliases) for name in given["allow_model"])
    preload = tuple(resolve_model(name, settings.aliases) for name in given["preload"])
    fetcher = Fetcher(choice.own.trust_remote_code, settings.home, allowed)
    for name in preload:
        if not fetcher.allows(name):
            raise click.UsageError(f"--allow-model does not cover --preload {name}.")
    options = WorkerOptions(
        new_owner_id(),
        queues,
        preload=preload,
        idle_command=given["idle_command"],
        idle_grace=given["idle_grace"],
    )

    hosts = None
    if group and not choice.remote:
        size = choice.own.pipeline * choice.own.tensor
        if (given["ranks"] or 1) > size:
            raise click.UsageError(
                f"--ranks is more than the {size} that --pipeline and --tensor make together."
            )
        host = this_host(options.id, given, settings, fetcher)
        hosts = Membership(choice.own, host, backend, group, list(queues))
    elif not choice.remote:
        refuse_host_options(given, "--group")
    engine, fetcher = start_engine(choice, settings, allowed, hosts)
    serve(Worker(backend, engine, options, fetcher))


def _check_name(flag: str, name: str) -> None:
    if not re.match(QUEUE_NAME, name):
        raise click.BadParameter(
            f"{name!r} should be made of letters, digits, '_', '.' and '-'.", param_hint=flag
        )


@click.command()
@json_option
def workers(as_json: bool) -> None:
    """List the workers, with their models and speeds."""
    found = client().workers()
    if as_json:
        say_json(found)
        return
    found.sort(key=lambda one: (one["group"], one["layers"] or [[math.inf]]))
    names = ("GROUP", "MEMBER", "ROLE", "QUEUES", "MODEL", "LAYERS", "TOKENS/S", "HEARTBEAT", "STATE")
    say_table(names, map(_table_row, found))


def _table_row(report: WorkerReport) -> list[str | None]:
    alone = report["group"] == report["id"]
    return [
        report["group"],
        None if alone else report["id"],
        None if alone else report["role"],
        ",".join(report["queues"]),
        report["model"],
        " ".join(f"{first}:{end}" for first, end in report["layers"] or ()) or None,
        f"{report['tokens_per_second']:,.0f}",
        f"{report['silent_seconds']:.0f} s ago",
        report["activity"] if report["alive"] else "lost",
    ]


@click.group()
def db() -> None:
    """Look after the database."""


@db.command()
def upgrade() -> None:
    """Create or upgrade the tables, and create the bucket if it is missing."""
    client().upgrade()
    say("The database and the store are ready.", err=True)
