"""Add a model's answers to the rows that they are of, as columns that are named after their phase."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import pyarrow

from ....engine.requests import Choice, Refusal
from ....engine.requests.tasks import Generate, GenerateOrPool
from ....storage.errors import Refused
from ...outputs.formats.columns import details_of, pooled_cells
from ...outputs.formats.structured import as_kind
from ...outputs.formats.tables import as_text
from ...protocol.endings import Answered
from ...protocol.fields import MAX_DEPTH, Field, fields_of, kind_of, resolved
from ...protocol.json_codec import Json, decode
from ...protocol.options import JobOptions
from ...results.outcomes import Outcome
from ...results.pieces import take
from .definition import stand_in_row
from .writing import with_numbers

_TEXT, _NUMBER = pyarrow.string(), pyarrow.float64()
_SIMPLE = {"integer": pyarrow.int64(), "number": _NUMBER, "boolean": pyarrow.bool_(), "string": _TEXT}
_KIND_OF_TYPE = {kind: name for name, kind in _SIMPLE.items()}
# What only some answers have. Such a column is there if an answer has it, or if the job names it.
_DETAILS = {
    "finish_reason": _TEXT,
    "reasoning": _TEXT,
    "tool_calls": _TEXT,
    "logprobs": _TEXT,
    "prompt_logprobs": _TEXT,
    "confidence": _NUMBER,
    "probs": pyarrow.list_(_NUMBER),
    "error": _TEXT,
}


@dataclass(frozen=True)
class _Answer:
    """Describe the columns of one question's answer. A phase without questions has one, named after itself."""

    column: str
    types: dict[str, Any]  # by column
    fields: dict[str, Field]  # those of the columns that a schema fills


class AnswerColumns:
    """Own the columns that one phase adds to the rows of its source."""

    def __init__(self, name: str, options: JobOptions, source: list[str], wording: str) -> None:
        """Settle the columns, or raise Refused. `wording` is all the text of the job that could name one."""
        request = stand_in_row(options).request
        grammar = request.task.grammar if isinstance(request.task, Generate) else None
        schema = grammar[1] if grammar and grammar[0] == "json" else None
        self._answers = {
            question: _answer(
                question, bool(one.labels), schema if one.json_schema is None else one.json_schema
            )
            for question, one in options.questions.items()
        } or {"": _answer(name, bool(options.labels), schema)}
        self._types = {column: kind for one in self._answers.values() for column, kind in one.types.items()}
        # Only its model decides whether a bare template gives text, a vector or a score.
        is_bare = not (options.asked or options.system or grammar or request.sampling.is_random)
        self.untyped = (
            name if options.query or (is_bare and isinstance(request.task, GenerateOrPool)) else None
        )
        taken = {column.lower() for column in source}
        if clash := next((column for column in self._types if column.lower() in taken), None):
            raise Refused(f"it would add the column {clash}, which its table has already. Rename the phase.")
        taken |= {column.lower() for column in self._types}
        has_samples = "n" in options.default | options.set and not options.questions
        self._sample = free_name("sample", name, taken) if has_samples else None
        self._details = {detail: free_name(f"{name}_{detail}", "model", taken) for detail in _DETAILS}
        words = set(re.findall(r"\w+", wording.lower()))
        self._named = {detail for detail, column in self._details.items() if column.lower() in words}

    def added_to(self, source: Any, rows: Iterable[tuple[int, Outcome]]) -> Any:
        """Make a table with a row for each answer. Each outcome comes with its row's place in the source."""
        places: list[int] = []
        numbers: list[int] = []
        cells: list[Json] = []
        details: list[Json] = []
        for place, row in rows:
            for number, (own, others) in enumerate(self._samples(row), 1):
                places.append(place)
                numbers.append(number)
                cells.append(own)
                details.append(others)
        table = take(source, places)
        if self._sample:
            table = with_numbers(table, self._sample, numbers)
        for column, kind in self._types.items():
            values = [one.get(column) for one in cells]
            table = table.append_column(
                column, pyarrow.array(values, None if column == self.untyped else kind)
            )
        present = self._named | {name for one in details for name in one if name != "finish_reason"}
        for detail, kind in _DETAILS.items():
            if detail in present:
                values = [_fitted(one.get(detail), kind) for one in details]
                table = table.append_column(self._details[detail], pyarrow.array(values, kind))
        return table

    def _samples(self, row: Outcome) -> list[tuple[Json, Json]]:
        """List the cells and the details of each of a row's samples. A row that was skipped has one, with none."""
        if not isinstance(answer := row.ending, Answered):
            return [({}, {})]
        if "choices" not in answer.result:
            [pooled] = pooled_cells(answer)
            classified = (
                {"confidence": pooled["score"], "probs": pooled["probs"]} if "probs" in pooled else {}
            )
            return [({self._answers[""].column: pooled["output"]}, classified)]
        choices = answer.result["choices"]
        if "" in self._answers:
            return [self._read([choice], row, index) for index, choice in enumerate(choices)]
        return [self._read(choices, row, 0)]

    def _read(self, choices: list[Choice], row: Outcome, index: int) -> tuple[Json, Json]:
        cells: Json = {}
        details: Json = {}
        for choice in choices:
            answer = self._answers[choice.get("question", "")]
            cells[answer.column] = as_text(choice["text"])
            details |= details_of(row.id, index, choice, False) | {"finish_reason": choice["finish_reason"]}
            if probabilities := choice.get("probabilities"):
                column = f"{answer.column}_confidence"
                place, key = (cells, column) if column in answer.types else (details, "confidence")
                place[key] = max(probabilities.values())
            cells |= dict.fromkeys(answer.fields)
            try:
                value = decode(choice["text"]) if answer.fields and not choice.get("tool_calls") else None
            except Refusal:
                value, details["error"] = None, "the answer is not valid JSON."
            for column, field in answer.fields.items():
                try:
                    cells[column] = _fitted(field.value_in(value), answer.types[column])
                except ValueError as error:
                    details["error"] = f"{column} is left empty: {error}."
        return cells, details


