"""The columns that a table of results has beside the user's own."""

import json
from contextlib import suppress
from typing import Any

from ...protocol.fields import Field, fields_of
from ...protocol.options import JobOptions
from ...protocol.parameters import stated, validate
from ...protocol.responses import text_of
from ...protocol.shapes import ChatChoice, ClassifiedText, Embedding, ResponseOrError, ScoredPair, TextChoice

_EXTRA_COLUMNS = ("logprobs", "prompt_logprobs", "reasoning_content", "tool_calls")
_TEXT = Field((), "string", None)
_NUMBER = Field((), "number", None)


class AddedColumns:
    """For one job. `declared` are those that it has even if no row fills them, each with its kind of value."""

    def __init__(self, options: JobOptions) -> None:
        self._options = options
        self._fields: dict[str, dict[str, Field]] = {}  # by question, and then by column
        self.declared: dict[str, Field | None] = {}
        if options.labels:
            self.declared = {"label": _TEXT, "label_confidence": _NUMBER}
        elif not options.questions:
            self.declared = {"output": None, "finish_reason": _TEXT}
            self._add_fields("", _schema_of(options) if options.typed else None)
        for name, question in options.questions.items():
            self.declared[name] = _TEXT
            if question.labels:
                self.declared[f"{name}_confidence"] = _NUMBER
            self._add_fields(name, question.json_schema)
        if options.cascade:
            self.declared["answered_by"] = _TEXT

    def _add_fields(self, question: str, schema: Any) -> None:
        own = self._fields[question] = {}
        for field in fields_of(schema) if schema else ():
            name = field.column(question) if field.path else question or "output"
            while field.path and (name in self.declared or name == "error"):
                name = f"output_{name}"
            own[name] = self.declared[name] = field

    def of(self, response: ResponseOrError) -> dict[str, object]:
        if "error" in response:
            return {"error": response["error"]["message"]}
        if "results" in response:
            return {"output": response["results"]}
        if "choices" not in response:
            return _numbered(list(map(_pooled_columns, response["data"])))
        choices = response["choices"]
        if not choices:  # it was skipped
            return {}
        if self._options.questions:
            columns = self._answers(choices)
        else:
            outputs = list(map(self._choice_columns, choices))
            if "prompt_logprobs" in response:
                outputs[0]["prompt_logprobs"] = response["prompt_logprobs"]
            columns = _numbered(outputs)
        return columns | {"answered_by": response["model"]} if self._options.cascade else columns

    def _choice_columns(self, choice: TextChoice | ChatChoice) -> dict[str, object]:
        if self._options.labels:
            return _label_columns("label", choice)
        fields: dict[str, object] = {**choice, **choice["message"]} if "message" in choice else {**choice}
        extras = {name: fields[name] for name in _EXTRA_COLUMNS if fields.get(name)}
        if "probabilities" in choice:
            extras |= _label_columns("label", choice)
        return (
            {"output": text_of(choice), "finish_reason": choice["finish_reason"]}
            | extras
            | self._parsed("", choice)
        )

    def _answers(self, choices: Any) -> dict[str, object]:
        columns: dict[str, object] = {}
        for choice in choices:
            name = choice["question"]
            if "probabilities" in choice:
                columns |= _label_columns(name, choice)
            else:
                columns |= {name: text_of(choice)} | self._parsed(name, choice)
        if cut := [choice["question"] for choice in choices if choice["finish_reason"] == "length"]:
            columns["error"] = f"cut off at max_tokens: {', '.join(cut)}."
        return columns

    def _parsed(self, question: str, choice: TextChoice | ChatChoice) -> dict[str, object]:
        """An answer that was cut short fills no field."""
        fields = self._fields.get(question, {})
        answer = None
        if fields and choice["finish_reason"] == "stop":
            with suppress(ValueError):  # a row may have another kind of output than its job's --default
                answer = json.loads(text_of(choice))
        return {name: field.value_in(answer) for name, field in fields.items()}


def _schema_of(options: JobOptions) -> Any:
    grammar = validate(stated(options.default | options.set)).grammar()
    return grammar[1] if grammar and grammar[0] == "json" else None


def _label_columns(name: str, choice: TextChoice | ChatChoice) -> dict[str, object]:
    return {
        name: text_of(choice),
        f"{name}_confidence": max(choice.get("probabilities", {}).values(), default=None),
    }


def _pooled_columns(item: Embedding | ClassifiedText | ScoredPair) -> dict[str, object]:
    if "embedding" in item:
        return {"output": item["embedding"], "finish_reason": None}
    if "score" in item:
        return {"output": item["score"]}
    if item["num_classes"] == 1:  # its one label says nothing
        return {"output": item["probs"][0]}
    return {"output": item["label"], "score": max(item["probs"]), "probs": item["probs"]}


def _numbered(outputs: list[dict[str, object]]) -> dict[str, object]:
    return {
        f"{name}_{number}" if number > 1 else name: value
        for number, output in enumerate(outputs, 1)
        for name, value in output.items()
    }
