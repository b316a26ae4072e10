"""Reach the user's own files: a path, `s3://bucket/key`, or `-` for standard input and output.

Those under `hf://datasets/`, `gs://` and `az://` can only be read.
"""

import glob
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import IO, TYPE_CHECKING

from .errors import BatchlineError, Missing, Refused, Unavailable
from .objects import FolderStore, ObjectStore, remove_abandoned, replacing
from .remote_files import RemoteFiles, Stamp

if TYPE_CHECKING:
    from .fsspec_files import FsspecFiles

JOB_SCHEME = "job:"  # of an input that is another job's results
_FSSPEC_SCHEMES = ("hf://", "gs://", "az://")
_WILDCARD = re.compile(r"[*?\[]")


def open_store(url: str, private: bool = False) -> ObjectStore:
    """Open a bucket or a folder. With `private`, what is put in a folder is its owner's alone."""
    if url.startswith("s3://"):
        from .s3 import S3Store  # boto3 is slow to import

        return S3Store(url)
    if "://" in url.removeprefix("file://"):
        raise BatchlineError("the store URL must be s3://bucket/prefix or a folder")
    return FolderStore(folder_of(url), private)


def folder_of(url: str) -> Path:
    return Path(url.removeprefix("file://")).expanduser()


def is_s3(location: str) -> bool:
    return location.startswith("s3://")


def is_remote(location: str) -> bool:
    return is_s3(location) or location.startswith(_FSSPEC_SCHEMES)


def is_read_only(location: str) -> bool:
    return location.startswith(_FSSPEC_SCHEMES)


def split_remote(location: str) -> tuple[RemoteFiles, str]:
    """Return a remote location's bucket, and its key there."""
    if not is_s3(location):
        return _split_for_fsspec(location)
    from .s3 import S3Store  # boto3 is slow to import

    bucket, _, key = location.removeprefix("s3://").partition("/")
    return S3Store(f"s3://{bucket}"), key


def _split_for_fsspec(location: str) -> tuple["FsspecFiles", str]:
    from .fsspec_files import FsspecFiles  # which most commands do without

    scheme, _, path = location.partition("://")
    bucket, _, key = path.partition("/")
    return FsspecFiles(scheme, bucket), key


def _split(location: str) -> tuple[ObjectStore, str]:
    bucket, _, key = location.removeprefix("s3://").partition("/")
    return open_store(f"s3://{bucket}"), key


@contextmanager
def open_input(location: str) -> Iterator[IO[bytes]]:
    if location == "-":
        yield sys.stdin.buffer
    elif is_remote(location):
        remote, key = split_remote(location)
        with remote.reader(key) as file:
            yield file
    else:
        try:
            file = Path(location).expanduser().open("rb")
        except OSError as error:
            raise Missing(f"cannot read {location}: {error.strerror}") from error
        with file:
            yield file


def has_content(location: str) -> bool:
    """Say whether writing there would replace something."""
    if not is_s3(location):
        path = Path(location).expanduser()
        return location != "-" and os.path.isfile(path) and os.path.getsize(path) > 0
    try:
        with open_input(location) as file:
            return bool(file.read(1))
    except Missing:
        return False


def is_pattern(location: str) -> bool:
    is_wild = bool(_WILDCARD.search(location)) and not location.startswith(JOB_SCHEME)
    return is_wild and not os.path.exists(location)


def is_hidden(path: str) -> bool:
    """Say whether a relative path has a name such as .git or _SUCCESS in it. A partition, such as _day=1, is none."""
    return any(step.startswith((".", "_")) and "=" not in step for step in path.split("/"))


def fixed_folder(pattern: str) -> str:
    """Return the folder that a location names, or a pattern's last before any wildcard, with its closing slash."""
    if not is_pattern(pattern):
        return os.path.expanduser(pattern).rstrip("/") + "/"
    return "".join(_WILDCARD.split(os.path.expanduser(pattern))[0].rpartition("/")[:2])


def matches(location: str, pattern: str, hides: Callable[[str], bool] = is_hidden) -> bool:
    """Say whether a pattern names a location. A step of ** stands for any number of folders that are not hidden."""

    def fits(steps: list[str], wanted: list[str]) -> bool:
        if not steps or not wanted:
            return steps == wanted
        if wanted[0] == "**" and wanted[1:]:
            return fits(steps, wanted[1:]) or (not hides(steps[0]) and fits(steps[1:], wanted))
        return fnmatchcase(steps[0], wanted[0]) and fits(steps[1:], wanted[1:])

    return location == pattern or fits(location.rstrip("/").split("/"), pattern.rstrip("/").split("/"))


