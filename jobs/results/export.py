"""Writing a job's results to the user's file, in one of the output formats."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import IO

from ...storage.errors import Refused
from ...storage.locations import open_output
from ..backend import Backend
from ..protocol.options import JobOptions
from ..queue.lifecycle import find_job
from .formats import loom, tables
from .merging import Outcome, outcomes


@dataclass(frozen=True)
class OutputFormat:
    """One value of --format. Its writer is given each row once, in input order."""

    write: Callable[[Iterable[Outcome], JobOptions, IO[bytes]], None]
    suffix: str | None = None  # an output whose name ends so gets this format, unless another is asked for
    needs_input: bool = True  # whether it shows the rows as they came, which then have to be read too


def _write_jsonl(rows: Iterable[Outcome], options: JobOptions, file: IO[bytes]) -> None:
    file.writelines(row.json + b"\n" for row in rows)


FORMATS = {
    "jsonl": OutputFormat(_write_jsonl, needs_input=False),
    "csv": OutputFormat(tables.write_csv, suffix=".csv"),
    "parquet": OutputFormat(tables.write_parquet, suffix=".parquet"),
    "loom": OutputFormat(loom.write),
}


def write_results(
    backend: Backend, job_id: str, output: str, errors: str | None = None, form: str | None = None
) -> None:
    """With `errors`, the rows that failed go there, as JSONL. `form` is a key of FORMATS."""
    chosen = _choose_format(form, output)
    if errors == output:
        raise Refused("the results and the errors cannot go to the same place.")
    with backend.database.read() as connection:
        options = JobOptions(**find_job(connection, job_id).options)
    with ExitStack() as stack:
        file = stack.enter_context(open_output(output))
        rows = outcomes(backend, job_id, with_input=chosen.needs_input)
        if errors:
            rows = _divert_failed(rows, stack.enter_context(open_output(errors)))
        chosen.write(rows, options, file)


def _choose_format(name: str | None, output: str) -> OutputFormat:
    if not name:
        by_suffix = (
            known for known in FORMATS.values() if known.suffix and output.lower().endswith(known.suffix)
        )
        return next(by_suffix, FORMATS["jsonl"])
    if name not in FORMATS:
        raise Refused(f"there is no format {name!r}. Use one of {', '.join(FORMATS)}.")
    return FORMATS[name]


def _divert_failed(rows: Iterable[Outcome], file: IO[bytes]) -> Iterator[Outcome]:
    for row in rows:
        if row.failed:
            file.write(row.json + b"\n")
        else:
            yield row
