"""Showing how far a job is, on standard error."""

import time
from collections.abc import Iterable
from datetime import datetime
from typing import Any, Self

from .terminal import printable, say

LINE_SECONDS = 30  # between lines, where there is no terminal to draw a bar on


class Bars:
    def __init__(self) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

        console = Console(stderr=True)
        texts = [TextColumn(f"{{task.{name}}}", markup=False) for name in ("description", "fields[detail]")]
        columns = (texts[0], BarColumn(bar_width=24), texts[1], TimeRemainingColumn(compact=True))
        self.drawn = console.is_terminal
        self._progress = Progress(
            *columns, console=console, transient=True, refresh_per_second=4, redirect_stdout=False
        )
        self._task: tuple[str, Any] | None = None
        self._said = 0.0

    def __enter__(self) -> Self:
        if self.drawn:
            self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self.drawn:
            self._progress.stop()

    def show(self, phase: str, done: int = 0, total: int | None = None, detail: str = "") -> None:
        if not self._task or self._task[0] != phase:
            if self._task:
                self._progress.remove_task(self._task[1])
            self._task, self._said = (
                (phase, self._progress.add_task(printable(phase), total=total, completed=done, detail="")),
                0,
            )
        self._progress.update(self._task[1], completed=done, total=total, detail=printable(detail))
        if not self.drawn and (not self._said or time.monotonic() - self._said > LINE_SECONDS):
            self._said = time.monotonic()
            say(f"{phase}: {detail}" if detail else phase, err=True)

    def show_rows(
        self, status: dict[str, Any], unsaved: int = 0, tokens_per_second: float | None = None
    ) -> None:
        rows = status["rows"]
        done = min(rows["succeeded"] + rows["failed"] + unsaved, rows["total"])
        details = [f"{done:,} of {rows['total']:,} rows"]
        details += [f"{tokens_per_second:,.0f} tokens/s"] if tokens_per_second else []
        details += [status["waiting"]] if status["waiting"] else []
        self.show(
            "running" if status["status"] == "model_loaded" else status["status"],
            done,
            rows["total"],
            ", ".join(details),
        )


def follow(statuses: Iterable[dict[str, Any]], quiet: bool) -> dict[str, Any]:
    """Returns the last status. Quiet, it writes nothing unless to a terminal, since cron mails every line."""
    status: dict[str, Any] = {}
    with Bars() as bars:
        for status in statuses:
            if bars.drawn or not quiet:
                bars.show_rows(status)
    return status


def summary(status: dict[str, Any]) -> str:
    rows, tokens = status["rows"], status["tokens"]
    counts = [f"{rows['succeeded']:,} of {rows['total']:,} rows succeeded"]
    counts += [
        f"{rows[name]:,} {word}"
        for name, word in (("failed", "failed"), ("truncated", "cut off at max_tokens"), ("reused", "reused"))
        if rows[name]
    ]
    lines = [f"{status['id']} {status['status']}: {', '.join(counts)}."]
    if tokens["prompt"]:
        prompts = f"{tokens['prompt']:,} prompt tokens ({tokens['cached']:,} cached)"
        times = {event["status"]: datetime.fromisoformat(event["at"]) for event in status["history"]}
        seconds = (times[status["status"]] - times.get("model_loaded", times["queued"])).total_seconds()
        took = f", {seconds:,.1f} s after the model loaded" if seconds > 0 else ""
        lines.append(f"{prompts} and {tokens['completion']:,} generated{took}.")
    lines += [f"{name.capitalize()}: {status[name]}" for name in ("error", "waiting") if status[name]]
    if output := status["output"]:
        lines.append(
            f"Output: {output['location']} ({output['state']}{': ' * bool(output['error'])}{output['error'] or ''})"
        )
    return "\n".join(lines)


def exit_code(status: dict[str, Any]) -> int:
    if status["status"] != "finished" or (status["output"] or {}).get("state") == "failed":
        return 1
    return 3 if status["rows"]["failed"] else 0
