"""Read JSON: a row on each line, rows in an array, or rows that span lines."""

import io
import json
import re
from collections.abc import Iterator
from typing import Any

from ....engine.requests import Refusal
from ....storage.errors import Refused
from ...protocol.json_codec import DECODER, MAX_LINE, check_depth, decode, too_deep
from ..input_file import InputFile
from ..records import EmptyLines, Record

_NOT_LINE_BY_LINE = re.compile(r"\s*(\[\s*[{\]]|\{[ \t]*\r?\n)")  # an array opens, or a row goes on below
_BETWEEN_ROWS = re.compile(r"[\s,]*")
_TOO_LONG = f"the row is over the limit of {MAX_LINE:,} characters."


def recognises(file: InputFile) -> bool:
    """Recognise any file. If it is not JSON, its first line is refused with an example of a good one."""
    return True


def read(file: InputFile) -> Iterator[Record]:
    if _NOT_LINE_BY_LINE.match(file.first_text):
        return _DocumentReader(file.text, file.name).records()
    return _read_lines(file)


def _read_lines(file: InputFile) -> Iterator[Record]:
    text, empty = file.text, EmptyLines(file.name)
    text.reconfigure(errors="surrogateescape", newline=None)  # so that a stray byte fails only its own row
    number = 0
    while line := text.readline(MAX_LINE + 1):
        number += 1
        # Files that were joined with `cat` have a byte-order mark in the middle.
        row = line.strip().lstrip("\ufeff")
        is_too_long = len(line) > MAX_LINE and not line.endswith("\n")
        if not row and not is_too_long:
            empty.add(len(line))
            continue
        empty.add_row()
        try:
            if is_too_long:
                _skip_rest_of_line(text)
                raise Refusal(_TOO_LONG, code="row_too_large")
            encoded = row.encode()
            yield Record(number, decode(row), None, encoded)
        except UnicodeEncodeError:
            problem = Refusal(
                f"the line is not {text.encoding} text. {file.encoding_advice}", code="invalid_json"
            )
            yield Record(number, None, problem)
        except Refusal as refusal:
            yield Record(number, None, refusal)


def _skip_rest_of_line(text: io.TextIOWrapper) -> None:
    while (rest := text.readline(MAX_LINE)) and not rest.endswith("\n"):
        pass


class _DocumentReader:
    """Read rows that do not keep to one line each, holding only a block of the text at a time.

    There is no telling where a broken row ends here, so one refuses the whole file.
    """

    def __init__(self, text: io.TextIOWrapper, name: str) -> None:
        self._text = text
        self._name = name
        self._buffer = ""
        self._position = 0  # in the buffer
        self._line = 1  # of that position, in the file

    def records(self) -> Iterator[Record]:
        in_array = False
        empty = EmptyLines(self._name)
        while self._position < len(self._buffer) or self._read_more():
            gap = _BETWEEN_ROWS.match(self._buffer, self._position)
            if gap and gap[0]:
                empty.add(len(gap[0]))
                self._move_to(gap.end())
            elif self._buffer[self._position] == ("]" if in_array else "["):
                empty.add(1)
                in_array = not in_array
                self._move_to(self._position + 1)
            else:
                empty.add_row()
                yield self._next_record()
        if in_array:
            raise self._refused("the file ends before its array is closed. It may have been cut short.")

    def _next_record(self) -> Record:
        line = self._line
        value = self._next_value()
        try:
            check_depth(value)
        except Refusal as refusal:
            return Record(line, None, refusal)
        return Record(line, value)

    def _next_value(self) -> Any:
        while True:
            try:
                value, end = DECODER.raw_decode(self._buffer, self._position)
            except RecursionError:
                raise self._refused(str(too_deep())) from None
            except ValueError as error:
                if len(self._buffer) - self._position > MAX_LINE:
                    raise self._refused(f"the row is not valid JSON, or {_TOO_LONG}") from None
                if self._read_more():
                    continue
                cause = error.msg if isinstance(error, json.JSONDecodeError) else error
                raise self._refused(f"the row that starts here is not valid JSON: {cause}.") from None
            if end - self._position > MAX_LINE:
                raise self._refused(_TOO_LONG)
            may_go_on = end == len(self._buffer) and not isinstance(value, dict)  # as a number may
            if not (may_go_on and self._read_more()):
                self._move_to(end)
                return value

    def _move_to(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """Double what is unread at least, so that a long row is not parsed many times. Return False at the end."""
        more = self._text.read(max(1 << 20, len(self._buffer) - self._position))
        if more:
            self._buffer = self._buffer[self._position :] + more
            self._position = 0
        return bool(more)

    def _refused(self, problem: str) -> Refused:
        return Refused(f"{self._name}:{self._line}: {problem}")
