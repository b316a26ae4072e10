"""Make the columns that a table of results has beside the user's own."""

import json
from collections.abc import Iterable, Set
from contextlib import suppress
from typing import Any, NamedTuple

from ....engine.requests import Choice, Refusal
from ...protocol.endings import Answered
from ...protocol.fields import MAX_FIELDS, Field, fields_of
from ...protocol.json_codec import Json, decode
from ...protocol.options import JobOptions
from ...protocol.parameters import stated
from ...protocol.responses import embeddings_of, logprobs_of, ranking_of, thinking_and_calls
from ...protocol.rows import dialect_of
from ...results.outcomes import Outcome
from .structured import Structure, as_kind, structure_of, why_unusable

_TEXT = Field((), "string", None)
_NUMBER = Field((), "number", None)
_PREFIX = "batchline_"
_UNNAMED = "label"  # the column of a question that has no name


class Column(NamedTuple):
    """Name an added column. Its name in the header is settled last, when all the others are known."""

    name: str
    choice: int = 1  # which of the row's answers it is of
    path: tuple[str, ...] | None = None  # within the answer, if it is a field of the row's own schema


_ERROR = Column("error")


class AddedColumns:
    """Own the added columns of one job: those that it always has, and those that its rows have brought so far."""

    def __init__(self, options: JobOptions) -> None:
        self._options = options
        self._default = stated(options.default)
        self._set = stated(options.set)
        self._kinds: dict[Column, Field | None] = {}
        self._field_columns: dict[tuple[str, ...], Column] = {}  # by path
        self._questions = {
            name: fields_of(question.json_schema) if question.json_schema else None
            for name, question in options.asked.items()
        }
        if not self._questions:
            self._kinds = {Column("output"): None, Column("finish_reason"): _TEXT}
            self._declare_fields(structure_of(self._default | self._set).fields or [], 1)
        for name, fields in self._questions.items():
            self._kinds[Column(name or _UNNAMED)] = _TEXT
            if name in options.label_sets:
                self._kinds[Column(f"{name or _UNNAMED}_confidence")] = _NUMBER
            self._kinds |= {_question_column(name, field): field for field in fields or ()}
        if options.cascade:
            self._kinds[Column("answered_by")] = _TEXT

    def expect(self, columns: Iterable[Column]) -> None:
        """Have these columns too, in this order, since other rows of the same table do."""
        self._kinds = dict.fromkeys(columns) | self._kinds

    def kinds(self) -> dict[Column, Field | None]:
        """Return the columns in order, each with its kind of value if that is known. `error` is always last."""
        return {column: kind for column, kind in self._kinds.items() if column != _ERROR} | {_ERROR: _TEXT}

    def names(self, taken: Set[str]) -> list[str]:
        """Name the columns, in order. A schema's fields give way to ours, and all give way to those `taken`."""
        columns = self.kinds()
        ours = {column: _numbered(column) for column in columns if column.path is None}
        fields = {}
        used = set(ours.values())
        for column in sorted((one for one in columns if one not in ours), key=lambda one: one.choice):
            name = _numbered(column)
            while name in used:
                name = f"output_{name}"
            fields[column] = name
            used.add(name)
        if not taken.isdisjoint(ours.values()):
            names = _prefixed(ours | fields, taken)
        else:
            names = ours | _prefixed(fields, taken | set(ours.values()))
        return [names[column] for column in columns]

    def of(self, value: Any, row: Outcome) -> dict[Column, object]:
        """Return the cells of one row, which is `value` as it came."""
        cells = self._cells(value, row)
        for column in cells:
            self._kinds.setdefault(column, None)
        return cells

    def _cells(self, value: Any, row: Outcome) -> dict[Column, object]:
        if not isinstance(answer := row.ending, Answered):
            return {_ERROR: row.error["message"]} if row.error else {}
        if "choices" not in answer.result:
            each = enumerate(pooled_cells(answer), 1)
            return {Column(name, number): cell for number, own in each for name, cell in own.items()}
        cells: dict[Column, object] = {}
        problems: list[str] = []
        if self._questions:
            cells = self._question_cells(answer.result["choices"], problems)
        else:
            structure = self._row_structure(value)
            for index, choice in enumerate(answer.result["choices"]):
                details = details_of(row.id, index, choice, answer.is_chat)
                cells |= self._choice_cells(choice, details, index + 1, structure, problems)
        if self._options.cascade:
            cells[Column("answered_by")] = answer.model
        return cells | {_ERROR: " ".join(dict.fromkeys(problems))} if problems else cells

    def _row_structure(self, value: Any) -> Structure:
        given = {}
        with suppress(Refusal):  # a row that an older release ran may no longer be valid
            given = dialect_of(value).parameters_of(value)
        return structure_of(self._default | given | self._set)

    def _choice_cells(
        self, choice: Choice, details: Json, number: int, structure: Structure, problems: list[str]
    ) -> dict[Column, object]:
        labelled = _label_cells(_UNNAMED, choice) if "probabilities" in choice else {}
        text = "" if choice["finish_reason"] == "refusal" else choice["text"]
        named = {"output": text, "finish_reason": choice["finish_reason"]} | details | labelled
        cells: dict[Column, object] = {Column(name, number): cell for name, cell in named.items()}
        fields = self._declare_fields(structure.fields or [], number)
        if problem := why_unusable(choice, structure):
            problems.append(problem)
        elif structure.fields is not None and not choice.get("tool_calls"):
            cells |= _parsed(text, fields, problems)
        return cells

    def _declare_fields(self, fields: list[Field], number: int) -> dict[Column, Field]:
        """Add columns for a schema's fields, while there is room. Rows may each have a schema of their own."""
        found = {}
        for field in fields:
            if not field.path and field.kind in (None, "object"):  # `output` says all that can be said
                continue
            if field.path not in self._field_columns:
                if len(self._field_columns) == MAX_FIELDS:
                    continue
                self._field_columns[field.path] = Column(field.column("") or "output_value", 1, field.path)
            column = self._field_columns[field.path]._replace(choice=number)
            if self._kinds.setdefault(column, field) != field:
                self._kinds[column] = None
            found[column] = field
        return found

    def _question_cells(self, choices: list[Choice], problems: list[str]) -> dict[Column, object]:
        if cut := [choice.get("question", "") for choice in choices if choice["finish_reason"] == "length"]:
            problems.append(f"cut off at max_tokens: {', '.join(cut)}.")
        cells: dict[Column, object] = {}
        for number, choice in enumerate(choices, 1):
            name = choice.get("question", "")
            if "probabilities" in choice or not name:  # only a question with no name can have several prompts
                named = _label_cells(name or _UNNAMED, choice)
                cells |= {Column(own, 1 if name else number): cell for own, cell in named.items()}
                continue
            fields = {_question_column(name, field): field for field in self._questions.get(name) or ()}
            if Column(name) not in fields:
                cells[Column(name)] = choice["text"]
            if choice["finish_reason"] == "content_filter":
                problems.append(f"the server's content filter withheld the answer to {name}.")
            elif fields and name not in cut:
                cells |= _parsed(choice["text"], fields, problems)
        return cells


