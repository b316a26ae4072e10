"""The `batchline` command."""

import sys
from typing import Any

import click

from ..jobs import BatchlineError, Refused
from . import check, jobs, run, schedules, workers
from .terminal import log_to_stderr, say


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (BatchlineError, TimeoutError) as error:
            say(f"Error: {error}", err=True)
            sys.exit(2 if isinstance(error, Refused) else 4 if isinstance(error, TimeoutError) else 1)


def _use_config(context: click.Context, _option: click.Parameter, path: str | None) -> None:
    context.obj = path or context.obj


_config_option = click.option(
    "--config", metavar="FILE", expose_value=False, callback=_use_config, help="A TOML file of settings."
)


@click.group(
    cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@_config_option
@click.version_option(package_name="batchline")
def main() -> None:
    """Batch inference for language models."""
    log_to_stderr(timed=False)


for _command in (
    run.run,
    jobs.submit,
    jobs.status,
    jobs.wait,
    jobs.list_,
    jobs.results,
    jobs.trace,
    jobs.cancel,
    jobs.retry,
    jobs.delete,
    check.check,
    schedules.schedule,
    workers.worker,
    workers.workers,
    workers.db,
):
    main.add_command(_config_option(_command))
    for _inner in getattr(_command, "commands", {}).values():
        _config_option(_inner)
