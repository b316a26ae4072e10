"""Keep objects in a folder or under an S3 prefix. An object appears whole or not at all."""

import fcntl
import io
import os
import secrets
import shutil
import time
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import IO

from .errors import Missing, Unavailable
from .privacy import PRIVATE_FILE, PRIVATE_FOLDER


class ObjectStore(ABC):
    """Keep bytes under keys. Reading a key that is not there raises Missing, and any other failure Unavailable."""

    @abstractmethod
    def create(self) -> None:
        """Make the bucket or folder, if it is missing."""

    @abstractmethod
    def reader(self, key: str) -> AbstractContextManager[IO[bytes]]: ...

    @abstractmethod
    def put_file(self, key: str, file: IO[bytes]) -> None: ...

    @abstractmethod
    def keys(self, prefix: str) -> list[str]:
        """List every key that starts with a prefix. In a folder, that must be a subfolder."""

    @abstractmethod
    def delete(self, keys: list[str]) -> None: ...

    @abstractmethod
    def move(self, key: str, target: str) -> None:
        """Give an object another key, or raise Missing if it is gone."""

    def get(self, key: str) -> bytes:
        with self.reader(key) as file:
            return file.read()

    def put(self, key: str, data: bytes) -> None:
        self.put_file(key, io.BytesIO(data))

    def clear(self, prefix: str) -> None:
        self.delete(self.keys(prefix))


@contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[IO[bytes]]:
    """Write a file that takes the place of `path` only when it is whole and on disk. `mode` is for a new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{_partial_prefix(path)}{secrets.token_hex(6)}.partial")
    try:
        with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            with suppress(OSError):  # some network file systems have no locks
                fcntl.flock(file, fcntl.LOCK_EX)
            with suppress(FileNotFoundError):
                shutil.copymode(path, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
            partial.replace(path)
        _sync_folder(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def _sync_folder(path: Path) -> None:
    folder = os.open(path, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def remove_abandoned(path: Path) -> None:
    """Delete what writers of this file left when they were killed. A living one holds a lock on its own."""
    for partial in path.parent.glob(f"{_partial_prefix(path)}*.partial"):
        with suppress(OSError), partial.open("r+b") as file:
            status = os.fstat(file.fileno())
            if status.st_size or time.time() - status.st_mtime > 1:  # else it may be about to be locked
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                partial.unlink()


def _partial_prefix(path: Path) -> str:
    """Start a partial file's name from a hash, since the name itself might be too long to add to."""
    return f".{zlib.crc32(os.fsencode(path.name)):08x}-"


class FolderStore(ObjectStore):
    """Keep each key as a file below one folder, which is on disk by the time a put returns."""

    def __init__(self, root: Path, private: bool) -> None:
        self._root = root
        self._private = private

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise Unavailable(f"cannot use the store at {self._root}: {error.strerror}") from error

    def create(self) -> None:
        with self._explained():
            self._make_folder(self._root)

    def _make_folder(self, folder: Path) -> None:
        if folder != self._root:
            self._make_folder(folder.parent)
        folder.mkdir(PRIVATE_FOLDER if self._private else 0o777, parents=True, exist_ok=True)

    @contextmanager
    def reader(self, key: str) -> Iterator[IO[bytes]]:
        with self._explained():
            if not (self._root / key).exists():
                raise Missing(f"{self._root / key} does not exist")
            file = (self._root / key).open("rb")
        with file:
            yield file

    def put_file(self, key: str, file: IO[bytes]) -> None:
        with self._explained():
            self._make_folder((self._root / key).parent)
            with replacing(self._root / key, PRIVATE_FILE if self._private else 0o666) as target:
                shutil.copyfileobj(file, target)

    def keys(self, prefix: str) -> list[str]:
        found = (Path(folder, name) for folder, _, names in os.walk(self._root / prefix) for name in names)
        return sorted(str(path.relative_to(self._root)) for path in found)

    def delete(self, keys: list[str]) -> None:
        with self._explained():
            for key in keys:
                (self._root / key).unlink(missing_ok=True)

    def move(self, key: str, target: str) -> None:
        with self._explained():
            try:
                (self._root / key).replace(self._root / target)
            except FileNotFoundError:
                raise Missing(f"{self._root / key} does not exist") from None
            _sync_folder((self._root / target).parent)

    def clear(self, prefix: str) -> None:
        with self._explained(), suppress(FileNotFoundError):
            shutil.rmtree(self._root / prefix)
