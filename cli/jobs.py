"""The commands that submit jobs, look at them and change them."""

import sys
from typing import Any, NoReturn

import click

from ..jobs import Client
from ..storage.tables import ACTIVE, ENDED
from .options import job_options, json_option, pick_job_options, result_options
from .progress import exit_code, follow, summary
from .terminal import say, say_json, say_table

timeout_option = click.option(
    "--timeout", type=click.FloatRange(min=0), metavar="SECONDS", help="Then stop waiting, with exit code 4."
)


def client() -> Client:
    return Client(click.get_current_context().obj)


def _wait_and_exit(jobs: Client, job: str, timeout: float | None) -> NoReturn:
    status = follow(jobs.watch(job, timeout), quiet=True)
    if exit_code(status) or sys.stderr.isatty():
        say(summary(status), err=True)
    sys.exit(exit_code(status))


@click.command()
@click.argument("input")
@job_options
@click.option("--key", metavar="K", help="Submitting again with the same key gives the same job.")
@click.option("--wait", is_flag=True, help="Wait until the job has ended.")
@timeout_option
def submit(input: str, key: str | None, wait: bool, timeout: float | None, **given: Any) -> None:
    """Queue a job for the workers, and print its id."""
    jobs = client()
    say(job := jobs.submit(input, key=key, **pick_job_options(given)))
    if wait:
        _wait_and_exit(jobs, job, timeout)


@click.command()
@click.argument("job")
@timeout_option
def wait(job: str, timeout: float | None) -> None:
    """Wait until a job has ended. The exit code says how."""
    _wait_and_exit(client(), job, timeout)


@click.command()
@click.argument("job")
@json_option
@click.option("--watch", is_flag=True, help="Show progress until the job has ended.")
def status(job: str, as_json: bool, watch: bool) -> None:
    """Show how far a job is, or why it waits."""
    found = follow(client().watch(job), quiet=False) if watch else client().status(job)
    if as_json:
        say_json(found)
        return
    say(summary(found))
    say(f"Input: {found['input']}\nModel: {', '.join(model['name'] for model in found['models'])}")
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
        ("ID", "STATUS", "ROWS", "SUCCEEDED", "FAILED", "SUBMITTED", "INPUT"),
        (
            (
                job["id"],
                job["status"],
                *(f"{job['rows'][name]:,}" for name in ("total", "succeeded", "failed")),
                job["history"][0]["at"][:19] + "Z",
                job["input"],
            )
            for job in found
        ),
    )


@click.command()
@click.argument("job")
@result_options
def results(job: str, output: str, errors: str | None, form: str | None) -> None:
    """Write a job's results in input order, also while it runs."""
    jobs = client()
    unfinished = jobs.status(job)["status"] in ACTIVE
    jobs.write_results(job, output, errors=errors, format=form)
    if unfinished:
        say(f"{job} has not ended, so these are only the rows saved so far.", err=True)


@click.command()
@click.argument("job")
def cancel(job: str) -> None:
    """Stop a job. Its finished rows are kept."""
    client().cancel(job)
    say(f"{job} is cancelled.", err=True)


@click.command()
@click.argument("job")
def retry(job: str) -> None:
    """Run a job's failed and missing rows again."""
    rows = client().retry(job)
    say(
        f"{job} is queued again, with {rows:,} rows to run."
        if rows
        else f"{job} has no row that a retry could mend.",
        err=True,
    )


@click.command()
@click.argument("job")
def delete(job: str) -> None:
    """Delete a job that has ended, with its results."""
    client().delete(job)
    say(f"{job} is deleted.", err=True)
