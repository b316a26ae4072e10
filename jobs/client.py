"""Offer the operations of the command line, for Python programs."""

import builtins
import json
import logging
import os
import time
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ..storage.errors import Refused, Unavailable
from ..storage.tables import ACTIVE, ENDED
from . import sweeping
from .backend import Backend
from .frames import inputs_of, kind_of, open_table
from .labelling.calibration import final_outcomes
from .measuring import comparison, evaluation
from .measuring.gold_cells import GoldWanted
from .outputs.delivery import check_destination
from .outputs.export import write_results
from .phases import retrying
from .phases.job_options import read_options, with_schemas
from .phases.submission import submit
from .protocol.options import JobOptions
from .queue import lifecycle
from .queue.names import full_job_id, job_ids
from .queue.roster import WorkerReport, describe_workers
from .queue.waking import wake_workers
from .results.traces import Trace, read_trace
from .schedules import definitions, ticks
from .settings import load_settings
from .watching.status import JobStatus, is_over, joint_status, list_jobs
from .watching.usage import Since, Usage, sum_usage
from .webhooks.events import check_notify

if TYPE_CHECKING:
    from ..workers.checking.dry_run import Report
    from ..workers.session import Session
    from .measuring.review import Review

Location = str | os.PathLike[str]
log = logging.getLogger("batchline")


