"""Hold what a format's reader is given."""

import codecs
import io
import json
import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath
from typing import IO, TYPE_CHECKING

from ...storage.errors import Refused
from ..protocol.options import JobOptions
from .records import Warnings

if TYPE_CHECKING:
    from .templates import WantedColumns

MAX_COLUMNS = 100_000
ENCODING_FLAG = "--encoding"


@dataclass(frozen=True)
class InputFile:
    """Hold a file that is decompressed and not yet read. A reader takes either `binary` or `text`, never both."""

    name: str
    binary: IO[bytes]
    first_bytes: bytes  # enough to tell its format by
    options: JobOptions
    wanted: "WantedColumns | None"  # by the template or by a pipeline. None if the rows must be requests
    warnings: Warnings
    encoding_flag: str  # by which a user states the options' encoding for this file

    @property
    def encoding_advice(self) -> str:
        return f"Save the file as UTF-8, or name its encoding, as in {self.encoding_flag} cp1252."

    @property
    def suffix(self) -> str:
        return suffix_of(self.name)

    def table_columns(self) -> "WantedColumns":
        """Return the wanted columns, or refuse a file of which none are, and whose format can hold only a table."""
        if not self.wanted:
            advice = "Say how its columns make a prompt, as in --template 'Classify: {{ text }}'."
            raise Refused(f"{self.name} is a table. {advice}")
        return self.wanted

    @cached_property
    def text(self) -> io.TextIOWrapper:
        # One --encoding serves all of a data set's files, so a file's own byte-order mark comes first.
        stated = None if self.first_bytes.startswith(codecs.BOM_UTF8) else self.options.encoding
        try:
            return io.TextIOWrapper(self.binary, stated or json.detect_encoding(self.first_bytes), newline="")
        except LookupError:
            raise Refused(f"{self.encoding_flag} {self.options.encoding} is not a text encoding.") from None

    def close(self) -> None:
        """Let go of the caller's file, which the reader of its text would otherwise close."""
        if "text" in vars(self) and not self.binary.closed:
            self.text.detach()

    @property
    def first_text(self) -> str:
        return self.first_bytes.decode(self.text.encoding, "ignore")


def suffix_of(name: str) -> str:
    """Return a file's ending in lower case, without its dot, and without that of its compression."""
    return PurePosixPath(re.sub(r"\.(gz|zstd?)$", "", name.lower())).suffix[1:]


def column_names(headings: list[str], file_name: str, wanted: "WantedColumns | None") -> list[str]:
    """Give each column of a table a name of its own, the empty and the repeated ones too."""
    if len(headings) > MAX_COLUMNS:
        raise Refused(f"{file_name} is over the limit of {MAX_COLUMNS:,} columns.")
    names = []
    taken = set(headings)
    seen = Counter[str]()
    for position, heading in enumerate(headings, 1):
        seen[heading] += 1
        if heading and seen[heading] == 1:
            names.append(heading)
            continue
        if heading and (not wanted or wanted.uses(heading)):
            raise Refused(f"{file_name} has two columns called {heading[:60]!r}. Rename one.")
        name = f"{heading} (column {position})" if heading else f"column_{position}"
        while name in taken:
            name += "_"
        names.append(name)
    return names
