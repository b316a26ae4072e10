"""Choose the Arrow type of a column from its values. It imports pyarrow, so import it only when it is needed."""

from collections import defaultdict
from datetime import date, datetime, time, timedelta
from itertools import chain
from typing import Any

import pyarrow

from ...protocol.fields import MAX_FIELDS, Field

_EXACT_IN_A_FLOAT = 2**53
_SIMPLE = {
    frozenset({bool}): pyarrow.bool_(),
    frozenset({str}): pyarrow.string(),
    frozenset({date}): pyarrow.date32(),
    frozenset({datetime}): pyarrow.timestamp("us"),
    frozenset({date, datetime}): pyarrow.timestamp("us"),
    frozenset({time}): pyarrow.time64("us"),
    frozenset({timedelta}): pyarrow.duration("us"),
}
_DECLARED = {"string": str, "integer": int, "number": float, "boolean": bool, "array": list}
_KINDS = {kind.__name__: kind for kind in (*_DECLARED.values(), dict, date, datetime, time, timedelta)}


class SeenValues:
    """Note what one column's values have been, which is enough to choose a type that holds them all exactly."""

    def __init__(self, declared: Field | None = None) -> None:
        self._kinds: set[type] = set()  # with `object` for a value that only text can hold
        self._least = 0  # of the integers
        self._most = 0
        self._items: SeenValues | None = None  # of the lists
        self._fields: dict[str, SeenValues] = defaultdict(SeenValues)  # of the objects
        if declared and declared.kind in _DECLARED:
            self._kinds.add(_DECLARED[declared.kind])
            self._items = SeenValues(Field((), declared.item_kind, None))

    def add(self, values: list[Any]) -> None:
        kinds = {float if issubclass(one, float) else one for one in set(map(type, values))} - {type(None)}
        self._kinds |= kinds
        if int in kinds:
            integers = [one for one in values if type(one) is int]
            self._least, self._most = min(self._least, *integers), max(self._most, *integers)
        if kinds == {str} and not _is_unicode("".join(filter(None, values))):
            self._kinds.add(object)
        if self._kinds == kinds == {list}:
            self._items = self._items or SeenValues()
            self._items.add(list(chain.from_iterable(filter(None, values))))
        if self._kinds == kinds == {dict}:
            self._add_objects(values)

    def _add_objects(self, objects: list[Any]) -> None:
        by_name = defaultdict[str, list[Any]](list)
        for name, value in chain.from_iterable(one.items() for one in objects if one):
            by_name[name].append(value)
        if len(self._fields.keys() | by_name.keys()) > MAX_FIELDS or not _is_unicode("".join(by_name)):
            self._kinds.add(object)  # so many keys are data, and every row would get them all
            return
        for name, values in by_name.items():
            self._fields[name].add(values)

    def stored(self) -> dict[str, Any]:
        """Spell what has been seen as JSON."""
        return {
            "kinds": sorted(kind.__name__ for kind in self._kinds),
            "range": [self._least, self._most],
            "items": self._items and self._items.stored(),
            "fields": [[name, seen.stored()] for name, seen in self._fields.items()],
        }

    def add_stored(self, other: dict[str, Any]) -> None:
        """Note all that has been seen of the same column elsewhere."""
        self._kinds |= {_KINDS.get(name, object) for name in other["kinds"]}
        self._least, self._most = min(self._least, *other["range"]), max(self._most, *other["range"])
        if other["items"]:
            self._items = self._items or SeenValues()
            self._items.add_stored(other["items"])
        if len(self._fields.keys() | {name for name, _ in other["fields"]}) > MAX_FIELDS:
            self._kinds.add(object)
            return
        for name, seen in other["fields"]:
            self._fields[name].add_stored(seen)

    def arrow_type(self) -> Any:
        """Return a type that holds every value, or None if they have to be written as text."""
        if not self._kinds:
            return pyarrow.string()
        if self._kinds == {int}:
            if self._least >= -(2**63) and self._most < 2**63:
                return pyarrow.int64()
            return pyarrow.uint64() if self._least >= 0 and self._most < 2**64 else None
        if self._kinds <= {int, float}:
            return pyarrow.float64() if max(-self._least, self._most) <= _EXACT_IN_A_FLOAT else None
        if self._kinds == {list} and self._items:
            item = self._items.arrow_type()
            return None if item is None else pyarrow.list_(item)
        if self._kinds == {dict}:  # Parquet has no object without fields
            fields = {name: seen.arrow_type() for name, seen in self._fields.items()}
            return pyarrow.struct(fields) if fields and None not in fields.values() else None
        return _SIMPLE.get(frozenset(self._kinds))


def _is_unicode(text: str) -> bool:
    """Tell whether a text is free of lone surrogates, which JSON can hold and Arrow cannot."""
    try:
        text.encode()
    except UnicodeError:
        return False
    return True
