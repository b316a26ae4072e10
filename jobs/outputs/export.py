"""Write a job's results to the user's file, in one of the output formats, or to a folder of Parquet parts."""

import gzip
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, TYPE_CHECKING, cast

from ...storage.errors import Refused, Unavailable
from ...storage.locations import absolute, absolute_output, has_content, is_read_only, open_output
from ..backend import Backend
from ..extras import require
from ..labelling.calibration import final_outcomes
from ..queue.lifecycle import read_job
from ..queue.phases import progress_of
from ..results.kept_input import JobInput
from ..results.outcomes import Outcome
from .folders.part_folder import PartFolder, new_part_name
from .formats import loom, spreadsheets

if TYPE_CHECKING:
    from .phase_tables import TableOutput


@dataclass(frozen=True)
class OutputFormat:
    """Describe one value of --format. Its writer is given each row once, in input order."""

    write: Callable[[Iterable[Outcome], JobInput, IO[bytes]], None]
    write_table: Callable[["TableOutput", JobInput, IO[bytes]], None]  # of a pipeline
    # An output whose name has one of these endings gets this format, unless another is asked for.
    suffixes: tuple[str, ...] = ()
    extra: str | None = None  # the optional one that it needs


class OldResultsKept(Refused):
    """Say that the job has no results to put in the place of what is there, so its output has been left as it is."""


def _write_jsonl(rows: Iterable[Outcome], source: JobInput, file: IO[bytes]) -> None:
    file.writelines(row.shown() + b"\n" for row in rows)


def _write_parquet(rows: Iterable[Outcome], source: JobInput, file: IO[bytes]) -> None:
    from .formats import parquet  # slow to import, and most outputs are not Parquet

    parquet.write(rows, source, file)


def _write_csv_table(
    table: "TableOutput", source: JobInput, file: IO[bytes], separator: str | None = None
) -> None:
    spreadsheets.write_csv_sheet(table, source.csv_style(), file, separator)


def _refuse_table(*_: object) -> None:
    raise Refused("loom has no place for the table of a job of phases. Write another format.")


FORMATS = {
    "jsonl": OutputFormat(_write_jsonl, lambda table, _, file: table.write_jsonl(file)),
    "csv": OutputFormat(spreadsheets.write_csv, _write_csv_table, ("csv",)),
    "tsv": OutputFormat(
        partial(spreadsheets.write_csv, separator="\t"),
        partial(_write_csv_table, separator="\t"),
        ("tsv", "tab"),
    ),
    "parquet": OutputFormat(
        _write_parquet, lambda table, _, file: table.write_parquet(file), ("parquet", "parq", "pq")
    ),
    "xlsx": OutputFormat(
        spreadsheets.write_xlsx,
        lambda table, _, file: spreadsheets.write_xlsx_sheet(table, file),
        ("xlsx",),
        "excel",
    ),
    "loom": OutputFormat(loom.write, _refuse_table),
}
# A name that ends in one of these promises a format that we do not write.
_OTHER_SUFFIXES = re.compile(
    r"7z|br|bz2|gzip|lz4|lzma|snappy|tar|tgz|xz|zip|zstd?|"
    r"arrow|avro|db|duckdb|feather|h5|ipc|np[yz]|orc|pickle|pkl|psv|sqlite3?|"
    r"docx|html?|ods|pdf|xls[bm]?|xml|ya?ml"
)


def write_results(
    backend: Backend,
    job_ids: list[str],
    output: str,
    errors: str | None = None,
    form: str | None = None,
    phase: str | None = None,
) -> None:
    """Write the rows of jobs that differ only in their files, one job after another.

    With `errors`, the rows that failed go there, in the format that its name says. `form` is a key of FORMATS.
    A pipeline's results are the table of its last phase, or of `phase`. A name that ends in a slash is a folder.
    """
    check_names(output, errors, form)
    sources = [JobInput.of(backend, job_id) for job_id in job_ids]
    ends = [_end_of(backend, one) for one in job_ids] if _is_folder(output) or _is_folder(errors) else []
    reason = why_left_alone(backend, sources, output, phase)
    failed = False if errors else None
    with ExitStack() as stack:
        if not reason and _is_folder(output) and len(sources) == 1:
            from .folders.parts import JobParts  # which loads pyarrow

            JobParts(backend, sources[0], PartFolder(output), phase, failed).write_all(ends[0])
        elif not reason:
            file = stack.enter_context(_open(output))
            _write_file(backend, sources, _choose_format(output, form), file, failed, phase)
        if errors:
            file = stack.enter_context(_open(errors))
            _write_file(backend, sources, _choose_format(errors, None), file, failed=True)
    if reason:
        raise OldResultsKept(reason)


