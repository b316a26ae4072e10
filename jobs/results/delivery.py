"""Writing a job's results to its output when it has ended. Any worker may do it, and doing it twice is harmless."""

import logging

from sqlalchemy import exists

from ...storage.database import DatabaseRow
from ...storage.errors import BatchlineError, Damaged, Refused
from ...storage.locations import absolute, check_output, is_s3
from ...storage.tables import ENDED, jobs, outputs
from ..backend import Backend
from ..queue.leases import Changes, LeaseHolder
from .export import write_results

MAX_TRIES = 9  # with pauses that double from one second

log = logging.getLogger("batchline")


def check_destination(backend: Backend, output: str, input_location: str) -> str:
    if output == "-" or (backend.shared and not is_s3(output)):
        raise Refused(
            f"a worker cannot write to {output} for you. Use s3://, or --wait to have it written from here."
        )
    check_output(output, input_location)
    return absolute(output)


def deliver_due(backend: Backend, worker_id: str) -> None:
    job_has_ended = exists().where(jobs.c.id == outputs.c.job_id, jobs.c.status.in_(ENDED))
    due = (outputs.c.state == "due") & (outputs.c.not_before < backend.database.now) & job_has_ended
    LeaseHolder(backend, worker_id).work_through(outputs, due, lambda output: _deliver(backend, output))


def _deliver(backend: Backend, output: DatabaseRow) -> Changes:
    try:
        write_results(backend, output.job_id, output.location)
    except BatchlineError as error:
        log.warning("%s: %s", output.job_id, error)
        hopeless = isinstance(error, Damaged) or output.tries + 1 >= MAX_TRIES
        return {
            "state": "failed" if hopeless else "due",
            "error": str(error),
            "tries": output.tries + 1,
            "not_before": backend.database.now + 2**output.tries,
        }
    return {"state": "written", "error": None}
