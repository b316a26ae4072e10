"""Choose the rows of an ended job that `retry` runs again, and the options that they run with."""

from functools import partial
from typing import Any

from sqlalchemy import select

from ...storage.database import DatabaseRow
from ...storage.errors import Damaged, Refused
from ...storage.tables import COUNTERS, TOKEN_COUNTERS, parts, shards
from ..backend import Backend
from ..protocol.endings import is_cut_off
from ..protocol.options import JobOptions
from ..protocol.parameters import overlay_parameters, stated
from ..queue.lifecycle import Reopening, find_job, reopen, retriable_shards
from ..queue.shards import Entry, Part, PartRecord, read_entries
from ..queue.waking import wake_workers
from ..results.outcomes import ending_in


def retry(backend: Backend, job_id: str, parameters: dict[str, Any]) -> int:
    """Queue the rows that failed, are missing, or lie in a damaged part, and return how many there are.

    They run with these parameters over the job's own. Given `max_tokens`, the rows that were cut off run too.
    """
    columns = [parts.c[name] for name in ("id", "shard_id", "key", "sha256", "holds_lines", *COUNTERS)]
    with backend.database.read() as connection:
        job = find_job(connection, job_id)
        recorded = connection.execute(
            select(*columns, shards.c.phase).join(shards).where(retriable_shards(job_id))
        ).all()
    options, then = _with_parameters(job.options, parameters), None
    if job.options.get("phases"):  # only the phases that have rows to run again get the parameters
        from .pipelines.restarting import restart_from  # which loads pyarrow

        options = job.options
        then = partial(restart_from, job_id=job_id, options=JobOptions(**options), parameters=parameters)
    replaced: list[tuple[DatabaseRow, PartRecord | None]] = []
    for part in recorded if job.ended_at else ():
        entries = None if part.failed else _read_if_intact(backend, part)
        if not entries:
            replaced.append((part, None))
        elif part.truncated and "max_tokens" in stated(parameters):
            replaced.append((part, _without_cut_rows(backend, job_id, part, entries)))
    if rows := reopen(backend, job_id, Reopening(job.ended_at, options, replaced, then)):
        wake_workers(backend, job_id)
    return rows


def _with_parameters(stored: dict[str, Any], parameters: dict[str, Any]) -> dict[str, Any]:
    if not parameters:
        return stored
    if "model" in parameters:
        raise Refused("a job keeps its model, so that its results are all of one. Submit a new job.")
    changed = stored | {"set": overlay_parameters(stored.get("set", {}), parameters)}
    if "max_tokens" in stated(parameters):  # or a question's own limit would come before it
        questions = stored.get("questions", {})
        changed["questions"] = {name: one | {"max_tokens": None} for name, one in questions.items()}
    return JobOptions.checked(changed).stored()


def _read_if_intact(backend: Backend, part: DatabaseRow) -> list[Entry] | None:
    try:
        return read_entries(backend.store, part.key, part.sha256)
    except Damaged:
        return None


def _without_cut_rows(
    backend: Backend, job_id: str, old: DatabaseRow, entries: list[Entry]
) -> PartRecord | None:
    """Store a part with the rows of an old one that were not cut off. It takes over the tokens that all have used."""
    part = Part(job_id)
    for entry in entries:
        dialect, ending = ending_in(entry.json, old.holds_lines)
        if not is_cut_off(ending):
            part.add(entry, dialect, ending)
    if not part.entries:
        return None
    # A part does not say which of its rows were reused or repeated.
    shared = {name: min(getattr(old, name), len(part.entries)) for name in ("reused", "repeated")}
    part.count(**shared, **{name: getattr(old, name) for name in TOKEN_COUNTERS})
    return part.write(backend.store)
