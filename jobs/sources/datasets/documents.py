"""Read a whole text file as one row, with the columns `path` and `text`."""

import io
import json
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import IO

from ....engine.requests import Refusal
from ....storage.errors import Missing, Refused
from ...protocol.json_codec import MAX_LINE
from ..reading import compression_errors, unpacked
from ..records import Record

COLUMNS = ("path", "text")
_NOT_TEXT = "the file is not text. Convert it, or leave it out with a pattern such as '**/*.txt'."


def read_document(
    path: str, open_file: Callable[[], AbstractContextManager[IO[bytes]]], encoding: str | None
) -> Record:
    """Make the record of a file. One that cannot be read as text has a problem, and so fails only its own row."""
    try:
        with open_file() as file:
            return Record(0, {"path": path, "text": _as_text(_content_of(file), encoding)})
    except Missing as error:
        problem = _refusal(f"the file cannot be read: {str(error).rpartition(': ')[2]}.")
    except Refusal as refusal:
        problem = refusal
    return Record(0, {"path": path, "text": None}, problem)


def _content_of(file: IO[bytes]) -> bytes:
    kind, damage = compression_errors(file)
    try:
        content = unpacked(file).read(MAX_LINE + 1)
    except damage as error:
        raise _refusal(f"the file is a damaged {kind} file: {error}.") from None
    if len(content) > MAX_LINE:
        raise Refusal(f"the file is over the limit of {MAX_LINE >> 20} MiB. Split it.", code="row_too_large")
    return content


def _as_text(content: bytes, encoding: str | None) -> str:
    """Decode a file, and spell each of its line ends as \\n."""
    if content.startswith(b"%PDF-"):  # which may be all ASCII
        raise _refusal(_NOT_TEXT)
    chosen = encoding or json.detect_encoding(content)
    try:
        text = io.TextIOWrapper(io.BytesIO(content), chosen).read()
    except LookupError:
        raise Refused(f"--encoding {encoding} is not a text encoding.") from None
    except UnicodeError:
        advice = "Save it as UTF-8, or name its encoding, as in --encoding cp1252."
        raise _refusal(
            _NOT_TEXT if b"\0" in content else f"the file is not {chosen} text. {advice}"
        ) from None
    if "\0" in text:
        raise _refusal(_NOT_TEXT)
    return text.removeprefix("\ufeff")


def _refusal(message: str) -> Refusal:
    return Refusal(message, code="invalid_document")
