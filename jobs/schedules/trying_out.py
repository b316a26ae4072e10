"""Try a schedule's options on the files that its input has now, so that a mistake need not wait for a tick."""

import logging
from dataclasses import replace

from ...storage.errors import Refused, Unavailable
from ...storage.locations import JOB_SCHEME
from ..backend import Backend
from ..inputs import open_source
from ..labelling.learning.examples import read_examples
from ..phases.validation import validate_rows
from ..protocol.options import JobOptions
from ..protocol.rows import Row
from ..sources.source import Source
from .finding import for_schedule, inputs_in, on_any_day

TRIED_FILES = 3
TRIED_PARTS = 100  # of a job of several files

log = logging.getLogger("batchline")


def try_out(
    backend: Backend, pattern: str, options: JobOptions, output: str | None, together: bool
) -> str | None:
    """Return the model that the first valid row names. Raises Refused if no file that was tried has such a row."""
    any_day = on_any_day(pattern)
    try:
        if pattern.startswith(JOB_SCHEME):
            files = []  # tonight's job of that name has yet to run
        elif together or options.documents:
            files = [any_day] if for_schedule(any_day, options.documents, output).has_files() else []
        else:
            files = [*inputs_in(any_day, output)]
    except Unavailable as error:  # the workers may have keys that this machine lacks
        log.warning("the options could not be tried on a file: %s", error)
        return None
    refusals = []
    for file in reversed(files[-TRIED_FILES:]):  # dates sort, so these are the latest
        try:
            named = replace(for_schedule(file, options.documents, output), examples=options.example_files)
            with open_source(backend, named) as source:
                latest = replace(source, files=source.files[-TRIED_PARTS:])
                if options.phases:
                    return _try_phases(backend, latest, options)
                warnings = latest.new_warnings()
                rows = validate_rows(latest, read_examples(latest, options, warnings).options, warnings)
                return next(row.model for _, row in rows if isinstance(row, Row))
        except Refused as refusal:
            refusals.append(refusal)
    if refusals:
        raise Refused(f"{refusals[0]}\nIf later files will differ, add the schedule with --no-check.")
    log.warning("there is no file in %s yet, so the options could not be tried on one.", pattern)
    return None


def _try_phases(backend: Backend, source: Source, options: JobOptions) -> None:
    """Raise Refused if some phase would fail on the input's columns."""
    from ..phases.pipelines.checking import check_phases  # which loads pyarrow
    from ..phases.pipelines.input_table import read_input

    warnings = source.new_warnings()
    with read_input(source, options, warnings, lambda *_: None) as table:
        check_phases(table.schema, options, backend.settings, warnings)
