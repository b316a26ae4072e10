"""Fit the heads of a job whose model makes embeddings, and queue its rows with them."""

import numpy as np

from ...labelling.learning.heads import Heads
from ...labelling.learning.texts import text_key
from ...labelling.learning.training import cosine_head, train
from ...labelling.statistics import wilson_interval
from ...protocol.lessons import Lesson
from ..filing import PhasePlan
from ..phase import DuePhase
from .held_rows import held_shards, unrunnable_shards
from .kinds import CrossValidation
from .vectors import ExampleVectors


def plan_head(phase: DuePhase) -> PhasePlan:
    vectors, label_sets = ExampleVectors.read(phase), phase.options.label_sets
    heads, reports = {}, []
    for question, labels in label_sets.items():
        if not (examples := vectors.examples.get(question)):
            heads[question] = cosine_head(vectors.of_names(question))
            continue
        place_of = {label: place for place, label in enumerate(labels)}
        gold = np.array([place_of[example.label] for example in examples])
        keys = [text_key(example.text) for example in examples]
        trained = train(vectors.of_examples(question), gold, keys, vectors.of_names(question))
        heads[question] = trained.head
        reports.append(cross_validation(phase, question, "head", len(examples), trained.right, len(examples)))
    lesson = Lesson(embeds=True, heads=Heads(heads, label_sets).write(phase.backend.store, phase.job_id))
    stored = held_shards(phase) + unrunnable_shards(phase)
    return PhasePlan(stored, reports, supersedes=True, options={"lesson": lesson.model_dump()})


def cross_validation(
    phase: DuePhase, question: str, method: str, examples: int, right: int, judged: int
) -> CrossValidation:
    return CrossValidation(
        question=question or None,
        method=method,
        examples=examples,
        labels=len(phase.options.label_sets[question]),
        rows=judged,
        accuracy=right / judged,
        interval=wilson_interval(right, judged),
    )
