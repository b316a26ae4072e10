"""Write a job's results to a temporary file, to be sent to a browser."""

import tempfile
from contextlib import ExitStack
from typing import IO

from ...storage.errors import Unavailable
from ..backend import Backend
from ..labelling.calibration import final_outcomes
from ..outputs.export import FORMATS, check_names
from ..results.giving_way import giving_way
from ..results.kept_input import JobInput


def write_download(backend: Backend, job_id: str, form: str) -> IO[bytes]:
    """Write the whole file before it is sent, so that an error cannot pass for a short one. The caller closes it."""
    check_names("", None, form)
    source = JobInput.of(backend, job_id)
    try:
        with ExitStack() as unless_written:
            file = unless_written.enter_context(tempfile.TemporaryFile())
            if source.options.phases:
                from ..outputs.phase_tables import table_of  # which loads pyarrow

                FORMATS[form].write_table(table_of(backend, job_id), source, file)
            else:
                FORMATS[form].write(giving_way(final_outcomes(backend, job_id)), source, file)
            file.flush()
            unless_written.pop_all()
    except OSError as error:
        raise Unavailable(f"cannot write the results to {tempfile.gettempdir()}: {error.strerror}") from error
    return file
