"""The user's own files: a path, `s3://bucket/key`, or `-` for standard input and output."""

import glob
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import IO

from .errors import BatchlineError, Missing, Refused, Unavailable
from .objects import ObjectStore, open_store, remove_abandoned, replacing

_WILDCARD = re.compile(r"[*?\[]")


def is_s3(location: str) -> bool:
    return location.startswith("s3://")


def _split(location: str) -> tuple[ObjectStore, str]:
    bucket, _, key = location.removeprefix("s3://").partition("/")
    return open_store(f"s3://{bucket}"), key


@contextmanager
def open_input(location: str) -> Iterator[IO[bytes]]:
    if location == "-":
        yield sys.stdin.buffer
    elif is_s3(location):
        store, key = _split(location)
        with store.reader(key) as file:
            yield file
    else:
        try:
            file = Path(location).expanduser().open("rb")
        except OSError as error:
            raise Missing(f"cannot read {location}: {error.strerror}") from error
        with file:
            yield file


def has_content(location: str) -> bool:
    """Whether writing there would replace something."""
    if not is_s3(location):
        path = Path(location).expanduser()
        return location != "-" and os.path.isfile(path) and os.path.getsize(path) > 0
    try:
        with open_input(location) as file:
            return bool(file.read(1))
    except Missing:
        return False


def is_pattern(location: str) -> bool:
    return bool(_WILDCARD.search(location)) and not os.path.exists(location)


def matches(location: str, pattern: str) -> bool:
    """Whether `expand` would find a file: the pattern names it, or the folder that it is in."""
    if location == pattern:
        return True
    steps = location.split("/")
    wanted = pattern.rstrip("/").split("/")
    if steps[-1].startswith((".", "_")) or not steps[-1]:  # such as _SUCCESS, or S3's marker for a folder
        return False
    in_folder = len(steps) == len(wanted) + 1 and not is_pattern(wanted[-1])
    return (len(steps) == len(wanted) or in_folder) and all(map(fnmatchcase, steps, wanted))


def expand(pattern: str) -> list[str]:
    """The files that a name, a folder or a pattern stands for just now."""
    if is_s3(pattern):
        return _expand_on_s3(pattern)
    if os.path.isfile(pattern):
        return [pattern]
    inside = os.path.join(glob.escape(pattern), "*") if os.path.isdir(pattern) else pattern
    return sorted(
        path for path in glob.glob(inside) if os.path.isfile(path) and not Path(path).name.startswith("_")
    )


def _expand_on_s3(pattern: str) -> list[str]:
    store, key = _split(pattern)
    try:
        keys = store.keys(_WILDCARD.split(key)[0])
    except Unavailable as error:
        if "NoSuchBucket" not in str(error):
            raise
        return []
    bucket = pattern.removesuffix(key).rstrip("/")
    found = [f"{bucket}/{one}" for one in keys]
    if pattern in found and not key.endswith("/"):
        return [pattern]
    return [location for location in found if not location.endswith("/") and matches(location, pattern)]


def is_folder(location: str) -> bool:
    """On S3, only a name that ends in a slash is taken for one."""
    return (
        location.endswith("/")
        if is_s3(location)
        else location != "-" and Path(location).expanduser().is_dir()
    )


def files_under(folder: str) -> Iterator[str]:
    """At any depth, each as its path from the folder."""
    if is_s3(folder):
        store, prefix = _split(folder)
        return (key.removeprefix(prefix) for key in store.keys(prefix) if not key.endswith("/"))
    top = Path(folder).expanduser()

    def refuse(error: OSError) -> None:
        raise Missing(f"cannot read {error.filename}: {error.strerror}")

    walk = os.walk(top, onerror=refuse, followlinks=True)
    return (Path(place, name).relative_to(top).as_posix() for place, _, names in walk for name in names)


def absolute(location: str) -> str:
    return location if is_s3(location) or location == "-" else os.path.abspath(os.path.expanduser(location))


def check_output(location: str, input_location: str) -> None:
    """Refuse now what would otherwise go wrong only after all the work."""
    if location == "-":
        return
    path = Path(location).expanduser().resolve()
    if location == input_location or (
        not is_s3(location) and path == Path(input_location).expanduser().resolve()
    ):
        raise Refused(f"{location} is the input, and would be overwritten. Give the results another name.")
    if is_s3(location):
        return
    if os.path.isdir(path):
        raise Refused(f"{location} is a folder. Name a file.")
    nearest = next(folder for folder in path.parents if os.path.exists(folder))
    special = os.path.exists(location) and not os.path.isfile(location)
    if not special and not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise Refused(f"cannot write {location}: {nearest} is not a folder that you can write to.")


@contextmanager
def open_output(location: str) -> Iterator[IO[bytes]]:
    """A file or an object appears only once it is whole."""
    path = Path(location).expanduser()
    try:
        if location == "-":
            yield sys.stdout.buffer
            sys.stdout.buffer.flush()
        elif is_s3(location):
            store, key = _split(location)
            with tempfile.TemporaryFile() as file:
                yield file
                file.seek(0)
                store.put_file(key, file)
        elif path.exists() and not path.is_file():  # a device or a pipe cannot be replaced
            with path.open("wb") as file:
                yield file
        else:
            remove_abandoned(path.resolve())
            with replacing(path.resolve()) as file:
                yield file
    except BrokenPipeError:
        raise
    except OSError as error:
        raise BatchlineError(f"cannot write {location}: {error.strerror}") from error
