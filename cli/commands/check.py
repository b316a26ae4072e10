"""Define `batchline check`, which is a dry run."""

import sys
from typing import TYPE_CHECKING, Any

import click
from rich.filesize import decimal

from ...jobs.places import Place
from ..help import CommandWithHeadings
from ..options import job_options, json_option, pick_job_options, precision_options
from ..terminal import say, say_json
from ..values import POSITIVE
from .jobs import client

if TYPE_CHECKING:
    from ...workers.checking.dry_run import ModelNeeds, Problem, Report

SHOWN_FILES = 20  # for one problem


@click.command(cls=CommandWithHeadings)
@click.argument("inputs", nargs=-1, required=True, metavar="INPUT...")
@job_options
@click.option("--max-context", type=POSITIVE, envvar="BATCHLINE_MAX_CONTEXT", help="As the workers have it.")
@click.option("--trust-remote-code", is_flag=True, help="Run the code that a model brings for its tokenizer.")
@precision_options
@json_option
def check(inputs: tuple[str, ...], as_json: bool, **given: Any) -> None:
    """Find a job's mistakes and size, without running it."""
    engine = {
        name: given[name]
        for name in ("max_context", "trust_remote_code", "device", "dtype", "quantize", "kv_cache_dtype")
    }
    report = client().check(inputs, **pick_job_options(given), **engine)
    if as_json:
        say_json(report)
    else:
        _show(report)
    sys.exit(3 if report["rows"]["bad"] else 0)


def _span(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    if seconds < 7200:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


def _describe_needs(model: "ModelNeeds") -> str:
    sizes = [f"{decimal(model['weights'])} for its weights"]
    if model["cache_per_token"]:
        sizes.append(f"{decimal(model['cache_per_token'])} of cache for each token")
    if model["cache_per_row"]:
        sizes.append(f"{decimal(model['cache_per_row'])} of state for each running row")
    return f"{model['name']} takes {model['path']}. It needs {', and '.join(sizes)}."


def _spell_runs(runs: list[list[int]]) -> str:
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def _places_of(problem: "Problem") -> list[str]:
    if not (files := problem["files"]):
        return [f"line{'s' * (problem['rows'] > 1)} {_spell_runs(problem['lines'])}"]
    places = [f"{file}:{_spell_runs(runs)}" if runs else file for file, runs in files.items()]
    if len(places) > SHOWN_FILES:
        places[SHOWN_FILES:] = [f"and {len(places) - SHOWN_FILES:,} more files, which --json lists"]
    return places


def _show(report: "Report") -> None:
    rows = report["rows"]
    tokens = report["tokens"]
    if first := report["first_prompt"]:
        say(f"The first prompt ({Place(first['file'], first['line'])}), as the model will see it:")
        say("".join(f"  | {line}\n" for line in first["text"].split("\n")))
    for problem in report["problems"]:
        say(f"{problem['rows']:,} bad: {problem['message']}")
        say("".join(f"  {places}\n" for places in _places_of(problem)))
    for warning in report["warnings"]:
        say(f"warning: {warning}\n")
    for phase in report.get("phases", ()):
        uncounted = ". Its rows are not counted below" * (
            phase["kind"] in ("ask", "reduce") and not phase["is_counted"]
        )
        columns = ", ".join(phase["columns"] or ["unknown columns"])
        say(f"Phase {phase['name']} ({phase['kind']}) has {columns}{uncounted}.")
    for model in report["models"]:
        say(_describe_needs(model))
    say(
        f"Rows: {rows['runnable']:,} of {rows['total']:,} can run; "
        f"{rows['over_context']:,} are over the context; {rows['reused']:,} would be reused."
    )
    say(f"Prompt tokens: {tokens['prompt']:,}, of which {tokens['shared']:,} are shared prefix.")
    say(f"Tokens to generate: at most {tokens['most_completion']:,}.")
    seconds = report["seconds"]
    say(
        f"Time: {' to '.join(map(_span, seconds))}, by earlier runs."
        if seconds
        else f"Time: unknown until this model has run a job{' without phases' * ('phases' in report)}."
    )
