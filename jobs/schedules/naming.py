"""Turn patterns into the names of inputs and outputs."""

import re
from collections.abc import Collection, Iterable, Mapping
from datetime import datetime, timedelta

from ...storage.errors import Refused
from ...storage.locations import absolute, absolute_output, is_folder, is_pattern, stem
from ..outputs.export import check_names
from .finding import inputs_in


def fill(pattern: str, moment: datetime, name: str | None = None) -> str:
    """Fill in a pattern at a local time. Yesterday is the day before in the calendar, however long either is."""
    day = moment.date()
    values = {"date": str(day), "yesterday": str(day - timedelta(days=1)), "time": f"{moment:%H%M}"}
    if name is not None:
        values["name"] = name

    def value(match: re.Match[str]) -> str:
        if match[1] not in values:
            known = ", ".join("{" + key + "}" for key in values)
            raise Refused(f"{pattern} holds {match[0]}, and only {known} can be filled in.")
        return values[match[1]]

    return re.sub(r"\{(\w*)\}", value, pattern)


def is_dated(pattern: str) -> bool:
    return "{date}" in pattern or "{yesterday}" in pattern


def find_inputs(patterns: Iterable[str], output: str | None = None) -> dict[str, str]:
    """Map the location of each job's input to its {name}, in order. Raises Refused if a pattern finds nothing."""
    inputs: dict[str, str] = {}
    for pattern in patterns:
        is_many = is_pattern(pattern) or is_folder(pattern)
        if not (found := inputs_in(pattern, output) if is_many else {pattern: stem(pattern)}):
            raise Refused(f"there is no file in {pattern}.")
        inputs |= found
    return inputs


def name_output(pattern: str, moment: datetime, name: str, taken: Collection[str] = ()) -> str:
    """Fill in an output's pattern, with -2, -3 and so on after a time or a date that has come before.

    That is a time in the hour that repeats when the clocks go back, or a dated name among those `taken`.
    """
    last = next((one for one in ("{time}", "{date}") if one in pattern), "{yesterday}")
    turn = 2 if moment.fold and last == "{time}" else 1
    while True:
        output = fill(pattern if turn == 1 else pattern.replace(last, f"{last}-{turn}"), moment, name)
        if not is_dated(pattern) or output not in taken:
            return output
        turn += 1


def name_outputs(
    inputs: Mapping[str, str], pattern: str | None, moment: datetime, taken: Collection[str] = ()
) -> list[str | None]:
    """Name the output of each input, given its {name}. Raises Refused if one would replace an input or another."""
    if not pattern:
        return [None] * len(inputs)
    check_names(pattern)
    sources: dict[str, str] = {}
    read = set(map(absolute, inputs)) - {"-"}
    for file, name in inputs.items():
        output = absolute_output(name_output(pattern, moment, name, taken))
        if output in read:
            raise Refused(f"{output} is an input, and would be overwritten. Give the results another name.")
        if output in sources:
            advice = "Rename one." if "{name}" in pattern else "Put {name} in --output."
            raise Refused(f"the results of {sources[output]} and {file} would both go to {output}. {advice}")
        check_names(output)
        sources[output] = file
    return [*sources]
