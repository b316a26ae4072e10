"""From patterns to the names of inputs and outputs."""

import os
import re
from collections.abc import Iterable
from datetime import datetime

from ...storage.errors import Refused
from ...storage.locations import absolute, expand, is_pattern, is_s3
from ..results.export import check_names


def fill(pattern: str, moment: datetime, name: str | None = None) -> str:
    values = {"date": f"{moment:%Y-%m-%d}", "time": f"{moment:%H%M}"}
    if name is not None:
        values["name"] = name

    def value(match: re.Match[str]) -> str:
        if match[1] not in values:
            known = ", ".join("{" + key + "}" for key in values)
            raise Refused(f"{pattern} holds {match[0]}, and only {known} can be filled in.")
        return values[match[1]]

    return re.sub(r"\{(\w*)\}", value, pattern)


def is_many(location: str) -> bool:
    return is_pattern(location) or (location.endswith("/") if is_s3(location) else os.path.isdir(location))


def find_inputs(patterns: Iterable[str]) -> list[str]:
    files = []
    for pattern in patterns:
        if not (found := expand(pattern) if is_many(pattern) else [pattern]):
            raise Refused(f"there is no file in {pattern}.")
        files += found
    return list(dict.fromkeys(files))


def name_outputs(files: list[str], pattern: str | None, moment: datetime) -> list[str | None]:
    """{name} is a file's name without its folder and its endings."""
    if not pattern:
        return [None] * len(files)
    check_names(pattern)
    sources: dict[str, str] = {}
    inputs = set(map(absolute, files)) - {"-"}
    for file in files:
        name = os.path.splitext(re.sub(r"(?i)\.gz$", "", file.rpartition("/")[2]))[0]
        output = absolute(fill(pattern, moment, "stdin" if file == "-" else name))
        if output in inputs:
            raise Refused(f"{output} is an input, and would be overwritten. Give the results another name.")
        if output in sources:
            advice = "Rename one." if "{name}" in pattern else "Put {name} in --output."
            raise Refused(f"the results of {sources[output]} and {file} would both go to {output}. {advice}")
        sources[output] = file
    return [*sources]
