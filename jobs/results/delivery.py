"""Writing a job's results to its output when it has ended. Any worker may do it, and doing it twice is harmless."""

import logging

from sqlalchemy import select, update

from ...storage.errors import BatchlineError, Damaged, Refused
from ...storage.locations import absolute, check_output, is_s3
from ...storage.tables import ENDED, jobs, outputs
from ..backend import Backend
from ..queue.roster import is_gone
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
    database = backend.database
    free = (outputs.c.state == "due") & ((outputs.c.owner == worker_id) | is_gone(database, outputs.c.owner))
    with database.read() as connection:
        query = (
            select(outputs)
            .join(jobs)
            .where(free, jobs.c.status.in_(ENDED), outputs.c.not_before < database.now)
        )
        due = connection.execute(query).all()
    for output in due:
        own = outputs.c.job_id == output.job_id
        ended = select(jobs.c.id).where(jobs.c.id == output.job_id, jobs.c.status.in_(ENDED)).exists()
        # Comparing the owner that we saw makes one of several workers win.
        unchanged = outputs.c.owner.is_not_distinct_from(output.owner) & (outputs.c.state == "due")
        with database.write() as connection:
            if not connection.execute(
                update(outputs).where(own, unchanged, ended).values(owner=worker_id)
            ).rowcount:
                continue
        try:
            write_results(backend, output.job_id, output.location)
            outcome = {"state": "written", "error": None}
        except BatchlineError as error:
            log.warning("%s: %s", output.job_id, error)
            hopeless = isinstance(error, Damaged) or output.tries + 1 >= MAX_TRIES
            outcome = {
                "state": "failed" if hopeless else "due",
                "error": str(error),
                "tries": output.tries + 1,
            }
            outcome |= {"not_before": database.now + 2**output.tries}
        with database.write() as connection:  # a retry in the meantime has cleared the owner
            connection.execute(
                update(outputs).where(own, outputs.c.owner == worker_id).values(owner=None, **outcome)
            )