def _question_column(question: str, field: Field) -> Column:
    return Column(field.column(question) if field.path else question)


def _numbered(column: Column) -> str:
    return f"{column.name}_{column.choice}" if column.choice > 1 else column.name


def _prefixed(names: dict[Column, str], taken: Set[str]) -> dict[Column, str]:
    while not taken.isdisjoint(names.values()):
        names = {column: _PREFIX + name for column, name in names.items()}
    return names


def _parsed(text: str, fields: dict[Column, Field], problems: list[str]) -> dict[Column, object]:
    """Return the fields of an answer. One that its type cannot hold stays empty, and is added to the problems."""
    try:
        answer = decode(text)
    except Refusal:
        problems.append("the answer is not valid JSON.")
        return {}
    cells = {}
    for column, field in fields.items():
        try:
            cells[column] = as_kind(field.value_in(answer), field.kind, field.item_kind)
        except ValueError as error:
            problems.append(f"{column.name} is left empty: {error}.")
    return cells


def details_of(row_id: str, index: int, choice: Choice, is_chat: bool) -> Json:
    """Collect what else a choice has. Logprobs are JSON text, since their keys are tokens, which no type could list."""
    scores = {"logprobs": logprobs_of(choice, is_chat), "prompt_logprobs": choice.get("prompt_logprobs")}
    details = {name: json.dumps(one, ensure_ascii=False) for name, one in scores.items() if one}
    return details | {name: one for name, one in thinking_and_calls(row_id, index, choice).items() if one}


def _label_cells(name: str, choice: Choice) -> Json:
    return {
        name: choice["text"],
        f"{name}_confidence": max(choice.get("probabilities", {}).values(), default=None),
    }


def pooled_cells(answer: Answered) -> list[Json]:
    """Make the cells of each of a row's inputs, for a model that does not generate."""
    if answer.documents:
        return [{"output": ranking_of(answer)}]
    cells: list[Json] = [{"output": vector, "finish_reason": None} for vector in embeddings_of(answer)]
    cells += [{"output": score} for score in answer.result.get("scores", ())]
    for one in answer.result.get("classes", ()):
        named = {"output": one["label"], "score": max(one["probs"]), "probs": one["probs"]}
        # One class says nothing.
        cells.append(named if len(one["probs"]) > 1 else {"output": one["probs"][0]})
    return cells
