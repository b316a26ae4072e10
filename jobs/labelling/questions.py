"""Turn a row into the requests that answer it, their results into the row's, and that into its labels.

Most rows are one request. A task's row is one for each question, and `--calibrate blank` adds one for each list of
labels, with the template's columns left blank. For an embedding model it is one, however many questions it has.
"""

import math
from dataclasses import dataclass, replace

from ...engine.requests import Choice, Input, Refusal, Request, Result, RowError
from ...engine.requests.tasks import Embed, Generate, Pool, ScoreLabels
from ..protocol.dialects import native
from ..protocol.endings import Answered, Ending
from ..protocol.lessons import Example
from ..protocol.options import BLANK, JobOptions, Question
from ..protocol.rows import Row, parse_row
from .learning.texts import as_text, own_text, text_key
from .prompts import worded
from .usable import why_unusable

OWN_EXAMPLES = "examples"  # in a row that a template made: by question, those that its prompt shows
WHY_NO_VECTOR = "why_no_vector"  # in their place, if the embedder failed on the row


@dataclass(slots=True)
class Ask:
    """Hold one request of a row."""

    question: str  # its name, which is empty unless the job has a task
    request: Request
    is_blank: bool = False  # it is the same in every row, and follows the ask that it calibrates
    copies: int = 1  # of each of its choices, in the row's result


def asks_of(row: Row, options: JobOptions, model_chats: bool) -> list[Ask]:
    """List the requests of a row, on a model that does or does not hold chats. Raise a Refusal if it has none."""
    if options.lesson and options.lesson.embeds:
        return [Ask("", _embedding(row.request.input, options))]
    request = _for_model(row.request, options, model_chats)
    sampling = request.sampling
    if sampling.samples > 1 and not sampling.is_random and not options.questions:  # they would all be alike
        return [Ask("", replace(request, sampling=replace(sampling, n=1, best_of=1)), copies=sampling.n)]
    if not options.asked:
        return [Ask("", _pruning(request, "", options))]
    blank = (
        _for_model(parse_row(options.blank, options).request, options, model_chats) if options.blank else None
    )
    asks = []
    for name, question in options.asked.items():
        own = _asking(request, question, options, _examples_for(row, name, options))
        asks.append(Ask(name, _pruning(own, name, options)))
        if blank and options.calibrations.get(name) == BLANK:
            asks.append(Ask(name, _asking(blank, question, options, []), is_blank=True))
    return asks


def _embedding(input: Input, options: JobOptions) -> Request:
    """Ask for the vector of a row's own text. A text that is too long for the model is known by its start."""
    text = own_text(input, options.template) or " "
    return Request(Input([text], text_spans=[as_text(text)], truncate_prompt_tokens=-1), task=Embed())


def _examples_for(row: Row, question: str, options: JobOptions) -> list[Example]:
    """List the examples that a row's prompt shows for a question. The row itself is never one of them."""
    if options.template and (cause := row.value.get(WHY_NO_VECTOR)):
        raise Refusal(f"the row has no examples, so submit it in a new job. Its embedding failed: {cause}")
    if options.template and question in row.value.get(OWN_EXAMPLES, ()):
        return [Example(**one) for one in row.value[OWN_EXAMPLES][question]]
    if not options.lesson or not (shown := options.lesson.shown.get(question)):
        return []
    key = text_key(own_text(row.request.input, options.template))
    return [example for example in shown if text_key(example.text) != key]


def _pruning(request: Request, question: str, options: JobOptions) -> Request:
    """Let a request leave out its least likely labels, unless a calibration may yet raise any of them."""
    if isinstance(request.task, ScoreLabels) and question not in options.calibrations:
        return replace(request, task=replace(request.task, prunes=True))
    return request


def _for_model(request: Request, options: JobOptions, model_chats: bool) -> Request:
    """Make a template's text the user's turn, unless the job asks for a bare prompt or the model holds no chats."""
    task = request.task
    if not options.template or request.input.messages or isinstance(task, Pool):
        return request
    if options.raw or not model_chats:
        if isinstance(task, Generate) and task.tool_use.tools:
            raise Refusal(
                "tools are only for chats, which need a model with a chat template, and no --raw.", "tools"
            )
        return request
    if isinstance(task, Generate) and task.fit_context:
        task = replace(task, max_tokens=native.CHAT_MAX_TOKENS)
    messages = [{"role": "user", "content": request.input.prompts[0]}]
    return replace(request, input=replace(request.input, prompts=[], messages=messages), task=task)


