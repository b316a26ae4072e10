"""The commands that run workers, list them, and set up what they need."""

import math
import re
from typing import Any

import click

from ..jobs.backend import Backend
from ..jobs.inputs.aliases import resolve_model
from ..jobs.protocol.options import QUEUE_NAME
from ..jobs.settings import load_settings
from ..workers.fetching import Fetcher
from ..workers.group.group import Group
from ..workers.group.membership import Membership
from ..workers.group.rendezvous import Rendezvous
from ..workers.options import WorkerOptions
from ..workers.service import serve
from ..workers.worker import Worker
from .grouping import refuse_host_options, this_host
from .jobs import client
from .options import POSITIVE, engine_options, host_options, json_option, pick_engine_options
from .terminal import log_to_stderr, say, say_json, say_table


@click.command()
@engine_options
@click.option(
    "--queue", "queues", multiple=True, default=["default"], metavar="Q", help="Repeat it to serve several."
)
@click.option(
    "--allow-model",
    multiple=True,
    metavar="PATTERN",
    help="Load only these models, as in 'Qwen/*'. Repeatable.",
)
@click.option("--preload", multiple=True, metavar="MODEL", help="Load this model at the start. Repeatable.")
@click.option("--idle-command", metavar="COMMAND", help="Run this in a shell while there is no job.")
@click.option(
    "--idle-grace",
    type=click.FloatRange(0, 86_400),
    default=10,
    metavar="SECONDS",
    help="From its SIGTERM to its SIGKILL.",
)
@click.option(
    "--group", envvar="BATCHLINE_GROUP", metavar="NAME", help="Join other hosts, to run one model together."
)
@click.option(
    "--ranks",
    envvar="BATCHLINE_RANKS",
    type=POSITIVE,
    help="That this host brings to its group.  [default: 1]",
)
@host_options
def worker(queues: tuple[str, ...], group: str | None, **given: Any) -> None:
    """Work on queued jobs until stopped."""
    for flag, name in [*(("--queue", queue) for queue in queues), ("--group", group)]:
        if name is not None and not re.match(QUEUE_NAME, name):
            raise click.BadParameter(
                f"{name!r} should be made of letters, digits, '_', '.' and '-'.", param_hint=flag
            )
    log_to_stderr(timed=True)
    backend, engine = (
        Backend(settings := load_settings(click.get_current_context().obj)),
        pick_engine_options(given),
    )
    allowed, preload = (
        tuple(resolve_model(name, settings.aliases) for name in given[flag])
        for flag in ("allow_model", "preload")
    )
    fetcher = Fetcher(engine.trust_remote_code, settings.home, allowed)
    for name in preload:
        if not fetcher.allows(name):
            raise click.UsageError(f"--allow-model does not cover --preload {name}.")
    options = WorkerOptions(engine, queues, None, preload, given["idle_command"], given["idle_grace"])
    if not group:
        refuse_host_options(given, "--group")
        meeting = Rendezvous(engine, settings.form_seconds)
    elif (given["ranks"] or 1) > (size := engine.pipeline * engine.tensor):
        raise click.UsageError(f"--ranks is more than the {size} that --pipeline and --tensor make together.")
    else:
        meeting = Membership(
            engine, this_host(options.id, given, settings, fetcher), backend, group, list(queues)
        )
    serve(Worker(backend, Group(engine, settings.step_seconds, meeting), options, fetcher))


@click.command()
@json_option
def workers(as_json: bool) -> None:
    """List the workers, with their models and speeds."""
    found = client().workers()
    if as_json:
        say_json(found)
        return
    say_table(
        ("GROUP", "MEMBER", "ROLE", "QUEUES", "MODEL", "LAYERS", "TOKENS/S", "HEARTBEAT", "STATE"),
        (
            (
                one["group"],
                *((None, None) if one["group"] == one["id"] else (one["id"], one["role"])),
                ",".join(one["queues"]),
                one["model"],
                one["layers"] and " ".join(f"{first}:{end}" for first, end in one["layers"]),
                f"{one['tokens_per_second']:,.0f}",
                f"{one['silent_seconds']:.0f} s ago",
                one["activity"] if one["alive"] else "lost",
            )
            for one in sorted(found, key=lambda one: (one["group"], one["layers"] or [[math.inf]]))
        ),
    )


@click.group()
def db() -> None:
    """Look after the database."""


@db.command()
def upgrade() -> None:
    """Create or upgrade the tables, and create the bucket if it is missing."""
    client().upgrade()
    say("The database and the store are ready.", err=True)
