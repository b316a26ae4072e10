"""Making a plain row from the user's own columns."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from ...engine.requests import Refusal
from ...storage.errors import Refused
from .records import Record, Warnings


@lru_cache(maxsize=4096)
def simplify(column: str) -> str:
    """`Review Text` is `review_text` to a template."""
    return re.sub(r"[\W_]+", "_", unicodedata.normalize("NFKC", column).casefold()).strip("_")


class Template:
    def __init__(self, prompt: str, system: str | None) -> None:
        from .sandbox import compile_template  # most commands have no use for Jinja

        compiled = [compile_template(source) for source in (prompt, system) if source is not None]
        self._renderers = [render for render, _ in compiled]
        self.columns = sorted({name for _, names in compiled for name in names})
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

    def apply(self, record: Record, warnings: Warnings) -> Record:
        """The columns go under a field of their own, so that one called `model` or `n` is not a parameter."""
        row = {"columns": record.value}
        try:
            made = {} if record.problem else self._render(record, warnings)
            return Record(record.line, made | row, record.problem)
        except Refusal as refusal:
            return Record(record.line, row, refusal)

    def _render(self, record: Record, warnings: Warnings) -> dict[str, Any]:
        if not isinstance(columns := record.value, dict):
            raise Refusal("the row is not a JSON object.")
        values = {
            name: columns[found] for name in self.columns if (found := self._find(name, columns)) is not None
        }
        for name in (name for name, value in values.items() if value is None or value == ""):
            warnings.add(
                record.line,
                f"{name} is empty, and the row runs all the same. Remove any row of totals or units.",
            )
        try:
            prompt, *system = (render(values) for render in self._renderers)
        except Exception as error:  # a template's expressions can raise anything
            if self.missing(columns):
                raise Refusal(self.explain_missing(list(columns))) from None
            raise Refusal(f"the template failed: {str(error)[:200]}.") from None
        if not system:
            return {"prompt": prompt}
        opening = [{"role": "system", "content": system[0]}] if system[0] else []
        return {"messages": [*opening, {"role": "user", "content": prompt}]}

    def _find(self, name: str, columns: dict[str, Any]) -> str | None:
        found = (
            [name]
            if name in columns
            else [column for column in columns if simplify(column) == simplify(name)]
        )
        if len(found) > 1:
            raise Refusal(f"{{{{ {name} }}}} could be the column {found[0]!r} or {found[1]!r}. Rename one.")
        return found[0] if found else None
