"""Define the flags that put another engine under a worker."""

from dataclasses import fields
from functools import partial

import click
from click.core import ParameterSource

from ..engine.options import EngineOptions
from ..jobs.settings import Settings
from ..workers.group.ranks import LOAD_PATIENCE
from ..workers.remote.options import RemoteOptions
from .help import together
from .options import Flags, with_variable

_option = partial(with_variable, heading="Another engine")
_RATE = click.FloatRange(0, min_open=True)
_TUNING = ("engine_name", "max_concurrency", "requests_per_minute", "tokens_per_minute")

remote_options = together(
    _option(
        "--engine",
        metavar="URL",
        help="Send the rows to this OpenAI-compatible server: http://127.0.0.1:8000/v1.",
    ),
    _option(
        "--engine-command",
        metavar="COMMAND",
        help="Start such a server for each model: 'vllm serve {model} --port {port}'.",
    ),
    _option(
        "--engine-name",
        metavar="NAME",
        help="Workers with the same name share jobs, wherever their servers are.",
    ),
    _option("--max-concurrency", type=click.IntRange(1, 8192), help="Requests in flight.  [default: 1024]"),
    _option("--requests-per-minute", type=_RATE, metavar="N", help="The most that this worker sends."),
    _option(
        "--tokens-per-minute", type=_RATE, metavar="N", help="The same, for prompts and outputs together."
    ),
)


def pick_remote_options(given: Flags, settings: Settings) -> RemoteOptions | None:
    """Collect another engine's flags, or None for our own engine. Refuse a flag that would have no effect."""
    if given["engine"] is None and given["engine_command"] is None:
        _refuse_typed(_TUNING, "goes with --engine or --engine-command")
        return None
    if given["engine"] is not None and given["engine_command"] is not None:
        raise click.UsageError("Give --engine or --engine-command, not both.")
    own = (
        *(field.name for field in fields(EngineOptions) if field.name != "trust_remote_code"),
        "group",
        "ranks",
        "layers",
        "max_layers",
        "net_interface",
    )
    _refuse_typed(own, "is only for batchline's own engine")
    return RemoteOptions(
        url=given["engine"],
        command=given["engine_command"],
        key=settings.engine_api_key and settings.engine_api_key.strip(),
        name=given["engine_name"],
        max_concurrency=given["max_concurrency"] or RemoteOptions.max_concurrency,
        requests_per_minute=given["requests_per_minute"],
        tokens_per_minute=given["tokens_per_minute"],
        down_seconds=settings.engine_down_seconds,
        load_seconds=LOAD_PATIENCE * settings.step_seconds,
        trust_remote_code=given["trust_remote_code"],
        logs=settings.home / "engines",
    )


def _refuse_typed(names: tuple[str, ...], why: str) -> None:
    context = click.get_current_context()
    for name in names:
        if context.get_parameter_source(name) == ParameterSource.COMMANDLINE:
            raise click.UsageError(f"--{name.replace('_', '-')} {why}.")
