"""Define the commands that submit jobs, look at them and change them."""

import json
import secrets
import sys
import time
from datetime import datetime
from typing import Any

import click

from ...jobs import Client, Refused
from ...jobs.inputs import Inputs
from ...jobs.outputs.export import OldResultsKept
from ...jobs.phases.job_options import read_options
from ...jobs.protocol.json_codec import digest
from ...jobs.queue.names import record_submission
from ...jobs.schedules.naming import find_inputs, name_outputs
from ...jobs.watching.status import JobStatus
from ...jobs.webhooks.events import check_notify
from ...storage.locations import absolute, is_s3, open_output
from ...storage.tables import ACTIVE, ENDED
from ..help import CommandWithHeadings
from ..labelling import calibration_advice
from ..options import (
    job_option,
    job_options,
    json_option,
    notify_option,
    pick_job_options,
    result_option,
    result_options,
    together_option,
)
from ..summary import exit_code, options_line, summary, webhook_lines
from ..terminal import say, say_json, say_table
from ..values import duration, parameters

_WORST_FIRST = [2, 1, 3, 0]  # exit codes: refused, failed, some rows failed, and all well

timeout_option = click.option(
    "--timeout", type=click.FloatRange(min=0), metavar="SECONDS", help="Then stop waiting, with exit code 4."
)


def client() -> Client:
    return Client(click.get_current_context().obj)


def _follow(jobs: Client, job: str, timeout: float | None, quiet: bool) -> JobStatus:
    from ..progress import follow  # rich is slow to import, and most of these commands do without it

    return follow(jobs.watch(job, timeout), quiet)


def _wait(jobs: Client, job: str, timeout: float | None) -> int:
    """Wait for jobs to end, and return the exit code."""
    status = _follow(jobs, job, timeout, quiet=True)
    if exit_code(status) or sys.stderr.isatty():
        say(summary(status), err=True)
    return exit_code(status)


@click.command(cls=CommandWithHeadings)
@click.argument("inputs", nargs=-1, required=True, metavar="INPUT...")
@result_option(
    "-o",
    "--output",
    metavar="FILE",
    help="Write the results here at the end: a file, or a folder/ of Parquet parts. May hold {name}, {date}, "
    "{yesterday} and {time}.",
)
@notify_option
@job_options
@together_option
@job_option("--key", metavar="K", help="Submitting again with the same key gives the same job.")
@click.option("--wait", is_flag=True, help="Wait until the jobs have ended.")
@timeout_option
def submit(
    inputs: tuple[str, ...],
    output: str | None,
    notify: str | None,
    together: bool,
    key: str | None,
    wait: bool,
    timeout: float | None,
    **given: Any,
) -> None:
    """Queue a job for each file, and print its id. An input may be a folder, a pattern or job:NAME."""
    began = time.monotonic()
    jobs = client()
    check_notify(jobs._backend.settings, notify)  # once, and not for each file
    options = pick_job_options(given)
    documents = read_options(options).documents  # which a task may state
    whole = Inputs(inputs, documents) if together or documents else None
    files = {inputs[0]: whole.output_name} if whole else find_inputs(inputs, output)
    destinations = name_outputs(files, output, datetime.now())
    # Workers elsewhere cannot reach a file on this machine, but we can write it if we stay.
    written_here = (
        wait and output and not is_s3(output) and (output == "-" or not jobs._backend.workers_see_local_files)
    )
    if whole and destinations[0]:
        whole.check_output(destinations[0])
    if notify and written_here and output != "-":
        say("warning: the results are written from here, so the webhook may come before they do.", err=True)
    submitted: dict[str, str | None] = {}  # each job's destination
    codes = []
    submission = digest(key).hex() if key else secrets.token_hex(16)
    for place, (file, destination) in enumerate(zip(files, destinations, strict=True)):
        own_key = f"{key}\n{absolute(file)}" if key and not whole and list(inputs) != [file] else key
        try:
            job = jobs.submit(
                inputs if whole else file,
                key=own_key,
                output=None if written_here else destination,
                notify=notify,
                **options,
            )
        except Refused as refusal:  # one bad file must not cost the others their night
            say(f"Error: {refusal}", err=True)
            codes.append(2)
            continue
        if len(files) > 1:
            record_submission(jobs._backend.database, submission, place, job)
        say(job, err=output == "-")
        submitted[job] = destination
    if wait:
        for job, destination in submitted.items():
            remaining = None if timeout is None else max(timeout - (time.monotonic() - began), 0)
            codes.append(_wait(jobs, job, remaining))
            if written_here and destination:
                try:
                    jobs.write_results(job, destination)
                except OldResultsKept as kept:
                    say(f"Error: {kept}", err=True)
    sys.exit(min(codes, key=_WORST_FIRST.index, default=0))


