"""Work out how fast a job goes: now, on average, and over its life. All of it comes from the database."""

from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise

from sqlalchemy import ColumnElement, Connection, func, select

from ...storage.database import timestamp
from ...storage.tables import ACTIVE, parts, shards
from .status import JobStatus

RECENT_SECONDS = 60  # over which a running job's rate is taken
MOST_INTERVALS = 60
LEAST_INTERVAL_SECONDS = 6  # a worker saves every few seconds, so shorter ones would show only that rhythm

_ROWS = func.sum(parts.c.succeeded + parts.c.failed)
_TOKENS = func.sum(parts.c.prompt_tokens - parts.c.cached_tokens + parts.c.completion_tokens)


@dataclass(frozen=True)
class Pace:
    """Hold the last minute's rates, or the average ones once the job has ended. Cached tokens do not count."""

    rows_per_second: float
    tokens_per_second: float
    seconds_left: float | None


@dataclass(frozen=True)
class Interval:
    """Hold one bar of a job's chart."""

    start: str
    seconds: float
    rows_per_second: float
    tokens_per_second: float


def seconds_of(stamp: str) -> float:
    """Undo `timestamp`."""
    return datetime.fromisoformat(stamp).timestamp()


def pace_of(connection: Connection, job: JobStatus, now: float) -> Pace | None:
    """Work out a job's pace, or None if it has computed nothing, or is running and has saved nothing lately."""
    if job["status"] == "queued":
        return None
    return _recent_pace(connection, job, now) if job["status"] in ACTIVE else _average_pace(job)


def _recent_pace(connection: Connection, job: JobStatus, now: float) -> Pace | None:
    since = max(now - RECENT_SECONDS, seconds_of(job["history"][-1]["at"]))
    rows, tokens = connection.execute(select(_ROWS, _TOKENS).join(shards).where(_saved(job, since))).one()
    if not rows or now <= since:
        return None
    rate = int(rows) / (now - since)
    left = job["rows"]["total"] - job["rows"]["succeeded"] - job["rows"]["failed"]
    return Pace(
        rate,
        int(tokens) / (now - since),
        left / rate if _knows_its_rows(job) and not job["waiting"] else None,
    )


def _knows_its_rows(job: JobStatus) -> bool:
    """Say whether a job has all the rows that it will ask about. A later phase's are not known until they come."""
    if job["preparing"] and not job["rows"]["succeeded"]:
        return False
    kinds = [phase["kind"] for phase in job["phases"] if phase["state"] != "finished"]
    return not kinds or (kinds[0] == "ask" and set(kinds[1:]) <= {"sql"})


def _average_pace(job: JobStatus) -> Pace | None:
    seconds = _seconds_in(job, "model_loaded") or _seconds_in(job, "initialized")
    rows = job["rows"]["succeeded"] - job["rows"]["skipped"]
    if not seconds or not rows:
        return None
    tokens = job["tokens"]["prompt"] - job["tokens"]["cached"] + job["tokens"]["completion"]
    return Pace(rows / seconds, tokens / seconds, None)


def _seconds_in(job: JobStatus, status: str) -> float:
    """Add up a job's time in a status. One that was retried has been in it more than once."""
    history = job["history"]
    return sum(
        seconds_of(following["at"]) - seconds_of(event["at"])
        for event, following in pairwise(history)
        if event["status"] == status
    )


def chart_of(connection: Connection, job: JobStatus, now: float) -> list[Interval]:
    """Divide a job's time from its first model's load into equal intervals. List none if no worker saved a row."""
    first_at = {event["status"]: event["at"] for event in reversed(job["history"])}
    if not (began := first_at.get("model_loaded") or first_at.get("initialized")):
        return []
    start = seconds_of(began)
    end = now if job["status"] in ACTIVE else seconds_of(job["history"][-1]["at"])
    count = max(1, min(int((end - start) / LEAST_INTERVAL_SECONDS), MOST_INTERVALS))
    width = max(end - start, 0.001) / count
    place = func.floor((parts.c.saved_at - start) / width).label("place")
    sums = select(place, _ROWS, _TOKENS).join(shards).where(_saved(job, 0)).group_by("place")
    rows = [0] * count
    tokens = [0] * count
    for found, more_rows, more_tokens in connection.execute(sums):
        index = max(0, min(int(found), count - 1))  # the last part is saved at the very end
        rows[index] += int(more_rows)
        tokens[index] += int(more_tokens)
    if not any(rows):
        return []
    return [
        Interval(timestamp(start + index * width), width, rows[index] / width, tokens[index] / width)
        for index in range(count)
    ]


def _saved(job: JobStatus, since: float) -> ColumnElement[bool]:
    return (shards.c.job_id == job["id"]) & (parts.c.saved_at >= since)
