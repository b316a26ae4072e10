"""Apply what a job has learnt to each row's result, in the worker that computes it."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import TYPE_CHECKING

from ....engine.requests import Choice, Result
from ....storage.objects import ObjectStore
from ...protocol.lessons import StoredHeads
from ...protocol.options import JobOptions
from ...protocol.rows import Row
from ..questions import shares
from .texts import own_text, text_key

if TYPE_CHECKING:
    from .heads import Heads

PRUNED = 1e-4  # the most probability that the labels which were not scored can have together

Finish = Callable[[Row, Result], Result]  # of a row that has succeeded


def finish_for(store: ObjectStore, options: JobOptions) -> Finish:
    """Make what finishes the results of a phase with these options. Raises Damaged or Unavailable."""
    lesson = options.lesson
    if lesson and lesson.heads:
        labels = tuple((name, tuple(own)) for name, own in options.label_sets.items())
        heads = _heads(store, lesson.heads, labels)
        return lambda row, result: heads.answer(
            result, text_key(own_text(row.request.input, options.template))
        )
    return partial(_scaled, lesson.scales) if lesson and lesson.scales else lambda _, result: result


@lru_cache(maxsize=4)
def _heads(
    store: ObjectStore, stored: StoredHeads, labels: tuple[tuple[str, tuple[str, ...]], ...]
) -> "Heads":
    from .heads import Heads  # which loads NumPy

    return Heads.read(store, stored, {name: list(own) for name, own in labels})


def scores_of(probabilities: dict[str, float]) -> dict[str, float]:
    """Turn a model's probabilities back into scores. A label that was not scored gets a fair share of what is left."""
    least = min(PRUNED / len(probabilities), *filter(None, probabilities.values()))
    return {label: math.log(share or least) for label, share in probabilities.items()}


def _scaled(scales: dict[str, float], _: Row, result: Result) -> Result:
    def scaled(choice: Choice) -> Choice:
        if not (scale := scales.get(choice.get("question", ""))) or not (own := choice.get("probabilities")):
            return choice
        return {
            **choice,
            "probabilities": shares({label: scale * one for label, one in scores_of(own).items()}),
        }

    return {**result, "choices": list(map(scaled, result.get("choices", ())))}
