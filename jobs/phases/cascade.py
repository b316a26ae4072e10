"""Run a cascade as three phases.

The small model drafts a label for every row. The large one labels a random sample. The last phase then holds each row
once: with the draft, where its confidence is above a threshold, or else for the large model. Where a head makes the
drafts, the rows that taught it have the large model's labels already, and are left out of the sample.
"""

import math
from collections.abc import Iterable
from itertools import islice
from typing import NotRequired, TypedDict

from ..labelling.questions import Labelled, labelled
from ..labelling.statistics import CONFIDENCE, choose_threshold
from ..protocol.endings import Answered
from ..queue.shards import Entry
from ..results.merging import outcomes, windows
from ..results.outcomes import Outcome
from ..sources.sampling import Sample
from .filing import PhasePlan, StoredShard, store_window
from .phase import CannotPlan, DuePhase, insist_that_they_ran
from .sharding import shards_of_ended, shards_to_run

SAMPLE, DECISION = "cascade sample", "cascade"  # the kinds of the two planned phases
ROWS_AT_ONCE = 512
_NO_THRESHOLD = "no threshold is chosen"


class CascadeDecision(TypedDict):
    """Say how a cascade has divided its rows, as `status` shows it."""

    # The small model's label stands where its confidence is above this. None: nowhere.
    threshold: float | None
    saved: float  # the share of the rows that the large model does not see
    bound: float  # at least this share of the labels are the large model's own, with that confidence
    confidence: float
    sample: int  # rows
    sample_agreement: float  # between the two models, on all of those
    helps: bool
    taught: NotRequired[int]  # rows that the large model labelled for the head of an embedding model


def sample_size(agreement: float, rows: int = 10**12) -> int:
    """Take enough rows to expect 25 disagreements at the limit, or of a small job a fifth, or enough to expect 5."""
    return min(max(rows // 5, round(5 / (1 - agreement))), round(25 / (1 - agreement)), rows)


def threshold_for(
    disagreements: list[float], sample: int, drafted: int, rows: int, agreement: float
) -> float:
    """Choose the threshold for a sample of the `drafted` rows. The job's others have the large model's own labels."""
    return (
        choose_threshold(disagreements, sample, drafted, 1 - (1 - agreement) * rows / drafted)
        if sample
        else math.inf
    )


def plan_sample(phase: DuePhase) -> PhasePlan:
    """Queue a random sample of the drafted rows for the large model."""
    drafts = phase.row.number - 1
    sample = Sample[Entry](sample_size(phase.options.agreement), phase.seed)
    for draft in outcomes(phase.backend, phase.job_id, phase=drafts):
        if draft.is_runnable and not _was_taught(draft, phase):
            sample.offer(draft.given)
    insist_that_they_ran(outcomes(phase.backend, phase.job_id, True, drafts), sample.offered, _NO_THRESHOLD)
    chosen = sample.items(sample_size(phase.options.agreement, sample.offered))
    return PhasePlan(store_window(phase.backend, phase.job_id, 0, shards_to_run(chosen, phase.options)))


def plan_the_rest(phase: DuePhase) -> PhasePlan:
    """Choose a cascade's threshold, and queue the rows below it for the large model."""
    backend, job_id, options = phase.backend, phase.job_id, phase.options
    sampled = {row.given.row: row for row in outcomes(backend, job_id, phase=phase.row.number - 1)}
    insist_that_they_ran(sampled.values(), len(sampled), _NO_THRESHOLD)
    if sampled and all(row.failed for row in sampled.values()):
        raise CannotPlan(f"{_NO_THRESHOLD}, since the large model answered no row of the sample")

    questions = list(options.label_sets)
    rows = taught = agreeing = 0
    disagreements = []  # their drafts' confidences
    for draft in outcomes(backend, job_id, phase=phase.row.number - 2):
        rows += draft.is_runnable
        taught += _was_taught(draft, phase)
        if (large := sampled.get(draft.given.row)) and (own := _answers(draft, questions)):
            if [one.label for one in own] == [one.label for one in _answers(large, questions)]:
                agreeing += 1
            else:
                disagreements.append(_confidence(own))
    threshold = threshold_for(disagreements, len(sampled), rows - taught, rows, options.agreement)

    stored, kept = _divide(phase, sampled, threshold)
    decision = CascadeDecision(
        threshold=None if threshold == math.inf else max(threshold, 0.0),
        saved=kept / rows,
        bound=options.agreement if kept else 1.0,
        confidence=CONFIDENCE,
        sample=len(sampled),
        sample_agreement=agreeing / max(len(sampled), 1),
        # Even a model that guesses is allowed about 1 - agreement of the rows.
        helps=kept / rows > min(2 * (1 - options.agreement), 0.5),
    )
    if options.cascade_learns:
        decision["taught"] = taught
    return PhasePlan(stored, decision, supersedes=True)


def _was_taught(draft: Outcome, phase: DuePhase) -> bool:
    return isinstance(draft.ending, Answered) and draft.ending.model == phase.options.model


def _divide(phase: DuePhase, sampled: dict[int, Outcome], threshold: float) -> tuple[list[StoredShard], int]:
    """Store every row, ended or for the large model, and count the drafts that stand."""
    stored: list[StoredShard] = []
    kept = 0
    questions = list(phase.options.label_sets)
    for number, drafts in enumerate(windows(phase.backend, phase.job_id, phase=phase.row.number - 2)):
        unsure = []
        while some := list(islice(drafts, ROWS_AT_ONCE)):
            ended = []
            for draft in some:
                large, own = sampled.get(draft.given.row), _answers(draft, questions)
                large = draft if _was_taught(draft, phase) else large
                is_sure = not large and bool(own) and _confidence(own) > threshold
                kept += is_sure
                if large and not large.failed:
                    ended.append(large)
                elif is_sure or not draft.is_runnable:
                    ended.append(draft)
                else:
                    unsure.append(draft.given)
            stored += store_window(
                phase.backend, phase.job_id, number, shards_of_ended(ended, phase.options.model)
            )
        stored += store_window(phase.backend, phase.job_id, number, shards_to_run(unsure, phase.options))
    return stored, kept


def _answers(row: Outcome, questions: list[str]) -> list[Labelled]:
    """List a row's label for each question, or nothing if it was not answered."""
    return [answer for question in questions if (answer := labelled(row.ending, question))]


def _confidence(answers: Iterable[Labelled]) -> float:
    return min(answer.confidence or 0 for answer in answers)
