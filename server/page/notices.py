"""Say what an action did, for as long as that is true.

A redirect names the action, and the words are chosen here. So a link cannot put words of its own on the page.
"""

from dataclasses import dataclass
from typing import Literal

from ...jobs.schedules.definitions import ScheduleReport
from ...jobs.watching.status import JobStatus
from ...storage.tables import ACTIVE


@dataclass(frozen=True)
class Notice:
    """Hold a line for the top of a page."""

    text: str
    tone: Literal["good", "warning", "bad", ""] = "good"


def of_job(done: str, job: JobStatus) -> Notice | None:
    is_active = job["status"] in ACTIVE
    match done:
        case "submitted" if is_active:
            return Notice("The job is submitted.")
        case "submitted-before":
            return Notice(
                "That form was submitted already, with the same file and options. This is its job.", ""
            )
        case "cancelled" if job["status"] == "cancelled":
            return Notice("The job is cancelled. The rows that it saved are kept, and Retry runs the others.")
        case "too-late" if not is_active:
            return Notice("The job had ended before it could be cancelled.", "")
        case "retried" if is_active:
            return Notice("The failed and missing rows are queued again.")
        case "nothing-to-retry" if not is_active:
            advice = "Rows that were refused at submission need mending in the file."
            return Notice(f"No row can run again. {advice}", "warning")
    return None


def of_schedule(done: str, schedule: ScheduleReport, due_at: str) -> Notice | None:
    """`due_at` is that of the tick which was fired."""
    name = schedule["name"]
    if done == ("paused" if schedule["paused"] else "resumed"):
        return Notice(f"The schedule {name} is {done}.")
    tick = next(iter(schedule["ticks"]), None)
    if done != "fired" or not tick or tick["due_at"] != due_at:
        return None
    match tick["outcome"]:
        case "skipped":
            return Notice(f"The schedule {name} did not run: its previous run was still going.", "warning")
        case "failed" | "no_input":
            return Notice(f"The schedule {name} could not run: {tick['detail']}", "bad")
        case "starting":
            return Notice(f"The schedule {name} is submitting its files.", "")
    return Notice(f"The schedule {name} is running.") if tick["job_statuses"].keys() & set(ACTIVE) else None
