"""Have a cascade's large model teach a head, round by round, and then have the head draft a label for every row."""

import random
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NotRequired, TypedDict

import numpy as np

from ....engine.requests import packed
from ...labelling.learning import rounds
from ...labelling.learning.heads import Heads, matrix_of
from ...labelling.learning.texts import text_key
from ...labelling.learning.training import train
from ...labelling.questions import labelled
from ...protocol.endings import Answered
from ...protocol.lessons import Lesson, StoredHeads
from ...queue.shards import Entry, StoredObject, prefix_of, read_entries, write_entries
from ...results.merging import outcomes
from ...results.outcomes import Outcome
from ...sources.sampling import Sample
from ..filing import PhasePlan, store_window
from ..phase import CannotPlan, DuePhase, insist_that_they_ran
from ..sharding import shards_of_ended, shards_to_run
from .held_rows import in_batches, unrunnable_shards, window_numbers, window_of
from .kinds import TEACHING
from .nearest import NearestExamples
from .vectors import ExampleVectors, embedded_rows, text_of, vector_of

_NO_HEAD = "no head is fitted"


class _Progress(TypedDict):
    """Say how far the teaching has come. It is the phase's note."""

    pool: StoredObject
    rows: int  # of the job, that have a vector
    rounds: int  # that have been queued
    saved: float | None  # the share of the rows that the last head was expected to answer
    heads: NotRequired[dict[str, str]]  # where the final ones are stored


@dataclass(frozen=True)
class _Pool:
    """Hold a random sample of the job's rows, in a random order. It is stored, so that no round reads every row."""

    entries: list[Entry]
    vectors: np.ndarray  # [entries, width]

    @classmethod
    def read(cls, phase: DuePhase, stored: StoredObject) -> "_Pool":
        joined = read_entries(phase.backend.store, stored["key"], stored["sha256"])
        pairs = [entry.json.split(b" ", 1) for entry in joined]
        entries = [entry._replace(json=row) for entry, (_, row) in zip(joined, pairs, strict=True)]
        return cls(entries, matrix_of(vector.decode() for vector, _ in pairs))


def plan_rounds(phase: DuePhase) -> Iterator[PhasePlan]:
    """Queue the next round once the last has ended, or else note the heads that have learnt enough."""
    if not phase.is_ready():
        return
    progress: _Progress = phase.row.note or _begin(phase)
    pool, vectors = _Pool.read(phase, progress["pool"]), ExampleVectors.read(phase)
    if not progress["rounds"]:
        labels = max(map(len, phase.options.label_sets.values()))
        size = min(rounds.first_round(progress["rows"], labels), len(pool.entries))
        yield _round(phase, progress, pool, vectors, list(range(size)))
        return
    taught = {row.given.row: row for row in outcomes(phase.backend, phase.job_id, phase=phase.row.number)}
    heads = _fit(phase, pool, vectors, taught)
    rest = [place for place, entry in enumerate(pool.entries) if entry.row not in taught]
    each = [head.probabilities(pool.vectors[rest]).max(axis=1) for head in heads.heads.values()]
    outlook = rounds.outlook(np.min(each, axis=0), len(taught), progress["rows"], phase.options.agreement)
    size = rounds.next_round(outlook, progress["saved"], len(taught))
    progress = {**progress, "saved": outlook.saved}
    if size:
        yield _round(phase, progress, pool, vectors, [rest[place] for place in outlook.unsure[:size]])
    else:
        yield PhasePlan(
            [], {**progress, "heads": heads.write(phase.backend.store, phase.job_id).model_dump()}
        )


