"""Give the parts of one table the same columns and types. It imports pyarrow, so import it only when it is needed."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from .cell_types import SeenValues
from .columns import Column
from .tables import Table


@dataclass(frozen=True)
class Layout:
    """Hold a table's columns in order, each with what its values have been."""

    own: dict[str, SeenValues]
    added: dict[Column, SeenValues]

    @classmethod
    def of(cls, table: Table) -> "Layout":
        own = {name: SeenValues() for name in table.own}
        added = {column: SeenValues(kind) for column, kind in table.added.items()}
        for batch in table.batches():
            columns = zip(*(row.cells for row in batch), strict=True)
            for seen, cells in zip([*own.values(), *added.values()], columns, strict=True):
                seen.add(list(cells))
        return cls(own, added)

    @classmethod
    def joined(cls, stored: Iterable[dict[str, Any]]) -> "Layout":
        """Make the layout that holds the rows of several, which `stored` has spelled."""
        own, added = defaultdict[str, SeenValues](SeenValues), defaultdict[Column, SeenValues](SeenValues)
        for one in stored:
            for name, seen in one["own"]:
                own[name].add_stored(seen)
            for (name, choice, path), seen in one["added"]:
                added[Column(name, choice, None if path is None else tuple(path))].add_stored(seen)
        return cls(dict(own), dict(added))

    def stored(self) -> dict[str, Any]:
        """Spell the layout as JSON."""
        return {
            "own": [[name, seen.stored()] for name, seen in self.own.items()],
            "added": [[column, seen.stored()] for column, seen in self.added.items()],
        }

    def types(self, own: Iterable[str], added: Iterable[Column]) -> list[Any]:
        """Return the Arrow types of some columns, with None for text."""
        seen = [*(self.own[name] for name in own), *(self.added[column] for column in added)]
        return [one.arrow_type() for one in seen]

    def has_schema_of(self, other: "Layout") -> bool:
        if [*self.own, *self.added] != [*other.own, *other.added]:
            return False
        return self.types(self.own, self.added) == other.types(other.own, other.added)
