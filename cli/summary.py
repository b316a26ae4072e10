"""How a job went, in a few lines and in an exit code."""

from datetime import datetime

from ..jobs.queue.lifecycle import Failure
from ..jobs.queue.status import JobStatus, TokenCounts

SHOWN_CAUSES = 5


def summary(status: JobStatus) -> str:
    lines = [_rows_line(status)]
    if status["tokens"]["prompt"]:
        lines.append(_tokens_line(status))
    if status["error"]:
        lines.append(f"Error: {status['error']}")
    if status["waiting"]:
        lines.append(f"Waiting: {status['waiting']}")
    else:
        lines += [
            f"{one['worker']} leaves it to others: {one['reason']}"
            for one in status["declined"][:SHOWN_CAUSES]
        ]
    if output := status["output"]:
        state = f"{output['state']}: {output['error']}" if output["error"] else output["state"]
        lines.append(f"Output: {output['location']} ({state})")
    return "\n".join(lines)


def failure_lines(failures: list[Failure]) -> list[str]:
    """Given the commonest cause first."""
    lines = [f"  {_rows(failure.rows)}: {failure.example}" for failure in failures[:SHOWN_CAUSES]]
    if others := failures[SHOWN_CAUSES:]:
        lines.append(f"  {_rows(sum(failure.rows for failure in others))}: other causes")
    return ["Failures by cause:", *lines] if lines else []


def speed_line(status: JobStatus, tokens_before: TokenCounts, began: float) -> str | None:
    """Of the work on a job that has ended, since `began` on the database's clock or since its model loaded."""
    times = _times(status)
    seconds = times[status["status"]] - max(times.get("model_loaded", began), began)
    prompt = status["tokens"]["prompt"] - tokens_before["prompt"]
    generated = status["tokens"]["completion"] - tokens_before["completion"]
    if not prompt or seconds <= 0:
        return None
    return f"Speed: {generated / seconds:,.0f} tokens/s generated, and {prompt / seconds:,.0f} tokens/s of prompts."


def exit_code(status: JobStatus) -> int:
    output = status["output"]
    if status["status"] != "finished" or (output and output["state"] == "failed"):
        return 1
    return 3 if status["rows"]["failed"] else 0


def _rows(count: int) -> str:
    return "1 row" if count == 1 else f"{count:,} rows"


def _rows_line(status: JobStatus) -> str:
    rows = status["rows"]
    counts = [f"{rows['succeeded']:,} of {rows['total']:,} rows succeeded"]
    others = {"failed": rows["failed"], "cut off at max_tokens": rows["truncated"], "reused": rows["reused"]}
    counts += [f"{count:,} {what}" for what, count in others.items() if count]
    return f"{status['id']} {status['status']}: {', '.join(counts)}."


def _tokens_line(status: JobStatus) -> str:
    tokens = status["tokens"]
    times = _times(status)
    seconds = times[status["status"]] - times.get("model_loaded", times["queued"])
    took = f", {seconds:,.1f} s after the model loaded" if seconds > 0 else ""
    prompts = f"{tokens['prompt']:,} prompt tokens ({tokens['cached']:,} cached)"
    return f"{prompts} and {tokens['completion']:,} generated{took}."


def _times(status: JobStatus) -> dict[str, float]:
    """When the job last reached each status."""
    return {event["status"]: datetime.fromisoformat(event["at"]).timestamp() for event in status["history"]}
