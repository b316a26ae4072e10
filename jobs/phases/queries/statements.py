"""Check, before DuckDB binds it, that some SQL is one query which reads only the given tables."""

import json
from collections.abc import Collection
from typing import Any

import duckdb

from .messages import quoted

# The others open files, run SQL from a string, or change settings in spite of the lock.
_TABLE_FUNCTIONS = ("generate_series", "json_each", "json_tree", "range", "repeat", "unnest")
_READING_NODES = ("SELECT_NODE", "SET_OPERATION_NODE", "RECURSIVE_CTE_NODE", "CTE_NODE")
_ONLY_READS = "a query can only read. Write a SELECT, whose result is the new table."


class NotAllowed(Exception):
    """Say why some valid SQL is not run."""


def check_statement(connection: duckdb.DuckDBPyConnection, sql: str, tables: Collection[str]) -> None:
    """Raise NotAllowed, or DuckDB's error for bad syntax, unless the SQL may run."""
    statements = connection.extract_statements(sql)
    if len(statements) != 1:
        raise NotAllowed(f"give one query, not {len(statements)}. WITH can name the steps of a long one.")
    kind = statements[0].type.name
    if kind == "MULTI" and "pivot" in sql.lower():
        raise NotAllowed(
            "a query's columns must be known before it runs, and this PIVOT's depend on the rows. "
            "List them, as in ON label IN ('yes', 'no')."
        )
    if kind != "SELECT":
        raise NotAllowed(_ONLY_READS)
    nodes = _parse(connection, sql)
    steps = [entry["key"] for node in nodes if "cte_map" in node for entry in node["cte_map"]["map"]]
    # DuckDB takes a name with a dot for a file's, wherever no table has that name.
    known = {name.lower() for name in [*tables, *(step for step in steps if "." not in step)]}
    for node in nodes:
        _check_node(node, known)


def without_semicolons(sql: str) -> str:
    """Blank the semicolons around one statement, so that it can be a subquery."""
    text = bytearray(sql.encode())
    for start, _ in duckdb.tokenize(sql):
        if text[start : start + 1] == b";":
            text[start] = ord(" ")
    return text.decode()


def _parse(connection: duckdb.DuckDBPyConnection, sql: str) -> list[dict[str, Any]]:
    """List every node of the query's syntax tree."""
    nodes: list[dict[str, Any]] = []

    def collect(node: dict[str, Any]) -> dict[str, Any]:
        nodes.append(node)
        return node

    literal = quoted(sql, "'")
    [(tree,)] = connection.execute(f"SELECT json_serialize_sql({literal})").fetchall()
    if json.loads(tree, object_hook=collect)["error"]:
        raise NotAllowed(_ONLY_READS)
    return nodes


def _check_node(node: dict[str, Any], known: Collection[str]) -> None:
    if "cte_map" in node and node["type"] not in _READING_NODES:
        raise NotAllowed(_ONLY_READS)
    # Only a reservoir takes its randomness from the connection's seed.
    if (sample := node.get("sample")) and sample["method"] != "Reservoir" and sample["seed"] < 0:
        raise NotAllowed(
            "this sample would differ each time. Use WHERE random() < 0.1, or USING SAMPLE 100 ROWS."
        )
    if node.get("type") == "TABLE_FUNCTION":
        name = node["function"]["function_name"]
        if name.lower() not in _TABLE_FUNCTIONS:
            raise NotAllowed(
                f"a query can read only its job's tables, so it cannot use {name}(). "
                f"Name a table, or use one of {', '.join(_TABLE_FUNCTIONS)}."
            )
    elif node.get("type") in ("BASE_TABLE", "SHOW_REF") and not node.get("query"):
        name = ".".join(node["qualified_name"]["path"])
        if name.lower() not in known:
            raise NotAllowed(f"there is no table {name!r}. A query can read only its job's tables.")
