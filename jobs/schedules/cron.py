"""Work out when a cron expression falls due."""

from collections.abc import Iterator
from datetime import datetime
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

from cronsim import CronSim, CronSimError

from ...storage.errors import Refused

_SHORTHANDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


def check_cron(cron: str, tz: str) -> tuple[str, str]:
    """Return the expression and the zone, in their usual spelling."""
    fields = _SHORTHANDS.get(cron.strip().lower(), cron).split()
    tz = check_zone(tz)
    if len(fields) != 5:
        raise Refused(f"--cron {cron!r} should have five fields: minute, hour, day, month and weekday.")
    try:
        next(ticks_after(" ".join(fields), tz, datetime.now().timestamp()))
    except (CronSimError, ValueError) as error:
        raise Refused(f"--cron {cron!r}: {error}.") from None
    except StopIteration:
        raise Refused(f"--cron {cron!r} never falls due.") from None
    return " ".join(fields), tz


def check_zone(tz: str) -> str:
    """Return a time zone's name in its usual spelling."""
    try:
        return ZoneInfo(next((zone for zone in available_timezones() if zone.lower() == tz.lower()), tz)).key
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise Refused(f"--tz {tz!r} is not a time zone. Name one like Europe/Berlin.") from None


def local_time(seconds: float, tz: str) -> datetime:
    return datetime.fromtimestamp(seconds, ZoneInfo(tz))


def ticks_after(cron: str, tz: str, seconds: float) -> Iterator[float]:
    # Started in the hour that repeats when the clocks go back, cronsim can name a moment that has passed.
    return (due for moment in CronSim(cron, local_time(seconds, tz)) if (due := moment.timestamp()) > seconds)