def why_left_alone(
    backend: Backend, sources: list[JobInput], output: str, phase: str | None = None
) -> str | None:
    """Say why an output should not be written, if it should not."""
    ids = [source.job_id for source in sources]
    if phase or sources[0].options.phases:
        from .phase_tables import phase_table, table_of  # which loads pyarrow

        if _is_folder(output) and not all(phase_table(backend, one, phase).is_whole for one in ids):
            advice = f"`batchline results {ids[0]}` prints the rows that it has."
            return f"the job ended before its table was whole, so {output} is kept as it was. {advice}"
        if all(table_of(backend, one, phase).is_empty for one in ids) and has_content(output):
            reached = f"the table of {phase} has no row" if phase else "no row has come through every phase"
            return f"{reached}, so {output} is kept as it was."
        return None
    with backend.database.read() as connection:
        if any(progress_of(connection, one).has_answers for one in ids):
            return None
    if PartFolder(output).is_whole() if _is_folder(output) else has_content(output):
        return f"no row succeeded, so {output} is kept as it was. `batchline results {ids[0]}` prints the errors."
    return None


def _is_folder(location: str | None) -> bool:
    return bool(location and location.endswith("/"))


def _end_of(backend: Backend, job_id: str) -> float:
    if ended_at := read_job(backend.database, job_id).ended_at:
        return ended_at
    raise Refused(
        f"{job_id} has not ended, and a folder is written only whole. Name a file for the rows so far."
    )


def _write_file(
    backend: Backend,
    sources: list[JobInput],
    form: OutputFormat,
    file: IO[bytes],
    failed: bool | None,
    phase: str | None = None,
) -> None:
    """Write all the rows or, with `failed`, only those that have failed, or only the others."""
    ids = [source.job_id for source in sources]
    if not sources[0].options.phases:
        _write_joined(form, [final_outcomes(backend, one, failed) for one in ids], sources, file)
        return
    from .phase_tables import errors_of, joined, table_of  # which loads pyarrow

    tables = [errors_of(backend, one) if failed else table_of(backend, one, phase) for one in ids]
    form.write_table(joined(tables), sources[0], file)


def _write_joined(
    form: OutputFormat, each_rows: list[Iterator[Outcome]], sources: list[JobInput], file: IO[bytes]
) -> None:
    if len(sources) == 1 or form is not FORMATS["parquet"]:
        form.write(chain(*each_rows), replace(sources[0], is_alone=len(sources) == 1), file)
        return
    from .formats import parquet  # slow to import

    with tempfile.TemporaryDirectory() as folder:  # each job's columns get their types from its own input
        paths = [Path(folder, f"{number}.parquet") for number in range(len(sources))]
        for path, rows, source in zip(paths, each_rows, sources, strict=True):
            with path.open("wb") as part:
                form.write(rows, source, part)
        parquet.join(paths, file)


def check_names(output: str, errors: str | None = None, form: str | None = None) -> None:
    """Refuse now what would otherwise be refused only after all the work."""
    for chosen in (_choose_format(output, form), _choose_format(errors or "", None)):
        if chosen.extra:
            require(chosen.extra)
    if unwritable := next(filter(is_read_only, (output, errors or "")), None):
        raise Refused(f"batchline can read {unwritable}, but not write there. Name a path, or s3://….")
    if errors and absolute(errors) == absolute(output):
        raise Refused("the results and the errors cannot go to the same place.")
    for folder, other in ((output, errors or "-"), (errors or "-", output)):
        if not _is_folder(folder):
            continue
        if other != "-" and absolute(other).startswith(absolute_output(folder)):
            raise Refused(f"{other} would be read as a part of {folder}. Put it somewhere else.")
        with suppress(Unavailable):  # the workers may have keys that this machine lacks
            PartFolder(folder).check()


def _choose_format(location: str, name: str | None) -> OutputFormat:
    if _is_folder(location):
        if name not in (None, "parquet"):
            raise Refused(f"{location} would be a folder of Parquet parts. For --format {name}, name a file.")
        return FORMATS["parquet"]
    if name:
        if name not in FORMATS:
            raise Refused(f"there is no format {name!r}. Use one of {', '.join(FORMATS)}.")
        return FORMATS[name]
    _, dot, suffix = location.lower().removesuffix(".gz").rpartition(".")
    if dot and _OTHER_SUFFIXES.fullmatch(suffix):
        advice = "Name it .jsonl, .csv, .tsv, .parquet or .xlsx, with .gz after that to compress it."
        raise Refused(
            f"{location} would not be what its name says: batchline writes no .{suffix} files. {advice}"
        )
    return next((known for known in FORMATS.values() if dot and suffix in known.suffixes), FORMATS["jsonl"])


@contextmanager
def _open(location: str) -> Iterator[IO[bytes]]:
    if _is_folder(location):  # of one part
        folder, name = PartFolder(location), new_part_name(0)
        with folder.staging(name) as file:
            yield file
        folder.publish([name])
        return
    with open_output(location) as file:
        if location.lower().endswith(".gz"):
            with gzip.GzipFile("", "wb", compresslevel=6, fileobj=file, mtime=0) as compressing:
                yield cast(IO[bytes], compressing)
        else:
            yield file