def free_name(name: str, prefix: str, taken: set[str]) -> str:
    """Put a prefix before a column's name for as long as that is among the lower-case names that are taken."""
    while name.lower() in taken:
        name = f"{prefix}_{name}"
    return name


def _answer(column: str, has_labels: bool, schema: Any) -> _Answer:
    if has_labels:
        return _Answer(column, {column: _TEXT, f"{column}_confidence": _NUMBER}, {})
    types, fields = {column: _TEXT}, {}
    for field in [] if schema is None else fields_of(schema):
        node = resolved(schema, schema)
        for key in field.path:
            node = resolved(node["properties"][key], schema)
        name = (
            free_name(field.column(column), column, {one.lower() for one in types}) if field.path else column
        )
        types[name], fields[name] = _arrow_type(node, schema, len(field.path)), field
    return _Answer(column, types, fields)


def _arrow_type(node: Any, root: Any, depth: int) -> Any:
    """Find the type for what a schema allows, so that every piece has the same. Text holds what no other can."""
    node = resolved(node, root)
    kind, properties = kind_of(node), node.get("properties")
    if kind == "array" and depth <= MAX_DEPTH:
        return pyarrow.list_(_arrow_type(node.get("items"), root, depth + 1))
    if isinstance(properties, dict) and properties and depth < MAX_DEPTH:
        return pyarrow.struct({name: _arrow_type(one, root, depth + 1) for name, one in properties.items()})
    return _SIMPLE.get(kind or "", _TEXT)


def _fitted(value: Any, kind: Any) -> Any:
    """Return a value as a column of this type holds it, or raise ValueError."""
    if value is None or kind == _TEXT:
        return as_text(value)
    if pyarrow.types.is_list(kind):
        return [_fitted(item, kind.value_type) for item in as_kind(value, "array")]
    if not pyarrow.types.is_struct(kind):
        return as_kind(value, _KIND_OF_TYPE[kind])
    if not isinstance(value, dict):
        raise ValueError(f"{str(value)[:60]} is no object")
    return {field.name: _fitted(value.get(field.name), field.type) for field in kind}