def _begin(phase: DuePhase) -> _Progress:
    """Draw the pool. Its seed is not that of the sample which sets the threshold, so the two are independent."""
    sample = Sample[Entry](rounds.POOL, phase.seed + 1)
    size = 0
    for row in outcomes(phase.backend, phase.job_id, False, embedded_rows(phase)):
        entry = row.given._replace(json=b"%b %b" % (packed(vector_of(row)).encode(), row.given.json))
        dropped = sample.offer(entry)
        size += len(entry.json) - (len(dropped.json) if dropped else 0)
        while size > rounds.POOL_BYTES:
            size -= len(sample.shrink().json)
    if not (entries := sample.items()):
        raise CannotPlan(f"{_NO_HEAD}, since {phase.options.embedder} could embed no row")
    random.Random(phase.seed).shuffle(entries)
    key = f"{prefix_of(phase.job_id)}heads/pool-{secrets.token_hex(6)}"
    return _Progress(
        pool=write_entries(phase.backend.store, key, entries), rows=sample.offered, rounds=0, saved=None
    )


def _round(
    phase: DuePhase, progress: _Progress, pool: _Pool, vectors: ExampleVectors, places: list[int]
) -> PhasePlan:
    entries = [pool.entries[place] for place in places]
    if vectors.examples:
        entries = NearestExamples(phase, vectors).shown_to(entries, pool.vectors[places])
    stored = store_window(
        phase.backend, phase.job_id, progress["rounds"], shards_to_run(entries, phase.options)
    )
    return PhasePlan(stored, {**progress, "rounds": progress["rounds"] + 1}, is_last=False)


def _fit(phase: DuePhase, pool: _Pool, vectors: ExampleVectors, taught: dict[int, Outcome]) -> Heads:
    """Fit each question's head to the large model's labels."""
    insist_that_they_ran(taught.values(), len(taught), _NO_HEAD)
    places = [
        place
        for place, entry in enumerate(pool.entries)
        if entry.row in taught
        and all(labelled(taught[entry.row].ending, one) for one in phase.options.label_sets)
    ]
    if not places:
        error = next(iter(taught.values())).error or {"message": "the rows do not ask for text"}
        raise CannotPlan(
            f"{_NO_HEAD}, since the large model labelled no row of the sample: {error['message']}"
        )
    keys = [text_key(text_of(pool.entries[place], phase.options)) for place in places]
    heads = {}
    for question, labels in phase.options.label_sets.items():
        place_of = {label: place for place, label in enumerate(labels)}
        answers = (labelled(taught[pool.entries[place].row].ending, question) for place in places)
        gold = np.array([place_of[answer.label] for answer in answers if answer])
        head = train(pool.vectors[places], gold, keys, vectors.of_names(question)).head
        # It may recall what it was taught.
        heads[question] = replace(head, weights=head.weights[:1], fold_of={})
    return Heads(heads, phase.options.label_sets)


def plan_drafts(phase: DuePhase) -> PhasePlan:
    """Give every row the head's label, but for those that have the large model's."""
    backend, job_id, teaching = phase.backend, phase.job_id, phase.earlier(TEACHING)
    lesson = Lesson(embeds=True, heads=(stored_heads := StoredHeads(**teaching.note["heads"])))
    heads = Heads.read(backend.store, stored_heads, phase.options.label_sets)
    taught = {row.given.row: row for row in outcomes(backend, job_id, False, teaching.number)}
    nearest = None
    if phase.options.taught:  # the rows that go on to the large model need their examples
        nearest = NearestExamples(replace(phase, row=teaching), ExampleVectors.read(phase))
    number = embedded_rows(phase)
    stored = unrunnable_shards(phase)
    for window in window_numbers(phase):
        for rows in in_batches(window_of(phase, number, window)):
            entries = nearest.shown_to_rows(rows) if nearest else [row.given for row in rows]
            for row, entry in zip(rows, entries, strict=True):
                row.given = entry
                if isinstance(row.ending, Answered):
                    row.ending = replace(row.ending, result=heads.answer(row.ending.result, 0))
            drafts = (taught.get(row.given.row, row) for row in rows)
            stored += store_window(backend, job_id, window, shards_of_ended(drafts, phase.options.model))
    return PhasePlan(stored, supersedes=True, options={"lesson": lesson.model_dump()})
