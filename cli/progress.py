"""Show how far a job is, on standard error."""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeRemainingColumn

from ..jobs.watching.status import JobStatus
from .terminal import printable, say

LINE_SECONDS = 30  # between lines about one activity, where there is no terminal to draw a bar on
STUCK_SECONDS = 5  # for a worker that is only just starting


@dataclass(frozen=True)
class Activity:
    """Describe something that is going on, such as a download."""

    name: str
    done: int = 0
    total: int | None = None  # None if there is no telling
    detail: str = ""

    @property
    def line(self) -> str:
        return f"{self.name}: {self.detail}" if self.detail else self.name


class ProgressDisplay:
    """Draw a bar for each activity on a terminal. Elsewhere print lines, and none of them twice."""

    def __init__(self) -> None:
        console = Console(stderr=True)
        self.on_terminal = console.is_terminal
        self._bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=24),
            TextColumn("{task.fields[detail]}", markup=False),
            TimeRemainingColumn(compact=True),
            console=console,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
        )
        self._bar_of: dict[str, TaskID] = {}  # by activity's name
        self._printed_at: dict[str, float] = {}  # by activity's name
        self._printed: set[str] = set()

    def __enter__(self) -> Self:
        if self.on_terminal:
            self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self.on_terminal:
            self._bars.stop()

    def show(self, activities: list[Activity]) -> None:
        if self.on_terminal:
            self._draw(activities)
        else:
            self._print(activities)

    def tell(self, lines: list[str]) -> None:
        """Print a message that stays on the screen, unless it has been printed before."""
        for line in lines:
            if line not in self._printed:
                self._printed.add(line)
                self._bars.console.print(line, markup=False, highlight=False, soft_wrap=True)

    def _draw(self, activities: list[Activity]) -> None:
        for name in self._bar_of.keys() - {activity.name for activity in activities}:
            self._bars.remove_task(self._bar_of.pop(name))
        for activity in activities:
            if activity.name not in self._bar_of:
                name = printable(activity.name)
                self._bar_of[activity.name] = self._bars.add_task(
                    name, total=activity.total, completed=activity.done, detail=""
                )
            bar = self._bar_of[activity.name]
            self._bars.update(
                bar, completed=activity.done, total=activity.total, detail=printable(activity.detail)
            )

    def _print(self, activities: list[Activity]) -> None:
        now = time.monotonic()
        for activity in activities:
            due = (
                activity.name not in self._printed_at or now - self._printed_at[activity.name] > LINE_SECONDS
            )
            if due and activity.line not in self._printed:
                self._printed_at[activity.name] = now
                self._printed.add(activity.line)
                say(activity.line, err=True)


def rows_activity(status: JobStatus, unsaved: int = 0, tokens_per_second: float = 0) -> Activity:
    rows = status["rows"]
    name = "running" if status["status"] == "model_loaded" else status["status"]
    done, total = rows["succeeded"] + rows["failed"], rows["total"]
    if preparing := status["preparing"]:
        name, done, total = preparing["step"], preparing["done"], preparing["total"]
    done = min(done + unsaved, total)
    details = [f"{done:,} of {total:,} rows"]
    if tokens_per_second:
        details.append(f"{tokens_per_second:,.0f} tokens/s")
    if status["waiting"]:
        details.append(status["waiting"])
    return Activity(name, done, total, ", ".join(details))


def download_activity(model: str, done: int, total: int) -> Activity:
    unit, scale = ("MB", 1e6) if total >= 1e6 else ("kB", 1e3)
    detail = f"{done / scale:,.0f} of {max(total / scale, 1):,.0f} {unit}"
    return Activity(f"downloading {model}", done, total, detail)


def follow(statuses: Iterable[JobStatus], quiet: bool) -> JobStatus:
    """Show a job until it ends, and return its last status. If quiet, as for cron's mail, say only why it is stuck."""
    last = None
    moving_at = time.monotonic()
    with ProgressDisplay() as display:
        for last in statuses:
            if not last["stuck"]:
                moving_at = time.monotonic()
            if display.on_terminal or not quiet:
                display.show([rows_activity(last)])
            elif time.monotonic() - moving_at > STUCK_SECONDS:
                display.show([Activity(f"{last['id']} is waiting", detail=last["waiting"] or "")])
    assert last, "a job always has a status"
    return last
