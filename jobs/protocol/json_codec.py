"""One JSON value as one line of bytes, and back."""

import json
import math
from typing import Any

from ...engine.requests import Refusal

MAX_LINE = 16 << 20  # characters
MAX_DEPTH = 100


class _NumberAsTyped(float):
    """A number that a template prints as it was typed: 1.10, not 1.1."""

    def __init__(self, text: str) -> None:
        self._text = text
        if not math.isfinite(self):
            raise ValueError(f"{text[:40]} is not a finite number")

    def __str__(self) -> str:
        return self._text


def _constant(name: str) -> float | None:
    """NaN is how pandas writes an empty cell. Infinity is refused."""
    return None if name == "NaN" else _NumberAsTyped(name)


DECODER = json.JSONDecoder(parse_float=_NumberAsTyped, parse_constant=_constant)
_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False)


def encode(value: Any) -> bytes:
    """A lone surrogate, which UTF-8 cannot hold, becomes its JSON escape."""
    return _ENCODER.encode(value).encode(errors="backslashreplace")


def too_deep() -> Refusal:
    return Refusal(f"the row is nested more than {MAX_DEPTH} levels deep.", code="invalid_json")


def check_depth(value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        nested = [
            item.values() if isinstance(item, dict) else item
            for item in level
            if isinstance(item, dict | list)
        ]
        if not nested:
            return
        level = [child for children in nested for child in children]
    raise too_deep()


def decode(text: str) -> Any:
    """For JSON that has not been checked yet. Raises a Refusal."""
    try:
        value = DECODER.decode(text)
    except RecursionError:
        raise too_deep() from None
    except ValueError as error:
        cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise Refusal(f"the line is not valid JSON: {cause}.", code="invalid_json") from None
    if text.count("{") + text.count("[") > MAX_DEPTH:
        check_depth(value)
    return value
