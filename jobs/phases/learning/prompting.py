"""Try a generating model on held-out examples, and then queue the job's rows with examples in their prompts."""

import random

import numpy as np

from ...labelling.learning.finishing import scores_of
from ...labelling.learning.texts import frame_of
from ...labelling.learning.training import fit_scale
from ...labelling.questions import labelled
from ...protocol.json_codec import encode
from ...protocol.lessons import Example, Lesson
from ...protocol.options import JobOptions
from ...queue.shards import Entry
from ...results.merging import outcomes
from ..filing import PhasePlan, StoredShard, store_window
from ..phase import DuePhase, insist_that_they_ran
from ..sharding import shards_to_run
from .fitting import cross_validation
from .held_rows import held_shards, in_batches, unrunnable_shards, window_numbers, window_of
from .kinds import HELD_OUT, CrossValidation
from .nearest import NearestExamples
from .vectors import ExampleVectors, embedded_rows, examples_of

MOST_HELD_OUT = 200  # examples of a question. They tell its accuracy to within 7 points
ROWS_IN_MEMORY = 8192  # with their examples, before they are cut into shards


def plan_held_out(phase: DuePhase) -> PhasePlan:
    """Queue some examples as rows. As with any row, their prompts leave out the examples with their own text."""
    options = phase.options
    vectors = ExampleVectors.read(phase) if options.embedder else None
    examples = vectors.examples if vectors else examples_of(phase)
    texts = list(dict.fromkeys(one.text for own in examples.values() for one in _held_out(own)))
    entries = [Entry(number, number + 1, encode(_row_of(text, options))) for number, text in enumerate(texts)]
    if vectors:
        entries = NearestExamples(phase, vectors).shown_to(
            entries, np.vstack(list(map(vectors.of_text, texts)))
        )
    return PhasePlan(store_window(phase.backend, phase.job_id, 0, shards_to_run(entries, options)))


def _held_out(examples: list[Example]) -> list[Example]:
    return random.Random(0).sample(examples, min(len(examples), MOST_HELD_OUT))


def _row_of(text: str, options: JobOptions) -> dict[str, object]:
    """Make the row that the job's template would have made of an example. Its one column is the text."""
    frame = frame_of(options.template)
    prompt = frame.opening + text + frame.closing
    if options.system is None:
        return {"prompt": prompt, "columns": {"text": text}}
    system = [{"role": "system", "content": options.system}] if options.system else []
    return {"messages": [*system, {"role": "user", "content": prompt}], "columns": {"text": text}}


def plan_prompted(phase: DuePhase) -> PhasePlan:
    """Queue the job's rows, to be calibrated as the held-out examples say. A cascade has held none out."""
    lesson, reports = phase.options.lesson or Lesson(), []
    if not phase.options.cascade:
        scales, reports = _judge_held_out(phase)
        lesson = lesson.model_copy(update={"scales": scales})
    stored = _with_nearest(phase) if phase.options.embedder else held_shards(phase)
    options = {"lesson": lesson.model_dump()}
    return PhasePlan(stored + unrunnable_shards(phase), reports, supersedes=True, options=options)


def _judge_held_out(phase: DuePhase) -> tuple[dict[str, float], list[CrossValidation]]:
    rows = list(outcomes(phase.backend, phase.job_id, phase=phase.earlier(HELD_OUT).number))
    insist_that_they_ran(rows, len(rows), "the examples could not be tried")
    endings = {row.input_row()["columns"]["text"]: row.ending for row in rows}
    method = "nearest examples" if phase.options.embedder else "shared examples"
    scales, reports = {}, []
    for question, examples in examples_of(phase).items():
        judged = [
            (one.label, answer)
            for one in _held_out(examples)
            if (answer := labelled(endings[one.text], question))
        ]
        if not judged:
            continue
        right = sum(gold == answer.label for gold, answer in judged)
        reports.append(cross_validation(phase, question, method, len(examples), right, len(judged)))
        if all(answer.probabilities for _, answer in judged):  # which some other engines do not give
            labels = phase.options.label_sets[question]
            scores = [scores_of(answer.probabilities or {}) for _, answer in judged]
            table = np.array([[own[label] for label in labels] for own in scores])
            scales[question] = fit_scale(table, np.array([labels.index(gold) for gold, _ in judged]))
    return scales, reports


def _with_nearest(phase: DuePhase) -> list[StoredShard]:
    number = embedded_rows(phase)
    nearest = NearestExamples(phase, ExampleVectors.read(phase))
    stored = []
    for window in window_numbers(phase):
        for rows in in_batches(window_of(phase, number, window), ROWS_IN_MEMORY):
            entries = [entry for some in in_batches(rows) for entry in nearest.shown_to_rows(some)]
            stored += store_window(phase.backend, phase.job_id, window, shards_to_run(entries, phase.options))
    return stored
