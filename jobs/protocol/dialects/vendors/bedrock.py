"""Read and answer Bedrock's batch inference. A body and its output are in the shape of the model that it is for.

{"recordId": "…", "modelInput": {…}}  ->  the same, with "modelOutput" or "error"
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from .....engine.requests import Input, Refusal, numbers_of
from .....engine.requests.tasks import GenerateOrPool
from ...endings import Answered, FailedRow
from ...endpoints import COMPLETIONS
from ...json_codec import Json
from . import anthropic, converse
from .reading import Fields, field_of, row_id_of

ID = "recordId"


@dataclass(frozen=True)
class _Body:
    """Describe one kind of modelInput."""

    recognises: Callable[[Json], bool]
    translate: Callable[[Any, str], Json]
    output_of: Callable[[Json, Json], Json]  # given the body, and OpenAI's response


def _titan_embedding(body: Any, path: str) -> Json:
    with Fields(body, path) as fields:
        fields.choice("embeddingTypes", (["float"],))
        fields.choice("normalize", (True, False))
        return {"input": fields.text("inputText")} | fields.renamed(dimensions="dimensions")


def _titan_vector(body: Json, response: Json) -> Json:
    vector = response["data"][0]["embedding"]
    by_type = {"embeddingsByType": {"float": vector}} if body.get("embeddingTypes") else {}
    return {"embedding": vector, "inputTextTokenCount": response["usage"]["prompt_tokens"]} | by_type


def normalised(body: Json, answer: Answered) -> Answered:
    """Scale Titan's embedding to a length of 1, as it is unless the row says otherwise, whatever the model does."""
    if "inputText" not in body or body.get("normalize") is False or "embeddings" not in answer.result:
        return answer
    vectors = [_of_unit_length(numbers_of(vector)) for vector in answer.result["embeddings"]]
    return replace(answer, result={**answer.result, "embeddings": vectors})


def _of_unit_length(vector: list[float]) -> list[float]:
    length = math.hypot(*vector)
    return vector if not length or math.isclose(length, 1, rel_tol=1e-5) else [one / length for one in vector]


def is_bare_text(body: Json) -> bool:
    """Say whether a body is one that Titan's text models and its embedding models both take."""
    return body.keys() == {"inputText"}


def _read_bare_text(given: Json) -> Input:
    return Input(COMPLETIONS.read_input(given).prompts, text_spans=[[]])


TEXT_OR_EMBEDDING = replace(COMPLETIONS, read_input=_read_bare_text, task=GenerateOrPool)


def _titan(body: Any, path: str) -> Json:
    with Fields(body, path) as fields, fields.object("textGenerationConfig") as config:
        given = config.renamed(
            maxTokenCount="max_tokens", temperature="temperature", topP="top_p", stopSequences="stop"
        )
        return (
            {"max_tokens": 512, "temperature": 0.7, "top_p": 0.9}
            | given
            | {"prompt": fields.text("inputText")}
        )


def _titan_output(body: Json, response: Json) -> Json:
    if "choices" not in response:  # Titan has no shape for a classifier's answer
        return _titan_vector(body, response) if "embedding" in response["data"][0] else response
    choice, usage = response["choices"][0], response["usage"]
    reason = {"length": "LENGTH", "content_filter": "CONTENT_FILTERED"}.get(choice["finish_reason"], "FINISH")
    result = {
        "tokenCount": usage["completion_tokens"],
        "outputText": choice["text"],
        "completionReason": reason,
    }
    return {"inputTextTokenCount": usage["prompt_tokens"], "results": [result]}


def _mistral(body: Any, path: str) -> Json:
    with Fields(body, path) as fields:
        names = ("max_tokens", "stop", "temperature", "top_p", "top_k")
        return {"prompt": fields.text("prompt"), "max_tokens": 512} | fields.renamed(
            **{name: name for name in names}
        )


def _mistral_output(_body: Json, response: Json) -> Json:
    return {
        "outputs": [{"text": one["text"], "stop_reason": one["finish_reason"]} for one in response["choices"]]
    }


def _llama(body: Any, path: str) -> Json:
    with Fields(body, path) as fields:
        given = fields.renamed(max_gen_len="max_tokens", temperature="temperature", top_p="top_p")
        return {"prompt": fields.text("prompt"), "max_tokens": 512, "temperature": 0.5, "top_p": 0.9} | given


def _llama_output(_body: Json, response: Json) -> Json:
    choice, usage = response["choices"][0], response["usage"]
    return {
        "generation": choice["text"],
        "prompt_token_count": usage["prompt_tokens"],
        "generation_token_count": usage["completion_tokens"],
        "stop_reason": choice["finish_reason"],
    }


def _has(first: str, *any_of: str) -> Callable[[Json], bool]:
    return lambda body: first in body and (not any_of or any(name in body for name in any_of))


_BODIES = (  # the first that recognises a body reads it
    _Body(_has("anthropic_version"), anthropic.translate_request, anthropic.message_of),
    _Body(converse.recognises, converse.translate, converse.output_of),
    _Body(_has("messages"), lambda body, _path: body, lambda _body, response: response),  # OpenAI's
    _Body(_has("inputText", "dimensions", "normalize", "embeddingTypes"), _titan_embedding, _titan_vector),
    _Body(_has("inputText"), _titan, _titan_output),
    _Body(_has("prompt", "max_tokens", "stop", "top_k"), _mistral, _mistral_output),
    _Body(_has("prompt"), _llama, _llama_output),
)


def recognises(value: Json) -> bool:
    return "modelInput" in value


def _kind_of(body: Any) -> _Body:
    for kind in _BODIES if isinstance(body, dict) else ():
        if kind.recognises(body):
            return kind
    raise Refusal("modelInput should be a JSON object with messages, a prompt or an inputText.", "modelInput")


def translate(value: Json) -> Json:
    return _kind_of(value["modelInput"]).translate(value["modelInput"], "modelInput")


def answered(value: Json, response: Json) -> Json:
    output = _kind_of(value["modelInput"]).output_of(value["modelInput"], response)
    return _line(value, row_id_of(response)) | {"modelOutput": output}


def failed(value: Any, failure: FailedRow) -> Json:
    return _line(value, failure.row_id) | {
        "error": {"errorCode": failure.status, "errorMessage": failure.message}
    }


def _line(value: Any, row_id: str) -> Json:
    """Start a row's line. A row without an id is given one."""
    own = field_of(value, ID)
    return {ID: row_id if own is None else own, "modelInput": field_of(value, "modelInput")}
