"""`batchline run`: submit, work, and write the results."""

import os
import signal
import sys
from contextlib import closing
from typing import Any

import click

from ..jobs.backend import Backend
from ..jobs.inputs.records import Warnings
from ..jobs.inputs.submission import find_unfinished, spooled, submit
from ..jobs.protocol.options import JobOptions
from ..jobs.queue.lifecycle import commonest_error
from ..jobs.results.export import write_results
from ..jobs.settings import load_settings
from ..storage.errors import BatchlineError
from ..storage.locations import check_output
from ..workers.fetching import Fetcher
from ..workers.foreground import follow, work_on
from ..workers.group.group import Group
from ..workers.group.rendezvous import Launched, Rendezvous
from ..workers.options import WorkerOptions
from ..workers.worker import Worker
from .grouping import refuse_host_options, this_host, under_torchrun
from .options import (
    engine_options,
    host_options,
    job_options,
    pick_engine_options,
    pick_job_options,
    result_options,
)
from .progress import Bars, exit_code, summary
from .terminal import say


@click.command()
@click.argument("input")
@result_options
@job_options
@engine_options
@host_options
def run(input: str, output: str, errors: str | None, form: str | None, **given: Any) -> None:
    """Run a job here and write its results. After an interruption, the same command resumes it."""
    backend = Backend(settings := load_settings(click.get_current_context().obj))
    options, engine = JobOptions.checked(pick_job_options(given)), pick_engine_options(given)
    fetcher = Fetcher(engine.trust_remote_code, settings.home)
    if launched := under_torchrun(engine, given):
        engine, name = launched, f"rank {os.environ['RANK']}"
        meeting = Launched(engine, this_host(name, given, settings, fetcher))
    else:
        refuse_host_options(given, "torchrun")
        meeting = Rendezvous(engine, settings.form_seconds)
    for location in filter(None, (output, errors) if meeting.leads else ()):
        check_output(location, input)
    for number in (signal.SIGTERM, signal.SIGINT):  # a shell starts a background job with SIGINT ignored
        signal.signal(number, signal.default_int_handler)
    # The ranks start while the file is read.
    with closing(Group(engine, settings.step_seconds, meeting)) as group:
        if not meeting.leads:
            return follow(group)
        job_id = _submit_or_resume(backend, input, options)
        try:
            status = _work(Worker(backend, group, WorkerOptions(engine, only=job_id), fetcher), job_id)
        except KeyboardInterrupt:
            say(
                f"Stopped. The finished rows of {job_id} are saved, and the same command goes on from them.",
                err=True,
            )
            sys.exit(130)
    say(summary(status), err=True)
    if status["status"] == "finished" and status["rows"]["failed"]:
        with backend.database.read() as connection:
            say(commonest_error(connection, job_id), err=True)
    try:
        write_results(backend, job_id, output, errors, form)
    except BatchlineError as error:
        raise BatchlineError(
            f"{error}\nThe results are kept: `batchline results {job_id}` writes them."
        ) from None
    sys.exit(exit_code(status))


def _submit_or_resume(backend: Backend, location: str, options: JobOptions) -> str:
    with spooled(location) as source:
        if job_id := find_unfinished(backend, source, options):
            say(f"Resuming {job_id}.", err=True)
            return job_id
        warnings = Warnings(source.name)
        job_id = submit(backend, source, options, warnings)
    for warning in warnings:
        say(f"warning: {warning}", err=True)
    say(f"Started {job_id}.", err=True)
    return job_id


def _work(worker: Worker, job_id: str) -> dict[str, Any]:
    with Bars() as bars, closing(work_on(worker, job_id)) as statuses:
        status: dict[str, Any] = {}
        for status in statuses:
            downloads = [fetch for fetch in worker.intake.fetcher.pending if fetch.bytes[1]]
            if downloads:
                done, total = downloads[0].bytes
                bars.show(
                    f"downloading {downloads[0].name}",
                    done,
                    total,
                    f"{done / 1e6:,.0f} of {total / 1e6:,.0f} MB",
                )
            elif worker.activity.startswith(("starting", "loading")):
                bars.show(worker.activity.replace("its", "the"))
            elif status["status"] == "model_loaded":
                bars.show_rows(status, worker.leases.unsaved, worker.heartbeat.tokens_per_second)
        return status
