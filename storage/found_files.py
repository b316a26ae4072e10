"""Find the user's files, and read each where it lies. One that changes after it was found is refused."""

import hashlib
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO

from .errors import Missing, Refused, Unavailable
from .locations import (
    expand,
    files_under,
    is_remote,
    open_input,
    remote_matches,
    split_remote,
)
from .remote_files import RemoteFiles, Stamp

_UNREADABLE = Stamp(0, "")  # of a broken link, say. Opening it tells why


@dataclass(frozen=True, slots=True)
class FoundFile:
    """Hold where a file is, and its stamp when it was found."""

    location: str
    stamp: Stamp
    folder: str = ""  # that was named or matched, if the file was found in one
    remote: RemoteFiles | None = None

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Give the file, seekable. Raise Missing if it cannot be opened, and Refused if it has changed by the end."""
        try:
            with self._opened() as file:
                yield file
        except Exception as error:
            self._refuse_if_changed()  # which would be the true cause
            if isinstance(error, OSError):
                raise Unavailable(f"cannot read {self.location}: {error.strerror or error}") from error
            raise
        self._refuse_if_changed()

    def fingerprint(self) -> str:
        """Return what tells this file's content from any other: its hash, or a remote file's stamp."""
        if self.remote:
            return hashlib.sha256(ascii((self.location, *self.stamp)).encode()).hexdigest()
        sha256 = hashlib.sha256()
        with self.open() as file:
            while block := file.read(1 << 20):
                sha256.update(block)
        return sha256.hexdigest()

    @contextmanager
    def _opened(self) -> Iterator[IO[bytes]]:
        if self.remote:
            with self.remote.seekable_reader(_key_of(self.location), self.stamp.size) as file:
                yield file
        else:
            with open_input(self.location) as file:
                file.seek(0)  # /dev/stdin may share its position
                yield file

    def _refuse_if_changed(self) -> None:
        try:
            now = self.remote.stamp(_key_of(self.location)) if self.remote else _local_stamp(self.location)
        except Missing:
            now = None
        if now != self.stamp:
            raise Refused(f"{self.location} changed while it was read. Try again once it is whole.") from None


def is_stream(location: str) -> bool:
    """Say whether a location can be read only once, as standard input or a pipe can."""
    try:
        mode = os.stat(os.path.expanduser(location)).st_mode
    except (OSError, ValueError):
        return location == "-"
    return location == "-" or not (stat.S_ISREG(mode) or stat.S_ISDIR(mode))


def find_file(location: str) -> FoundFile:
    """Find one file by its name, or raise Missing."""
    if is_remote(location):
        remote, key = split_remote(location)
        return FoundFile(location, remote.stamp(key), remote=remote)
    with open_input(location):
        return FoundFile(location, _local_stamp(location))


def find_files(pattern: str, hides: Callable[[str], bool]) -> Iterator[FoundFile]:
    """Yield every file that a folder or a pattern stands for. A step of ** enters no folder that `hides` is true of."""
    if is_remote(pattern):
        remote, _ = split_remote(pattern)
        for match, location, stamp in remote_matches(pattern, hides):
            if not location.endswith("/"):
                yield FoundFile(location, stamp, match if match.endswith("/") else "", remote)
        return
    for match in expand(pattern, hides):
        folder = match if match.endswith("/") else ""
        for location in (match + name for name in files_under(match)) if folder else [match]:
            yield FoundFile(location, _local_stamp(location), folder)


def _key_of(location: str) -> str:
    return location.split("/", 3)[3]


def _local_stamp(location: str) -> Stamp:
    try:
        found = os.stat(os.path.expanduser(location))
    except OSError:
        return _UNREADABLE
    return Stamp(found.st_size, f"{found.st_mtime_ns} {found.st_ctime_ns}")
