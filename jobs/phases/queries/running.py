"""Describe or run a query over tables of Parquet files."""

import re
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from ....storage.errors import Unavailable
from ...extras import require
from ...settings import Settings
from .messages import Order, quoted
from .process import BadQuery, start_query

__all__ = ["BadQuery", "QueryTable", "describe", "run", "tables_read"]

# Parquet stores a duration as a bare number of its unit.
_MICROSECONDS = {"s": "* 1000000", "ms": "* 1000", "us": "", "ns": "// 1000"}


@dataclass(frozen=True)
class QueryTable:
    """The columns that a query sees, and the files that hold their rows, in order.

    The files all have one schema, which may have further columns. With no files, there are no rows.
    """

    schema: pa.Schema
    files: list[Path]


def tables_read(sql: str, names: Collection[str]) -> list[str]:
    """List the tables that a query may read: those whose name is a word of it, be it only in a comment."""

    def is_named(name: str) -> bool:
        spellings = "|".join(map(re.escape, (name, name.replace('"', '""'), name.replace("'", "''"))))
        return bool(re.search(rf"(?<!\w)(?:{spellings})(?!\w)", sql, re.IGNORECASE | re.ASCII))

    return list(filter(is_named, names))


def describe(sql: str, tables: Mapping[str, pa.Schema], settings: Settings) -> pa.Schema:
    """Give the columns of a query's result without running it, or raise BadQuery."""
    empty = {name: QueryTable(schema, []) for name, schema in tables.items()}
    with _start(sql, empty, settings, seed=0, binds_only=True) as reader:
        return reader.read_all().schema


@contextmanager
def run(
    sql: str, tables: Mapping[str, QueryTable], settings: Settings, seed: int
) -> Iterator[pa.RecordBatchReader]:
    """Stream a query's result, which is the same each time. Starting or reading may raise BadQuery or Unavailable."""
    with _start(sql, tables, settings, seed, binds_only=False) as reader:
        yield reader


@contextmanager
def _start(
    sql: str, tables: Mapping[str, QueryTable], settings: Settings, seed: int, binds_only: bool
) -> Iterator[pa.RecordBatchReader]:
    if not find_spec("duckdb"):  # which only the child has to import
        require("sql")
    if re.search("[\0\ud800-\udfff]", sql):
        raise BadQuery("the query has a NUL or half a surrogate pair in it. Remove that character.")
    names = tables_read(sql, tables)
    _check_distinct(names, "the job has the tables")
    for name in names:
        _check_columns(name, tables[name].schema)
    views, files = {}, []
    with ExitStack() as stack:
        try:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="batchline-query-")))
            for number, name in enumerate(names):
                links = _link_files(tables[name], folder, f"table{number}")
                views[name] = _view(tables[name].schema, pq.read_schema(folder / links[0]), links)
                files += links
        except OSError as error:
            raise Unavailable(f"the query cannot use its temporary files: {error}") from error
        # The other half is for what DuckDB does not count, such as the rows on their way in and out.
        order = Order(sql, views, files, binds_only, seed, settings.query_memory // 2, settings.query_disk)
        yield stack.enter_context(start_query(order, folder, settings))


def _check_columns(table: str, schema: pa.Schema) -> None:
    """Refuse the columns that DuckDB would drop, or rename without a word."""
    if not schema.names:
        raise BadQuery(f"the table {table!r} has no columns, so a query cannot read it.")
    for name in schema.names:
        if "\0" in name:
            raise BadQuery(f"SQL cannot name the column {name!r} of the table {table!r}. Rename it.")
    _check_distinct(schema.names, f"the table {table!r} has the columns")
    for column in schema:
        kinds = [column.type]
        for kind in kinds:
            fields = [kind.field(number) for number in range(kind.num_fields)]
            _check_distinct((field.name for field in fields), f"{table}.{column.name} has the fields")
            kinds += [field.type for field in fields]


def _check_distinct(names: Iterable[str], where: str) -> None:
    seen: dict[bytes, str] = {}
    for name in names:
        folded = name.encode().lower()  # as in DuckDB, only ASCII has cases
        if folded in seen:
            raise BadQuery(f"{where} {seen[folded]!r} and {name!r}, which SQL cannot tell apart. Rename one.")
        seen[folded] = name


def _link_files(table: QueryTable, folder: Path, stem: str) -> list[str]:
    """Give a table's files plain names in the folder, since DuckDB finds patterns and columns in a path."""
    if not table.files:
        pq.write_table(table.schema.empty_table(), folder / stem)
        return [stem]
    links = [f"{stem}-{number}" for number in range(len(table.files))]
    for link, file in zip(links, table.files, strict=True):
        (folder / link).symlink_to(file.resolve(strict=True))
    return links


def _view(seen: pa.Schema, stored: pa.Schema, links: list[str]) -> str:
    """Write the query that reads a table. It takes columns by place, since a hidden one may have a like name."""
    columns = []
    for number, field in enumerate(seen):
        value = f"#{stored.names.index(field.name) + 1}"
        if pa.types.is_duration(field.type):
            value = f"to_microseconds({value} {_MICROSECONDS[field.type.unit]})"
        columns.append(value + " AS " + quoted(field.name or f"column{number}", '"'))
    return f"SELECT {', '.join(columns)} FROM read_parquet({links})"
