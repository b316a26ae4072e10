"""A row's line in the results, in the dialect that the row came in."""

from collections.abc import Mapping
from typing import Any

from ...engine.requests import Result, RowError
from . import native
from . import openai as openai_dialect
from .responses import FinishedRow
from .rows import Row
from .shapes import LineError


def success(row: Row, result: Result, row_id: str) -> Mapping[str, object]:
    finished = FinishedRow(row_id, row.model, row.request, result, row.base64, row.top_n)
    return row.dialect.success(row.value, row.endpoint, finished)


def failure(
    value: Any, error: RowError, line: int, row_id: str, openai: bool, ran: bool = True
) -> Mapping[str, object]:
    """`ran` is false for a row that was never answered: it is unreadable, or its job or its rank ended first."""
    shown: LineError = {"code": error["code"], "message": f"line {line}: {error['message']}"}
    if not openai:
        return native.failure(value, shown)
    if ran:
        return openai_dialect.failure(value, shown, error["param"], row_id)
    return openai_dialect.unanswered(value, shown, row_id)
