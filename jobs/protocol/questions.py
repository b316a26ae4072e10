"""From a row to the requests that answer it, and from their results to the row's.

Most rows are one request. A task's row is one for each question, and `--calibrate blank` adds one for each list of
labels, with the template's columns left blank.
"""

from dataclasses import dataclass, replace

from ...engine.requests import Choice, Request, Result
from .labels import likeliest
from .options import BLANK, JobOptions, Question
from .rows import Row, parse_row


@dataclass(slots=True)
class Ask:
    """One request of a row."""

    question: str  # its name, which is empty unless the job has a task
    request: Request
    is_blank: bool = False  # it is the same in every row, and follows the ask that it calibrates


def asks_of(row: Row, options: JobOptions) -> list[Ask]:
    if not options.questions and not options.blank:
        return [Ask("", row.request)]
    blank = parse_row(options.blank, options).request if options.blank else None
    asks = []
    for name, question in options.questions.items() or [("", None)]:
        asks.append(Ask(name, _asking(row.request, question, options)))
        if blank and options.calibrations.get(name) == BLANK:
            asks.append(Ask(name, _asking(blank, question, options), is_blank=True))
    return asks


def _asking(request: Request, question: Question | None, options: JobOptions) -> Request:
    """The question comes last, so that the row's text is a prefix of all its prompts."""
    if not question or not request.messages:
        return request
    *earlier, last = request.messages
    text = f"{last['content']}\n\n{question.ask}"
    wording = f"{options.system} {options.template} {question.ask}".casefold()
    if question.labels and not all(label.casefold() in wording for label in question.labels):
        text += f"\nAnswer with one of: {', '.join(question.labels)}."
    asked = replace(
        request, messages=[*earlier, last | {"content": text}], has_siblings=len(options.questions) > 1
    )
    if question.labels:
        return asked.for_labels(question.labels)
    if question.max_tokens:
        asked = replace(asked, max_tokens=question.max_tokens, fit_context=False)
    return asked if question.json_schema is None else replace(asked, grammar=("json", question.json_schema))


def combine(asks: list[Ask], results: list[Result]) -> Result:
    """One choice for each question, or else the first error."""
    if len(asks) == 1 and not asks[0].question:
        return results[0]
    choices: list[Choice] = []
    for ask, result in zip(asks, results, strict=True):
        if error := result.get("error"):
            message = f"{ask.question}: {error['message']}" if ask.question else error["message"]
            return {**result, "error": {**error, "message": message}}
        for choice in result.get("choices", ()):
            if ask.is_blank:
                choices[-1] = _less(choices[-1], choice)
            else:
                choices.append({**choice, "question": ask.question} if ask.question else choice)
    own = [result for ask, result in zip(asks, results, strict=True) if not ask.is_blank]
    return {
        **own[0],
        "choices": choices,
        "prompt_tokens": sum(result.get("prompt_tokens", 0) for result in own),
        "cached_tokens": sum(result.get("cached_tokens", 0) for result in own),
        "completion_tokens": sum(result.get("completion_tokens", 0) for result in own),
    }


def _less(choice: Choice, blank: Choice) -> Choice:
    baseline = blank.get("label_logprobs", {})
    scores = {label: score - baseline[label] for label, score in choice.get("label_logprobs", {}).items()}
    return {**choice, "text": likeliest(scores), "label_logprobs": scores}