class Client:
    """Manage one installation's jobs, schedules and workers. It holds only connections.

    Wherever a method takes a job, its name or a unique start of its id will do. `run`, `session` and `check`
    import what they need only when they are called, so that other programs never load it.
    """

    def __init__(self, config: Location | None = None, **settings: Any) -> None:
        """Load the settings. Those given here come before BATCHLINE_* variables and the config file."""
        self._backend = Backend(load_settings(config, **settings))

    def upgrade(self) -> None:
        """Bring the database up to date, and create the bucket if it is missing."""
        self._backend.upgrade()

    def submit(
        self,
        input: Any,
        *,
        key: str | None = None,
        output: Location | None = None,
        notify: str | None = None,
        **options: Any,
    ) -> str:
        """Queue one job of what `run` takes, and return its id. Bad rows are logged, to the `batchline` logger."""
        check_notify(self._backend.settings, notify)
        checked = self._read_options(options)
        destination = None
        if output:
            destination = check_destination(self._backend, os.fspath(output))
            inputs_of(input if kind_of(input) == "path" else "-", checked).check_output(os.fspath(output))
        with open_table(self._backend, input, checked, options.get("examples")) as source:
            warnings = source.new_warnings()
            job_id = submit(self._backend, source, checked, warnings, key, destination, notify=notify)
        for warning in warnings:
            log.warning("%s", warning)
        wake_workers(self._backend, job_id)
        return job_id

    def run(self, table: Any, *, progress: bool = True, notify: str | None = None, **options: Any) -> Any:
        """Run a job here, and return the table with its answers. The options are a job's and the engine's."""
        from ..workers.session import Session

        with Session(self._backend, options, more_may_follow=True) as session:
            return session.run(table, progress=progress, notify=notify)

    def session(self, **options: Any) -> "Session":
        """Open a session, whose calls of `run` share one engine. Any job options are the defaults of those calls."""
        from ..workers.session import Session

        return Session(self._backend, options)

    def check(self, table: Any, *, notify: str | None = None, **options: Any) -> "Report":
        """Return what `batchline check --json` prints. It takes the same as `run`, and imports torch."""
        from ..workers.checking.dry_run import check_input
        from ..workers.checking.pipeline_check import check_pipeline
        from ..workers.engines.choice import take_engine_choice

        check_notify(self._backend.settings, notify)
        engine = take_engine_choice(options, self._backend.settings).own
        checked = self._read_options(options)
        with open_table(self._backend, table, checked, options.get("examples")) as source:
            return (check_pipeline if checked.phases else check_input)(self._backend, source, checked, engine)

    def evaluate(
        self,
        job: str,
        gold: Location | None = None,
        *,
        question: str | None = None,
        extract: str | None = None,
        sheet: Location | None = None,
        encoding: str | None = None,
    ) -> evaluation.Evaluation:
        """Judge a job's answers. `gold` is a column or a review sheet, or with `sheet` a column of that."""
        wanted = GoldWanted.of(gold, sheet, encoding, extract)
        return evaluation.evaluate(self._backend, self._ids(job), wanted, question)

    def compare(
        self,
        one: str,
        other: str,
        *,
        key: str | None = None,
        gold: Location | None = None,
        question: str | None = None,
        extract: str | None = None,
        sheet: Location | None = None,
        encoding: str | None = None,
    ) -> comparison.Comparison:
        wanted = GoldWanted.of(gold, sheet, encoding, extract)
        return comparison.compare(
            self._backend, self._full_id(one), self._full_id(other), wanted, question, key
        )

    def review(
        self,
        job: str,
        output: Location,
        *,
        n: int = 200,
        unsure: bool = False,
        seed: int = 0,
        gold: str | None = None,
        question: str | None = None,
    ) -> "Review":
        """Write a sheet of `n` rows for a person to label: a random sample, or those with the smallest margins."""
        from .measuring.review import ReviewWanted, review  # which loads Jinja

        return review(self._backend, self._ids(job), output, ReviewWanted(n, unsure, seed, gold, question))

    def status(self, job: str) -> JobStatus:
        return joint_status(self._backend.database, self._ids(job))

    def list(self, status: str | None = None, *, limit: int | None = None) -> builtins.list[JobStatus]:
        """List the jobs, the newest first."""
        if status and status not in ACTIVE + ENDED:
            raise Refused(f"there is no status {status!r}. Use one of {', '.join(ACTIVE + ENDED)}.")
        return list_jobs(self._backend.database, status, limit)

    def watch(self, job: str, timeout: float | None = None) -> Iterator[JobStatus]:
        """Yield the job's status again and again until it has ended, even if the database is down for a while."""
        ids = self._ids(job)
        began = time.monotonic()
        status = joint_status(self._backend.database, ids)
        yield status
        while not is_over(status):
            waited = time.monotonic() - began
            if timeout is not None and waited >= timeout:
                raise TimeoutError(
                    f"{status['id']} is not done after {timeout:g} s; its status is {status['status']}."
                )
            time.sleep(min(0.02 + waited / 20, 1))
            try:
                status = joint_status(self._backend.database, ids)
            except Unavailable as error:
                status = JobStatus({**status, "waiting": str(error)})
            yield status

    def wait(self, job: str, timeout: float | None = None) -> JobStatus:
        """Wait for the job to end and return its last status, or raise TimeoutError."""
        return deque(self.watch(job, timeout), maxlen=1).pop()

    def results(self, job: str, *, phase: str | None = None) -> Iterator[dict[str, Any]]:
        """Yield the results in input order. While the job runs, these are the rows saved so far.

        Those of a job of phases are the rows of its last phase's table, or of `phase`'s.
        """
        ids = self._ids(job)
        if phase or lifecycle.options_of(self._backend.database, ids[0]).phases:
            from .outputs.phase_tables import joined, table_of  # which loads pyarrow

            return joined([table_of(self._backend, job_id, phase) for job_id in ids]).records()
        return (json.loads(row.shown()) for job_id in ids for row in final_outcomes(self._backend, job_id))

    def write_results(
        self,
        job: str,
        output: Location,
        *,
        errors: Location | None = None,
        format: str | None = None,
        phase: str | None = None,
    ) -> None:
        write_results(
            self._backend,
            self._ids(job),
            os.fspath(output),
            os.fspath(errors) if errors else None,
            format,
            phase,
        )

    def trace(self, job: str) -> Trace:
        """Return a profiled job's Chrome trace. `otherData` holds each stage's busy share, and torch's tables."""
        return read_trace(self._backend, self._full_id(job))

    def cancel(self, job: str) -> None:
        ids = self._ids(job)
        going = [job_id for job_id in ids if self.status(job_id)["status"] in (*ACTIVE, "cancelled")]
        for job_id in going or ids:
            lifecycle.cancel(self._backend, job_id)

    def retry(self, job: str, *, set: dict[str, Any] | None = None) -> int:
        """Queue the failed and missing rows of a job that has ended, and return how many there are.

        They run with the parameters in `set`. If that has `max_tokens`, the rows that were cut off run too.
        """
        return sum(
            retrying.retry(self._backend, job_id, with_schemas(set or {})) for job_id in self._ended_ids(job)
        )

    def delete(self, job: str) -> None:
        for job_id in self._ended_ids(job):
            lifecycle.remove(self._backend, job_id)

    def delete_older_than(self, seconds: float) -> builtins.list[str]:
        """Delete the jobs that ended longer ago than this, and what crashes left. Returns their ids."""
        return sweeping.delete_older_than(self._backend, seconds)

    def add_schedule(
        self,
        name: str,
        input: Location,
        *,
        cron: str,
        tz: str = "UTC",
        output: Location | None = None,
        check: bool = True,
        notify: str | None = None,
        job_name: str | None = None,
        together: bool = False,
        **options: Any,
    ) -> None:
        """Add a schedule. Unless `check` is false, the options are tried on the input's files, if it has any yet."""
        checked = self._read_options(options | {"name": job_name})
        definitions.add(
            self._backend,
            name,
            os.fspath(input),
            os.fspath(output) if output else None,
            cron,
            tz,
            checked,
            check,
            notify,
            together,
        )

    def schedules(self) -> builtins.list[definitions.ScheduleReport]:
        return definitions.describe(self._backend)

    def run_schedule(self, name: str) -> definitions.TickReport:
        """Fire a tick now, and return it."""
        return ticks.fire_now(self._backend, name)

    def pause_schedule(self, name: str) -> None:
        definitions.pause(self._backend, name)

    def resume_schedule(self, name: str) -> None:
        definitions.resume(self._backend, name)

    def remove_schedule(self, name: str) -> None:
        definitions.remove(self._backend, name)

    def workers(self) -> builtins.list[WorkerReport]:
        return describe_workers(self._backend)

    def usage(self, by: str = "name", *, since: Since | None = None, tz: str = "UTC") -> builtins.list[Usage]:
        """Sum the rows, tokens and device-hours of all jobs, deleted ones too, by "name", "schedule" or "day"."""
        return sum_usage(self._backend.database, by, since, tz)

    def _read_options(self, given: dict[str, Any]) -> JobOptions:
        options = read_options(given)
        if any(own.asked for own in options.asking):
            from ..workers.checking.question_check import check_questions

            return check_questions(options, self._backend.settings.aliases)
        return options

    def _ids(self, job: str) -> builtins.list[str]:
        return job_ids(self._backend.database, job)

    def _ended_ids(self, job: str) -> builtins.list[str]:
        """Find a name's jobs, and refuse before any is changed if one of them has not ended."""
        ids = self._ids(job)
        if (status := joint_status(self._backend.database, ids))["status"] in ACTIVE:
            raise Refused(f"{status['id']} has not ended. Wait for it, or cancel it first.")
        return ids

    def _full_id(self, job: str) -> str:
        return full_job_id(self._backend.database, job)