def expand(pattern: str, hides: Callable[[str], bool] = is_hidden) -> list[str]:
    """List the files and the folders that a name or a pattern stands for just now. Each folder ends in a slash."""
    if is_remote(pattern):
        return sorted({match for match, _, _ in remote_matches(pattern, hides)})
    pattern = os.path.expanduser(pattern)
    if os.path.exists(pattern):
        found = [pattern]
    else:
        found = glob.glob(pattern, recursive=True)
        found = [path for path in found if "**" not in pattern or matches(path, pattern, hides)]
    folders = [path.rstrip("/") + "/" for path in found if os.path.isdir(path)]
    outermost: list[str] = []
    for path in sorted([*folders, *filter(os.path.isfile, found)]):
        if not (outermost and outermost[-1].endswith("/") and path.startswith(outermost[-1])):
            outermost.append(path)
    return outermost


def remote_matches(pattern: str, hides: Callable[[str], bool]) -> Iterator[tuple[str, str, Stamp]]:
    """Yield, for each file that a remote name or pattern stands for, what matched, the file, and its stamp."""
    if is_folder(pattern):
        pattern = pattern.rstrip("/") + "/"
    remote, key = split_remote(pattern)
    try:
        stamps = remote.stamps(_WILDCARD.split(key)[0])
    except Unavailable as error:
        if "NoSuchBucket" not in str(error):
            raise
        return
    if key in stamps and not key.endswith("/"):
        yield pattern, pattern, stamps[key]
        return
    bucket = pattern.removesuffix(key).rstrip("/")
    for own_key, stamp in stamps.items():
        location = f"{bucket}/{own_key}"
        folders = [location[: slash.end()] for slash in re.finditer("/", location)]
        candidates = folders if pattern.endswith("/") else [*folders, location]
        if match := next((one for one in candidates if matches(one, pattern, hides)), None):
            yield match, location, stamp


def is_folder(location: str) -> bool:
    """Say whether a location is a folder. On S3, only a name that ends in a slash is taken for one."""
    if not is_remote(location):
        return location != "-" and os.path.isdir(os.path.expanduser(location))
    if location.endswith("/") or is_s3(location) or _WILDCARD.search(location):
        return location.endswith("/")
    remote, key = _split_for_fsspec(location)
    return remote.is_folder(key)


def files_under(folder: str) -> Iterator[str]:
    """Yield the files at any depth, each as its path from the folder. A link to a folder already seen is left out."""
    if is_remote(folder):
        remote, prefix = split_remote(folder)
        yield from (key.removeprefix(prefix) for key in remote.stamps(prefix) if not key.endswith("/"))
        return
    top = Path(folder).expanduser()

    def refuse(error: OSError) -> None:
        raise Missing(f"cannot read {error.filename}: {error.strerror}")

    seen = set()
    for place, subfolders, names in os.walk(top, onerror=refuse, followlinks=True):
        subfolders.sort()
        if (real := os.path.realpath(place)) in seen:
            subfolders.clear()
            continue
        seen.add(real)
        paths = (Path(place, name) for name in names)
        # A pipe or a socket holds no data, but a broken link may stand for some.
        yield from (path.relative_to(top).as_posix() for path in paths if path.is_file() or not path.exists())


def absolute(location: str) -> str:
    is_path = not (is_remote(location) or location == "-" or location.startswith(JOB_SCHEME))
    return os.path.abspath(os.path.expanduser(location)) if is_path else location


def absolute_output(location: str) -> str:
    """Make an output's path absolute, and keep the closing slash that makes it a folder."""
    return absolute(location).rstrip("/") + "/" if location.endswith("/") else absolute(location)


def stem(location: str) -> str:
    """Return a file's name without its folder and its ending."""
    last = location.removeprefix(JOB_SCHEME).rpartition("/")[2]
    return "stdin" if location == "-" else os.path.splitext(re.sub(r"(?i)\.gz$", "", last))[0]


def resolved(location: str) -> str:
    """Spell a location in the one way that its other spellings share: without links, or a closing slash."""
    return location.rstrip("/") if is_remote(location) else os.path.realpath(os.path.expanduser(location))


def check_output(location: str, input_location: str) -> None:
    """Refuse now what would otherwise go wrong only after all the work."""
    if location == "-":
        return
    output, input = resolved(location), resolved(input_location)
    if output == input:
        raise Refused(f"{location} is the input, and would be overwritten. Give the results another name.")
    if location.endswith("/") and input.startswith(f"{output}/"):
        raise Refused(
            f"{location} holds the input, {input_location}. Give the results a folder of their own."
        )
    if output.startswith(f"{input}/") and not is_hidden(output[len(input) :]) and is_folder(input_location):
        raise Refused(f"{location} would become a part of the table {input_location}. Put it somewhere else.")
    if is_s3(location):
        return
    path = Path(output, "part") if location.endswith("/") else Path(output)
    if os.path.isdir(path):
        raise Refused(f"{location} is a folder. Name a file, or end the name in / for Parquet parts.")
    nearest = next(folder for folder in path.parents if os.path.exists(folder))
    special = not location.endswith("/") and os.path.exists(location) and not os.path.isfile(location)
    if not special and not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise Refused(f"cannot write {location}: {nearest} is not a folder that you can write to.")


@contextmanager
def open_output(location: str) -> Iterator[IO[bytes]]:
    """Open a file or an object for writing. It appears only once it is whole."""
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
