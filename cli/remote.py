"""Define the flags that put another engine under a worker."""

from functools import partial

import click
from click.core import ParameterSource

from ..jobs.settings import Settings
from ..workers.engines.choice import MAX_CONCURRENCY, EngineChoice, choose_engine
from ..workers.remote.options import RemoteOptions
from .help import together
from .options import Flags, with_variable

_option = partial(with_variable, heading="Another engine")
_RATE = click.FloatRange(0, min_open=True)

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
    _option(
        "--max-concurrency",
        type=click.IntRange(1, MAX_CONCURRENCY),
        help="Requests in flight to each server.  [default: 1024]",
    ),
    _option("--requests-per-minute", type=_RATE, metavar="N", help="The most that this worker sends."),
    _option(
        "--tokens-per-minute", type=_RATE, metavar="N", help="The same, for prompts and outputs together."
    ),
)


def pick_engine(given: Flags, settings: Settings) -> EngineChoice:
    """Collect the engine's flags. One that has no effect is refused if it was typed, and not if a variable set it."""
    context = click.get_current_context()
    typed = [
        name for name in context.params if context.get_parameter_source(name) == ParameterSource.COMMANDLINE
    ]
    return choose_engine(given, typed, settings)


def pick_remote_options(given: Flags, settings: Settings) -> RemoteOptions | None:
    """Collect another engine's flags, or None for our own engine."""
    return pick_engine(given, settings).remote
