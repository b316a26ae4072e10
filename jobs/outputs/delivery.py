"""Write a job's results to its output when it has ended. Any worker may do it, and doing it twice is harmless."""

import logging

from sqlalchemy import ColumnElement, exists

from ...storage.database import Database, DatabaseRow
from ...storage.errors import Damaged, Refused
from ...storage.locations import absolute, is_s3
from ...storage.tables import ENDED, jobs, outputs
from ..backend import Backend
from ..leases import Changes, LeaseHolder
from ..supervision import explain_failure
from .export import check_names, write_results

MAX_TRIES = 9  # with pauses that double from one second

log = logging.getLogger("batchline")


def check_destination(backend: Backend, output: str) -> str:
    if output == "-":
        raise Refused(
            "a worker cannot write to your standard output. Add --wait to have it written from here."
        )
    if not is_s3(output) and not backend.workers_see_local_files:
        raise Refused(
            f"a worker cannot write to {output} for you, since it may be on another machine. Use s3://, or --wait "
            "to have it written from here. If every worker has that path, set BATCHLINE_SHARED_DISK=true."
        )
    check_names(output)
    return absolute(output)


def is_due(database: Database) -> ColumnElement[bool]:
    """Match the rows of the outputs table that are due to be written."""
    job_has_ended = exists().where(jobs.c.id == outputs.c.job_id, jobs.c.status.in_(ENDED))
    return (outputs.c.state == "due") & (outputs.c.not_before < database.now) & job_has_ended


def deliver_due(backend: Backend, worker_id: str) -> None:
    holder = LeaseHolder(backend, worker_id)
    holder.work_through(outputs, is_due(backend.database), lambda output: _deliver(backend, output))


def _deliver(backend: Backend, output: DatabaseRow) -> Changes:
    try:
        write_results(backend, [output.job_id], output.location)
    except Exception as error:
        cause = explain_failure(backend, error)
        log.warning("%s: %s", output.job_id, cause)
        hopeless = isinstance(error, Damaged | Refused) or output.tries + 1 >= MAX_TRIES
        return {
            "state": "failed" if hopeless else "due",
            "error": cause,
            "tries": output.tries + 1,
            "not_before": backend.database.now + 2**output.tries,
        }
    return {"state": "written", "error": None}