def _asking(request: Request, question: Question, options: JobOptions, examples: list[Example]) -> Request:
    """Make the request for one question of a row."""
    input = worded(request.input, question, options, examples)
    if not question.ask or not input.messages:
        return replace(request, input=input)
    scheduling = replace(request.scheduling, has_siblings=len(options.questions) > 1)
    if question.labels:
        return Request(input.without_thinking(), task=ScoreLabels(question.labels), scheduling=scheduling)
    task = request.task
    if isinstance(task, Generate) and question.max_tokens:
        task = replace(task, max_tokens=question.max_tokens, fit_context=False)
    if isinstance(task, Generate) and question.json_schema is not None:
        task = replace(task, grammar=("json", question.json_schema))
    return replace(request, input=input, task=task, scheduling=scheduling)


def error_of(row: Row, ask: Ask, result: Result) -> RowError | None:
    """Say why a result fails its row, if it does. Other dialects' lines have their own ways to show a cut."""
    return result.get("error") or (why_unusable(ask.request, result) if row.dialect is native else None)


def combine(row: Row, asks: list[Ask], results: list[Result]) -> Result:
    """Join a row's results into one with a choice for each question, or else with the first error."""
    for ask, result in zip(asks, results, strict=True):
        if error := error_of(row, ask, result):
            message = f"{ask.question}: {error['message']}" if ask.question else error["message"]
            return {"id": result["id"], "error": {**error, "message": message}}
    if (
        len(asks) == 1
        and not asks[0].question
        and asks[0].copies == 1
        and not isinstance(asks[0].request.task, ScoreLabels)
    ):
        return results[0]
    choices: list[Choice] = []
    for ask, result in zip(asks, results, strict=True):
        for choice in result.get("choices", ()):
            if ask.is_blank:
                choices[-1] = _less(choices[-1], choice)
            else:
                answer: Choice = {**choice, "question": ask.question} if ask.question else choice
                choices += [answer] * ask.copies
    own = [result for ask, result in zip(asks, results, strict=True) if not ask.is_blank]
    return {
        **own[0],
        "choices": [_with_probabilities(choice) for choice in choices],
        "prompt_tokens": sum(result.get("prompt_tokens", 0) for result in own),
        "cached_tokens": sum(result.get("cached_tokens", 0) for result in own),
        "completion_tokens": sum(result.get("completion_tokens", 0) for result in own),
    }


def _less(choice: Choice, blank: Choice) -> Choice:
    baseline = blank.get("label_logprobs", {})
    scores = {label: score - baseline[label] for label, score in choice.get("label_logprobs", {}).items()}
    return {**choice, "text": likeliest(scores), "label_logprobs": scores}


def _with_probabilities(choice: Choice) -> Choice:
    if "label_logprobs" not in choice:
        return choice
    shown = choice.copy()
    shown["probabilities"] = shares(shown.pop("label_logprobs"))
    return shown


def shares(scores: dict[str, float]) -> dict[str, float]:
    """Take the softmax of the labels' scores."""
    best = max(scores.values())
    weights = {label: math.exp(score - best) for label, score in scores.items()}
    total = sum(weights.values())
    return {label: weight / total for label, weight in weights.items()}


def likeliest(scores: dict[str, float]) -> str:
    return max(scores, key=scores.__getitem__)


@dataclass(frozen=True)
class Labelled:
    """Hold one row's answer to one question."""

    label: str
    probabilities: dict[str, float] | None = None  # None for text that was generated, and empty if not given

    @property
    def confidence(self) -> float | None:
        return max(self.probabilities.values()) if self.probabilities else None


def choice_for(ending: Ending, question: str) -> Choice | None:
    """Find the first choice that answers a question. A job without a task has one question, whose name is empty."""
    choices = ending.result.get("choices", ()) if isinstance(ending, Answered) else ()
    return next((one for one in choices if one.get("question", "") == question), None)


def labelled(ending: Ending, question: str) -> Labelled | None:
    """Read a row's label, or return None if it failed, was skipped, or has no label of any kind."""
    if choice := choice_for(ending, question):
        probabilities = choice.get("probabilities")
        return Labelled(choice["text"].strip() if probabilities is None else choice["text"], probabilities)
    classes = ending.result.get("classes") if isinstance(ending, Answered) else None
    label = classes[0]["label"] if classes else None
    return Labelled(label, {label: max(classes[0]["probs"])}) if classes and label else None
