"""The groups of flags that several commands share."""

import json
import re
from collections.abc import Callable
from dataclasses import fields
from typing import IO, Any

import click

from ..engine.options import EngineOptions
from ..jobs.protocol.options import JobOptions
from ..jobs.results.export import FORMATS

Command = Callable[..., Any]
POSITIVE = click.IntRange(min=1)


def _together(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    def apply(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return apply


def _pairs(_context: click.Context, _option: click.Parameter, pairs: tuple[str, ...]) -> dict[str, Any]:
    given = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not equals:
            raise click.BadParameter(f"{pair!r} should be KEY=VALUE, as in max_tokens=64.")
        try:
            given[name.strip()] = json.loads(text)
        except (ValueError, RecursionError):
            given[name.strip()] = text
    return given


def size(text: str) -> int:
    """Bytes, from a text such as 512MB or 4GiB."""
    if not (match := re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", str(text).lower())):
        raise ValueError(f"{text!r} should be a size, such as 512MB or 4GiB.")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))


def duration(text: str) -> float:
    """Seconds, from a text such as 30d or 12h."""
    if not (match := re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(s|min|h|d|w)\s*", text.lower())):
        raise ValueError(f"{text!r} should be a number and one of s, min, h, d or w, such as 30d.")
    return float(match[1]) * {"s": 1, "min": 60, "h": 3600, "d": 86_400, "w": 604_800}[match[2]]


def throughput(text: str) -> float | str:
    if text in ("auto", "eval"):
        return text
    if not re.fullmatch(r"\d{1,9}(\.\d+)?", str(text)) or not float(text):
        raise ValueError(f"{text!r} should be auto, eval or a number above 0.")
    return float(text)


def layer_span(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d*)\s*:\s*(\d*)\s*", text)
    if not match or (match[2] and int(match[2]) <= int(match[1] or 0)):
        raise ValueError(f"{text!r} should be the first layer and the one after the last, such as 0:12.")
    return int(match[1] or 0), int(match[2] or -1)


def _engine_option(flag: str, **details: Any) -> Callable[[Command], Command]:
    return click.option(
        flag, envvar="BATCHLINE_" + flag[2:].partition("/")[0].upper().replace("-", "_"), **details
    )


job_options = _together(
    click.option("--model", metavar="M", help="A hub name, an alias or a folder. Overrides every row's."),
    click.option("--revision", metavar="R", help="A branch, tag or commit on the hub."),
    click.option("--seed", type=int, help="For rows that have none of their own. Random if left out."),
    click.option(
        "--set",
        multiple=True,
        callback=_pairs,
        metavar="KEY=VALUE",
        help="Override a parameter in every row.",
    ),
    click.option(
        "--default",
        multiple=True,
        callback=_pairs,
        metavar="KEY=VALUE",
        help="Fill in a parameter that a row leaves out.",
    ),
    click.option(
        "--template", metavar="TEXT", help="Make each prompt from your own columns: 'Classify: {{ review }}'."
    ),
    click.option("--template-file", type=click.File(encoding="utf-8-sig"), help="The same, from a file."),
    click.option(
        "--system",
        metavar="TEXT",
        help="Send the template as a chat, with this system message ('' for none).",
    ),
    click.option("--encoding", metavar="NAME", help="Of an input that is not Unicode, such as cp1252."),
    click.option("--priority", type=int, help="Higher goes first.  [default: 0]"),
    click.option(
        "--queue", metavar="Q", help="Only workers that serve this queue take the job.  [default: default]"
    ),
    click.option("--reuse", is_flag=True, help="Copy the rows that an earlier --reuse job has answered."),
    click.option(
        "--max-failed", metavar="SHARE", help="Stop once this share of the rows has failed, as in 5%."
    ),
    click.option(
        "--profile", type=click.Choice(["trace", "torch"]), help="Record a profile, for `batchline trace`."
    ),
    click.option("--strict", is_flag=True, help="Refuse the file if any row is bad."),
)

engine_options = _together(
    _engine_option("--device", type=click.Choice(["auto", "cpu", "cuda"]), default="auto"),
    _engine_option("--dtype", type=click.Choice(["auto", "float32", "bfloat16", "float16"]), default="auto"),
    _engine_option("--quantize", type=click.Choice(["int8"])),
    _engine_option("--threads", type=POSITIVE, help="For each rank.  [default: an even share of the cores]"),
    _engine_option(
        "--pipeline", type=click.IntRange(1, 256), help="Stages to split the model into.  [default: 1]"
    ),
    _engine_option(
        "--tensor",
        type=click.IntRange(1, 256),
        default=1,
        help="Ranks that share each stage's heads and MLPs.",
    ),
    _engine_option(
        "--compression",
        type=click.Choice(["none", "bfloat16", "int8"]),
        default="none",
        help="Of activations between stages.",
    ),
    _engine_option(
        "--balance-quality",
        type=click.FloatRange(0, 1),
        default=0.75,
        help="Place the layers again below this share of the best split's speed.",
    ),
    _engine_option(
        "--model-cache",
        type=size,
        metavar="SIZE",
        help="For models that stay loaded.  [default: 30% of the memory]",
    ),
    _engine_option(
        "--kv-cache", type=size, metavar="SIZE", help="For each rank.  [default: from the free memory]"
    ),
    _engine_option("--max-batch-tokens", type=POSITIVE, help="Tokens in one step."),
    _engine_option("--graphs/--no-graphs", default=True, help="Replay decoding steps as CUDA graphs."),
    _engine_option("--max-context", type=POSITIVE, help="Fail rows longer than this."),
    _engine_option(
        "--trust-remote-code", is_flag=True, help="Run the code, and open the pickles, that a model brings."
    ),
)

host_options = _together(
    _engine_option(
        "--net-interface", metavar="NAME", help="On which this host reaches the others, as in eth0."
    ),
    _engine_option(
        "--throughput",
        type=throughput,
        default="auto",
        metavar="auto|eval|N",
        help="A rank's GFLOP/s: measured once, measured again, or as stated.",
    ),
    _engine_option(
        "--layers", type=layer_span, metavar="A:B", help="Pin this host to these layers, as in 0:12 or 12:."
    ),
    _engine_option("--max-layers", type=POSITIVE, help="The most layers that this host takes."),
)

result_options = _together(
    click.option(
        "-o", "--output", default="-", metavar="FILE", help="A path, s3://… or - for standard output."
    ),
    click.option("--errors", metavar="FILE", help="Move the failed rows to this file."),
    click.option(
        "--format",
        "form",
        type=click.Choice(FORMATS, case_sensitive=False),
        help="[default: by the name, else jsonl]",
    ),
)

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def pick_job_options(given: dict[str, Any]) -> dict[str, Any]:
    file: IO[str] | None = given["template_file"]
    if file and given["template"] is not None:
        raise click.UsageError("Give --template or --template-file, not both.")
    picked = {name: given[name] for name in JobOptions.model_fields if name in given}
    try:
        return picked | ({"template": file.read()} if file else {})
    except UnicodeError:
        raise click.UsageError("--template-file is not UTF-8 text.") from None


def pick_engine_options(given: dict[str, Any]) -> EngineOptions:
    return EngineOptions(
        **{
            field.name: given[field.name]
            for field in fields(EngineOptions)
            if given.get(field.name) is not None
        }
    )
