"""Write a job's results to a temporary file, to be sent to a browser, and choose its format and its name."""

import re
import tempfile
from contextlib import ExitStack, suppress
from typing import IO

from ...storage.errors import Refused, Unavailable
from ..backend import Backend
from ..labelling.calibration import final_outcomes
from ..outputs.export import FORMATS, check_names
from ..results.giving_way import giving_way
from ..results.kept_input import JobInput
from ..sources.input_file import suffix_of
from .status import JobStatus

_FORMAT_OF = {suffix: name for name, form in FORMATS.items() for suffix in form.suffixes}
_FORMAT_OF |= dict.fromkeys(("jsonl", "ndjson", "json"), "jsonl") | {"xlsm": "xlsx"}
_FORMAT_OF |= dict.fromkeys(("arrow", "feather", "ipc"), "parquet")


def usual_format(backend: Backend, job: JobStatus) -> str:
    """Choose the format of a job's input, or of its first file. A table of no known format is written as CSV."""
    is_table = "template" in job["options"] or bool(job["phases"])
    suffix = suffix_of(job["input"])
    if suffix not in _FORMAT_OF and is_table:
        with suppress(Unavailable):
            suffix = suffix_of(JobInput.of(backend, job["id"]).first_file_name() or "")
    return _FORMAT_OF.get(suffix, "csv" if is_table else "jsonl")


def download_name(job: JobStatus, form: str, part: str = "") -> str:
    """Name a download after its job or its input, and never just as the input is named."""
    stem = re.sub(r"(?i)\.[a-z]+(\.(gz|zstd?))?$", "", job["input"].rstrip("/").rpartition("/")[2])
    plain = re.sub(
        r'[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff/\\:*?"<>|]+', "-", job["name"] or stem
    )[:80].strip(" .-")
    trial = "trial" if "sample" in job["options"] else ""
    words = filter(None, [plain or job["id"], trial, part or "results"])
    return f"{'-'.join(words)}.{'loom.json' if form == 'loom' else form}"


def write_download(
    backend: Backend, job_id: str, form: str, phase: str = "", only_failed: bool = False
) -> IO[bytes]:
    """Write the whole file before it is sent, so that an error cannot pass for a short one. The caller closes it."""
    check_names("", None, form)
    source = JobInput.of(backend, job_id)
    try:
        with ExitStack() as unless_written:
            file = unless_written.enter_context(tempfile.TemporaryFile())
            if source.options.phases:
                from ..outputs.phase_tables import errors_of, table_of  # which loads pyarrow

                table = errors_of(backend, job_id) if only_failed else table_of(backend, job_id, phase)
                if table.is_empty:
                    raise Refused("no row has come through that phase.")
                FORMATS[form].write_table(table, source, file)
            else:
                rows = final_outcomes(backend, job_id, True if only_failed else None)
                FORMATS[form].write(giving_way(rows), source, file)
            file.flush()
            unless_written.pop_all()
    except OSError as error:
        raise Unavailable(f"cannot write the results to {tempfile.gettempdir()}: {error.strerror}") from error
    return file
