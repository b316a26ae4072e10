"""Read a job's answers to one question, row by row, whether the job has one phase or several."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from ...engine.requests import Refusal
from ...storage.errors import Refused
from ..backend import Backend
from ..labelling.calibration import calibrations_of
from ..labelling.gold import calibrating_columns
from ..labelling.judging import Judge, JudgedRow
from ..outputs.formats.structured import structure_of
from ..protocol.endings import Answered, Skipped
from ..protocol.fields import Field, fields_of
from ..protocol.json_codec import digest
from ..protocol.options import SHEET_COLUMN, JobOptions
from ..protocol.parameters import SETTINGS
from ..protocol.rows import dialect_of, given_parameters
from ..queue.lifecycle import read_job
from ..results.kept_input import JobInput
from ..results.merging import outcomes
from ..results.outcomes import Outcome
from ..results.row_text import prompt_of
from ..sources.reading import load_template


class Answers:
    """Hold one job's answers to one question. Its rows can be read more than once."""

    def __init__(
        self, backend: Backend, job_id: str, question: str | None, gold: str | None, position: int = 0
    ) -> None:
        """`gold` may name the question. `position` is the job's among those that one name stands for."""
        source = JobInput.of(backend, job_id)
        self.answer_columns = set[str]()  # of earlier phases, in which one row may differ from job to job
        self.names = list(source.options.questions)  # that --question takes
        self.lost_earlier = 0  # rows that failed in earlier phases, and so are none of this one's
        phase_name = ""
        if source.options.phases:
            from . import phase_rows  # which loads pyarrow

            phase = phase_rows.choose_phase(job_id, source.options, question)
            self._outcomes = partial(phase_rows.outcomes_with_columns, backend, job_id, phase)
            self.answer_columns = phase_rows.answer_columns(backend, job_id, source.options, phase)
            self.names, phase_name = phase_rows.question_names(source.options), phase.name
            self.lost_earlier = phase_rows.failed_before(backend, job_id, source.options, phase)
            source = replace(source, options=source.options.of_phase(phase))
            question = question if question in source.options.questions else None
            calibrations = phase_rows.calibrations_of_phase(backend, source, phase)
        else:
            self._outcomes = partial(outcomes, backend, job_id)
            calibrations = calibrations_of(backend, job_id)
        self.job_id = job_id
        self.position = position
        self.source = source
        self.options = source.options
        self.is_finished = read_job(backend.database, job_id).status == "finished"
        self.question = _choose_question(job_id, source.options, question, gold)
        self.name = self.question or phase_name
        self._judge = Judge(backend, source, self.question, None, calibrations.get(self.question))
        self._template = load_template(source.options)
        self.labels = self._judge.labels

    @property
    def gold_name(self) -> str:
        """Name the column in which the job itself was told to find gold labels, or else the usual one."""
        if (taught := self.options.taught.get(self.question)) and taught.gold:
            return taught.gold
        calibrating = calibrating_columns(self.options).get(self.question)
        return calibrating.name if calibrating else SHEET_COLUMN

    def prompt_uses(self, column: str) -> bool:
        return bool(self._template and self._template.uses(column))

    def rows(self) -> Iterator["JobRow"]:
        return (JobRow(self, outcome, self._judge.read(outcome)) for outcome in self._outcomes())


@dataclass(frozen=True)
class JobRow:
    """Hold one row with its answer, and no gold label yet."""

    answers: Answers
    outcome: Outcome
    judged: JudgedRow

    @property
    def is_counted(self) -> bool:
        """Say whether the row is one of those that shares are of. One that failed is, unless it cannot be read."""
        return bool(self.judged.columns) and not isinstance(self.outcome.ending, Skipped)

    @cached_property
    def own_columns(self) -> dict[str, Any]:
        """Return what a person needs to see of the row: its columns or, for a request, its prompt too."""
        if self.answers.options.template:
            return self.judged.columns
        own = {name: cell for name, cell in self.judged.columns.items() if name not in SETTINGS}
        return own if "prompt" in own else own | {"prompt": prompt_of(self.outcome, self.answers.options)}

    @property
    def input_columns(self) -> dict[str, Any]:
        """Return the own columns without earlier phases' answers, and so those that every job of the input has."""
        earlier = self.answers.answer_columns
        return {name: cell for name, cell in self.own_columns.items() if name not in earlier}

    @cached_property
    def id(self) -> str:
        """Name the row by its place and its input's cells."""
        cells = sorted(
            (name, str(cell)) for name, cell in self.input_columns.items() if cell not in (None, "")
        )
        return f"row{self.judged.place.line}-{digest([self.answers.position, self.judged.line, cells]).hex()[:10]}"

    @property
    def samples(self) -> list[str]:
        """List the texts that were generated for the row's first prompt."""
        ending = self.outcome.ending
        choices = ending.result.get("choices", ()) if isinstance(ending, Answered) else ()
        texts = [one["text"] for one in choices if one.get("question", "") == self.answers.question]
        return texts[: int(self._parameters.get("n", 1))] if len(texts) > 1 else texts

    @property
    def fields(self) -> list[Field] | None:
        """List the fields of the row's schema, if its answer was to be JSON."""
        if question := self.answers.options.asked.get(self.answers.question):
            return None if question.json_schema is None else fields_of(question.json_schema)
        return structure_of(self._parameters).fields

    @cached_property
    def _parameters(self) -> dict[str, Any]:
        try:
            value = self.outcome.input_row()
            return given_parameters(value, dialect_of(value), self.answers.options)
        except Refusal:
            return {}


def answers_of(backend: Backend, job_ids: list[str], question: str | None, gold: str | None) -> list[Answers]:
    """Open the jobs that one name stands for, which differ only in their files."""
    return [Answers(backend, job_id, question, gold, position) for position, job_id in enumerate(job_ids)]


def _choose_question(job_id: str, options: JobOptions, asked: str | None, gold: str | None) -> str:
    names = list(options.questions)
    if not names:
        return ""
    if asked and asked in names:
        return asked
    if not asked and gold in names:
        return gold or ""
    if not asked and (own := [name for name, question in options.taught.items() if question.gold == gold]):
        return own[0]
    if not asked and len(likely := list(options.label_sets) or names) == 1:
        return likely[0]
    raise Refused(f"{job_id} has the questions {', '.join(names)}. Name one with --question.")
