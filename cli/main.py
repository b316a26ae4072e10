"""Define the `batchline` command."""

import gc
import io
import os
import sys
from importlib import import_module
from typing import Any, NoReturn

import click

from ..storage.errors import BatchlineError, Refused
from .terminal import log_to_stderr, say

# Each command, in the order of the help page, as "module:function". Importing only the one that is asked for keeps
# `status` quick.
COMMANDS = {
    "run": "run:run",
    "submit": "jobs:submit",
    "status": "jobs:status",
    "wait": "jobs:wait",
    "list": "jobs:list_",
    "results": "jobs:results",
    "evaluate": "evaluate:evaluate",
    "compare": "evaluate:compare",
    "review": "review:review",
    "cancel": "jobs:cancel",
    "retry": "jobs:retry",
    "delete": "jobs:delete",
    "trace": "jobs:trace",
    "usage": "usage:usage",
    "check": "check:check",
    "doctor": "doctor:doctor",
    "schedule": "schedules:schedule",
    "serve": "serve:serve",
    "worker": "workers:worker",
    "workers": "workers:workers",
    "db": "workers:db",
}
_NEED_RANKS = ("run", "worker")


class _Commands(click.Group):
    """Load commands as they are needed, and turn their errors into a line and an exit code."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in COMMANDS and cmd_name not in self.commands:
            module, _, function = COMMANDS[cmd_name].partition(":")
            command = getattr(import_module(f".commands.{module}", __package__), function)
            for one in (command, *getattr(command, "commands", {}).values()):
                _config_option(one)
            self.add_command(command)
        return self.commands.get(cmd_name)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if (
            args[0] in _NEED_RANKS
            and not set(args) & set(ctx.help_option_names)
            and not _names_an_engine(args)
        ):
            from ..workers.group.process import FORK_SERVER

            FORK_SERVER.start()  # it imports torch while we import the command
        if args[0] in _NEED_RANKS:
            # A worker's rows live for seconds and make no cycles. Searching them would be a sixth of its time.
            gc.set_threshold(100_000, 20, 100)
        # Importing makes many objects and no garbage. Scanning them would be a fifth of a short command's time.
        gc.disable()
        try:
            return super().resolve_command(ctx, args)
        finally:
            gc.freeze()
            gc.enable()

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.NoSuchOption as error:
            raise _pointing_to_set(error) from None
        except Refused as error:
            _fail(error, 2)
        except TimeoutError as error:
            _fail(error, 4)
        except BatchlineError as error:
            _fail(error, 1)


def _pointing_to_set(error: click.NoSuchOption) -> click.UsageError:
    """Say how to give a row's parameter that was tried as a flag. click would suggest a flag that only looks alike."""
    from ..jobs.protocol.parameters import Parameters

    name = error.option_name.lstrip("-").replace("-", "_")
    takes_set = error.ctx and any("--set" in option.opts for option in error.ctx.command.params)
    if not takes_set or name not in {*Parameters.model_fields, "schema"}:
        return error
    setting = "guided_json=@FILE" if name == "schema" else f"{name}=VALUE"
    return click.UsageError(f"No such option '{error.option_name}'. Write --set {setting}.", error.ctx)


def _names_an_engine(args: list[str]) -> bool:
    return any(word.startswith("--engine") for word in args) or any(
        map(os.environ.get, ("BATCHLINE_ENGINE", "BATCHLINE_ENGINE_COMMAND"))
    )


def _fail(error: Exception, code: int) -> NoReturn:
    say(f"Error: {error}", err=True)
    sys.exit(code)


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
    """Run batch inference with language models.

    Wherever a command takes a job's id, a unique start of it will do, with or without "job_".
    """
    log_to_stderr(timed=False)
    if isinstance(sys.stdout, io.TextIOWrapper):  # under cron, the locale may have no room for a file's name
        sys.stdout.reconfigure(errors="backslashreplace")
