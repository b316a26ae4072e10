"""Answer requests while the caller waits. Each is a job of one row, which is never listed."""

import hashlib
import io
import json
from collections.abc import Collection
from typing import Any

from sqlalchemy import delete, select

from ...engine.requests import Refusal
from ...storage.tables import jobs, unfiled
from ..backend import Backend
from ..phases.aliases import resolve_for_caller
from ..phases.submission import submit
from ..protocol.endings import Failed
from ..protocol.json_codec import MAX_LINE, Json, encode
from ..protocol.options import JobOptions
from ..protocol.rows import parse_row
from ..queue import declines
from ..queue.lifecycle import unfile
from ..queue.roster import living
from ..queue.shards import prefix_of
from ..queue.waking import wake_workers
from ..results.merging import outcomes
from ..results.outcomes import Outcome
from ..sources.records import Warnings
from ..sources.source import Source
from ..sources.spooling import held_file

GRACE_SECONDS = 10  # after its time is up, for its own server to remove it


def ask(backend: Backend, url: str, body: dict[str, Any], options: JobOptions, seconds: float) -> str:
    """Queue a request as a job and return its id, or raise a Refusal."""
    row = {"custom_id": "direct", "url": url, "body": body}
    line = encode(row)
    if len(line) > MAX_LINE:
        raise Refusal(f"the request is over the limit of {MAX_LINE:,} bytes.", code="row_too_large")
    resolve_for_caller(parse_row(row, options).model, backend.settings.aliases)
    source = Source(
        "request.jsonl", [held_file("request.jsonl", io.BytesIO(line))], hashlib.sha256(line).hexdigest
    )
    expires_at = backend.database.now + seconds + GRACE_SECONDS
    job_id = submit(
        backend, source, options, Warnings(url), resolve=resolve_for_caller, expires_at=expires_at
    )
    wake_workers(backend, job_id)
    return job_id


def answers(backend: Backend, job_ids: Collection[str]) -> dict[str, Json | Refusal]:
    """Read the answers of those of these jobs that have ended."""
    ended = backend.database.column(
        select(jobs.c.id).where(jobs.c.id.in_(job_ids), jobs.c.ended_at.is_not(None))
    )
    return {job_id: _answer_in(row) for job_id in ended for row in outcomes(backend, job_id)}


def _answer_in(row: Outcome) -> Json | Refusal:
    if not isinstance(row.ending, Failed):
        body = json.loads(row.shown())["response"]["body"]  # an error, if its dialect cannot show the answer
        return Refusal(body["error"]["message"], "tools", "server_error") if body.get("error") else body
    error = row.ending.error
    if row.ending.ran:
        return Refusal(error["message"], error["param"], error["code"])
    # The row never ran. Only a model that cannot be had is the caller's doing.
    if error["code"] == "model_not_available":
        return Refusal(error["message"], "model", error["code"])
    return Refusal(error["message"], None, "server_error")


def hopeless(backend: Backend, job_ids: Collection[str], queue: str) -> dict[str, Refusal]:
    """Find which of these jobs no living worker will take, and why."""
    with backend.database.read() as connection:
        workers = [
            worker for worker in living(connection, backend.database) if worker.serves(queue, "", False)
        ]
        declined = declines.reasons(connection, job_ids)
    if not workers:
        return dict.fromkeys(job_ids, Refusal(f"no worker serves the queue {queue!r}.", code="no_worker"))
    return {
        job_id: Refusal(
            f"no worker takes it: {declined[job_id, workers[0].id]}.", "model", "model_not_available"
        )
        for job_id in job_ids
        if all((job_id, worker.id) in declined for worker in workers)
    }


def forget(backend: Backend, job_ids: Collection[str]) -> None:
    """Delete these jobs, whether they have ended or not. A worker drops the rows of a job that has gone."""
    with backend.database.write() as connection:
        locked = connection.execute(
            select(jobs).where(jobs.c.id.in_(job_ids)).order_by(jobs.c.id).with_for_update()
        ).all()
        if locked:
            unfile(connection, backend.database, locked)
    for job in locked:
        backend.store.clear(prefix_of(job.id))
    if settled := [job.id for job in locked if job.succeeded]:  # no part of these is still on its way
        backend.database.change(delete(unfiled).where(unfiled.c.job_id.in_(settled)))
