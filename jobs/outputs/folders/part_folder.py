"""Replace the parts in a user's folder, so that its marker only ever stands beside one writer's whole set.

Parts are first staged where no reader looks, each under a name that is used once. To publish them, a writer stages its
marker too, and deletes all that other writers have staged. It then deletes the old marker and the old parts, and moves
its own in, the marker last. A writer that was frozen meanwhile has nothing left to move, and knows no new name.
"""

import json
import os
import re
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO

from ....storage.errors import Missing, Refused, Unavailable
from ....storage.locations import absolute_output, files_under, is_hidden, is_s3, open_output, open_store

MARKER = "_SUCCESS"
PART_NAME = r"part-\d{5}-batchline-[0-9a-f]{16}\.parquet"
_STAGING = "_batchline/"
_STAGED = re.compile(rf"{_STAGING}(({PART_NAME}|{MARKER}-[0-9a-f]+)\.staged|\.[0-9a-f-]+\.partial)")
_MARKER_START = b'{"written_by": "batchline"'


class Overtaken(Unavailable):
    """Say that staged parts cannot be published, and would have to be written again."""


def new_part_name(number: int) -> str:
    return f"part-{number:05}-batchline-{secrets.token_hex(8)}.parquet"


class PartFolder:
    """Own a folder's marker, parts and staged files, which are known by their names. No other file is touched."""

    def __init__(self, location: str) -> None:
        self._location = absolute_output(location)
        self._store = open_store(self._location)

    def is_whole(self) -> bool:
        return self._marker() is not None

    def check(self) -> None:
        """Refuse a folder that has a file which a reader would take for one of our parts, or another's marker."""
        foreign = None
        with suppress(Missing):
            foreign = next(filter(_is_foreign, files_under(self._location)), None)
        if not foreign and self._marker() not in (None, _MARKER_START):
            foreign = MARKER
        if foreign:
            raise Refused(
                f"{self._location} holds {foreign}, which is no part of batchline's results and would be read with "
                "them. Give the results a folder of their own."
            )

    @contextmanager
    def staging(self, name: str) -> Iterator[IO[bytes]]:
        """Open a part for writing. No reader sees it until it is published."""
        with open_output(self._location + _staged(name)) as file:
            yield file

    def discard(self, names: list[str]) -> None:
        """Delete staged files. Any that cannot be reached are left for the next writer that publishes."""
        with suppress(Unavailable):
            self._store.delete(list(map(_staged, names)))
        if not is_s3(self._location):
            with suppress(OSError):  # it is not empty
                os.rmdir(self._location + _STAGING)

    def publish(self, names: list[str], is_wanted: Callable[[], bool] = lambda: True) -> None:
        """Have these staged parts replace the folder's, if by then they are still wanted. Raises Overtaken if not."""
        marker = f"{MARKER}-{secrets.token_hex(8)}"
        own = {*map(_staged, names), _staged(marker)}
        self.check()
        try:
            self._store.put(_staged(marker), json.dumps({"written_by": "batchline", "parts": names}).encode())
            if not is_wanted():  # asked only now, so that whoever takes over later finds our marker to delete
                raise Overtaken(
                    f"the results changed while {self._location} was written. Ask for them again."
                )
            self._store.delete([key for key in self._files_with(own) - own if _STAGED.fullmatch(key)])
            found = self._files_with(own)
            self._store.delete([MARKER] if MARKER in found else [])
            self._store.delete([key for key in found if re.fullmatch(PART_NAME, key)])
            for name in names:
                self._store.move(_staged(name), name)
            self._store.move(_staged(marker), MARKER)
        except Missing:
            raise Overtaken(f"another process has been writing results to {self._location}.") from None
        finally:
            self.discard([marker])

    def _files_with(self, staged: set[str]) -> set[str]:
        """List the folder's files, and raise Missing unless these are among them."""
        if not staged <= (found := set(self._store.keys(""))):
            raise Missing(f"{min(staged - found)} does not exist")
        return found

    def _marker(self) -> bytes | None:
        """Return the start of the marker, if there is one."""
        with suppress(Missing), self._store.reader(MARKER) as file:
            return file.read(len(_MARKER_START))
        return None


def _staged(name: str) -> str:
    return f"{_STAGING}{name}.staged"


def _is_foreign(path: str) -> bool:
    """Tell a file that would be read as a part, and is not ours. DuckDB's *.parquet matches hidden names too."""
    return not re.fullmatch(PART_NAME, path) and (path.endswith(".parquet") or not is_hidden(path))
