"""Sum what jobs have used, as `batchline usage` shows it."""

from collections import Counter, defaultdict
from datetime import date, datetime, time, timedelta
from typing import Any, TypedDict
from zoneinfo import ZoneInfo

from sqlalchemy import func, select

from ...storage.database import Database
from ...storage.errors import Refused
from ...storage.tables import QUARTER_SECONDS, SPENT, usage
from ..schedules.cron import check_zone, local_time
from .status import TokenCounts

GROUPINGS = {"name": usage.c.name, "schedule": usage.c.schedule, "day": usage.c.quarter}

Since = date | datetime | timedelta  # a day's start, a moment, or an age


class Usage(TypedDict):
    """Hold what one group of jobs has used."""

    group: str | None  # a name, a schedule or a day. None for the jobs that have no name, or no schedule
    rows: int
    tokens: TokenCounts
    device_hours: float


def sum_usage(database: Database, by: str, since: Since | None, tz: str) -> list[Usage]:
    """Sum the entries from the quarter of an hour in which `since` falls. Days, and times with no zone, are in `tz`."""
    if by not in GROUPINGS:
        raise Refused(f"usage cannot be summed by {by!r}. Use one of {', '.join(GROUPINGS)}.")
    tz = check_zone(tz)
    sums = [func.sum(usage.c[name]).label(name) for name in ("rows", *SPENT)]
    query = select(GROUPINGS[by], *sums).group_by(GROUPINGS[by])
    if since is not None:
        query = query.where(usage.c.quarter >= int(_seconds_of(database, since, tz) // QUARTER_SECONDS))
    groups: dict[str | None, Counter[str]] = defaultdict(Counter)
    for group, *counts in database.rows(query):
        if by == "day":
            group = f"{local_time(group * QUARTER_SECONDS, tz):%Y-%m-%d}"
        groups[group].update(dict(zip(("rows", *SPENT), counts, strict=True)))
    return [_usage(group, groups[group]) for group in sorted(groups, key=lambda one: (one is None, one))]


def _seconds_of(database: Database, since: Since, tz: str) -> float:
    if isinstance(since, timedelta):
        return database.clock() - since.total_seconds()
    if not isinstance(since, date):
        raise Refused(f"since should be a date, a datetime or a timedelta, and is {since!r}.")
    moment = since if isinstance(since, datetime) else datetime.combine(since, time())
    return moment.replace(tzinfo=moment.tzinfo or ZoneInfo(tz)).timestamp()


def _usage(group: str | None, sums: dict[str, Any]) -> Usage:
    """Describe a group in plain numbers, since Postgres sums integers as decimals."""
    tokens = TokenCounts(
        prompt=int(sums["prompt_tokens"]),
        cached=int(sums["cached_tokens"]),
        completion=int(sums["completion_tokens"]),
    )
    return Usage(
        group=group, rows=int(sums["rows"]), tokens=tokens, device_hours=sums["device_seconds"] / 3600
    )
