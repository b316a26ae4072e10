"""Define `batchline run`, which submits a job, works on it, and writes the results."""

import os
import signal
import sys
from contextlib import ExitStack, closing
from dataclasses import replace
from datetime import datetime
from typing import Any

import click

from ...engine.options import EngineOptions
from ...jobs.backend import Backend
from ...jobs.inputs import Inputs, open_source
from ...jobs.outputs.export import OldResultsKept, check_names, write_results
from ...jobs.phases.job_options import read_options
from ...jobs.queue.lifecycle import failures_by_cause
from ...jobs.queue.work import failure_log
from ...jobs.schedules.naming import name_output
from ...jobs.settings import Settings, load_settings
from ...jobs.sources.records import Warnings
from ...jobs.watching.status import JobStatus
from ...jobs.webhooks.events import check_notify
from ...storage.errors import BatchlineError, Refused
from ...workers.checking.question_check import check_questions
from ...workers.engines.choice import EngineChoice
from ...workers.engines.starting import start_engine
from ...workers.fetching import Fetcher
from ...workers.foreground import ForegroundJob, follow, run_here
from ...workers.group.group import Group
from ...workers.group.replicas import GroupReplicas
from ...workers.group.torchrun import TorchrunRendezvous
from ...workers.worker import Worker
from ..help import CommandWithHeadings
from ..hosts import refuse_host_options, this_host, under_torchrun
from ..labelling import calibration_advice
from ..options import (
    Flags,
    engine_options,
    host_options,
    job_options,
    notify_option,
    pick_job_options,
    result_options,
)
from ..progress import Activity, ProgressDisplay, download_activity, rows_activity
from ..remote import pick_engine, remote_options
from ..summary import exit_code, failure_lines, precision_advice, speed_line, summary
from ..terminal import say

INTERRUPTED = 130  # the exit code


@click.command(cls=CommandWithHeadings)
@click.argument("inputs", nargs=-1, required=True, metavar="INPUT...")
@result_options
@notify_option
@job_options
@engine_options
@remote_options
@host_options
def run(
    inputs: tuple[str, ...],
    output: str,
    errors: str | None,
    form: str | None,
    notify: str | None,
    **given: Any,
) -> None:
    """Run a job here and write its results.

    \b
      batchline run requests.jsonl -o results.jsonl
      batchline run reviews.csv -o summaries.csv --model HuggingFaceTB/SmolLM2-135M-Instruct \\
        --system 'Answer in one sentence.' --template 'Sum up: {{ review }}'

    Each INPUT is a file, a folder, a pattern or job:NAME, and together they make one job.
    --output and --errors may hold {name}, {date}, {yesterday} and {time}.
    After an interruption, the same command resumes the job.
    """
    settings = load_settings(click.get_current_context().obj)
    check_notify(settings, notify)
    backend = Backend(settings)
    failure_log.disabled = True  # the summary says it all
    options = read_options(pick_job_options(given))
    options = check_questions(options, settings.aliases)
    choice, launched = _plan_ranks(given, settings)
    leads = not launched or launched.standing(None).leads
    named = Inputs(inputs, options.documents, examples=options.example_files)
    now, name = datetime.now(), named.output_name
    output, errors = name_output(output, now, name), errors and name_output(errors, now, name)
    check_names(output, errors, form)
    for location in (output, errors):
        if location and leads:
            named.check_output(location)
    for number in (signal.SIGTERM, signal.SIGINT):  # a shell starts a background job with SIGINT ignored
        signal.signal(number, signal.default_int_handler)

    engine, fetcher = start_engine(choice, settings, hosts=launched)  # it starts while the file is read
    if not leads:
        follow(engine)
        return
    if isinstance(engine, Group | GroupReplicas) and choice.own.device in ("cuda", "mps"):
        _insist_on_gpu(engine)
    terminal = _Terminal(backend, None if choice.remote else choice.own)

    def deliver(status: JobStatus) -> int:
        terminal.close()
        try:
            write_results(backend, [status["id"]], output, errors, form)
        except BatchlineError as error:
            kept = f"\nThe results are kept: `batchline results {status['id']}` writes them."
            raise BatchlineError(f"{error}{'' if isinstance(error, OldResultsKept) else kept}") from None
        finally:
            terminal.sum_up(status)
        say(f"Results: {'standard output' if output == '-' else output}", err=True)
        if errors and status["rows"]["failed"]:
            say(f"Failed rows: {errors}", err=True)
        return exit_code(status)

    job = ForegroundJob(open_source(backend, named), options, notify)
    try:
        with closing(terminal):
            sys.exit(run_here(backend, engine, fetcher, job, terminal, deliver))
    except KeyboardInterrupt:
        if not terminal.at_first:
            raise
        saved = f"The finished rows of {terminal.at_first['id']} are saved"
        say(f"Stopped. {saved}, and the same command goes on from them.", err=True)
        sys.exit(INTERRUPTED)


