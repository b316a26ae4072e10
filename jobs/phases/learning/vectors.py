"""Have the embedder make the vectors of a job's examples and rows, and read them back."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ....engine.requests.result import Vector
from ...labelling.learning.examples import Examples, load_examples
from ...labelling.learning.heads import matrix_of
from ...labelling.learning.texts import own_text
from ...protocol.endings import Answered, Failed
from ...protocol.json_codec import DECODER, encode
from ...protocol.options import JobOptions, Question
from ...protocol.rows import parse_row
from ...queue.shards import Entry
from ...results.merging import outcomes
from ...results.outcomes import Outcome
from ..filing import PhasePlan, store_window
from ..phase import CannotPlan, DuePhase, insist_that_they_ran
from ..sharding import shards_to_run
from .held_rows import held_shards
from .kinds import EXAMPLE_VECTORS, ROW_VECTORS


def plan_rows(phase: DuePhase) -> Iterator[PhasePlan]:
    yield PhasePlan(held_shards(phase))


def plan_examples(phase: DuePhase) -> Iterator[PhasePlan]:
    texts = _texts(phase.job_options, examples_of(phase))
    entries = [Entry(number, number + 1, encode({"prompt": text})) for number, text in enumerate(texts)]
    yield PhasePlan(store_window(phase.backend, phase.job_id, 0, shards_to_run(entries, phase.options)))


def examples_of(phase: DuePhase) -> Examples:
    return load_examples(phase.backend.store, phase.job_id, phase.job_options)


def _texts(options: JobOptions, examples: Examples) -> list[str]:
    """List, each once, the texts of the examples and those that stand for the labels."""
    names = (text for question in options.asked.values() for text in _names(question))
    return list(dict.fromkeys([*names, *(one.text or " " for own in examples.values() for one in own)]))


def _names(question: Question) -> list[str]:
    """List each label's description, or else its name in words: "card arrival" for card_arrival or CardArrival."""
    return [
        question.descriptions.get(label) or re.sub(r"_|(?<=[a-z])(?=[A-Z][a-z])", " ", label)
        for label in question.labels or ()
    ]


@dataclass(frozen=True)
class ExampleVectors:
    """Hold a job's examples, and the vectors of those and of its labels' names."""

    examples: Examples
    _options: JobOptions
    _by_text: dict[str, Vector]

    @classmethod
    def read(cls, phase: DuePhase) -> "ExampleVectors":
        """Read them once their phase has ended. Raises CannotPlan if any is missing."""
        by_text = {}
        for row in outcomes(phase.backend, phase.job_id, phase=phase.earlier(EXAMPLE_VECTORS).number):
            if isinstance(row.ending, Failed):
                what = "examples" if phase.job_options.taught else "labels"
                raise CannotPlan(f"the {what} have no vectors, since {row.ending.error['message']}")
            by_text[row.input_row()["prompt"]] = vector_of(row)
        return cls(examples_of(phase), phase.job_options, by_text)

    def of_examples(self, question: str) -> np.ndarray:
        return matrix_of(self._by_text[one.text or " "] for one in self.examples[question])

    def of_names(self, question: str) -> np.ndarray:
        return matrix_of(map(self._by_text.__getitem__, _names(self._options.asked[question])))

    def of_text(self, text: str) -> np.ndarray:
        return matrix_of([self._by_text[text or " "]])


def embedded_rows(phase: DuePhase) -> int:
    """Return the number of the phase with the rows' vectors. Raises CannotPlan if the embedder could not run."""
    embedded = phase.earlier(ROW_VECTORS)
    failed = outcomes(phase.backend, phase.job_id, True, embedded.number)
    insist_that_they_ran(failed, embedded.total, "the rows have no vectors")
    return embedded.number


def vector_of(row: Outcome) -> Vector:
    assert isinstance(row.ending, Answered)
    return row.ending.result.get("embeddings", [])[0]


def text_of(entry: Entry, options: JobOptions) -> str:
    return own_text(parse_row(DECODER.decode(entry.json.decode()), options).request.input, options.template)
