"""Define what the server remembers of one form, and bring it up to date with what a browser has sent."""

import re
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any, Literal, Self

from pydantic import BaseModel

from ....jobs.api.drafts import read_draft, save_draft, save_outcome
from ....jobs.api.uploads import Upload, find_upload, read_upload
from ....jobs.backend import Backend
from ....jobs.protocol.options import JobOptions
from ....jobs.sources.reading import read_records
from ....jobs.sources.source import Source
from ....jobs.sources.spooling import spooled
from ....storage.errors import Refused, Unknown
from .fields import ENCODINGS, QUOTING, JobForm

Action = Literal["keep", "check", "try", "submit", "drop-examples"]
MOST_COLUMNS = 60  # that the form offers
ROWS_FOR_COLUMNS = 100


class Reading(BaseModel):
    """Hold those of the form's fields that decide which columns one of its files has."""

    encoding: str
    flag: str  # which stands for that field in a reader's messages
    quoting: str
    words: list[str]  # which may name columns, and so tell the header from a title and the table from notes

    @classmethod
    def of(cls, form: JobForm, role: str) -> Self:
        words = [*re.findall(r"\{\{\s*(\w+)", form.template + form.task), form.gold.strip()]
        return cls(
            encoding=getattr(form, ENCODINGS[role]).strip(),
            flag=f"--{ENCODINGS[role].replace('_', '-')}",
            quoting=form.quoting,
            words=sorted(filter(None, set(words))),
        )


class SentFile(BaseModel):
    """Describe an upload, as far as its first rows show."""

    id: str
    name: str
    bytes: int
    read_as: Reading
    columns: list[str] = []
    problem: str | None = None

    @property
    def variables(self) -> dict[str, str]:
        """Map each column that a template can name to that name."""
        from ....jobs.sources.templates import simplify  # which loads Jinja's sandbox

        return {column: simplify(column) for column in self.columns if simplify(column).isidentifier()}


class Outcome(BaseModel):
    """Say what came of checking or submitting a form. It is shown only while the form is as it was then."""

    fingerprint: str = ""  # of the form
    doing: Action | None = None  # that has begun, and not ended
    problem: str | None = None
    may_insist: bool = False  # the workers may know better than this server
    report: dict[str, Any] | None = None  # as `Checker.check` returns it

    @property
    def nothing_can_run(self) -> bool:
        """Say whether the check found no row that can run. It counts none that depend on a query or an answer."""
        if not self.report or self.report["rows"]["runnable"]:
            return False
        phases = self.report.get("phases")
        return not phases or any(phase["is_counted"] for phase in phases)

    def save(self, backend: Backend, draft_id: str) -> None:
        save_outcome(backend.database, draft_id, self.model_dump())


class Draft(BaseModel):
    """Hold a form as it was last sent, and the files that it names."""

    form: JobForm = JobForm()
    files: dict[str, SentFile] = {}  # by role
    copied_from: str | None = None  # a job
    lacking: dict[str, str] = {}  # by role, the names of that job's files that are not kept

    def changed_to(self, backend: Backend, form: JobForm) -> Self:
        """Return the draft with other fields. A file that has expired is left out."""
        files = {}
        for role, upload_id in form.uploads.items():
            with suppress(Unknown), backend.database.read() as connection:
                files[role] = find_upload(connection, upload_id)
        described = {}
        for role, upload in files.items():
            known, reading = self.files.get(role), Reading.of(form, role)
            is_known = known and (known.id, known.read_as) == (upload.id, reading)
            described[role] = known if is_known else _describe(backend, upload, reading)
        return self.model_copy(update={"form": form, "files": described})

    def save(self, backend: Backend, draft_id: str) -> None:
        save_draft(backend.database, draft_id, self.model_dump(), [file.id for file in self.files.values()])


def load(backend: Backend, draft_id: str) -> tuple[Draft, Outcome]:
    stored = read_draft(backend.database, draft_id)
    return Draft(**stored.content), Outcome(**stored.outcome)


def outcome_for(form: JobForm, last: Outcome) -> Outcome:
    """Return the last outcome if it is this very form's, or else an empty one."""
    return last if last.fingerprint == form.fingerprint else Outcome(fingerprint=form.fingerprint)


def _describe(backend: Backend, upload: Upload, reading: Reading) -> SentFile:
    file = SentFile(id=upload.id, name=upload.name, bytes=upload.bytes, read_as=reading)
    options = JobOptions(encoding=reading.encoding or None, quoting=QUOTING.get(reading.quoting))
    try:
        with spooled(upload.name, read_upload(backend, upload.id)) as source:
            columns = _columns_of(replace(source, encoding_flag=reading.flag), options, reading.words)
        file.columns = [name for name in columns if len(name) < 200][:MOST_COLUMNS]
    except Refused as error:
        file.problem = str(error)
    return file


def _columns_of(source: Source, options: JobOptions, words: list[str]) -> list[str]:
    from ....jobs.sources.templates import WantedColumns  # which loads Jinja's sandbox

    if source.table:
        return source.table.schema.names
    with source.files[0].open() as binary:
        records = read_records(
            binary,
            source.name,
            options,
            WantedColumns((), words),
            source.new_warnings(),
            source.encoding_flag,
        )
        rows = (
            record.value for record in islice(records, ROWS_FOR_COLUMNS) if isinstance(record.value, dict)
        )
        return list(dict.fromkeys(name for row in rows for name in row))
