"""Answer a row through OpenAI's own routes, where the server applies its chat template and reads the reply."""

import json
import re
from contextlib import suppress
from dataclasses import replace

from ...engine.requests import Choice, Input, Refusal, Request, Result
from ...engine.requests.tasks import Generate, Pool, ScoreLabels
from .calls import Call, Counts, EngineRefusal, Exchange, together, unsupported
from .requests import check, generating_call
from .servers.openai import Server

LABEL_TOKENS = 32  # that an answer may take beyond a token for each byte of its label


def exchange(server: Server, model: str, request: Request) -> Exchange[Result]:
    match request.task:
        case Pool():
            return pool(server, model, request)
        case ScoreLabels():
            return _choose_label(server, model, request, request.task)
        case _:
            return _generate(server, model, request, request.task)


def trial_call(server: Server, model: str, like: Request) -> Call:
    if isinstance(like.task, Pool):
        queries = ["a"] * min(len(like.input.queries), 2)
        return server.pooling_calls(
            model, Request(Input(queries or ["a"], queries=queries), task=type(like.task)())
        )[0]
    messages = like.input.messages and [{"role": "user", "content": "Hi"}]
    return generating_call(server, model, Request(Input(["Hi"], messages)), Generate(max_tokens=1), 0, 0)


def pool(server: Server, model: str, request: Request) -> Exchange[Result]:
    assert isinstance(request.task, Pool)
    first, *others = yield server.pooling_calls(model, request)
    return first.joined(others).pooled(request, request.task)


def _generate(server: Server, model: str, request: Request, task: Generate) -> Exchange[Result]:
    check(request)
    server.check(request.sampling, task)
    prompts = range(max(len(request.input.prompts), 1))
    try:
        drawing = [_samples(server, model, request, task, prompt) for prompt in prompts]
        each = (yield from together(drawing)) if len(drawing) > 1 else [(yield from drawing[0])]
    except EngineRefusal as refusal:
        if not (task.fit_context and re.search("context|max_tokens", refusal.said)):
            raise
        # Its max_tokens is only a default. With none, a server gives it what room there is.
        return (
            yield from _generate(server, model, request, replace(task, max_tokens=None, fit_context=False))
        )
    total = Counts(*map(sum, zip(*(counts for _, counts in each), strict=True)))
    return Result(
        id=request.id,
        choices=[choice for choices, _ in each for choice in choices],
        prompt_tokens=total.prompt,
        cached_tokens=total.cached,
        completion_tokens=total.generated,
    )


def _samples(
    server: Server, model: str, request: Request, task: Generate, prompt: int
) -> Exchange[tuple[list[Choice], Counts]]:
    """Draw one prompt's samples. A server that ignores `n` is asked for the rest, and the prompt counts once."""
    if task.max_tokens == 0 and not task.echo and task.prompt_logprobs is None:
        return [Choice(text="", finish_reason="length", token_ids=[])] * request.sampling.n, Counts()
    choices: list[Choice] = []
    counts = None
    while missing := request.sampling.n - len(choices):
        [response] = yield [generating_call(server, model, request, task, prompt, len(choices))]
        if server.repeats_begun_answer and request.input.template_options.get("continue_final_message"):
            response.remove_start(request.input.messages[-1]["content"] if request.input.messages else "")
        choices += response.samples(request, task, prompt)[:missing]
        counts = (
            counts._replace(generated=counts.generated + response.counts.generated)
            if counts
            else response.counts
        )
    return choices, counts or Counts()


def _choose_label(server: Server, model: str, request: Request, task: ScoreLabels) -> Exchange[Result]:
    """Have the server write one of the labels. That gives no probabilities, and so no confidence."""
    if not task.prunes:
        raise unsupported(
            task.param, "a calibration needs every label's probability, which this row cannot get here"
        )
    longest = max(len(label.encode()) for label in task.labels)
    choosing = Generate(max_tokens=longest + LABEL_TOKENS, grammar=server.label_grammar(task.labels))
    # OpenAI refuses the switches that turn a template's thinking off.
    input = request.input if server.takes_template_options else replace(request.input, template_options={})
    asking = replace(request, input=input, task=choosing)
    prompts = range(max(len(input.prompts), 1))
    responses = yield [generating_call(server, model, asking, choosing, prompt, 0) for prompt in prompts]
    labels = [_label_in(response.text, task) for response in responses]
    return Result(
        id=request.id,
        choices=[
            Choice(text=label, finish_reason="stop", token_ids=[], probabilities={}) for label in labels
        ],
        prompt_tokens=sum(response.counts.prompt for response in responses),
        completion_tokens=sum(response.counts.generated for response in responses),
    )


def _label_in(text: str, task: ScoreLabels) -> str:
    """Read an answer that is one label and no more. A server that ignores a schema may still give just that."""
    answer = text.strip()
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        answer = str(json.loads(text)["label"])
    alike = [
        label for label in task.labels if label.strip().casefold() == answer.removesuffix(".").casefold()
    ]
    if answer not in task.labels and len(alike) != 1:
        raise Refusal(
            f"the engine's answer is none of the labels. It was {text[:200]!r}.", task.param, "invalid_output"
        )
    return answer if answer in task.labels else alike[0]
