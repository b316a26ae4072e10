"""A row's stored line, in the dialect that the row came in."""

from typing import Any

from ...engine.requests import Result, RowError
from .responses import FinishedRow
from .rows import Dialect, Row
from .shapes import LineError


def success(row: Row, result: Result, row_id: str) -> object:
    finished = FinishedRow(row_id, row.model, row.request, result, row.base64, row.top_n)
    return row.dialect.success(row.value, row.endpoint, finished)


def failure(
    value: Any, error: RowError, line: int, row_id: str, dialect: Dialect, ran: bool = True
) -> object:
    """`ran` is false for a row that was never answered: it is unreadable, or its job or its rank ended first."""
    shown: LineError = {"code": error["code"], "message": f"line {line}: {error['message']}"}
    return dialect.failure(value, shown, error["param"], row_id, ran)
