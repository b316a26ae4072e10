"""Run one query in DuckDB, as the program of its own process, whose working folder is private."""

import json
import os
import re
import sys
from collections.abc import Iterator
from typing import BinaryIO

import duckdb
import pyarrow as pa

from .messages import Exit, Order, quoted
from .result_types import storable, with_json_marked
from .statements import NotAllowed, check_statement, without_semicolons

_BATCH_ROWS = 2048
_BATCH_BYTES = 16 * 2**20
_LONGEST_CAUSE = 1500
# DuckDB has one class for all errors of binding, so only their words tell a wrong type from a wrong name.
_ABOUT_TYPES = re.compile(
    r"(Binder|Mismatch Type) Error: (?!Referenced |Ambiguous |Values list |Table |[Cc]olumn )"
    r".*(\btypes?\b|\bcasts?\b|\bstructs?\b|\blists?\b(?<!FROM list)(?<!SELECT list)|\bLIST\b|\bMAP\b|\bSTRUCT\b)"
)


def main() -> None:
    # Only the result may reach the parent's pipe, whatever a library prints.
    output = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    sys.setrecursionlimit(10_000)  # for the syntax tree of the deepest query that DuckDB takes
    order = Order(**json.load(sys.stdin))
    status = 0
    try:
        _write_result(order, output)
    except (NotAllowed, duckdb.Error, pa.ArrowException, OSError, MemoryError) as error:
        status = _status_of(error)
        print(_cause_of(error), file=sys.stderr, flush=True)
    os._exit(status)  # without the wait for DuckDB to free its memory


def _write_result(order: Order, output: BinaryIO) -> None:
    connection = _connect(order)
    check_statement(connection, order.sql, order.views)
    query = connection.sql(without_semicolons(order.sql))
    _check_names(query.columns)
    kinds = [storable(kind) for kind in query.types]
    columns = [duckdb.SQLExpression(f"#{number}").cast(kind) for number, kind in enumerate(kinds, 1)]
    result = query.select(*(column.alias(f"c{number}") for number, column in enumerate(columns)))
    reader = (result.limit(0) if order.binds_only else result).to_arrow_reader(_BATCH_ROWS)
    schema = pa.schema(zip(query.columns, map(with_json_marked, kinds, reader.schema.types), strict=True))
    with pa.ipc.new_stream(output, schema) as writer:
        for batch in reader:
            arrays = [array.view(kind) for array, kind in zip(batch.columns, schema.types, strict=True)]
            for piece in _pieces(pa.RecordBatch.from_arrays(arrays, schema=schema)):
                writer.write_batch(piece)
                output.flush()
    output.flush()


def _connect(order: Order) -> duckdb.DuckDBPyConnection:
    """Open a database that has the tables, can reach nothing else, and always computes in the same order."""
    connection = duckdb.connect(
        config={
            "threads": 1,
            "async_threads": 0,
            "preserve_insertion_order": True,
            "memory_limit": f"{order.memory}B",
            "temp_directory": "spill",
            "enable_external_file_cache": False,
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "allow_persistent_secrets": False,
            "python_enable_replacements": False,
        }
    )
    files = ", ".join(quoted(file, "'") for file in order.files)
    connection.execute(f"""
        SET max_temp_directory_size = '{order.disk}B';
        SET TimeZone = 'UTC';
        SET enable_progress_bar = false;
        SET allowed_paths = [{files}];
        SET enable_external_access = false;
        SET lock_configuration = true;
    """)
    for name, view in order.views.items():
        table = quoted(name, '"')
        connection.execute(f"CREATE VIEW {table} AS {view}")
    # DuckDB's seed is a fraction, of which it keeps 32 bits. The prime folds a longer seed's other bits in.
    connection.execute(f"SELECT setseed({order.seed % 4_294_967_291} / 2 ** 31 - 1)").fetchall()
    return connection


def _check_names(names: list[str]) -> None:
    seen = set()
    for name in names:
        if name.lower() in seen:
            raise NotAllowed(
                f"the result has two columns called {name!r}. Rename one with AS, leave one out with "
                "* EXCLUDE (...), or put the new in the old one's place with * REPLACE (... AS ...)."
            )
        seen.add(name.lower())


def _pieces(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """Halve a batch until each piece is small, or is one row."""
    if batch.nbytes <= _BATCH_BYTES or batch.num_rows == 1:
        yield batch
    else:
        yield from _pieces(batch.slice(0, batch.num_rows // 2))
        yield from _pieces(batch.slice(batch.num_rows // 2))


def _cause_of(error: Exception) -> str:
    """Shorten DuckDB's message. Its excerpt of the query stays, but not the line's number, which counts our own."""
    cause = re.split(r"\n\s*(?:Candidate functions|Stack Trace):", str(error))[0]
    cause = re.sub(r"\n\nLINE \d+:", lambda found: "\n" + " " * len(found[0].strip()), cause)
    if re.match(r"Conversion Error: Type U?INT128 .* destination type U?INT64", cause):
        cause = "a whole number of the result is over 64 bits. Cast it to DOUBLE or VARCHAR. " + cause
    return cause.strip()[:_LONGEST_CAUSE]


def _status_of(error: Exception) -> Exit:
    """Tell whose fault an error is. One that comes through Arrow's stream has lost its class, but not its words."""
    text = str(error)
    if text.startswith("Out of Memory Error") or isinstance(error, MemoryError):
        return Exit.OUT_OF_DISK if "max_temp_directory_size" in text else Exit.OUT_OF_MEMORY
    if text.startswith("IO Error"):
        return Exit.BAD_MACHINE
    return Exit.BAD_TYPES if _ABOUT_TYPES.match(text) else Exit.BAD_QUERY
