"""Reading a file's bytes as a submission would."""

import csv
import io

from batchline.engine.requests import Refusal
from batchline.jobs.phases.validation import validate_rows, warn_of_bad
from batchline.jobs.protocol.options import JobOptions
from batchline.jobs.sources.records import Warnings
from batchline.jobs.sources.source import Source
from batchline.jobs.sources.spooling import held_file


def source_of(file, name="input"):
    return Source(name, [held_file(name, file)], str)


def checked(data, name="input", warnings=None, **options):
    """Each record, with its row or its refusal."""
    data = data.encode(errors="surrogatepass") if isinstance(data, str) else data
    warnings = Warnings(name) if warnings is None else warnings
    rows = validate_rows(source_of(io.BytesIO(data), name), JobOptions(**{"model": "m"} | options), warnings)
    return list(warn_of_bad(rows, warnings))


def read(data, name="input", **options):
    """Each row's prompt or "line: refusal", and the warnings."""
    warnings = Warnings(name)
    rows = [
        f"{record.line}: {row}"
        if isinstance(row, Refusal)
        else row.request.input.messages or row.request.input.prompts[0]
        for record, row in checked(data, name, warnings, **options)
    ]
    return rows, list(warnings)


def as_csv(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()
