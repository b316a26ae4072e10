"""Reading JSON: a row on each line, or rows in an array."""

import io
import json
import re
from collections.abc import Iterator

from ...engine.requests import Refusal
from ...storage.errors import Refused
from ..protocol.json_codec import DECODER, MAX_LINE, check_depth, decode, too_deep
from .records import Record

_SPACE = re.compile(r"[\s,]*")
_TOO_LONG = f"the row is over the limit of {MAX_LINE:,} characters."


def read_lines(text: io.TextIOWrapper) -> Iterator[Record]:
    text.reconfigure(errors="surrogateescape", newline=None)  # so that a stray byte fails only its own row
    for number, line in enumerate(iter(lambda: text.readline(MAX_LINE + 1), ""), 1):
        try:
            if len(line) > MAX_LINE and not line.endswith("\n"):
                while (rest := text.readline(MAX_LINE)) and not rest.endswith("\n"):
                    pass
                raise Refusal(_TOO_LONG, code="row_too_large")
            # Files that were joined with `cat` have a byte-order mark in the middle.
            if line := line.strip().lstrip("\ufeff"):
                encoded = line.encode()
                yield Record(number, decode(line), None, encoded)
        except UnicodeEncodeError:
            advice = "Save the file as UTF-8, or name its encoding, as in --encoding cp1252."
            yield Record(
                number, None, Refusal(f"the line is not {text.encoding} text. {advice}", code="invalid_json")
            )
        except Refusal as refusal:
            yield Record(number, None, refusal)


def read_documents(text: io.TextIOWrapper, name: str) -> Iterator[Record]:
    """There is no telling where a broken row ends here, so it refuses the whole file."""
    buffer, at, line, in_array = "", 0, 1, False

    def advance(to: int) -> None:
        nonlocal at, line
        line += buffer.count("\n", at, to)
        at = to

    def refill() -> bool:
        nonlocal buffer, at
        more = text.read(max(1 << 20, len(buffer) - at))
        buffer, at = buffer[at:] + more, 0
        return bool(more)

    while at < len(buffer) or refill():
        if (space := _SPACE.match(buffer, at)) and space.end() > at:
            advance(space.end())
        elif buffer[at] == "[]"[in_array]:
            in_array = not in_array
            advance(at + 1)
        else:
            try:
                value, end = DECODER.raw_decode(buffer, at)
            except RecursionError:
                raise Refused(f"{name}:{line}: {too_deep()}") from None
            except ValueError as error:
                if len(buffer) - at > MAX_LINE:
                    raise Refused(f"{name}:{line}: the row is not valid JSON, or {_TOO_LONG}") from None
                if refill():
                    continue
                cause = error.msg if isinstance(error, json.JSONDecodeError) else error
                raise Refused(
                    f"{name}:{line}: the row that starts here is not valid JSON: {cause}."
                ) from None
            if end == len(buffer) and not isinstance(value, dict):  # a number may go on in the next block
                end -= at
                if refill():
                    continue
            try:
                check_depth(value)
                yield Record(line, value)
            except Refusal as refusal:
                yield Record(line, None, refusal)
            advance(end)
    if in_array:
        raise Refused(f"{name}:{line}: the file ends before its array is closed. It may have been cut short.")
