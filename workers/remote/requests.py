"""Write a request as a call of a chat or a completion, in which the server gets text."""

import zlib
from functools import partial
from typing import Any

from ...engine.grammars.validation import arguments_check, describe, output_check
from ...engine.replies.calls import parameters_of
from ...engine.requests import Input, Refusal, Request, stated_fields
from ...engine.requests.tasks import Generate, ToolUse
from ...jobs.protocol.messages import content_with_images
from .calls import Call, unsupported
from .responses import parse
from .servers.openai import Server, likely_tokens

_SAME_NAMES = (
    *("top_p", "presence_penalty", "frequency_penalty", "logit_bias", "echo"),
    # vLLM added these, and others took them up.
    *("top_k", "min_p", "repetition_penalty", "stop_token_ids", "ignore_eos"),
    *("min_tokens", "allowed_token_ids", "bad_words", "prompt_logprobs", "thinking_token_budget"),
    *("truncate_prompt_tokens", "truncation_side"),
)
_TEMPLATE_SWITCHES = ("add_generation_prompt", "continue_final_message")
_SEEDS = 1 << 31  # as many as every server takes


def check(request: Request) -> None:
    """Raise a Refusal for a request that no server could be trusted to honour."""
    sampling = request.sampling
    if sampling.best_of > sampling.n or request.input.add_bos:
        name = "add_bos" if request.input.add_bos else "best_of"
        raise unsupported(name, f"{name} works only on batchline's own engine, vLLM and SGLang")
    if sampling.checkpoint_defaults:
        message = "--generation-config works only on batchline's own engine, vLLM and SGLang. Use --default."
        raise Refusal(message, code="unsupported_parameter")
    if isinstance(task := request.task, Generate):
        if task.grammar:
            output_check(describe(task.grammar))
        for function in task.tool_use.callable().values():
            arguments_check(parameters_of(function))


def generating_call(
    server: Server, model: str, request: Request, task: Generate, prompt: int, drawn: int
) -> Call:
    """Make the call for one of a request's prompts, of whose samples so many have come already."""
    sampling = request.sampling
    body: dict[str, Any] = {"model": model, "temperature": sampling.temperature}
    stated = stated_fields(request.input, sampling, task)
    body |= {name: stated[name] for name in _SAME_NAMES if name in stated} | server.sampling(sampling)
    if task.stop and not task.grammar:  # a server would report an answer that a stop cuts as whole
        body["stop"] = task.stop[: server.most_stops]
    if task.reasoning_effort not in (None, "none"):  # which the chat template's switch says
        body["reasoning_effort"] = task.reasoning_effort
    if task.max_tokens is not None:
        body["max_tokens"] = task.max_tokens
    # Servers refuse several greedy samples.
    samples = sampling.n - drawn if sampling.temperature and not server.draws_one_sample else 1
    if samples > 1:
        body["n"] = samples
    if sampling.temperature:
        is_own = 0 <= request.seed < _SEEDS and not prompt and not drawn
        derived = zlib.crc32(b"%d/%d/%d" % (request.seed, prompt, drawn)) % _SEEDS
        body["seed"] = request.seed if is_own else derived
    if task.grammar:
        body |= server.structure(*task.grammar)
    if request.input.messages is None:
        path, texts = "/completions", [request.input.prompts[prompt]]
        body["prompt"] = texts[0]
        if task.logprobs is not None:
            body["logprobs"] = max(task.logprobs, 1)  # to some, 0 is "none"
    else:
        path, texts = "/chat/completions", [message["content"] for message in request.input.messages]
        body |= _chat(request.input, task)
    output = None if task.max_tokens is None else samples * task.max_tokens
    return Call(path, body, partial(parse, request=request), likely_tokens(texts), output)


def _chat(input: Input, task: Generate) -> dict[str, Any]:
    # Many chat templates would drop a developer's message without a word, and OpenAI takes either name.
    given = input.messages or ()
    messages = [one | {"role": "system"} if one["role"] == "developer" else one for one in given]
    if input.images:
        urls = iter(input.images)
        messages = [one | {"content": content_with_images(one["content"], urls)} for one in messages]
    options = dict(input.template_options)
    body: dict[str, Any] = {"messages": messages}
    body |= {name: options.pop(name) for name in _TEMPLATE_SWITCHES if name in options}
    if options:
        body["chat_template_kwargs"] = options
    if task.logprobs is not None:
        body |= {"logprobs": True, "top_logprobs": max(task.logprobs, 1)}
    return body | _tools(task.tool_use) if task.tool_use.tools else body


def _tools(use: ToolUse) -> dict[str, Any]:
    """List only the tools that may be called, since few servers take `allowed_tools`."""
    allowed = use.allowed_tools
    tools = [tool for tool in use.tools if not allowed or tool["function"]["name"] in allowed]
    choice: Any = use.tool_choice
    if use.is_required and len(allowed) == 1 and not use.parallel_tool_calls:
        choice = {"type": "function", "function": {"name": allowed[0]}}
    body = {"tools": tools, "tool_choice": choice}
    return body if use.parallel_tool_calls else body | {"parallel_tool_calls": False}
