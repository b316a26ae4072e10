"""Choose types for a query's result that Parquet holds, and that read well as JSON."""

import duckdb
import pyarrow as pa
from duckdb.sqltypes import DuckDBPyType

_KEPT = {
    *("null", "boolean", "varchar", "blob", "float", "double", "decimal"),
    *("tinyint", "smallint", "integer", "bigint", "utinyint", "usmallint", "uinteger", "ubigint"),
    *("date", "time", "time_ns", "timestamp", "timestamp_ms", "timestamp_ns"),
    *("timestamp with time zone", "timestamptz_ns"),
}
_REPLACED = {
    "hugeint": "BIGINT",
    "bignum": "BIGINT",
    "uhugeint": "UBIGINT",
    "timestamp_s": "TIMESTAMP",
    "variant": "JSON",
}


def storable(kind: DuckDBPyType) -> DuckDBPyType:
    """Give the type to cast a column to. Whatever has no like in Parquet, such as an interval, becomes text."""
    if kind.id in ("list", "array"):
        return duckdb.list_type(storable(_parts(kind)[0]))
    if kind.id == "map":
        key, value = map(storable, _parts(kind))
        return duckdb.map_type(duckdb.sqltype("VARCHAR") if key.id == "null" else key, value)
    if kind.id in ("struct", "tuple"):
        names = [name for name, _ in kind.children]
        if kind.id == "tuple":
            names = [f"element{number + 1}" for number in range(len(names))]
        if not names or "" in names:  # Parquet has no empty struct, and a cast matches fields by name
            return duckdb.sqltype("JSON")
        return duckdb.struct_type(dict(zip(names, map(storable, _parts(kind)), strict=True)))
    return kind if kind.id in _KEPT else duckdb.sqltype(_REPLACED.get(kind.id, "VARCHAR"))


def with_json_marked(kind: DuckDBPyType, exported: pa.DataType) -> pa.DataType:
    """Put `arrow.json` in the Arrow type of a storable column, wherever DuckDB exported JSON as plain text."""
    if kind.id == "list":
        return pa.list_(with_json_marked(_parts(kind)[0], exported.value_type))
    if kind.id == "map":
        return pa.map_(exported.key_type, with_json_marked(_parts(kind)[1], exported.item_type))
    if kind.id == "struct":
        pairs = zip(_parts(kind), exported, strict=True)
        return pa.struct([(field.name, with_json_marked(part, field.type)) for part, field in pairs])
    return pa.json_() if str(kind) == "JSON" else exported


def _parts(kind: DuckDBPyType) -> list[DuckDBPyType]:
    return [part for _, part in kind.children if isinstance(part, DuckDBPyType)]
