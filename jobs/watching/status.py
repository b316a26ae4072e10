"""Describe a job as `status` and `list` show it. The TypedDicts here are the JSON that docs/commands.md promises."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NotRequired, TypedDict

from sqlalchemy import Connection, Row, Select, exists, select

from ...storage.database import Database, timestamp
from ...storage.tables import ACTIVE, events, job_models, jobs, outputs, phases, shards
from ..leases import is_free
from ..phases.cascade import DECISION, CascadeDecision
from ..phases.learning.kinds import HEAD, LEARNING, PREPARING, PROMPTED, CrossValidation
from ..protocol.options import INTERNAL
from ..queue import declines
from ..queue.lifecycle import find_job
from ..queue.roster import living
from ..queue.worker_state import WorkerState
from ..webhooks.events import WebhookReport, reports_by_job, shown_receiver

JOBS_AT_ONCE = 500  # described by one set of queries
SHOWN_WORKERS = 5
_WORST_FIRST = (*ACTIVE, "failed", "cancelled", "finished")


class StatusEvent(TypedDict):
    """Say when the job reached one status."""

    status: str
    at: str


class JobModel(TypedDict):
    """Hold a model that the job names, and the weights that it is pinned to once a worker has taken it."""

    name: str
    commit: str | None
    precision: str | None


class Output(TypedDict):
    """Say where a worker writes the results when the job has ended."""

    location: str
    state: str  # "due", "written" or "failed"
    error: str | None


class DeclinedBy(TypedDict):
    worker: str
    reason: str


class RowCounts(TypedDict):
    """Count a job's rows. Truncated, reused, repeated and skipped ones are among those that succeeded."""

    total: int
    succeeded: int
    failed: int
    truncated: int
    reused: int
    repeated: int  # equal to another row of the job, and not computed again
    skipped: int


class TokenCounts(TypedDict):
    """Count the tokens of the saved rows. Cached ones are among the prompts'."""

    prompt: int
    cached: int
    completion: int


class PhaseStatus(TypedDict):
    """Say how far one phase of a pipeline has come."""

    name: str
    kind: str  # "ask", "sql", "chunk" or "reduce"
    state: str  # "waiting", "running" or "finished"
    model: str | None  # that it asks
    rows: (
        RowCounts  # that it has been given to ask about so far. For a query or chunks, those that it has made
    )
    table_rows: int
    tokens: TokenCounts
    device_seconds: float | None


class Preparation(TypedDict):
    """Say what a job is doing before its own rows run, and how many rows of that it has done."""

    step: str
    done: int
    total: int


class JobStatus(TypedDict):
    """Hold what `status --json` prints, and `Client.status` returns."""

    id: str
    name: str | None
    status: str
    error: str | None
    waiting: str | None  # why no worker is computing its rows
    stuck: bool  # it will wait until someone starts or mends a worker
    declined: list[DeclinedBy]  # the living workers that leave some of its rows to others
    input: str
    output: Output | None
    notify: str | None  # its URL, without the path and the query
    webhooks: list[WebhookReport]  # one for each time that it has ended
    queue: str
    priority: int
    seed: int
    models: list[JobModel]
    rows: RowCounts
    tokens: TokenCounts
    # This is its share of its workers' devices, or None if its release did not measure them.
    device_seconds: float | None
    history: list[StatusEvent]
    options: dict[str, Any]  # those that differ from their defaults
    cascade: CascadeDecision | None  # None until its threshold is chosen
    cross_validation: list[CrossValidation]  # of each question that has examples, once they have been tried
    preparing: Preparation | None
    phases: list[PhaseStatus]  # those that its task lists
    jobs: NotRequired[list[str]]  # for a name that stands for several jobs: all their ids


def job_status(database: Database, job_id: str) -> JobStatus:
    with database.read() as connection:
        [status] = describe_jobs(connection, database, [find_job(connection, job_id)])
    return status


def joint_status(database: Database, job_ids: list[str]) -> JobStatus:
    """Describe several jobs as one: as the job that is furthest from having gone well, with the counts of all."""
    if len(job_ids) == 1:
        return job_status(database, job_ids[0])
    statuses = _describe_all(database, select(jobs).where(jobs.c.id.in_(job_ids)))

    def distance(status: JobStatus) -> tuple[bool, int, bool]:
        is_unwritten = bool(status["output"] and status["output"]["state"] == "failed")
        return is_over(status), _WORST_FIRST.index(status["status"]), not is_unwritten

    rows = _sums(RowCounts, [one["rows"] for one in statuses])
    tokens = _sums(TokenCounts, [one["tokens"] for one in statuses])
    worst = min(statuses, key=distance)
    each_phase = zip(worst["phases"], *(one["phases"] for one in statuses), strict=False)
    return {
        **worst,
        "rows": rows,
        "tokens": tokens,
        "device_seconds": _seconds(one["device_seconds"] for one in statuses),
        "phases": [_joint_phase(shown, every) for shown, *every in each_phase],
        "jobs": job_ids,
    }


