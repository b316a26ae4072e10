"""Define the groups of flags that several commands share, and the typed options that they make."""

from collections.abc import Mapping
from dataclasses import fields
from functools import partial
from typing import IO, Any

import click

from ..engine.options import DTYPES, KV_CACHE_DTYPES, QUANTISATIONS, EngineOptions
from ..jobs.outputs.export import FORMATS
from ..jobs.protocol.options import JobOptions
from .help import Decorator, OnlyOnce, Option, together
from .labelling import labelling_options
from .values import POSITIVE, layer_span, parameters, size, throughput

Flags = Mapping[str, Any]  # as click passes them to a command


def with_variable(flag: str, heading: str, **details: Any) -> Decorator:
    """Make an option that a variable can also set: BATCHLINE_KV_CACHE for --kv-cache."""
    name = flag.removeprefix("--").partition("/")[0].upper().replace("-", "_")
    return click.option(flag, cls=Option, heading=heading, envvar=f"BATCHLINE_{name}", **details)


result_option = partial(click.option, cls=Option, heading="Results")
_model_option = partial(click.option, cls=Option, heading="Model and parameters")
_prompt_option = partial(click.option, cls=Option, heading="Prompts")
_input_option = partial(click.option, cls=Option, heading="The input")
job_option = partial(click.option, cls=Option, heading="The job")
_hardware_option = partial(with_variable, heading="Hardware and precision")
_rank_option = partial(with_variable, heading="Ranks")
_limit_option = partial(with_variable, heading="Memory and limits")
host_option = partial(with_variable, heading="Across hosts")

result_options = together(
    result_option(
        "-o",
        "--output",
        default="-",
        metavar="FILE",
        help="A path, s3://… or - for standard output. With / at its end, a folder of Parquet parts.",
    ),
    result_option("--errors", metavar="FILE", help="Move the failed rows to this file."),
    result_option(
        "--format",
        "form",
        type=click.Choice(list(FORMATS), case_sensitive=False),
        help="[default: by the name, else jsonl]",
    ),
)

notify_option = result_option(
    "--notify",
    cls=OnlyOnce,
    metavar="URL",
    help="Post a signed webhook here when a job ends. Its host must be in the setting webhook_hosts.",
)

job_options = together(
    _model_option("--model", metavar="M", help="A hub name, an alias or a folder. Overrides every row's."),
    _model_option("--revision", metavar="R", help="A branch, tag or commit on the hub."),
    _prompt_option(
        "--template",
        cls=OnlyOnce,
        metavar="TEXT",
        help="Make each prompt from your own columns: 'Classify: {{ review }}'.",
    ),
    _prompt_option(
        "--template-file", cls=OnlyOnce, type=click.File(encoding="utf-8-sig"), help="The same, from a file."
    ),
    _prompt_option(
        "--system", cls=OnlyOnce, metavar="TEXT", help="The system message of the template's chat."
    ),
    _prompt_option("--raw", is_flag=True, help="Send the template as a bare prompt, and not as a chat."),
    _prompt_option(
        "--query",
        cls=OnlyOnce,
        metavar="TEXT",
        help="Score the template's text against this one, with a cross-encoder or an embedding model.",
    ),
    _model_option(
        "--set",
        multiple=True,
        callback=parameters,
        metavar="KEY=VALUE",
        help="Override a parameter in every row. KEY=@FILE reads the value from a file.",
    ),
    _model_option(
        "--default",
        multiple=True,
        callback=parameters,
        metavar="KEY=VALUE",
        help="Fill in a parameter that a row leaves out.",
    ),
    _model_option(
        "--generation-config",
        is_flag=True,
        help="Take the sampling settings that a row leaves out from the model's generation_config.json.",
    ),
    _model_option("--seed", type=int, help="For rows that have none of their own. Random if left out."),
    labelling_options,
    _prompt_option(
        "--skip-empty", is_flag=True, help="Leave unanswered each row with an empty cell in its prompt."
    ),
    job_option(
        "--sample",
        type=POSITIVE,
        metavar="N",
        help="Run only N random rows, which the whole job then reuses.",
    ),
    job_option("--name", metavar="NAME", help="For the job. Commands take it in place of the id."),
    _input_option(
        "--documents", is_flag=True, help="Make a row of each file, with the columns path and text."
    ),
    _input_option("--encoding", metavar="NAME", help="Of an input that is not Unicode, such as cp1252."),
    _input_option("--examples-encoding", metavar="NAME", help="The same, of the files of examples."),
    _input_option(
        "--quoting/--no-quoting",
        default=None,
        help="Whether quotation marks in a CSV enclose cells, or are only text.",
    ),
    job_option("--strict", is_flag=True, help="Refuse the file if any row is bad."),
    job_option(
        "--max-failed", metavar="SHARE", help="Stop once this share of the rows has failed, as in 5%."
    ),
    job_option("--reuse", is_flag=True, help="Copy the rows that an earlier --reuse job has answered."),
    job_option("--priority", type=int, help="Higher goes first.  [default: 0]"),
    job_option(
        "--queue", metavar="Q", help="Only workers that serve this queue take the job.  [default: default]"
    ),
    job_option(
        "--profile", type=click.Choice(["trace", "torch"]), help="Record a profile, for `batchline trace`."
    ),
)

