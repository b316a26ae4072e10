"""Decide whether an answer can be used. One that cannot fails its row, wherever the row's dialect is our own."""

from ...engine.requests import Choice, Refusal, Request, Result, RowError, Sampling
from ...engine.requests.tasks import Generate

_RAISE_THE_LIMIT = (
    "Raise it with --set max_tokens=N. `batchline retry` takes that too, and runs only such rows."
)
_WITHHELD = {  # by the reason that another engine gives for the answer's end
    "content_filter": "the engine's content filter stopped the answer",
    "refusal": "the model refused to answer",
}


def why_unusable(request: Request, result: Result) -> RowError | None:
    """Return the error of the first choice that was withheld, or cut off where that spoils it."""
    task = request.task
    if not isinstance(task, Generate) or task.max_tokens == 0:
        return None
    for choice in result.get("choices", ()):
        if problem := _WITHHELD.get(choice["finish_reason"]):
            said = f": {choice['text'][:200]!r}" if choice["text"] else ""
            return Refusal(f"{problem}{said}.", code=choice["finish_reason"]).error
        if part := _unfinished_part(task, bool(request.input.messages), choice):
            return Refusal(
                _explain(part, task, request.sampling, choice, result.get("limited_by")),
                "max_tokens",
                "cut_off",
            ).error
    return None


def _unfinished_part(task: Generate, is_chat: bool, choice: Choice) -> str | None:
    is_cut = choice["finish_reason"] == "length"
    if choice.get("unfinished_thinking"):
        return "the thinking"
    is_calling = "tool_calls" in choice or task.tool_use.is_required
    if choice.get("unfinished_call") or (is_cut and is_calling):
        return "the tool call"
    if is_cut and task.grammar:
        return "the structured answer"
    # A base model never ends a bare prompt's text by itself, so there the default limit is how it ends.
    return "the answer" if is_cut and is_chat and task.fit_context else None


def _explain(part: str, task: Generate, sampling: Sampling, choice: Choice, limited_by: str | None) -> str:
    if stop := choice.get("stop_string"):
        return f"{part} was cut off by the stop string {stop[:60]!r}. Remove that stop."
    if choice["finish_reason"] != "length":
        return f"the output ended before {part} did."
    if limited_by:
        return f"{part} was cut off by the worker's {limited_by}. Raise that."
    if not task.fit_context:
        return f"{part} was cut off at max_tokens ({task.max_tokens:,}). {_RAISE_THE_LIMIT}"
    tokens = len(choice["token_ids"])  # another engine gives none
    if "max_tokens" not in sampling.checkpoint_defaults and 0 < tokens < (task.max_tokens or 0):
        advice = "Shorten the prompt, or accept a cut answer by stating its length with --set max_tokens=N."
        return f"{part} was cut off after {tokens:,} tokens, where the context ends. {advice}"
    return f"{part} was cut off at the default max_tokens ({tokens or task.max_tokens:,}). {_RAISE_THE_LIMIT}"
