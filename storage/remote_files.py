"""Say what reading the user's files needs of S3 or of any other place that is not this machine's disk."""

import io
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import IO, Any, NamedTuple, Protocol

READ_BYTES = 1 << 20  # in one request at least


class Stamp(NamedTuple):
    """Hold what is known of a file without reading it. If the file changes, so does this."""

    size: int
    version: str


class RemoteFiles(Protocol):
    """Read the files of one bucket. A key that is not there raises Missing, and any other failure Unavailable."""

    def stamps(self, prefix: str) -> dict[str, Stamp]:
        """Find every file whose key starts with a prefix."""
        ...

    def stamp(self, key: str) -> Stamp: ...

    def reader(self, key: str) -> AbstractContextManager[IO[bytes]]:
        """Open a file, to be read from its start to its end."""
        ...

    def seekable_reader(self, key: str, size: int) -> AbstractContextManager[IO[bytes]]:
        """Open a file, of which only the ranges that are read are fetched."""
        ...


def read_by_ranges(fetch: Callable[[int, int], bytes], size: int) -> IO[bytes]:
    """Make a seekable file of a function that returns the bytes from one offset up to another."""
    return io.BufferedReader(_Ranges(fetch, size), READ_BYTES)


class _Ranges(io.RawIOBase):
    """Hold a position in a file that is fetched by ranges."""

    def __init__(self, fetch: Callable[[int, int], bytes], size: int) -> None:
        self._fetch = fetch
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max((0, self._position, self._size)[whence] + offset, 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        end = min(self._position + len(buffer), self._size)
        data = self._fetch(self._position, end) if end > self._position else b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
