"""The `batchline` command."""

import io
import sys
from importlib import import_module
from typing import Any

import click

from ..jobs import BatchlineError, Refused
from .terminal import log_to_stderr, say

# Each command's module, which is imported only when it is needed, so that `status` answers quickly.
_MODULES: dict[str, str] = {
    "run": "run",
    **dict.fromkeys(("submit", "status", "wait", "list", "results", "cancel", "retry", "delete"), "jobs"),
    "trace": "jobs",
    "check": "check",
    "schedule": "schedules",
    "serve": "serve",
    **dict.fromkeys(("worker", "workers", "db"), "workers"),
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in _MODULES and cmd_name not in self.commands:
            module = import_module(f".{_MODULES[cmd_name]}", __package__)
            command = getattr(module, cmd_name, None) or getattr(module, f"{cmd_name}_")
            for one in (command, *getattr(command, "commands", {}).values()):
                _config_option(one)
            self.add_command(command)
        return self.commands.get(cmd_name)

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
    if isinstance(sys.stdout, io.TextIOWrapper):  # under cron, the locale may have no room for a file's name
        sys.stdout.reconfigure(errors="backslashreplace")
