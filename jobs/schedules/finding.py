"""Find the inputs that a file's name, a folder or a pattern stands for, to `submit` and to a schedule."""

import os
from collections.abc import Iterator
from itertools import groupby

from ...storage.locations import (
    JOB_SCHEME,
    absolute,
    expand,
    files_under,
    fixed_folder,
    is_folder,
    is_hidden,
    is_pattern,
    open_input,
    stem,
)
from ..inputs import Inputs
from ..sources.datasets.listing import NO_ROWS, OTHER_SUFFIXES, TABLE_SUFFIXES, warn_of_passed_over
from ..sources.input_file import suffix_of
from .own_outputs import OwnOutputs

_TABLE_NOTES = ("json", "txt")  # beside a table's parts, these do not make it a folder of separate files


def inputs_in(pattern: str, output: str | None = None) -> dict[str, str]:
    """Map each input that is there now to its {name}, leaving out what earlier runs wrote to `output`.

    An input is a file, or a folder that is one Parquet or Arrow table.
    """
    if pattern.startswith(JOB_SCHEME):
        return {pattern: Inputs([pattern]).output_name}
    found = expand(pattern)
    if found == [pattern] and not is_folder(pattern):
        return {pattern: stem(pattern)}
    is_wild = is_pattern(pattern)
    own = OwnOutputs(output, fixed_folder(pattern))
    inputs: dict[str, str] = {}
    for match in found:
        if not match.endswith("/"):
            if _wanted([match], match.rpartition("/")[0], own):
                own.refuse(match)
                inputs[match] = stem(match)
            continue
        # Several folders may match, so their own names tell their files apart.
        parent = match.rstrip("/").rpartition("/")[0] if is_wild else match
        files = _wanted([match + name for name in sorted(files_under(match))], parent, own)
        for one in _group_tables(match, [file for file in files if not own.includes(file)], own):
            inputs[one] = _name_of(one, parent)
    return inputs


def on_any_day(pattern: str) -> str:
    """Return a pattern for what a schedule's input names, whatever the day and the time."""
    pattern = pattern.replace("{yesterday}", "{date}")
    return pattern.replace("{date}", "[0-9]???-??-??").replace("{time}", "[0-9]???")


def for_schedule(location: str, documents: bool, output: str | None) -> Inputs:
    """Describe one job's input without earlier results. Any worker may read it, so no image is opened."""
    own = OwnOutputs(output, fixed_folder(location))
    return Inputs([location], documents, opens_images=False, is_output=own.includes)


def _wanted(files: list[str], folder: str, own: OwnOutputs) -> list[str]:
    """Leave out notes, images and hidden files, and warn of hidden ones that look like data."""
    wanted, hidden = [], []
    for file in files:
        if is_hidden(file.removeprefix(folder)):
            if suffix_of(file) in TABLE_SUFFIXES + OTHER_SUFFIXES and own.name_in(file) is None:
                hidden.append(file)
        elif suffix_of(file) not in NO_ROWS:
            wanted.append(file)
    warn_of_passed_over(hidden, "a name that starts with . or _ is hidden")
    return wanted


def _group_tables(folder: str, files: list[str], own: OwnOutputs) -> Iterator[str]:
    """Yield the files below a folder, with the folder or a subfolder in place of the parts of a table."""
    parts = [file for file in files if suffix_of(file) not in _TABLE_NOTES]
    # A table is read whole, so one that held results would have them read too.
    if parts and not own.may_be_in(folder) and all(map(_is_part, parts)):
        yield folder
        return
    for (step, slash), below in groupby(files, lambda file: file.removeprefix(folder).partition("/")[:2]):
        group = list(below)
        yield from _group_tables(f"{folder}{step}/", group, own) if slash else group


def _is_part(file: str) -> bool:
    if suffix_of(file):
        return suffix_of(file) in TABLE_SUFFIXES
    with open_input(file) as opened:  # Hive gives its parts no ending
        return opened.read(4) == b"PAR1"


def _name_of(location: str, parent: str) -> str:
    """Return an input's path from a folder, without its ending. A table that is that folder has the folder's name."""
    *folders, last = [step for step in location.removeprefix(parent).split("/") if step] or [
        os.path.basename(absolute(location).rstrip("/"))
    ]
    has_ending = not location.endswith("/") or suffix_of(last) in TABLE_SUFFIXES
    return "/".join([*folders, stem(last) if has_ending else last])