def _joint_phase(shown: PhaseStatus, every: list[PhaseStatus]) -> PhaseStatus:
    return {
        **shown,
        "rows": _sums(RowCounts, [one["rows"] for one in every]),
        "table_rows": sum(one["table_rows"] for one in every),
        "tokens": _sums(TokenCounts, [one["tokens"] for one in every]),
        "device_seconds": _seconds(one["device_seconds"] for one in every),
    }


def _seconds(each: Iterable[float | None]) -> float | None:
    """Sum some device-seconds to the millisecond, unless any of them is unknown."""
    listed = list(each)
    return None if None in listed else round(sum(filter(None, listed), 0.0), 3)


def _sums(kind: type, counts: Sequence[Mapping[Any, Any]]) -> Any:
    return {name: sum(one[name] for one in counts) for name in kind.__annotations__}


def list_jobs(database: Database, status: str | None, limit: int | None) -> list[JobStatus]:
    query = select(jobs).where(jobs.c.expires_at.is_(None)).order_by(jobs.c.created_at.desc(), jobs.c.id)
    if status:
        query = query.where(jobs.c.status == status)
    return _describe_all(database, query.limit(limit))


def _describe_all(database: Database, query: Select[*tuple[Any, ...]]) -> list[JobStatus]:
    described = []
    with database.read() as connection:
        found = connection.execute(query).all()
        for start in range(0, len(found), JOBS_AT_ONCE):
            described += describe_jobs(connection, database, found[start : start + JOBS_AT_ONCE])
    return described


def is_over(status: JobStatus) -> bool:
    """Say whether the job has ended, and nobody is still to write its output."""
    output = status["output"]
    return status["status"] not in ACTIVE and not (output and output["state"] == "due")


def describe_jobs(connection: Connection, database: Database, found: Sequence[Row[Any]]) -> list[JobStatus]:
    ids = [job.id for job in found]
    history = defaultdict(list)
    for event in connection.execute(select(events).where(events.c.job_id.in_(ids)).order_by(events.c.id)):
        history[event.job_id].append(StatusEvent(status=event.status, at=timestamp(event.at)))
    models = defaultdict(list)
    named = select(job_models).where(job_models.c.job_id.in_(ids)).order_by(job_models.c.id)
    for model in connection.execute(named):
        models[model.job_id].append(
            JobModel(name=model.model, commit=model.commit, precision=model.precision)
        )
    written = {
        output.job_id: Output(location=output.location, state=output.state, error=output.error)
        for output in connection.execute(select(outputs).where(outputs.c.job_id.in_(ids)))
    }
    every_phase, live = defaultdict(list), defaultdict(list)
    columns = [column for column in phases.c if column is not phases.c.table_schema]
    for phase in connection.execute(
        select(*columns).where(phases.c.job_id.in_(ids)).order_by(phases.c.number)
    ):
        every_phase[phase.job_id].append(phase)
        if phase.state != "superseded":
            live[phase.job_id].append(phase)
    notified = reports_by_job(connection, [job.id for job in found if job.notify])
    waits = _why_waiting(connection, database, [job for job in found if job.status in ACTIVE])
    return [
        JobStatus(
            id=job.id,
            name=job.given_name,
            status=job.status,
            error=job.error,
            waiting=waits[job.id].reason,
            stuck=waits[job.id].stuck,
            declined=waits[job.id].declined,
            input=job.name,
            output=written.get(job.id),
            notify=shown_receiver(job.notify),
            webhooks=notified.get(job.id, []),
            queue=job.queue,
            priority=job.priority,
            seed=job.seed,
            models=models[job.id],
            rows=_sums(RowCounts, [one._mapping for one in live[job.id] if one.kind not in PREPARING]),
            tokens=TokenCounts(
                prompt=job.prompt_tokens, cached=job.cached_tokens, completion=job.completion_tokens
            ),
            device_seconds=_seconds([job.device_seconds]),
            history=history[job.id],
            options={name: value for name, value in job.options.items() if name not in INTERNAL},
            cascade=next((one.note for one in live[job.id] if one.kind == DECISION), None),
            cross_validation=[
                report for one in live[job.id] if one.kind in (HEAD, PROMPTED) for report in one.note or ()
            ],
            preparing=_preparation(live[job.id]) if job.status in ACTIVE else None,
            phases=_phase_statuses(job, every_phase[job.id]),
        )
        for job in found
    ]


