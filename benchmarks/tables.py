"""What a section of the performance page is given, what it gives back, and how that gets into the page.

A section is a module with `measure(plan: Plan) -> Table`. It may also have `prepare()`, which downloads and builds
what it needs, and does nothing the second time. `SECTIONS` in `running.py` lists them.
"""

import re
from dataclasses import dataclass
from pathlib import Path

HARDWARE = "hardware"
NOT_MEASURED = "Not measured on this machine."


@dataclass(frozen=True)
class Plan:
    """How much to measure, and on what data."""

    smoke: bool = False  # as little work as still goes through all the code. Its figures mean nothing
    labelled: Path | None = None  # a CSV of texts with their gold labels

    def size(self, full: int, smoke: int) -> int:
        return smoke if self.smoke else full

    @property
    def runs(self) -> int:
        """How many times each contender is timed."""
        return self.size(2, smoke=1)


@dataclass(frozen=True)
class Table:
    """A section's figures, as they are shown."""

    titles: list[str]
    rows: list[list[str]]
    note: str = ""  # stands under the table. It is for what only the run knows, such as a peer's version

    def markdown(self) -> str:
        heading, *body = (f"| {' | '.join(cells)} |" for cells in (self.titles, *self.rows))
        table = "\n".join([heading, "|---" * len(self.titles) + "|", *body])
        return f"{table}\n\n{self.note}" if self.note else table


def times(ratio: float) -> str:
    return f"{ratio:.2f}\N{MULTIPLICATION SIGN}"


_BLOCK = re.compile(
    r"^<!-- (?P<name>[\w-]+) -->\n(?P<text>.*?)^<!-- /(?P=name) -->$", re.DOTALL | re.MULTILINE
)


def blocks_of(page: str) -> dict[str, str]:
    """Find the text between each `<!-- name -->` and `<!-- /name -->`."""
    return {match["name"]: match["text"].strip() for match in _BLOCK.finditer(page)}


def with_table(page: str, name: str, table: Table, hardware: str) -> str:
    """Put a table between its markers. The page names one machine, so the tables of any other are dropped."""
    blocks = blocks_of(page)
    if name not in blocks:
        raise ValueError(
            f"the page has no place for this table. Add <!-- {name} --> and <!-- /{name} --> to it."
        )
    if blocks[HARDWARE] != hardware:
        blocks = dict.fromkeys(blocks, NOT_MEASURED)
    blocks |= {HARDWARE: hardware, name: table.markdown()}
    return _BLOCK.sub(
        lambda old: f"<!-- {old['name']} -->\n\n{blocks[old['name']]}\n\n<!-- /{old['name']} -->", page
    )
