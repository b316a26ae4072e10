"""Read a list of labels as people type or save one, with any descriptions."""

import csv
import io
import json
import re
from typing import Any

from ...storage.errors import Refused
from ..protocol.options import JobOptions

_HEADINGS = ("label", "labels", "category", "categories", "class", "classes", "intent", "intents")


def labels_in_text(text: str, given: str) -> Any:
    """Read labels from a text. `given` is that text, or @FILE if it is a file's."""
    try:
        if re.match(r'\s*[\[{]\s*"', text) or given.lower().endswith(".json"):
            return json.loads(text)
        if given.startswith("@") and (heading := _heading_beside_description(text)):
            return _described(text, given[1:], heading)
        lines = [line.strip(",; \t") for line in text.strip().splitlines()]
        cells = (
            _one_to_a_line(lines) if any(lines[1:]) else next(csv.reader(lines, skipinitialspace=True), [])
        )
    except (ValueError, RecursionError, csv.Error) as error:
        raise Refused(f"the labels {given[:60]!r} cannot be read: {error}.") from None
    labels = [cell.strip() for cell in cells if cell.strip()]
    if len(labels) < 2:
        raise Refused(
            f"{given[:60]!r} gives fewer than two labels. Put commas between them, or name a file as @FILE."
        )
    return labels


def _heading_beside_description(text: str) -> str | None:
    """Find the name of the labels' column, if a text is a table that also has the column `description`."""
    for line in text.strip().splitlines()[:-1]:  # a header has a row below it
        cells = [cell.strip(' "').casefold() for cell in re.split("[,;\t]", line)]
        if "description" in cells:
            return next((one for one in (*_HEADINGS, "name", "topic") if one in cells), None)
    return None


def _described(text: str, name: str, heading: str) -> dict[str, str]:
    """Read a label and its description from each row of a table, as any input is read. Raises ValueError."""
    from ..sources.reading import read_records
    from ..sources.records import Warnings
    from ..sources.templates import WantedColumns, find_column  # which loads Jinja

    described, wanted = {}, WantedColumns([heading, "description"])
    for record in read_records(io.BytesIO(text.encode()), name, JobOptions(), wanted, Warnings(name)):
        if record.problem:
            raise ValueError(f"in line {record.line}, {str(record.problem).rstrip('.')}")
        label, description = (
            " ".join(str(record.value.get(find_column(one, record.value)) or "").split())
            for one in (heading, "description")
        )
        if label in described or not label:
            raise ValueError(f"line {record.line} should have a label that no other line has")
        described[label] = description
    return described


def _one_to_a_line(lines: list[str]) -> list[str]:
    """Read a label from each line, or raise ValueError for what may be more than a list of labels."""
    filled = [line for line in lines if line]
    is_set_off = not lines[1] and all(lines[2:]) and len(filled) > 2
    if (
        is_set_off
        or filled[0].strip('"').casefold() in _HEADINGS
        or filled[0].startswith(("# ", "```", "sep="))
    ):
        raise ValueError(f"its first line, {filled[0][:60]!r}, looks like a heading. Leave only the labels")
    if any(all(mark in re.sub('"[^"]*"', "", line) for line in filled) for mark in ",;\t"):
        raise ValueError(
            "it seems to have several columns. Put one label on each line, in quotes if need be, or head "
            "the two columns label and description"
        )
    # A spreadsheet puts quotes round a cell that holds a comma.
    return [next(csv.reader([line], strict=True))[0] if line.startswith('"') else line for line in filled]