precision_options = together(
    _hardware_option(
        "--device",
        type=click.Choice(["auto", "cpu", "cuda", "mps"]),
        default="auto",
        help="auto takes a CUDA or ROCm card if there is one.",
    ),
    _hardware_option(
        "--dtype",
        type=click.Choice(DTYPES),
        default="auto",
        help="auto is float32 on a CPU, and the checkpoint's own on a GPU. fastest is 16 bits wherever that is faster.",
    ),
    _hardware_option(
        "--quantize",
        type=click.Choice(QUANTISATIONS),
        help="Round the weights as they load. fp8 also rounds the activations.",
    ),
    _hardware_option(
        "--kv-cache-dtype",
        type=click.Choice(KV_CACHE_DTYPES),
        default="auto",
        help="fp8 holds twice the tokens. auto follows --dtype.",
    ),
)

engine_options = together(
    precision_options,
    _hardware_option(
        "--kernels",
        type=click.Choice(["auto", "plain"]),
        default="auto",
        help="plain uses only torch's own operations, which is slower.",
    ),
    _hardware_option("--graphs/--no-graphs", default=True, help="Replay steps as CUDA graphs."),
    _rank_option("--threads", type=POSITIVE, help="For each rank.  [default: an even share of the cores]"),
    _rank_option(
        "--replicas",
        type=click.IntRange(1, 256),
        help="Copies of the model, or servers, that share the rows.  [default: one for every 16 cores of a CPU]",
    ),
    _rank_option(
        "--pipeline", type=click.IntRange(1, 256), help="Stages to split the model into.  [default: 1]"
    ),
    _rank_option(
        "--tensor",
        type=click.IntRange(1, 256),
        default=1,
        help="Ranks that share each stage's heads and MLPs.",
    ),
    _rank_option(
        "--compression",
        type=click.Choice(["none", "bfloat16", "int8"]),
        default="none",
        help="Of activations between stages.",
    ),
    _rank_option(
        "--balance-quality",
        type=click.FloatRange(0, 1),
        default=0.75,
        help="Place the layers again below this share of the best split's speed.",
    ),
    _limit_option(
        "--model-cache",
        type=size,
        metavar="SIZE",
        help="For models that stay loaded.  [default: 30% of the memory]",
    ),
    _limit_option(
        "--kv-cache", type=size, metavar="SIZE", help="For each rank.  [default: from the free memory]"
    ),
    _limit_option("--max-batch-tokens", type=POSITIVE, help="Tokens in one step."),
    _limit_option("--max-context", type=POSITIVE, help="Fail rows longer than this."),
    with_variable(
        "--trust-remote-code",
        heading="Model and parameters",
        is_flag=True,
        help="Run the code, and open the pickles, that a model brings.",
    ),
)

host_options = together(
    host_option("--net-interface", metavar="NAME", help="On which this host reaches the others, as in eth0."),
    host_option(
        "--throughput",
        type=throughput,
        default="auto",
        metavar="auto|eval|N",
        help="A rank's GFLOP/s: measured once, measured again, or as stated.",
    ),
    host_option(
        "--layers", type=layer_span, metavar="A:B", help="Pin this host to these layers, as in 0:12 or 12:."
    ),
    host_option("--max-layers", type=POSITIVE, help="The most layers that this host takes."),
)

together_option = _input_option(
    "--together", is_flag=True, help="Make one job of all the files, and not one of each."
)

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def pick_job_options(given: Flags) -> dict[str, Any]:
    """Collect the job's flags as keyword arguments for `Client.submit`, which checks them."""
    picked = {name: given[name] for name in (*JobOptions.model_fields, "task") if name in given}
    picked["examples"] = picked.get("examples") or None
    file: IO[str] | None = given["template_file"]
    if file:
        if given["template"] is not None:
            raise click.UsageError("Give --template or --template-file, not both.")
        try:
            picked["template"] = file.read()
        except UnicodeError:
            raise click.UsageError("--template-file is not UTF-8 text.") from None
    return picked


def pick_engine_options(given: Flags) -> EngineOptions:
    names = [field.name for field in fields(EngineOptions)]
    return EngineOptions(**{name: given[name] for name in names if given.get(name) is not None})
