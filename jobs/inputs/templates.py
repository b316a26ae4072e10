"""Making a native row from the user's own columns, with a Jinja template that can reach nothing else."""

import json
import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from jinja2 import StrictUndefined, TemplateError, meta
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError

from ...engine.requests import Refusal
from ...storage.errors import Refused
from ..protocol.json_codec import MAX_LINE
from .records import Record, Warnings


class Template:
    """A job's --template and --system, compiled. Together they use at least one column."""

    def __init__(self, prompt: str, system: str | None) -> None:
        sandbox = _Sandbox(undefined=StrictUndefined, finalize=_as_text)
        sandbox.globals.clear()  # a column may be called range or dict
        try:
            self._prompt = sandbox.from_string(prompt)
            self._system = None if system is None else sandbox.from_string(system)
            used = [
                meta.find_undeclared_variables(sandbox.parse(source)) for source in (prompt, system or "")
            ]
        except (TemplateError, RecursionError) as error:
            advice = "A column called 'My text' is {{ my_text }}."
            raise Refused(f"the template is not valid Jinja: {error}. {advice}") from None
        self._variables: list[str] = sorted(set().union(*used))
        if not self._variables:
            raise Refused(
                "the template uses no column, so every prompt would be the same. Write one as {{ name }}."
            )

    def uses(self, column: str) -> bool:
        return _simplify(column) in map(_simplify, self._variables)

    def missing(self, columns: Iterable[str]) -> list[str]:
        """The variables that none of these columns stands for."""
        present = set(map(_simplify, columns))
        return [name for name in self._variables if _simplify(name) not in present]

    def explain_missing(self, columns: list[str]) -> str:
        listed = ", ".join(repr(name[:60]) for name in columns[:50]) or "none"
        return f"the template needs the column {self.missing(columns)[0]!r}, and the columns are {listed}."

    def apply(self, record: Record, warnings: Warnings) -> Record:
        """The columns go under a field of their own, so that one called `model` or `n` is not a parameter."""
        kept = {"columns": record.value}
        if record.problem:
            return Record(record.line, kept, record.problem)
        try:
            return Record(record.line, self._render(record, warnings) | kept)
        except Refusal as refusal:
            return Record(record.line, kept, refusal)

    def _render(self, record: Record, warnings: Warnings) -> dict[str, Any]:
        """The row's prompt, or with --system its messages."""
        if not isinstance(columns := record.value, dict):
            raise Refusal("the row is not a JSON object.")
        values = {}
        for name in self._variables:
            if (column := _column_for(name, columns)) is not None:
                values[name] = columns[column]
        for name, value in values.items():
            if value is None or value == "":
                advice = "Remove any row of totals or units."
                warnings.add(record.line, f"{name} is empty, and the row runs all the same. {advice}")
        try:
            prompt = self._prompt.render(values)
            system = self._system.render(values) if self._system else None
        except Exception as error:  # a template's expressions can raise anything
            if self.missing(columns):
                raise Refusal(self.explain_missing(list(columns))) from None
            raise Refusal(f"the template failed: {str(error)[:200]}.") from None
        if system is None:
            return {"prompt": prompt}
        opening = [{"role": "system", "content": system}] if system else []
        return {"messages": [*opening, {"role": "user", "content": prompt}]}


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox, which also refuses a product or a power that would fill the memory."""

    intercepted_binops = frozenset({"*", "**"})

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        left_size = _size(left)
        right_size = _size(right)
        repeats = not (isinstance(left, int | float) and isinstance(right, int | float))
        if (operator == "**" and right_size > 64) or (repeats and left_size * right_size > MAX_LINE):
            raise SecurityError(f"the result of {operator} would be too large")
        return super().call_binop(context, operator, left, right)


def _size(operand: Any) -> float:
    return len(operand) if isinstance(operand, str | list | tuple) else abs(operand)


def _as_text(value: Any) -> Any:
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False)
    return "" if value is None else value


@lru_cache(maxsize=4096)
def _simplify(column: str) -> str:
    """`Review Text` is `review_text` to a template."""
    return re.sub(r"[\W_]+", "_", unicodedata.normalize("NFKC", column).casefold()).strip("_")


def _column_for(variable: str, columns: dict[str, Any]) -> str | None:
    if variable in columns:
        return variable
    found = [column for column in columns if _simplify(column) == _simplify(variable)]
    if len(found) > 1:
        raise Refusal(f"{{{{ {variable} }}}} could be the column {found[0]!r} or {found[1]!r}. Rename one.")
    return found[0] if found else None
