"""Define `batchline doctor`, which says whether this machine is ready for work."""

import sys
from collections.abc import Iterator
from itertools import chain
from typing import Any

import click

from ...engine.options import EngineOptions
from ...jobs.backend import Backend
from ...jobs.phases.aliases import resolve_model
from ...jobs.settings import load_settings
from ...workers.checking import doctor as checks
from ..help import CommandWithHeadings
from ..options import engine_options, pick_engine_options
from ..remote import pick_remote_options, remote_options
from ..terminal import say


@click.command(cls=CommandWithHeadings)
@click.option(
    "--model", metavar="M", help="Check the kernels with this model's shapes, or try it on another engine."
)
@engine_options
@remote_options
def doctor(model: str | None, **given: Any) -> None:
    """Check the devices, the kernels and the services.

    Give it the flags that the worker will have. With --engine it sends some fifty short rows, and notes what the
    server does differently. It exits with 1 if anything fails.
    """
    settings = load_settings(click.get_current_context().obj)
    model = model and resolve_model(model, settings.aliases)
    if not (remote := pick_remote_options(given, settings)):
        engine = _check_devices(pick_engine_options(given), model)
    elif remote.command:
        engine = [checks.check_command(remote.command)]
    else:
        from ...workers.checking.server_check import check_server  # which imports the HTTP client

        engine = check_server(remote, settings, model)
    failed = False
    for finding in chain([checks.versions()], checks.check_services(Backend(settings)), engine):
        say(f"{finding.verdict:<7}{finding.subject}: {finding.detail}")
        if finding.remedy:
            say(f"{'':<7}{finding.remedy}")
            failed = True
    sys.exit(1 if failed else 0)


def _check_devices(options: EngineOptions, model: str | None) -> Iterator[checks.Finding]:
    from ...workers.checking.devices import check_devices  # the other checks should not wait for torch

    def progress(done: int, total: int) -> None:
        if done % 10 == 0 and done < total:
            say(f"choosing kernels for this device ({done + 1} of {total})", err=True)

    yield from check_devices(options, model, progress)
