"""Find a CSV's header and its separator, by looking for the template's columns."""

import csv
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING

from ....storage.errors import Refused

if TYPE_CHECKING:
    from ..templates import WantedColumns

SEPARATORS = ",\t;|"
# The separator of a table with one column, where a comma is only a comma. No decoded text holds it.
WHOLE_LINE = "\udfff"
SAMPLE_ROWS = 12  # by which a possible header is judged


@dataclass(frozen=True)
class Header:
    """Describe one way to read the top of a file: this line is its header, with this separator."""

    line: int
    separator: str
    cells: list[str]
    below: Iterator[list[str]]  # the rows that follow, read only if they have to decide

    @cached_property
    def names(self) -> list[str]:
        return [cell.strip() for cell in self.cells if cell.strip()]

    @cached_property
    def heads_a_table(self) -> bool:
        """Say whether the line names several columns, and at least half of the rows below are as wide as it is."""
        if len(self.names) < 2:
            return False
        fits: list[bool] = []
        with suppress(csv.Error):  # the rows before the error are kept
            fits.extend(map(self._fits, filter(is_filled, islice(self.below, SAMPLE_ROWS))))
        return 2 * sum(fits) >= max(len(fits), 1)

    def _fits(self, row: list[str]) -> bool:
        widest = len(self.cells) if row[-1] else len(self.cells) + 1  # a row may end with a separator
        return len(self.names) <= len(row) <= widest


def find_header(lines: list[str], quoting: bool, name: str, template: "WantedColumns") -> Header:
    """Find the first line that names the template's columns. Whatever stands above it is a title."""
    first_match = closest = None
    names_any = any(
        template.uses(name) for header in _possible_headers(lines, quoting) for name in header.names
    )
    for header in _possible_headers(lines, quoting):
        if template.missing(header.names) or (names_any and not any(map(template.uses, header.names))):
            closest = max(closest or header, header, key=lambda one: _closeness(one, template))
        elif header.heads_a_table:  # a title may be the very word that names a column
            return header
        else:
            first_match = first_match or header
    if first_match:
        return first_match
    if closest:
        raise Refused(f"{name}: {template.explain_missing(closest.names)}")
    raise Refused(f"{name} is empty. Its first line should name its columns.")


def is_filled(cells: Iterable[str]) -> bool:
    return bool("".join(cells).strip())


def _closeness(header: Header, template: "WantedColumns") -> tuple[int, bool]:
    return -len(template.missing(header.names)), header.heads_a_table


def _possible_headers(lines: list[str], quoting: bool) -> Iterator[Header]:
    mode = csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE
    for index in range(len(lines)):
        for separator in SEPARATORS + WHOLE_LINE:
            reader = csv.reader(lines[index:], delimiter=separator, skipinitialspace=True, quoting=mode)
            cells = []
            with suppress(csv.Error):
                cells = next(reader)
            if is_filled(cells) and (len(cells) > 1 or separator == WHOLE_LINE):
                yield Header(index + 1, separator, cells, reader)
