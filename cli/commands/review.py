"""Define `batchline review`."""

import shlex

import click

from ..options import json_option
from ..terminal import say, say_json
from .evaluate import question_option
from .jobs import client


@click.command()
@click.argument("job")
@click.option("-o", "--output", metavar="FILE", required=True, help="The sheet: .xlsx, .csv, .tsv or .jsonl.")
@click.option(
    "-n", "rows", type=int, metavar="N", default=200, show_default=True, help="How many rows to draw."
)
@click.option("--unsure", is_flag=True, help="Draw the rows that would teach the most, not a random sample.")
@click.option("--seed", type=int, default=0, help="Draw another random sample.")
@click.option(
    "--gold", metavar="COLUMN", help="The input's column with labels so far. By default the job's own."
)
@question_option
@json_option
def review(
    job: str,
    output: str,
    rows: int,
    unsure: bool,
    seed: int,
    gold: str | None,
    question: str | None,
    as_json: bool,
) -> None:
    """Draw a job's rows into a sheet, for a person to label."""
    found = client().review(job, output, n=rows, unsure=unsure, seed=seed, gold=gold, question=question)
    if as_json:
        say_json(found)
        return
    how = "that the model is least sure of" if unsure else "drawn at random"
    say(f"{output} has {found['rows']:,} rows {how}. Fill in {', '.join(found['columns'])}, and then:")
    if unsure:
        say(f"  run the job again, and add {shlex.join(['--examples', output])}")
    else:
        asked = ["--question", question] if question else []
        say(f"  {shlex.join(['batchline', 'evaluate', job, '--gold', output, *asked])}")
