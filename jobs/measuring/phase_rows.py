"""Give one phase of a job to `evaluate` and `compare`, as though it were a job whose input is its source's table."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from ...storage.errors import Refused
from ..backend import Backend
from ..labelling.calibration import Calibration, fit_all
from ..labelling.gold import calibrating_columns
from ..protocol.json_codec import encode
from ..protocol.options import JobOptions
from ..protocol.pipelines import INPUT, Phase
from ..results.kept_input import JobInput
from ..results.merging import outcomes
from ..results.outcomes import Outcome
from ..results.pieces import ROWS_APART, PhaseTable, records_of


def choose_phase(job_id: str, options: JobOptions, asked: str | None) -> Phase:
    """Find the phase of this name or with this question. With neither, take the last that has labels, or the last."""
    asking = [phase for phase in options.phases if phase.kind == "ask"]
    if not asking:
        raise Refused(f"no phase of {job_id} asks a model about each row, so it has no labels to measure.")
    if not asked:
        return ([phase for phase in asking if options.of_phase(phase).label_sets] or asking)[-1]
    named = [phase for phase in asking if phase.name.lower() == asked.lower()]
    if found := named or [phase for phase in asking if asked in options.of_phase(phase).questions]:
        return found[-1]
    names = ", ".join(question_names(options))
    raise Refused(f"{job_id} has the questions {names}. Name one with --question.")


def question_names(options: JobOptions) -> list[str]:
    asking = (phase for phase in options.phases if phase.kind == "ask")
    return [name for phase in asking for name in options.of_phase(phase).questions or [phase.name]]


def failed_before(backend: Backend, job_id: str, options: JobOptions, phase: Phase) -> int:
    """Count the rows that failed on their way to a phase. A query may read any phase before it."""
    names = [one.name for one in options.phases]
    upstream, source = [], phase.source
    while source != INPUT and (one := options.phases[names.index(source)]).kind != "sql":
        upstream.append(source)
        source = one.source
    upstream += [] if source == INPUT else names[: names.index(source)]
    return sum(PhaseTable.of(backend, job_id, name).phase.failed for name in upstream)


def outcomes_with_columns(backend: Backend, job_id: str, phase: Phase) -> Iterator[Outcome]:
    """Yield a phase's outcomes, each with the columns that its row has in the phase's source."""
    number = PhaseTable.of(backend, job_id, phase.name).phase.number
    source = PhaseTable.of(backend, job_id, phase.source)
    records_in = lru_cache(1)(lambda piece: records_of(source.piece(piece)))
    for row in outcomes(backend, job_id, phase=number):
        piece, place = divmod(row.given.row, ROWS_APART)
        if piece >= source.count:  # the job is running, and has gone on since its source was looked at
            return
        given = encode(row.input_row() | {"columns": records_in(piece)[place]})
        yield replace(row, given=row.given._replace(json=given))


def calibrations_of_phase(backend: Backend, source: JobInput, phase: Phase) -> dict[str, Calibration]:
    """Fit a phase's calibrations as its planner does. `source` has the phase's own options."""
    if not calibrating_columns(source.options):
        return {}
    number = PhaseTable.of(backend, source.job_id, phase.name).phase.number
    return fit_all(outcomes(backend, source.job_id, False, number), source)


def answer_columns(backend: Backend, job_id: str, options: JobOptions, phase: Phase) -> set[str]:
    """Name the columns that models have added to a phase's rows since those got their lines."""
    by_name = {one.name: one for one in options.phases}
    origin = phase.source
    while origin != INPUT and by_name[origin].kind != "sql":
        origin = by_name[origin].source
    now, then = (set(PhaseTable.of(backend, job_id, name).schema.names) for name in (phase.source, origin))
    return now - then - {"sample", "chunk"}  # those tell apart the rows of one line
