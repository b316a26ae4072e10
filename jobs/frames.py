"""Write a Python program's table as a job's input, and give it back with the answers.

pandas, Polars and Hugging Face's datasets are never imported here: a table's own methods do the work. pyarrow is
imported only where it is needed, since it is slow to, and a path does without it.
"""

import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from ..storage.errors import Refused
from ..storage.found_files import find_file
from .backend import Backend
from .inputs import Inputs, open_source
from .labelling.calibration import final_outcomes
from .labelling.task_files import OWN_TABLE
from .outputs.export import write_results
from .outputs.formats.tables import tabulate
from .protocol.options import JobOptions
from .queue.lifecycle import options_of
from .sources.source import Source
from .sources.source_file import SourceFile


def kind_of(table: Any) -> str:
    paths = table if isinstance(table, list | tuple) and table else [table]
    if all(isinstance(one, str | os.PathLike) for one in paths):
        return "path"
    if isinstance(table, list | tuple) and all(isinstance(row, Mapping) for row in table):
        return "dicts"
    known = {("pandas", "DataFrame"), ("polars", "DataFrame"), ("pyarrow", "Table"), ("datasets", "Dataset")}
    for kind in type(table).__mro__:
        if (library := kind.__module__.partition(".")[0], kind.__name__) in known:
            return library
    wanted = "a path, a list of paths or of dicts, or a pandas, Polars, Arrow or Hugging Face table"
    raise Refused(f"the table is a {type(table).__name__}. Give {wanted}.")


@contextmanager
def open_table(backend: Backend, table: Any, options: JobOptions, examples: Any = None) -> Iterator[Source]:
    """Open some paths, or a program's table, as a job's input. `examples` is that option, as the program gave it."""
    with ExitStack() as stack:
        if kind_of(table) == "path":
            source = stack.enter_context(
                open_source(backend, replace(inputs_of(table, options), examples=()))
            )
        elif options.documents:
            raise Refused("documents=True takes paths, and not a table.")
        else:
            source = stack.enter_context(_written(table, "table"))
        opened = {
            name: stack.enter_context(
                _written(examples, "examples") if name == OWN_TABLE else open_source(backend, Inputs([name]))
            )
            for name in options.example_files
        }
        yield replace(source, examples=opened)


@contextmanager
def _written(table: Any, name: str) -> Iterator[Source]:
    """Write a program's table to a temporary file. Its row i is line i + 1."""
    kind = kind_of(table)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"{name}.jsonl" if kind == "dicts" else f"{name}.parquet")
        if kind == "dicts":
            with path.open("w") as file:
                file.writelines(json.dumps(dict(row), default=_plain, skipkeys=True) + "\n" for row in table)
        else:
            import pyarrow.parquet

            pyarrow.parquet.write_table(_as_arrow(table, kind), path)
        found = find_file(str(path))
        yield Source(path.name, [SourceFile(path.name, found.open, Path.cwd())], found.fingerprint)


def inputs_of(paths: Any, options: JobOptions) -> Inputs:
    """Describe the input that a path or a list of them names."""
    listed = paths if isinstance(paths, list | tuple) else [paths]
    examples = [name for name in options.example_files if name != OWN_TABLE]
    return Inputs(list(map(os.fspath, listed)), options.documents, examples=examples)


def with_answers(table: Any, backend: Backend, job_id: str) -> Any:
    """Make a new table of the same kind, or Arrow's for a path. The given one's own columns never leave it."""
    import pyarrow.parquet

    from .outputs.formats import parquet

    kind, options = kind_of(table), options_of(backend.database, job_id)
    if kind == "path" or options.phases:
        with tempfile.TemporaryDirectory() as folder:
            write_results(backend, [job_id], path := os.path.join(folder, "results.parquet"))
            return _like(table, kind, pyarrow.parquet.ParquetFile(path).read())
    taken = {name for row in table for name in row} if kind == "dicts" else _column_names(table, kind)
    with tabulate(final_outcomes(backend, job_id), options, lambda *_: {}, taken) as results:
        lines, batches = zip(*parquet.ArrowTable(results).batches(), strict=True)
    rows = [line - 1 for line in chain(*lines)]
    added = pyarrow.Table.from_batches(batches)
    if kind == "dicts":
        return [{**table[row], **own} for row, own in zip(rows, added.to_pylist(), strict=True)]
    if kind == "pandas":
        return table.iloc[rows].assign(**{name: _for_pandas(added[name]) for name in added.column_names})
    if kind == "polars":
        return table[rows].hstack(type(table)(added))
    joined = (
        table.select(rows) if kind == "datasets" else table if len(rows) == len(table) else table.take(rows)
    )
    for name, column in zip(added.column_names, added.columns, strict=True):
        joined = joined.add_column(name, column) if kind == "datasets" else joined.append_column(name, column)
    return joined


def _like(table: Any, kind: str, made: Any) -> Any:
    """Turn an Arrow table into one of the kind that was given."""
    if kind == "dicts":
        return made.to_pylist()
    if kind == "pandas":
        return type(table)({name: _for_pandas(made[name]) for name in made.column_names})
    return type(table)(made) if kind in ("polars", "datasets") else made


def _column_names(table: Any, kind: str) -> list[str]:
    return table.column_names if kind in ("pyarrow", "datasets") else list(map(str, table.columns))


def _for_pandas(column: Any) -> Any:
    """Return a column as one of pandas' arrays. An empty cell does not turn its integers into floats."""
    from .outputs.formats import parquet

    values = column.to_pandas(integer_object_nulls=True)
    return values.astype(parquet.PANDAS_TYPES.get(column.type, values.dtype)).array


def _as_arrow(table: Any, kind: str) -> Any:
    import pyarrow

    if kind == "pandas":
        columns = [_pandas_column(column) for _, column in table.items()]
        return pyarrow.table(columns, [str(name) for name in table.columns])
    if kind == "datasets":
        return table.with_format("arrow")[:]
    return table.to_arrow() if kind == "polars" else table


def _pandas_column(column: Any) -> Any:
    """Return a column in Arrow's type, or else as text: Arrow has none for mixed objects, and numbers its periods."""
    import pyarrow

    if not str(column.dtype).startswith("period"):
        with suppress(pyarrow.ArrowException, OverflowError):
            return pyarrow.array(column, from_pandas=True)
    return pyarrow.array(column.astype(object).map(str, na_action="ignore"), from_pandas=True)


def _plain(value: Any) -> Any:
    """Return what JSON should hold for a value that it lacks, which is mostly the value as it prints."""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if hasattr(value, "tolist") and getattr(getattr(value, "dtype", None), "kind", "") not in ("m", "M"):
        return value.tolist()  # NumPy's numbers and arrays. Its times would become counts of nanoseconds
    return None if str(value) in ("NaT", "<NA>") else str(value)
