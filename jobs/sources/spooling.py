"""Take a private copy of an input that can be read only once, such as an upload or standard input."""

import hashlib
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO

from ...storage.errors import Unavailable
from .source import Source
from .source_file import SourceFile


@contextmanager
def spooled(
    name: str, blocks: Iterable[bytes], image_folder: Path | None = None, is_upload: bool = True
) -> Iterator[Source]:
    """Give a source that holds these blocks. Its name is only shown, and is never opened."""
    sha256 = hashlib.sha256()
    try:
        with tempfile.TemporaryFile() as copy:
            for block in blocks:
                sha256.update(block)
                copy.write(block)
            copy.flush()
            yield Source(name, [held_file(name, copy, image_folder)], sha256.hexdigest, is_upload=is_upload)
    except OSError as error:
        raise Unavailable(f"cannot copy {name} to {tempfile.gettempdir()}: {error.strerror}") from error


def held_file(name: str, file: IO[bytes], image_folder: Path | None = None) -> SourceFile:
    """Make a source's file of a seekable one that the caller holds open."""
    return SourceFile(name, partial(_from_start, file), image_folder)


@contextmanager
def _from_start(file: IO[bytes]) -> Iterator[IO[bytes]]:
    file.seek(0)
    yield file