@click.command()
@click.argument("job")
@timeout_option
def wait(job: str, timeout: float | None) -> None:
    """Wait until a job has ended. The exit code says how."""
    sys.exit(_wait(client(), job, timeout))


@click.command()
@click.argument("job")
@json_option
@click.option("--watch", is_flag=True, help="Show progress until the job has ended.")
def status(job: str, as_json: bool, watch: bool) -> None:
    """Show how far a job is, or why it waits."""
    found = _follow(client(), job, None, quiet=False) if watch else client().status(job)
    if as_json:
        say_json(found)
        return
    say(summary(found))
    say(f"Input: {found['input']}\nModel: {', '.join(model['name'] for model in found['models'])}")
    for line in (*webhook_lines(found), *options_line(found), *calibration_advice(client()._backend, found)):
        say(line)
    for event in found["history"]:
        say(f"  {event['at']}  {event['status']}")


@click.command("list")
@click.option("--status", type=click.Choice(ACTIVE + ENDED, case_sensitive=False))
@click.option("--limit", type=click.IntRange(min=1), help="Only this many of the newest.")
@json_option
def list_(status: str | None, limit: int | None, as_json: bool) -> None:
    """List the jobs, newest first."""
    found = client().list(status, limit=limit)
    if as_json:
        say_json(found)
        return
    say_table(
        ("ID", "STATUS", "ROWS", "SUCCEEDED", "FAILED", "SUBMITTED", "INPUT", "NAME"), map(_table_row, found)
    )


def _table_row(job: JobStatus) -> list[str]:
    rows = job["rows"]
    counts = [f"{count:,}" for count in (rows["total"], rows["succeeded"], rows["failed"])]
    submitted = datetime.fromisoformat(job["history"][0]["at"])
    return [
        job["id"],
        job["status"],
        *counts,
        f"{submitted:%Y-%m-%dT%H:%M:%SZ}",
        job["input"],
        job["name"] or "",
    ]


@click.command()
@click.argument("job")
@result_options
@click.option(
    "--phase", metavar="NAME", help="Of a job of phases, write this one's table.  [default: the last]"
)
def results(job: str, output: str, errors: str | None, form: str | None, phase: str | None) -> None:
    """Write a job's results in input order, also while it runs."""
    jobs = client()
    unfinished = jobs.status(job)["status"] in ACTIVE
    jobs.write_results(job, output, errors=errors, format=form, phase=phase)
    if unfinished:
        say(f"{job} has not ended, so these are only the rows saved so far.", err=True)


@click.command()
@click.argument("job")
@click.option("-o", "--output", metavar="FILE", help="Write the Chrome trace, which Perfetto opens, here.")
def trace(job: str, output: str | None) -> None:
    """Show where a profiled job spent its time."""
    found = client().trace(job)
    if output:
        with open_output(output) as file:
            file.write(json.dumps(found).encode())
    for table in found["otherData"]["tables"]:
        say(table, err=output == "-")
    for stage in found["otherData"]["stages"]:
        shares = f"busy {stage['busy']:.0%}, idle {stage['idle']:.0%}"
        say(
            f"{stage['worker']} stage {stage['stage']}: {shares}, over {stage['steps']:,} steps",
            err=output == "-",
        )


@click.command()
@click.argument("job")
def cancel(job: str) -> None:
    """Stop a job. Its finished rows are kept."""
    client().cancel(job)
    say(f"{job} is cancelled.", err=True)


@click.command()
@click.argument("job")
@click.option(
    "--set",
    "changes",
    multiple=True,
    callback=parameters,
    metavar="KEY=VALUE",
    help="Override a parameter in the rows that run again. With max_tokens, the rows that were cut off do too.",
)
def retry(job: str, changes: dict[str, Any]) -> None:
    """Run a job's failed and missing rows again."""
    jobs = client()
    if not (rows := jobs.retry(job, set=changes)):
        say(f"{job} has no row that a retry could mend.", err=True)
        return
    say(f"{job} is queued again, with {rows:,} rows to run.", err=True)
    if (status := jobs.status(job))["stuck"]:
        say(
            f"Waiting: {status['waiting']} If `batchline run` made the job, the same command goes on with it.",
            err=True,
        )


@click.command()
@click.argument("job", required=False)
@click.option(
    "--older-than", type=duration, metavar="AGE", help="Delete every job that ended longer ago, as in 30d."
)
def delete(job: str | None, older_than: float | None) -> None:
    """Delete jobs that have ended, with their results."""
    if job and older_than is None:
        client().delete(job)
        say(f"{job} is deleted.", err=True)
    elif older_than is not None and not job:
        say(f"Deleted {len(client().delete_older_than(older_than)):,} jobs.", err=True)
    else:
        raise click.UsageError("Give either a job or --older-than.")
