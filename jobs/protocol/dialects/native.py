"""Define the native dialect, in which a row is its parameters, and may hold the user's own fields beside them.

    {"model": "…", "prompt": "…", "source": "mine"}  ->  {"request": {the row}, "result": {…}}

A row may also come wrapped, as {"request": {…}, "scenario": "…"}. Its result is then added to the wrapper.
"""

from dataclasses import replace
from typing import Any

from ....engine.requests import Refusal, Request
from ..endings import Answered, FailedRow
from ..endpoints import CHAT, COMPLETIONS, SCORE, Endpoint
from ..parameters import Parameters, stated
from ..responses import response_of

NAME = "plain"
ALLOWS_OWN_FIELDS = True
PROMPT_MAX_TOKENS = 256
CHAT_MAX_TOKENS = 4096
CELL_SPANS = "cell_spans"  # in a row that a template made: its request's `text_spans`, if it has any
_REQUEST_TYPE = "language-model-inference"  # the only one of Together's that we run


def body_of(value: Any) -> Any:
    """Return the row without its wrapper."""
    return value["request"] if _is_wrapped(value) else value


def has_input(value: Any) -> bool:
    """Say whether a row is meant for this dialect, whatever else is wrong with it."""
    body = body_of(value)
    return isinstance(body, dict) and ("prompt" in body or "messages" in body)


def claims(value: dict[str, Any]) -> bool:
    """Say whether no vendor should be asked about a row. Vertex wraps Anthropic's requests just as HELM wraps ours."""
    body = body_of(value)
    is_for_vertex = body is not value and "anthropic_version" in body
    return ("prompt" in body or "messages" in body or "text_1" in body) and not is_for_vertex


def parameters_of(value: Any) -> dict[str, Any]:
    if not isinstance(body := body_of(value), dict):
        raise Refusal("the row is not a JSON object.")
    given = stated(body)
    if "model" not in given and "engine" in given:  # HELM's older name for it
        given["model"] = given.pop("engine")
    return given


def endpoint_of(value: Any, given: dict[str, Any]) -> Endpoint:
    if (kind := given.get("request_type", _REQUEST_TYPE)) != _REQUEST_TYPE:
        raise Refusal(
            f"request_type {str(kind)[:60]!r} is not supported.", "request_type", "unsupported_parameter"
        )
    if "messages" in given:
        return CHAT
    if "prompt" in given:
        return COMPLETIONS
    if "text_1" in given and "text_2" in given:
        return SCORE
    fields = ", ".join(repr(name[:40]) for name in list(body_of(value))[:12]) or "none"
    advice = "To make prompts from fields of your own, pass --template."
    raise Refusal(f"the row has no prompt or messages; its fields are {fields}. {advice}", "prompt")


def request_for(parameters: Parameters, endpoint: Endpoint) -> Request:
    max_tokens = CHAT_MAX_TOKENS if endpoint is CHAT else PROMPT_MAX_TOKENS
    return parameters.to_request(endpoint.task, max_tokens, default_temperature=0.0)


def to_store(value: Any, answer: Answered) -> Answered:
    """Have a chat answered as a text completion too, so that every result of a model has one shape."""
    return replace(answer, is_chat=False) if answer.is_chat else answer


def success(value: Any, row_id: str, answer: Answered) -> dict[str, Any]:
    response: Any = response_of(row_id, answer)
    if "choices" in (result := answer.result):
        del response["object"]
        response["request_time"] = {
            "batch_time": result.get("batch_time", 0.0),
            "batch_size": result.get("batch_size", 1),
        }
    return _line(value, "result", response)


def skipped(value: Any, why: str) -> dict[str, Any]:
    return _line(value, "result", {"choices": [], "skipped": why})


def failure(value: Any, failure: FailedRow) -> dict[str, Any]:
    return _line(value, "error", failure.error)


def own_columns(value: Any) -> dict[str, Any]:
    body = body_of(value)
    return body if isinstance(body, dict) else {}


def _is_wrapped(value: Any) -> bool:
    return (
        isinstance(value, dict)
        and isinstance(value.get("request"), dict)
        and "prompt" not in value
        and "messages" not in value
    )


def _line(value: Any, outcome: str, content: object) -> dict[str, Any]:
    if not _is_wrapped(value):
        return {"request": value, outcome: content}
    # The wrapper may be a line of earlier results.
    kept = {name: item for name, item in value.items() if name not in ("result", "error")}
    return kept | {outcome: content}
