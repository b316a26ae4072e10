"""The operations of the command line, for Python programs."""

import builtins
import json
import logging
import os
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

from ..storage.errors import Refused, Unavailable
from ..storage.tables import ACTIVE, ENDED
from . import sweeping
from .backend import Backend
from .inputs.records import Warnings
from .inputs.submission import spooled_for_submitter, submit
from .protocol.options import JobOptions
from .queue import lifecycle
from .queue.roster import WorkerReport, describe_workers
from .queue.status import JobStatus, full_job_id, is_over, job_status, list_jobs
from .queue.waking import wake_workers
from .results.delivery import check_destination
from .results.export import write_results
from .results.merging import outcomes
from .results.traces import Trace, read_trace
from .schedules import definitions, ticks
from .settings import load_settings

Location = str | os.PathLike[str]
log = logging.getLogger("batchline")


class Client:
    """One installation's jobs, schedules and workers. It holds only connections, and runs no model.

    Wherever a method takes a job, a unique start of its id will do.
    """

    def __init__(self, config: Location | None = None, **settings: Any) -> None:
        """Settings given here come before BATCHLINE_* variables and the config file."""
        self._backend = Backend(load_settings(config, **settings))

    def upgrade(self) -> None:
        """Bring the database up to date, and create the bucket if it is missing."""
        self._backend.upgrade()

    def submit(
        self, input: Location, *, key: str | None = None, output: Location | None = None, **options: Any
    ) -> str:
        """Queue a job and return its id. Bad rows are logged as warnings, to the `batchline` logger."""
        checked = JobOptions.checked(options)
        destination = None
        if output:
            destination = check_destination(self._backend, os.fspath(output), os.fspath(input))
        with spooled_for_submitter(os.fspath(input)) as source:
            warnings = Warnings(source.name)
            job_id = submit(self._backend, source, checked, warnings, key, destination)
        for warning in warnings:
            log.warning("%s", warning)
        wake_workers(self._backend, job_id)
        return job_id

    def status(self, job: str) -> JobStatus:
        return job_status(self._backend.database, self._full_id(job))

    def list(self, status: str | None = None, *, limit: int | None = None) -> builtins.list[JobStatus]:
        """The newest job first."""
        if status and status not in ACTIVE + ENDED:
            raise Refused(f"there is no status {status!r}. Use one of {', '.join(ACTIVE + ENDED)}.")
        return list_jobs(self._backend.database, status, limit)

    def watch(self, job: str, timeout: float | None = None) -> Iterator[JobStatus]:
        """The job's status, again and again until it has ended. Outlasts a database that is down for a while."""
        job = self._full_id(job)
        began = time.monotonic()
        status = self.status(job)
        yield status
        while not is_over(status):
            waited = time.monotonic() - began
            if timeout is not None and waited >= timeout:
                raise TimeoutError(
                    f"{job} is not done after {timeout:g} s; its status is {status['status']}."
                )
            time.sleep(min(0.02 + waited / 20, 1))
            try:
                status = self.status(job)
            except Unavailable as error:
                status = JobStatus({**status, "waiting": str(error)})
            yield status

    def wait(self, job: str, timeout: float | None = None) -> JobStatus:
        """The job's last status. Raises TimeoutError."""
        return deque(self.watch(job, timeout), maxlen=1).pop()

    def results(self, job: str) -> Iterator[dict[str, Any]]:
        """In input order. While the job runs, these are the rows saved so far."""
        return (json.loads(row.json) for row in outcomes(self._backend, self._full_id(job)))

    def write_results(
        self, job: str, output: Location, *, errors: Location | None = None, format: str | None = None
    ) -> None:
        write_results(
            self._backend,
            self._full_id(job),
            os.fspath(output),
            os.fspath(errors) if errors else None,
            format,
        )

    def trace(self, job: str) -> Trace:
        """A profiled job's Chrome trace. `otherData` holds each stage's busy share, and torch's tables."""
        return read_trace(self._backend, self._full_id(job))

    def cancel(self, job: str) -> None:
        lifecycle.cancel(self._backend, self._full_id(job))

    def retry(self, job: str) -> int:
        """Run the failed and missing rows of a job that has ended. Returns how many were queued."""
        job = self._full_id(job)
        if rows := lifecycle.retry(self._backend, job):
            wake_workers(self._backend, job)
        return rows

    def delete(self, job: str) -> None:
        lifecycle.remove(self._backend, self._full_id(job))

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
        **options: Any,
    ) -> None:
        """Unless `check` is false, the options are tried on the input's files, if it has any yet."""
        checked = JobOptions.checked(options)
        definitions.add(
            self._backend,
            name,
            os.fspath(input),
            os.fspath(output) if output else None,
            cron,
            tz,
            checked,
            check,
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

    def _full_id(self, job: str) -> str:
        return full_job_id(self._backend.database, job)
