"""Say how a job went, in a few lines and in an exit code."""

import json
from dataclasses import replace
from datetime import datetime

from ..engine.options import EngineOptions
from ..jobs.queue.lifecycle import FailureCause
from ..jobs.watching.status import JobStatus, PhaseStatus, RowCounts, TokenCounts
from ..jobs.webhooks.events import WebhookReport
from ..storage.tables import ACTIVE
from .labelling import decision_lines

SHOWN_CAUSES = 5
CUT_OFF = "cut off at max_tokens"
OPTION_CHARACTERS = 200


def summary(status: JobStatus) -> str:
    lines = [_rows_line(status)]
    if status["tokens"]["prompt"]:
        lines.append(_tokens_line(status))
    if seconds := status["device_seconds"]:
        lines[-1] += f" Used {_device_seconds(seconds)}."
    lines += [*map(_phase_line, status["phases"]), *decision_lines(status)]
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


def webhook_lines(status: JobStatus) -> list[str]:
    lines = [f"Webhook: {_describe_webhook(webhook)}" for webhook in status["webhooks"]]
    if status["notify"] and status["status"] in ACTIVE:
        lines.append(f"Webhook: to {status['notify']}, when the job ends")
    return lines


def _describe_webhook(webhook: WebhookReport) -> str:
    facts = [webhook["state"]]
    if tries := webhook["tries"]:
        facts.append("1 try" if tries == 1 else f"{tries} tries")
    else:
        facts.append("for a worker or a server with webhook_secret to send once any output is written")
    if webhook["next_try_at"]:
        facts.append(f"the next at {webhook['next_try_at']}")
    cause = f": {webhook['error']}" if webhook["error"] else ""
    return f"{webhook['type']} {webhook['id']} to {webhook['receiver']} ({', '.join(facts)}{cause})"


def options_line(status: JobStatus) -> list[str]:
    texts = {name: json.dumps(value, ensure_ascii=False) for name, value in status["options"].items()}
    cut = (
        f"  {name} = {text[:OPTION_CHARACTERS]}{'…' * (len(text) > OPTION_CHARACTERS)}"
        for name, text in texts.items()
    )
    return ["Options:", *cut, "History:"] if texts else []


def precision_advice(options: EngineOptions, device: str) -> list[str]:
    """Suggest a faster precision, if there is one, to a user who has left it to us."""
    if device != "cpu" or options.dtype != "auto" or options.quantize:
        return []
    if replace(options, dtype="fastest").precision(device) == options.precision(device):
        return []
    advice = "--dtype fastest would be much faster, with slightly different results."
    return [f"hint: this processor multiplies bfloat16, so {advice}"]


def failure_lines(failures: list[FailureCause]) -> list[str]:
    """Make a line for each cause of failure, given the commonest first."""
    lines = [f"  {_rows(failure.rows)}: {failure.example}" for failure in failures[:SHOWN_CAUSES]]
    if others := failures[SHOWN_CAUSES:]:
        lines.append(f"  {_rows(sum(failure.rows for failure in others))}: other causes")
    return ["Failures by cause:", *lines] if lines else []


def speed_line(status: JobStatus, tokens_before: TokenCounts, began: float) -> str | None:
    """Say how fast an ended job went, since `began` on the database's clock or since its model loaded."""
    times = _times(status)
    seconds = times[status["status"]] - max(times.get("model_loaded", began), began)
    prompt = status["tokens"]["prompt"] - tokens_before["prompt"]
    generated = status["tokens"]["completion"] - tokens_before["completion"]
    if not prompt or seconds <= 0:
        return None
    if not generated:
        return f"Speed: {prompt / seconds:,.0f} tokens/s of prompts."
    return f"Speed: {generated / seconds:,.0f} tokens/s generated, and {prompt / seconds:,.0f} tokens/s of prompts."


def exit_code(status: JobStatus) -> int:
    output = status["output"]
    if status["status"] != "finished" or (output and output["state"] == "failed"):
        return 1
    return 3 if status["rows"]["failed"] else 0


def _rows(count: int) -> str:
    return "1 row" if count == 1 else f"{count:,} rows"


def _device_seconds(seconds: float) -> str:
    return f"{seconds:,.{1 if seconds >= 1 else 3}f} device-seconds"


def _rows_line(status: JobStatus) -> str:
    others = f", one of {len(status['jobs']):,} jobs with this name. In all" if "jobs" in status else ""
    is_embedded = "embedder" in status["options"] and status["options"]["embedder"] == status["options"].get(
        "model"
    )
    cut = "too long for the model and labelled by their start" if is_embedded else CUT_OFF
    counts = f": {_counts(status['rows'], cut)}" if status["rows"]["total"] or not status["phases"] else ""
    if sum(bool(phase["rows"]["total"] and phase["model"]) for phase in status["phases"]) > 1:
        counts += ", counted over all phases"
    return f"{status['id']} {status['status']}{others}{counts}."


def _phase_line(phase: PhaseStatus) -> str:
    facts = [_counts(phase["rows"])] if phase["rows"]["total"] and phase["model"] else []
    facts += [f"{_rows(phase['table_rows'])} in its table"] if phase["state"] != "waiting" else []
    facts += [_device_seconds(phase["device_seconds"])] if phase["device_seconds"] else []
    return (
        f"  Phase {phase['name']} ({phase['kind']}) {phase['state']}{': ' * bool(facts)}{', '.join(facts)}."
    )


def _counts(rows: RowCounts, cut: str = CUT_OFF) -> str:
    counts = [f"{rows['succeeded']:,} of {rows['total']:,} rows succeeded"]
    kinds = {"failed": rows["failed"], cut: rows["truncated"], "reused": rows["reused"]}
    kinds |= {"repeats of other rows": rows["repeated"], "skipped": rows["skipped"]}
    counts += [f"{count:,} {what}" for what, count in kinds.items() if count]
    return ", ".join(counts)


def _tokens_line(status: JobStatus) -> str:
    tokens = status["tokens"]
    times = _times(status)
    seconds = times[status["status"]] - times.get("model_loaded", times["queued"])
    took = f", {seconds:,.1f} s after the model loaded" if seconds > 0 else ""
    prompts = f"{tokens['prompt']:,} prompt tokens ({tokens['cached']:,} cached)"
    return f"{prompts} and {tokens['completion']:,} generated{took}."


def _times(status: JobStatus) -> dict[str, float]:
    """Find when the job last reached each status."""
    return {event["status"]: datetime.fromisoformat(event["at"]).timestamp() for event in status["history"]}
