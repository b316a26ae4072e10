"""Making a plain row from the user's own columns."""

import json
import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from jinja2 import StrictUndefined, TemplateError, Undefined, meta
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError

from ..engine.requests import Refusal
from ..storage.errors import Refused
from .lines import MAX_LINE
from .records import Record


@lru_cache(maxsize=4096)
def simplify(column: str) -> str:
    """`Review Text` is `review_text` to a template."""
    return re.sub(r"[\W_]+", "_", unicodedata.normalize("NFKC", column).casefold()).strip("_")


def _as_text(value: Any) -> Any:
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False)
    return "" if value is None else value


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        sizes = [len(side) if isinstance(side, str | list | tuple) else abs(side) for side in (left, right)]
        repeated = not (isinstance(left, int | float) and isinstance(right, int | float))
        if (operator == "**" and sizes[1] > 64) or (repeated and sizes[0] * sizes[1] > MAX_LINE):
            raise SecurityError(f"the result of {operator} would be too large")
        return super().call_binop(context, operator, left, right)


class Template:
    def __init__(self, prompt: str, system: str | None) -> None:
        sandbox = _Sandbox(undefined=StrictUndefined, finalize=_as_text)
        sandbox.globals.clear()  # a column may be called range or dict
        sources = [prompt] if system is None else [prompt, system]
        try:
            self._templates = [sandbox.from_string(source) for source in sources]
            self.columns = sorted(
                {name for source in sources for name in meta.find_undeclared_variables(sandbox.parse(source))}
            )
        except (TemplateError, RecursionError) as error:
            raise Refused(
                f"the template is not valid Jinja: {error}. A column called 'My text' is {{{{ my_text }}}}."
            ) from None
        if not self.columns:
            raise Refused(
                "the template uses no column, so every prompt would be the same. Write one as {{ name }}."
            )

    def missing(self, present: Iterable[str]) -> list[str]:
        simple = set(map(simplify, present))
        return [name for name in self.columns if simplify(name) not in simple]

    def explain_missing(self, present: list[str]) -> str:
        listed = ", ".join(repr(name[:60]) for name in present[:50]) or "none"
        return f"the template needs the column {self.missing(present)[0]!r}, and the columns are {listed}."

    def apply(self, record: Record) -> Record:
        """The columns go under a field of their own, so that one called `model` or `n` is not a parameter."""
        row = {"columns": record.value}
        try:
            return Record(
                record.line, row if record.problem else self._render(record.value) | row, record.problem
            )
        except Refusal as refusal:
            return Record(record.line, row, refusal)

    def _render(self, columns: Any) -> dict[str, Any]:
        if not isinstance(columns, dict):
            raise Refusal("the row is not a JSON object.")
        values = {name: self._look_up(name, columns) for name in self.columns}
        try:
            prompt, *system = (template.render(values) for template in self._templates)
        except Exception as error:  # a template's expressions can raise anything
            if self.missing(columns):
                raise Refusal(self.explain_missing(list(columns))) from None
            raise Refusal(f"the template failed: {str(error)[:200]}.") from None
        if not system:
            return {"prompt": prompt}
        opening = [{"role": "system", "content": system[0]}] if system[0] else []
        return {"messages": [*opening, {"role": "user", "content": prompt}]}

    def _look_up(self, name: str, columns: dict[str, Any]) -> Any | Undefined:
        found = (
            [name]
            if name in columns
            else [column for column in columns if simplify(column) == simplify(name)]
        )
        if len(found) > 1:
            raise Refusal(f"{{{{ {name} }}}} could be the column {found[0]!r} or {found[1]!r}. Rename one.")
        return columns[found[0]] if found else StrictUndefined(name=name)
