"""Define `batchline usage`, which sums what jobs have used."""

from contextlib import suppress
from datetime import datetime, timedelta

import click

from ...jobs import Client
from ...jobs.watching.usage import GROUPINGS, Since, Usage
from ..options import json_option
from ..terminal import say_json, say_table
from ..values import duration


def _when(text: str) -> Since:
    with suppress(ValueError, OverflowError):
        return timedelta(seconds=duration(text))
    with suppress(ValueError):
        return datetime.fromisoformat(text)
    raise ValueError(
        f"{text!r} should be an age such as 30d, a date such as 2026-03-01, or 2026-03-01T18:00."
    )


@click.command()
@click.option(
    "--by", type=click.Choice(list(GROUPINGS), case_sensitive=False), default="name", show_default=True
)
@click.option("--since", type=_when, metavar="WHEN", help="An age, as in 30d, or a date, as in 2026-03-01.")
@click.option("--tz", default="UTC", show_default=True, metavar="ZONE", help="Of the days, and of --since.")
@json_option
def usage(by: str, since: Since | None, tz: str, as_json: bool) -> None:
    """Sum the rows, tokens and device-hours of all jobs."""
    found = Client(click.get_current_context().obj).usage(by, since=since, tz=tz)
    if as_json:
        say_json(found)
        return
    lines = [(one["group"], _figures(one)) for one in found]
    if len(lines) > 1:
        lines.append(
            ("total", [sum(column) for column in zip(*(figures for _, figures in lines), strict=True)])
        )
    say_table(
        (by.upper(), "ROWS", "PROMPT TOKENS", "CACHED", "GENERATED", "DEVICE-HOURS"),
        ([group, *(f"{count:,}" for count in counts), f"{hours:,.4f}"] for group, (*counts, hours) in lines),
    )


def _figures(one: Usage) -> list[float]:
    tokens = one["tokens"]
    return [one["rows"], tokens["prompt"], tokens["cached"], tokens["completion"], one["device_hours"]]