def _preparation(live: list[Row[Any]]) -> Preparation | None:
    """Describe the first phase of learning that has rows left to run, or else the last that has run."""
    begun = [
        Preparation(step=PREPARING[phase.kind], done=phase.succeeded + phase.failed, total=phase.total)
        for phase in live
        if phase.kind in PREPARING and phase.total
    ]
    return next((one for one in begun if one["done"] < one["total"]), begun[-1] if begun else None)


def _phase_statuses(job: Row[Any], found: list[Row[Any]]) -> list[PhaseStatus]:
    """Describe the phases of a pipeline. What one has cost includes the cost of those that a retry replaced by it."""
    statuses = []
    for stated in job.options.get("phases", ()):
        namesakes = [phase for phase in found if phase.name == stated["name"]]
        phase = namesakes[-1]
        asks = phase.kind in ("ask", "reduce")
        made = {} if asks else {"total": phase.table_rows, "succeeded": phase.table_rows}
        tokens = {
            name: sum(getattr(one, f"{name}_tokens") for one in namesakes)
            for name in TokenCounts.__annotations__
        }
        has_begun = phase.total or phase.table_rows or (phase.owner and job.status in ACTIVE)
        statuses.append(
            PhaseStatus(
                name=phase.name,
                kind=phase.kind,
                state="finished" if phase.state == "filed" else "running" if has_begun else "waiting",
                model=phase.options.get("model") if asks else None,
                rows=_sums(RowCounts, [{**phase._mapping, **made}]),
                table_rows=phase.table_rows,
                tokens=_sums(TokenCounts, [tokens]),
                device_seconds=_seconds(one.device_seconds for one in namesakes),
            )
        )
    return statuses


@dataclass(frozen=True)
class _Wait:
    """Say why a job is not being computed, if it is not."""

    reason: str | None = None
    stuck: bool = False
    declined: list[DeclinedBy] = field(default_factory=list)


def _why_waiting(connection: Connection, database: Database, active: list[Row[Any]]) -> dict[str, _Wait]:
    waits: dict[str, _Wait] = defaultdict(_Wait)
    if not active:
        return waits
    ids = [job.id for job in active]
    workers = living(connection, database)
    declined = declines.reasons(connection, ids)
    leased = exists().where(
        shards.c.job_model_id == job_models.c.id, shards.c.open, ~is_free(database, shards)
    )
    computed = set(
        connection.scalars(select(job_models.c.job_id).where(job_models.c.job_id.in_(ids), leased))
    )
    planned = select(phases.c.job_id).where(phases.c.job_id.in_(ids), ~is_free(database, phases))
    computed.update(
        connection.scalars(planned.where(phases.c.kind.in_(("sql", "chunk", "reduce", *LEARNING))))
    )
    for job in active:
        serving = [worker for worker in workers if worker.serves(job.queue, job.id, bool(job.run_key))]
        if troubled := [worker for worker in serving if job.id in worker.jobs and worker.problem]:
            waits[job.id] = _Wait(f"{troubled[0].id} keeps trying: {troubled[0].problem}")
        elif job.id not in computed:
            waits[job.id] = _wait_for(job, serving, declined)
        for worker in serving:
            if reason := declined.get((job.id, worker.id)):
                waits[job.id].declined.append(DeclinedBy(worker=worker.id, reason=reason))
    return waits


def _wait_for(job: Row[Any], workers: list[WorkerState], declined: dict[tuple[str, str], str]) -> _Wait:
    if not workers and job.run_key:
        return _Wait(
            "it belongs to a `batchline run` that has stopped. The same command resumes it.", stuck=True
        )
    if not workers:
        advice = f"Start one with `batchline worker --queue {job.queue}`."
        return _Wait(f"no worker serves the queue {job.queue!r}. {advice}", stuck=True)
    workers.sort(key=lambda worker: (job.id, worker.id) not in declined)
    reasons = [
        _why_not(worker, job.id, declined.get((job.id, worker.id))) for worker in workers[:SHOWN_WORKERS]
    ]
    if len(workers) > SHOWN_WORKERS:
        reasons.append(f"and {len(workers) - SHOWN_WORKERS} more workers")
    return _Wait("; ".join(reasons), stuck=(job.id, workers[-1].id) in declined)


def _why_not(worker: WorkerState, job_id: str, declined_for: str | None) -> str:
    if declined_for:
        return f"{worker.id} leaves it alone: {declined_for}"
    if worker.problem:
        return f"{worker.id} keeps trying: {worker.problem}"
    if worker.jobs and job_id not in worker.jobs:
        return f"{worker.id} is busy with {worker.jobs[0]}"
    return f"{worker.id} is {worker.activity}"
