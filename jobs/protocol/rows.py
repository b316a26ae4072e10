"""A row of either dialect, as the request that it makes."""

import json
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from ...engine.requests import Refusal, Request
from . import parameters
from .options import JobOptions
from .parameters import MAX_SAMPLES, Parameters
from .prompts import as_messages, as_prompts

COMPLETIONS, CHAT, EMBEDDINGS = "/v1/completions", "/v1/chat/completions", "/v1/embeddings"
_FIELD_OF = {COMPLETIONS: "prompt", CHAT: "messages", EMBEDDINGS: "input"}
_CHECKED = parameters.SETTINGS | parameters.UNSUPPORTED.keys()
PLAIN_MAX_TOKENS = 256
EXPECTED = (
    'Each row should be a JSON object like {"model": "…", "prompt": "…"}, or in OpenAI\'s Batch format, '
    '{"custom_id": "…", "method": "POST", "url": "/v1/chat/completions", "body": {…}}.'
)
# apply_chat_template's own arguments, which a row must not reach: one of them is a template to run.
_RESERVED_TEMPLATE_OPTIONS = frozenset(
    {"chat_template", "conversation", "tokenize", "tools", "documents", "padding", "truncation", "max_length"}
    | {"return_tensors", "return_dict", "return_assistant_tokens_mask", "tokenizer_kwargs"}
)


@dataclass(slots=True)
class Row:
    value: dict[str, Any]  # as it stands in the file
    endpoint: str
    model: str
    request: Request
    seeded: bool  # it has a seed of its own
    base64: bool
    own_fields: list[str]


def is_openai(value: Any) -> bool:
    """A plain row may have fields of its own called body, url or custom_id."""
    if not isinstance(value, dict) or "prompt" in value or "messages" in value:
        return False
    return isinstance(value.get("body"), dict) or (
        "custom_id" in value and ("body" in value or "url" in value)
    )


def is_wrapped(value: Any) -> bool:
    return (
        isinstance(value, dict)
        and isinstance(value.get("request"), dict)
        and not {"prompt", "messages"} & value.keys()
    )


def body_of(value: Any) -> Any:
    return value.get("body") if is_openai(value) else value["request"] if is_wrapped(value) else value


def parse_row(value: Any, options: JobOptions) -> Row:
    openai, body = is_openai(value), body_of(value)
    if not isinstance(body, dict):
        raise Refusal(
            "body should be a JSON object." if openai else "the row is not a JSON object.",
            "body" if openai else None,
        )
    given = parameters.stated(body)
    if not openai and "model" not in given and "engine" in given:  # HELM's older name for it
        given["model"] = given.pop("engine")
    if options.default or options.set:
        given = parameters.stated(options.default) | given | parameters.stated(options.set)
    if options.model:
        given["model"] = options.model
    endpoint = _openai_endpoint(value, given) if openai else _plain_endpoint(given)
    own_fields = parameters.unknown(given)
    if openai and own_fields:
        raise Refusal(parameters.not_a_parameter(own_fields[0]), own_fields[0], "unsupported_parameter")
    if _FIELD_OF[endpoint] not in given:
        raise Refusal(f"{_FIELD_OF[endpoint]} is missing, and {endpoint} needs it.", _FIELD_OF[endpoint])
    if "prompt" in given and "messages" in given:
        raise Refusal("the row has both prompt and messages. Keep one.", "prompt")
    field = _FIELD_OF[endpoint]
    asked = (
        {"messages": as_messages(given[field])}
        if endpoint == CHAT
        else {"prompts": as_prompts(field, given[field])}
    )
    seeded = "seed" in given
    seed = {"seed": given.pop("seed")} if type(given.get("seed")) is int else {}
    checked, shared = _settings(
        json.dumps({name: item for name, item in given.items() if name in _CHECKED}), endpoint, openai
    )
    request = object.__new__(Request)  # a copy, at a fifth of the cost of the constructor
    request.__dict__ = vars(shared) | asked | seed
    if len(request.prompts) * max(request.n, request.best_of) > MAX_SAMPLES:
        raise Refusal(f"the row asks for more than {MAX_SAMPLES:,} samples. Split it.", "n")
    return Row(
        value, endpoint, checked.model or "", request, seeded, checked.encoding_format == "base64", own_fields
    )


