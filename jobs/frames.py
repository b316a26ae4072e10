"""Tables that a Python program holds: writing one as a job's input, and giving it back with the answers.

pandas, Polars and Hugging Face's datasets are never imported here: a table's own methods do the work.
"""

import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from ..storage.errors import Refused
from .backend import Backend
from .protocol.options import JobOptions
from .results.calibration import final_outcomes
from .results.export import write_results
from .results.formats import parquet
from .results.formats.tables import tabulate


def kind_of(table: Any) -> str:
    if isinstance(table, str | os.PathLike):
        return "path"
    if isinstance(table, list | tuple) and all(isinstance(row, Mapping) for row in table):
        return "dicts"
    known = {("pandas", "DataFrame"), ("polars", "DataFrame"), ("pyarrow", "Table"), ("datasets", "Dataset")}
    for kind in type(table).__mro__:
        if (library := kind.__module__.partition(".")[0], kind.__name__) in known:
            return library
    wanted = "a path, a list of dicts, or a pandas, Polars, Arrow or Hugging Face table"
    raise Refused(f"the table is a {type(table).__name__}. Give {wanted}.")


@contextmanager
def as_file(table: Any) -> Iterator[str]:
    """In it, the table's row i is line i + 1."""
    kind = kind_of(table)
    if kind == "path":
        yield os.fspath(table)
        return
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "table.jsonl" if kind == "dicts" else "table.parquet")
        if kind == "dicts":
            with path.open("w") as file:
                file.writelines(json.dumps(dict(row), default=_plain, skipkeys=True) + "\n" for row in table)
        else:
            pyarrow.parquet.write_table(_as_arrow(table, kind), path)
        yield str(path)


def with_answers(table: Any, backend: Backend, job_id: str, options: JobOptions) -> Any:
    """A new table of the same kind, or Arrow's for a path. The given one's own columns never leave it."""
    kind = kind_of(table)
    if kind == "path":
        with tempfile.TemporaryDirectory() as folder:
            write_results(backend, job_id, path := os.path.join(folder, "results.parquet"))
            return pyarrow.parquet.ParquetFile(path).read()
    with tabulate(final_outcomes(backend, job_id, with_input=True), options) as results:
        names = results.header[len(results.own) :]
        types = parquet.column_types(results, range(len(results.own), len(results.header)))
        rows = [row.line - 1 for row in results.rows()]
        pieces = [pyarrow.table(parquet.arrays(batch, types), names) for batch in parquet.batches(results)]
    added = pyarrow.concat_tables(pieces)
    if kind == "dicts":
        return [{**table[row], **own} for row, own in zip(rows, added.to_pylist(), strict=True)]
    if kind == "pandas":
        own = table.iloc[rows]
        return own.assign(**{name: column.array for name, column in added.to_pandas().items()})
    if kind == "polars":
        return table[rows].hstack(type(table)(added))
    joined = (
        table.select(rows) if kind == "datasets" else table if len(rows) == len(table) else table.take(rows)
    )
    for name, column in zip(names, added.columns, strict=True):
        joined = joined.add_column(name, column) if kind == "datasets" else joined.append_column(name, column)
    return joined


def _as_arrow(table: Any, kind: str) -> Any:
    if kind == "pandas":
        columns = [_pandas_column(column) for _, column in table.items()]
        return pyarrow.table(columns, [str(name) for name in table.columns])
    if kind == "datasets":
        return table.with_format("arrow")[:]
    return table.to_arrow() if kind == "polars" else table


def _pandas_column(column: Any) -> Any:
    """One of mixed objects has no type in Arrow, and goes as text."""
    try:
        return pyarrow.array(column, from_pandas=True)
    except (pyarrow.ArrowException, OverflowError):
        return pyarrow.array(column.map(str, na_action="ignore"), from_pandas=True)


def _plain(value: Any) -> Any:
    """NumPy's numbers and arrays, and anything else as it prints."""
    return value.tolist() if hasattr(value, "tolist") else str(value)
