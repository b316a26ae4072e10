"""A request as the body of a call to another engine. Only what differs from OpenAI's defaults is sent."""

import json
import zlib
from dataclasses import dataclass
from typing import Any

from ...engine.grammars.validation import arguments_check, describe, output_check
from ...engine.replies.calls import callable_tools, parameters_of
from ...engine.requests import Refusal, Request
from ...jobs.protocol.messages import content_with_images

_DEFAULTS = vars(Request())
_SAME_NAMES = (
    *("top_p", "presence_penalty", "frequency_penalty", "logit_bias", "stop", "echo"),
    # vLLM added these, and others took them up.
    *(
        "top_k",
        "min_p",
        "repetition_penalty",
        "stop_token_ids",
        "ignore_eos",
    ),
    *("min_tokens", "allowed_token_ids", "bad_words", "prompt_logprobs", "thinking_token_budget"),
    *("truncate_prompt_tokens", "truncation_side"),
)
_POOLING_NAMES = ("dimensions", "use_activation", "truncate_prompt_tokens", "truncation_side")
_TEMPLATE_SWITCHES = ("add_generation_prompt", "continue_final_message")
_SEEDS = 1 << 31  # as many as every server takes


@dataclass(frozen=True, slots=True)
class Call:
    """One POST."""

    path: str
    body: dict[str, Any]


def check(request: Request) -> None:
    """Raises a Refusal for what no server could be trusted to honour."""
    if request.best_of > request.n or request.add_bos:
        name = "add_bos" if request.add_bos else "best_of"
        raise Refusal(f"{name} works only on batchline's own engine.", name, "unsupported_parameter")
    if request.labels:
        message = "labels are scored only by batchline's own engine. With this one, use guided_choice."
        raise Refusal(message, "candidate_labels", "unsupported_parameter")
    if request.checkpoint_defaults:
        message = "--generation-config works only on batchline's own engine. Use --default, or the server's own flag."
        raise Refusal(message, code="unsupported_parameter")
    if request.grammar:
        output_check(describe(request.grammar))
    for function in callable_tools(request).values():
        arguments_check(parameters_of(function))


def path_of(request: Request) -> str:
    if request.embed:
        return "/embeddings"
    if request.classify:
        return "/classify"
    if request.queries:  # more servers rank than score
        return "/rerank" if len(request.queries) == 1 else "/score"
    return "/completions" if request.messages is None else "/chat/completions"


def pooling_call(model: str, request: Request) -> Call:
    inputs: dict[str, Any] = {"input": request.prompts}
    if len(request.queries) == 1:
        inputs = {"query": request.queries[0], "documents": request.prompts}
    elif request.queries:
        inputs = {"text_1": request.queries, "text_2": request.prompts}
    return Call(path_of(request), {"model": model} | inputs | _stated(request, _POOLING_NAMES))


def generating_call(model: str, request: Request, prompt: int, drawn: int) -> Call:
    """For one of its prompts, of whose samples so many have come already."""
    body: dict[str, Any] = {"model": model, "temperature": request.temperature}
    body |= _stated(request, _SAME_NAMES)
    if request.reasoning_effort not in (None, "none"):  # which the chat template's switch says
        body["reasoning_effort"] = request.reasoning_effort
    if request.max_tokens is not None:
        body["max_tokens"] = request.max_tokens
    if request.n - drawn > 1:
        body["n"] = request.n - drawn
    if request.temperature:
        is_own = 0 <= request.seed < _SEEDS and not prompt and not drawn
        body["seed"] = (
            request.seed if is_own else zlib.crc32(b"%d/%d/%d" % (request.seed, prompt, drawn)) % _SEEDS
        )
    if request.grammar:
        body |= _structure(*request.grammar)
    if request.messages is None:
        # To some, 0 is "none".
        logprobs = {} if request.logprobs is None else {"logprobs": max(request.logprobs, 1)}
        return Call(path_of(request), body | {"prompt": request.prompts[prompt], **logprobs})
    return Call(path_of(request), body | _chat(request))


def trial_call(model: str, request: Request) -> Call:
    """The smallest call of the same kind. A server that fails even this is down."""
    if request.pools:
        queries = ["a"] * min(len(request.queries), 2)
        prompts = queries or ["a"]
        return pooling_call(
            model, Request(prompts=prompts, queries=queries, embed=request.embed, classify=request.classify)
        )
    messages = request.messages and [{"role": "user", "content": "Hi"}]
    return generating_call(model, Request(prompts=["Hi"], messages=messages, max_tokens=1), 0, 0)


def _chat(request: Request) -> dict[str, Any]:
    # Many chat templates would drop a developer's message without a word, and OpenAI takes either name.
    messages = [
        one | {"role": "system"} if one["role"] == "developer" else one for one in request.messages or ()
    ]
    if request.images:
        urls = iter(request.images)
        messages = [one | {"content": content_with_images(one["content"], urls)} for one in messages]
    options = dict(request.template_options)
    body = {"messages": messages} | {
        name: options.pop(name) for name in _TEMPLATE_SWITCHES if name in options
    }
    if options:
        body["chat_template_kwargs"] = options
    if request.logprobs is not None:
        body |= {"logprobs": True, "top_logprobs": max(request.logprobs, 1)}
    return body | _tools(request) if request.tools else body


def _tools(request: Request) -> dict[str, Any]:
    """Few servers take `allowed_tools`, so they are sent only the tools that may be called."""
    allowed = request.allowed_tools
    tools = [tool for tool in request.tools if not allowed or tool["function"]["name"] in allowed]
    choice: Any = request.tool_choice
    if choice == "required" and len(allowed) == 1 and not request.parallel_tool_calls:
        choice = {"type": "function", "function": {"name": allowed[0]}}
    return {"tools": tools, "tool_choice": choice} | _stated(request, ("parallel_tool_calls",))


def _stated(request: Request, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(request, name)) != _DEFAULTS[name]}


def _structure(kind: str, shape: Any) -> dict[str, Any]:
    """OpenAI has no way to ask for a choice or a pattern. vLLM, SGLang and llama.cpp each skip the others' ways."""
    if kind == "regex":
        return {"structured_outputs": {"regex": shape}, "regex": shape}
    if kind == "choice":
        rule = "root ::= " + " | ".join(json.dumps(choice, ensure_ascii=False) for choice in shape)
        return {"structured_outputs": {"choice": shape}, "ebnf": rule, "grammar": rule}
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "output", "schema": shape}}}