def _openai_endpoint(value: dict[str, Any], given: dict[str, Any]) -> str:
    if type(value.get("custom_id")) not in (str, int):
        raise Refusal("custom_id is missing, or is not a text.", "custom_id")
    if str(value.get("method") or "POST").strip().upper() != "POST":
        raise Refusal("method should be POST.", "method")
    if not value.get("url"):  # Together leaves it out
        return next((url for url, field in _FIELD_OF.items() if field in given), CHAT)
    url = "/v1/" + str(value["url"]).lower().strip("/ ").removeprefix("v1/")
    if url not in _FIELD_OF:
        raise Refusal(
            f"url {str(value['url'])[:80]!r} is not supported. Use one of {', '.join(_FIELD_OF)}.", "url"
        )
    return url


def _plain_endpoint(given: dict[str, Any]) -> str:
    if (kind := given.get("request_type", "language-model-inference")) != "language-model-inference":
        raise Refusal(
            f"request_type {str(kind)[:60]!r} is not supported.", "request_type", "unsupported_parameter"
        )
    if "prompt" not in given and "messages" not in given:
        fields = ", ".join(repr(name[:40]) for name in list(given)[:12]) or "none"
        advice = "To make prompts from fields of your own, pass --template."
        raise Refusal(f"the row has no prompt or messages; its fields are {fields}. {advice}", "prompt")
    return CHAT if "messages" in given else COMPLETIONS


@lru_cache(maxsize=256)
def _settings(written: str, endpoint: str, openai: bool) -> tuple[Parameters, Request]:
    """A job's rows mostly differ only in their prompts, so the rest is checked once."""
    given = parameters.validate(json.loads(written))
    if not given.model:
        raise Refusal('the row names no model. Give it a "model", or pass --model.', "model")
    return given, Request(max_tokens=0, embed=True) if endpoint == EMBEDDINGS else _request(
        given, endpoint, openai
    )


def _request(given: Parameters, endpoint: str, openai: bool) -> Request:
    if given.echo and openai and endpoint == CHAT:
        raise Refusal("echo is not supported in chat rows.", "echo", "unsupported_parameter")
    if given.top_logprobs and given.logprobs is False:
        raise Refusal("top_logprobs needs logprobs to be true.", "top_logprobs")
    default_length = PLAIN_MAX_TOKENS if not openai else 16 if endpoint == COMPLETIONS else None
    alternatives = given.top_logprobs or (0 if given.logprobs is True else given.logprobs)
    return Request(
        template_options=_template_options(given),
        max_tokens=default_length if given.max_tokens is None else given.max_tokens,
        fit_context=given.max_tokens is None,
        temperature=float(openai) if given.temperature is None else given.temperature,
        top_k=max(given.top_k, 0),
        top_p=given.top_p,
        min_p=given.min_p,
        presence_penalty=given.presence_penalty,
        frequency_penalty=given.frequency_penalty,
        repetition_penalty=given.repetition_penalty,
        logit_bias={str(token): bias for token, bias in (given.logit_bias or {}).items()},
        seed=given.seed or 0,
        n=given.n,
        best_of=given.best_of,
        echo=given.echo,
        logprobs=None if given.logprobs is False else alternatives,
        stop=[stop for stop in given.stop or () if stop],
        stop_token_ids=given.stop_token_ids or [],
        ignore_eos=given.ignore_eos,
        grammar=_grammar(given),
        add_bos=given.add_bos,
    )


def _template_options(given: Parameters) -> dict[str, Any]:
    options: dict[str, Any] = dict(given.chat_template_kwargs or {})
    for name in options.keys() & _RESERVED_TEMPLATE_OPTIONS:
        raise Refusal(
            f"chat_template_kwargs cannot set {name}.", "chat_template_kwargs", "unsupported_parameter"
        )
    if given.continue_final_message:
        options |= {"continue_final_message": True, "add_generation_prompt": False}
    if given.add_generation_prompt is not None:
        options["add_generation_prompt"] = given.add_generation_prompt
    return options


def _grammar(given: Parameters) -> tuple[str, Any] | None:
    asked = [("choice", given.guided_choice), ("json", given.guided_json), ("regex", given.guided_regex)]
    if outputs := given.structured_outputs:
        asked += [("choice", outputs.choice), ("json", outputs.json_), ("regex", outputs.regex)]
    if (form := given.response_format) and form.type != "text":
        schema = form.json_schema.schema_ if form.json_schema else form.schema_
        if schema is None and form.type == "json_schema":
            raise Refusal("response_format.json_schema is missing.", "response_format")
        asked.append(("json", {"type": "object"} if schema is None else schema))
    asked = [(kind, shape) for kind, shape in asked if shape is not None]
    if len(asked) > 1:
        raise Refusal("the row asks for two kinds of structured output. Keep one.", "response_format")
    return asked[0] if asked else None
