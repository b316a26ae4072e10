"""List the fields of a JSON schema, as the columns of a table."""

from dataclasses import dataclass
from typing import Any

MAX_DEPTH = 4  # of objects within objects that get columns. A deeper one is a column of its own
MAX_FIELDS = 1000
_MAX_REFERENCES = 20
_KINDS = {bool: "boolean", int: "integer", float: "number", str: "string"}


@dataclass(frozen=True)
class Field:
    """Describe one value within an answer."""

    path: tuple[str, ...]
    kind: str | None  # its JSON type, if the schema gives it only one beside null
    item_kind: str | None  # the same, for the items of a list

    def column(self, question: str) -> str:
        """Name the field's column. One that already starts with its question's name does not get it twice."""
        name = "_".join(self.path)
        return name if not question or name.startswith(f"{question}_") else f"{question}_{name}"

    def value_in(self, answer: Any) -> Any:
        for key in self.path:
            answer = answer.get(key) if isinstance(answer, dict) else None
        return answer


def fields_of(schema: Any) -> list[Field]:
    """List a schema's first MAX_FIELDS fields. A schema that is no object has one, whose path is empty."""
    fields: list[Field] = []

    def add(path: tuple[str, ...], node: Any) -> None:
        node = resolved(node, schema)
        properties = node.get("properties")
        if isinstance(properties, dict) and properties and len(path) < MAX_DEPTH:
            for name, own in properties.items():
                if len(fields) < MAX_FIELDS:
                    add((*path, name), own)
        else:
            fields.append(Field(path, kind_of(node), kind_of(resolved(node.get("items"), schema))))

    add((), schema)
    return fields


def resolved(node: Any, root: Any) -> dict[str, Any]:
    """Follow a schema past references, and past a choice between one schema and null."""
    for _ in range(_MAX_REFERENCES):
        if not isinstance(node, dict):
            break
        options = node.get("anyOf") or node.get("oneOf") or node.get("allOf")
        others = [one for one in options if one != {"type": "null"}] if isinstance(options, list) else []
        if str(node.get("$ref")).startswith("#"):
            steps = node["$ref"].split("/")[1:]
            node = root
            for step in steps:
                node = node.get(step) if isinstance(node, dict) else None
        elif len(others) == 1 and "properties" not in node:
            node = others[0]
        else:
            return node
    return {}


def kind_of(node: dict[str, Any]) -> str | None:
    """Find the JSON type of a resolved schema, if it has only one beside null."""
    stated = node.get("type")
    if stated is None and isinstance(values := node.get("enum", [node.get("const")]), list):
        stated = [_KINDS.get(type(value), "other") for value in values if value is not None]
    kinds = set(map(str, stated if isinstance(stated, list) else [stated])) - {"null"}
    return kinds.pop() if len(kinds) == 1 else None
