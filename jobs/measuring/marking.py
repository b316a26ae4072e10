"""Mark a row's answer as right or wrong: as a label, as generated text, or field by field."""

import json
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from ...engine.requests import Refusal
from ..labelling.gold import NO_VALUE, ClassNames, GoldColumn, loosely
from ..labelling.judging import MAX_CLASSES, JudgedRow
from ..labelling.questions import Labelled
from ..protocol.fields import Field
from ..protocol.json_codec import decode
from .answers import Answers, JobRow
from .values import Extractor, as_number, canonical, text_of

NO_MATCH = "(no match)"  # stands for an answer in which --extract finds nothing
ANY_FIELD = "{field}"  # in the gold column's name, where each field has a column
_BOOLEANS = {"yes": True, "y": True, "1": True, "no": False, "n": False, "0": False}

Cells = dict[str, Any]


@dataclass(frozen=True)
class Marked:
    """Hold a row with its gold answer. Its own answer is spelt as the gold one is if, and only if, it is right."""

    row: JudgedRow
    answer: str | None  # the whole of it, as two jobs' are compared
    samples: list[bool] = field(default_factory=list)  # whether each is right
    fields: dict[str, bool] | None = None  # the same, for those that have a gold value
    is_usable: bool = True  # or else --extract finds nothing in the answer, or it is not the schema's JSON
    has_unread_gold: bool = False  # its gold cell holds something that is no field's value

    @property
    def is_right(self) -> bool:
        return bool(self.row.held_out and self.row.held_out.label == self.row.gold)


class Marker:
    """Mark one job's rows against one gold column, whose cells are the row's own or a sheet's."""

    def __init__(self, answers: Answers, gold: str, extract: str | None, class_names: ClassNames) -> None:
        self.labels = [] if extract else answers.labels
        self.column = GoldColumn(gold, self.labels, answers.options, class_names)
        self._extracts = bool(extract)
        self._extractor = Extractor(extract)
        self._spellings: dict[str, str] = {}  # the first that was seen of each text, by its canonical form

    def mark(self, row: JobRow, cells: Cells) -> Marked:
        if self.labels:
            return self._mark_label(row, cells)
        if not self._extracts and (fields := row.fields):
            return self._mark_fields(row, cells, fields)
        return self._mark_text(row, cells)

    def _mark_label(self, row: JobRow, cells: Cells) -> Marked:
        read, answer = self.column.labels.read, row.judged.answer
        gold = read(self.column.cell_in(cells))
        samples = [read(text) == gold for text in row.samples] if gold else []
        return Marked(replace(row.judged, gold=gold), answer and answer.label, samples)

    def _mark_text(self, row: JobRow, cells: Cells) -> Marked:
        given = row.judged.held_out
        answer = given and replace(given, label=self._result_of(given.label))
        cell = text_of(self.column.cell_in(cells))
        gold = self._spelt(self._extractor.from_gold(cell)) if cell and cell not in NO_VALUE else None
        samples = [self._result_of(text) == gold for text in row.samples] if gold else []
        judged = replace(row.judged, gold=gold, answer=answer, held_out=answer)
        result = answer and answer.label
        return Marked(judged, result, samples, is_usable=result != NO_MATCH)

    def _result_of(self, text: str) -> str:
        result = self._extractor.from_answer(text)
        return NO_MATCH if result is None else self._spelt(result)

    def _spelt(self, text: str) -> str:
        form = canonical(text)
        if len(self._spellings) < 2 * MAX_CLASSES:
            self._spellings.setdefault(form, as_number(text) or text)
        return self._spellings.get(form, form)

    def _mark_fields(self, row: JobRow, cells: Cells, fields: list[Field]) -> Marked:
        golds, has_unread = self._gold_values(cells, fields)
        judged = replace(row.judged, gold=_as_json(golds) if golds else None)
        if not judged.answer:
            return Marked(judged, None, fields={})

        def marks(answer: Any) -> dict[Field, bool]:
            return {one: _is_value(answer, one, gold) for one, gold in golds.items()}

        answer = _parsed(text := judged.answer.label)
        right, is_usable = marks(answer), isinstance(answer, dict) or not fields[0].path
        values = {one: golds[one] if right[one] else one.value_in(answer) for one in golds}
        shown = Labelled(_as_json(values) if is_usable else text)
        return Marked(
            replace(judged, answer=shown, held_out=shown),
            _as_json({one: canonical(one.value_in(answer)) for one in fields}) if is_usable else text,
            [all(marks(_parsed(text)).values()) for text in row.samples] if golds else [],
            {name_of(one): is_right for one, is_right in right.items()},
            is_usable,
            has_unread,
        )

    def _gold_values(self, cells: Cells, fields: list[Field]) -> tuple[dict[Field, Any], bool]:
        """Find the fields' gold values: in one JSON object, in a column each, or one field's in the gold column.

        Also say whether the gold cell holds anything else.
        """
        from ..sources.templates import find_column  # which loads Jinja

        cell = self.column.cell_in(cells)
        whole = _parsed(cell) if isinstance(cell, str) else cell
        if isinstance(whole, dict):
            keys = {loosely(one.path[0]): one.path[0] for one in fields if one.path}
            exact = set(keys.values())
            whole = {key if key in exact else keys.get(loosely(key), key): own for key, own in whole.items()}
            found = {one: one.value_in(whole) for one in fields if _has(whole, one)}
            return found, bool(exact and whole.keys() - exact)
        values = {}
        for one in fields:
            name = find_column(column_for(self.column.name, one), cells)
            is_gold_column = len(fields) == 1 or find_column(name_of(one), [self.column.name])
            value = cells[name] if name else cell if is_gold_column else None
            if (text := text_of(value)) and (text not in NO_VALUE or text == "NULL"):
                values[one] = _typed(value, one)
        return values, not values and text_of(cell) not in ("", *NO_VALUE)


def name_of(field: Field) -> str:
    return field.column("") or "value"


def column_for(gold: str, field: Field) -> str:
    """Name the column that holds one field's gold values."""
    return gold.replace(ANY_FIELD, name_of(field)) if ANY_FIELD in gold else f"{gold}_{name_of(field)}"


def _is_value(answer: Any, field: Field, gold: Any) -> bool:
    """Say whether an answer has a field's gold value. Text, such as a version or a phone number, is no number."""
    if field.path and not isinstance(answer, dict):
        return False
    value = field.value_in(answer)
    if field.kind == "string" and isinstance(value, str) and isinstance(gold, str):
        return loosely(value) == loosely(gold)
    return canonical(value) == canonical(gold)


def _has(value: Any, field: Field) -> bool:
    """Say whether a gold object states a field. A null states that it, and all within it, is empty."""
    for key in field.path:
        if not isinstance(value, dict):
            return value is None
        if key not in value:
            return False
        value = value[key]
    return True


def _typed(cell: Any, field: Field) -> Any:
    """Read a table's cell as a value of its field, which people may have typed as `yes`, or as `a, b`."""
    if field.kind == "boolean":
        return _BOOLEANS.get(canonical(cell), cell)
    if not isinstance(cell, str):
        return [cell] if field.kind == "array" and not isinstance(cell, list) else cell
    if cell.strip().casefold() == "null":
        return None
    value = cell if field.kind == "string" else _parsed(cell)
    if field.kind == "array" and not isinstance(value, list | None):
        return cell.split(";" if ";" in cell else ",")
    return value


def _parsed(text: str) -> Any:
    with suppress(Refusal):
        return decode(text)
    return text


def _as_json(values: dict[Field, Any]) -> str:
    return json.dumps({name_of(one): value for one, value in values.items()}, ensure_ascii=False)
