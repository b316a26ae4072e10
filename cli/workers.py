"""The commands that run workers, list them, and set up what they need."""

import re
from typing import Any

import click

from ..jobs.aliases import resolve_model
from ..jobs.backend import Backend
from ..jobs.options import QUEUE_NAME
from ..jobs.settings import load_settings
from ..workers.group import Group
from ..workers.options import WorkerOptions
from ..workers.service import serve
from ..workers.worker import Worker
from .jobs import client
from .options import engine_options, json_option, pick_engine_options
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
def worker(queues: tuple[str, ...], allow_model: tuple[str, ...], **given: Any) -> None:
    """Work on queued jobs until stopped."""
    for queue in queues:
        if not re.match(QUEUE_NAME, queue):
            raise click.BadParameter(
                f"{queue!r} should be made of letters, digits, '_', '.' and '-'.", param_hint="--queue"
            )
    log_to_stderr(timed=True)
    backend, engine = Backend(load_settings(click.get_current_context().obj)), pick_engine_options(given)
    allowed = tuple(resolve_model(pattern, backend.settings.aliases) for pattern in allow_model)
    serve(
        Worker(backend, Group(engine, backend.settings.step_seconds), WorkerOptions(engine, queues, allowed))
    )


@click.command()
@json_option
def workers(as_json: bool) -> None:
    """List the workers, with their models and speeds."""
    found = client().workers()
    if as_json:
        say_json(found)
        return
    say_table(
        ("GROUP", "QUEUES", "STATE", "MODEL", "LAYERS", "TOKENS/S", "HEARTBEAT"),
        (
            (
                one["group"],
                ",".join(one["queues"]),
                one["activity"] if one["alive"] else "lost",
                one["model"],
                one["layers"] and " ".join(f"{first}:{end}" for first, end in one["layers"]),
                f"{one['tokens_per_second']:,.0f}",
                f"{one['silent_seconds']:.0f} s ago",
            )
            for one in found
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
