"""Write a job's results to its output when it has ended. Any worker may do it, and doing it twice is harmless."""

import logging
from typing import Any

from sqlalchemy import ColumnElement, exists, select, update

from ...storage.database import Database, DatabaseRow
from ...storage.errors import Damaged, Refused
from ...storage.locations import absolute_output, is_s3
from ...storage.tables import ENDED, jobs, output_parts, outputs
from ..backend import Backend
from ..leases import Changes, Lease, LeaseHolder, is_current, is_free
from ..supervision import explain_failure
from .export import check_names, write_results

MAX_TRIES = 9  # with pauses that double from one second

_OF_OUTPUT = output_parts.c.job_id == outputs.c.job_id
_UNSTAGED = output_parts.c.name.is_(None)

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
    return absolute_output(output)


def any_due(database: Database) -> ColumnElement[bool]:
    """Say whether `deliver_due` has anything to do."""
    any_output = exists().where(_output_is_due(database), is_free(database, outputs))
    return any_output | exists().where(_part_is_due(database), is_free(database, output_parts))


def deliver_due(backend: Backend, worker_id: str) -> None:
    """Write the outputs that are due, and the parts of those that are folders, until others hold all that are left."""
    database, holder = backend.database, LeaseHolder(backend, worker_id)
    while database.value(select(any_due(database))):
        holder.work_through(outputs, _output_is_due(database), lambda output: _deliver(backend, output))
        holder.work_through(output_parts, _part_is_due(database), lambda part: _stage(backend, part))


def _may_be_written(database: Database) -> ColumnElement[bool]:
    job_has_ended = exists().where(jobs.c.id == outputs.c.job_id, jobs.c.status.in_(ENDED))
    return (outputs.c.state == "due") & (outputs.c.not_before < database.now) & job_has_ended


def _output_is_due(database: Database) -> ColumnElement[bool]:
    return _may_be_written(database) & ~exists().where(_OF_OUTPUT, _UNSTAGED)


def _part_is_due(database: Database) -> ColumnElement[bool]:
    return _UNSTAGED & exists().where(_OF_OUTPUT, _may_be_written(database))


def _deliver(backend: Backend, output: DatabaseRow) -> Changes:
    try:
        if output.location.endswith("/"):
            from .folders.sharing import take_turn  # which loads pyarrow

            if not take_turn(backend, output):
                return {}
        else:
            write_results(backend, [output.job_id], output.location)
    except Exception as error:
        return _failed_try(backend, output, error)
    return {"state": "written", "error": None}


def _stage(backend: Backend, part: DatabaseRow) -> Changes:
    """Stage a part of a folder. A failure counts as one try of the whole output."""
    from .folders.sharing import stage_part  # which loads pyarrow

    own = outputs.c.job_id == part.job_id
    for output in backend.database.rows(select(outputs).where(own)):  # unless the job has been deleted
        try:
            return stage_part(backend, output, part)
        except Exception as error:
            is_held = exists().where(is_current(output_parts, [Lease(output_parts, part.id, part.attempt)]))
            unchanged = own & (outputs.c.attempt == output.attempt) & (outputs.c.state == "due") & is_held
            backend.database.change(
                update(outputs).where(unchanged).values(_failed_try(backend, output, error))
            )
    return {}


def _failed_try(backend: Backend, output: DatabaseRow, error: Exception) -> dict[str, Any]:
    cause = explain_failure(backend, error)
    log.warning("%s: %s", output.job_id, cause)
    hopeless = isinstance(error, Damaged | Refused) or output.tries + 1 >= MAX_TRIES
    return {
        "state": "failed" if hopeless else "due",
        "error": cause,
        "tries": output.tries + 1,
        "not_before": backend.database.now + 2**output.tries,
    }
