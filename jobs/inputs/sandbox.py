"""Jinja, with nothing in reach but a row's values."""

import json
from collections.abc import Callable
from typing import Any

from jinja2 import StrictUndefined, TemplateError, meta
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError

from ...storage.errors import Refused
from ..protocol.json_codec import MAX_LINE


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


def compile_template(source: str) -> tuple[Callable[[dict[str, Any]], str], set[str]]:
    """A function that renders it, and the names that it uses."""
    sandbox = _Sandbox(undefined=StrictUndefined, finalize=_as_text)
    sandbox.globals.clear()  # a column may be called range or dict
    try:
        return sandbox.from_string(source).render, meta.find_undeclared_variables(sandbox.parse(source))
    except (TemplateError, RecursionError) as error:
        advice = "A column called 'My text' is {{ my_text }}."
        raise Refused(f"the template is not valid Jinja: {error}. {advice}") from None