def _plan_ranks(given: Flags, settings: Settings) -> tuple[EngineChoice, TorchrunRendezvous | None]:
    """Choose the engine, and a rendezvous if torchrun launched the ranks."""
    choice = pick_engine(given, settings)
    if launched := under_torchrun(choice.own, given):
        fetcher = Fetcher(launched.trust_remote_code, settings.home)
        host = this_host(f"rank {os.environ['RANK']}", given, settings, fetcher)
        return replace(choice, own=launched), TorchrunRendezvous(launched, host)
    refuse_host_options(given, "torchrun")
    return choice, None


def _insist_on_gpu(group: Group | GroupReplicas) -> None:
    """Refuse to go on without the GPU that was asked for. Only a rank imports torch, and so can tell."""
    try:
        group.wait_for_device()
    except BatchlineError as error:
        group.close()
        raise Refused(str(error)) from None


class _Terminal:
    """Show a job's progress on standard error, and at the end its summary."""

    def __init__(self, backend: Backend, own_engine: EngineOptions | None) -> None:
        self.at_first: JobStatus | None = None
        self._backend = backend
        self._own_engine = own_engine
        self._began = 0.0
        self._display = ProgressDisplay()
        self._showing = ExitStack()

    def began(self, status: JobStatus, warnings: Warnings | None) -> None:
        for warning in warnings or ():
            say(f"warning: {warning}", err=True)
        self.at_first = status
        say(f"{'Resuming' if warnings is None else 'Started'} {status['id']}.", err=True)
        self._began = self._backend.database.clock()
        self._showing.enter_context(self._display)

    def went_on(self, status: JobStatus, worker: Worker) -> None:
        if (
            self._own_engine
            and status["status"] == "model_loaded"
            and (device := worker.engine.status.device)
        ):
            self._display.tell(precision_advice(self._own_engine, device))
        self._display.show(_activities(worker, status))

    def close(self) -> None:
        self._showing.close()

    def sum_up(self, status: JobStatus) -> None:
        lines = [summary(status)]
        if speed := speed_line(status, (self.at_first or status)["tokens"], self._began):
            lines.append(speed)
        if status["rows"]["failed"]:
            with self._backend.database.read() as connection:
                failures = failures_by_cause(connection, status["id"])
            if len(failures) > 1 or not status["error"]:  # a failed job's error already names the commonest
                lines += failure_lines(failures)
        say("\n".join([*lines, *calibration_advice(self._backend, status)]), err=True)


def _activities(worker: Worker, status: JobStatus) -> list[Activity]:
    activities = [
        download_activity(fetch.name, fetch.downloaded_bytes, fetch.total_bytes)
        for fetch in worker.fetcher.pending
        if fetch.total_bytes
    ]
    engine = worker.engine.status
    if not engine.device:
        activities.append(Activity("starting the ranks"))
    elif engine.is_running and status["status"] == "model_loaded":
        activities.append(
            rows_activity(status, worker.shards.unsaved_rows, worker.heartbeat.tokens_per_second)
        )
    elif engine.kernel_work:
        activities.append(Activity(f"{engine.kernel_work}, which later runs skip"))
    elif engine.model and not engine.is_running:
        activities.append(Activity(f"loading {engine.model.name}"))
    elif status["status"] == "model_loaded":  # other workers have the rest
        activities.append(rows_activity(status))
    return activities
