"""Write a job's results to a temporary file, to be sent to a browser."""

import tempfile
from contextlib import ExitStack
from typing import IO

from ...storage.errors import Refused, Unavailable
from ..backend import Backend
from ..labelling.calibration import final_outcomes
from ..outputs.export import FORMATS, check_names
from ..results.giving_way import giving_way
from ..results.kept_input import JobInput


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
