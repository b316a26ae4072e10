"""Choose the files that some names, folders and patterns stand for, as one job's input."""

import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile
from urllib.parse import unquote

from ....storage.errors import Refused
from ....storage.found_files import FoundFile, find_file, find_files, is_stream
from ....storage.locations import absolute, expand, fixed_folder, is_folder, is_hidden, is_pattern
from ..input_file import suffix_of

TABLE_SUFFIXES = ("parquet", "parq", "pq", "arrow", "arrows", "feather", "ipc")  # whose columns have types
OTHER_SUFFIXES = ("csv", "tsv", "json", "jsonl", "ndjson", "xlsx")
NO_ROWS = ("md", "crc", "bmp", "gif", "jpeg", "jpg", "png", "tif", "tiff", "webp")
# Files that describe a data set, what Hugging Face's datasets has computed from one, and the lock of an open workbook.
_NOTE = re.compile(
    r"(readme|licen[cs]e|notice)(\.txt|\.rst)?|(dataset_\w+|state)\.json|cache-[0-9a-f]{16}\w*\.arrow|~\$.*",
    re.I,
)
_LIKELY_NOTE = re.compile(r"(metadata|manifest|schema)\.json", re.I)
_TABLE_LOGS = {"_delta_log", ".hoodie"}  # such a table keeps the parts of rows that have been deleted
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"

log = logging.getLogger("batchline")


def is_one_file(location: str) -> bool:
    """Say whether a location names a single file, even one with a wildcard in its name."""
    if is_pattern(location):
        return expand(location) == [os.path.expanduser(location)]
    return not is_folder(location)


def list_files(location: str, documents: bool, is_output: Callable[[str], bool]) -> list[FoundFile]:
    """List the files of a folder or a pattern that hold rows, in the order of their names. A named file always does."""
    if is_stream(location):
        raise Refused(
            f"{location} can be read only once, so it cannot go with other inputs. Save it as a file."
        )
    if is_one_file(location):
        return [find_file(location)]
    top = fixed_folder(location)
    found = find_files(location, hidden_by(documents))
    if documents:
        chosen = (file for file in found if not _has_dot_name(file.location.removeprefix(top)))
    else:
        chosen = _data_files(found, top)
    files = [file for file in chosen if not is_output(file.location)]
    return sorted(files, key=lambda file: (_with_numbers_padded(file.location), file.location))


def hidden_by(documents: bool) -> Callable[[str], bool]:
    """Return what says whether a relative path is hidden. A document's name may start with _, as in _index.md."""
    return _has_dot_name if documents else is_hidden


def common_folder(locations: Sequence[str]) -> str:
    """Return the deepest folder that holds all that some names, folders and patterns stand for, without its slash."""
    starts = (fixed_folder(one) if is_pattern(one) or is_folder(one) else one for one in locations)
    folders = [absolute(f"{start}_").split("/")[:-1] for start in starts]
    shared = takewhile(lambda steps: len(set(steps)) == 1, zip(*folders, strict=False))
    return "/".join(steps[0] for steps in shared)


def partition_of(location: str, top: str) -> dict[str, str | None]:
    """Return the columns that a file has from the folders between it and `top`, such as year=2026."""
    steps = absolute(location).removeprefix(top).split("/")[:-1]
    pairs = (step.split("=", 1) for step in steps if "=" in step[1:])
    return {unquote(key): None if value == _NO_VALUE else unquote(value) for key, value in pairs}


def warn_of_passed_over(files: list[str], reason: str) -> None:
    if files:
        more = f" and {len(files) - 1:,} more" if len(files) > 1 else ""
        log.warning("passed over %s%s, since %s.", files[0], more, reason)


def _data_files(found: Iterator[FoundFile], top: str) -> Iterator[FoundFile]:
    """Leave out notes, images and what is hidden below the folder `top`, with a warning where they may hold rows."""
    doubtful = []
    for file in found:
        path, suffix = file.location.removeprefix(top), suffix_of(file.location)
        name = path.rpartition("/")[2]
        is_data = suffix in TABLE_SUFFIXES + OTHER_SUFFIXES
        if table_log := _TABLE_LOGS.intersection(path.split("/")):
            problem = (
                f"{top or './'} holds a table with a log ({min(table_log)}), which batchline cannot read."
            )
            raise Refused(f"{problem} Export it to Parquet.")
        if suffix in NO_ROWS or _NOTE.fullmatch(name):
            continue
        if is_hidden(path) or _LIKELY_NOTE.fullmatch(name):
            doubtful += [file.location] * is_data
        elif file.folder and suffix and not is_data:
            advice = f"Name the files by a pattern, such as '{file.folder}*.csv', or pass --documents."
            raise Refused(f"{file.folder} is a folder, and its {name} is in no format of rows. {advice}")
        else:
            yield file
    warn_of_passed_over(doubtful, "its name is hidden, or is that of a note")


def _has_dot_name(path: str) -> bool:
    return any(step.startswith(".") for step in path.split("/"))


def _with_numbers_padded(location: str) -> str:
    """Spell a name so that part-2 sorts before part-10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), location)
