"""Give each row the examples that are nearest to it, as far as its model's context has room for them."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from ....engine.requests import Input
from ....storage.errors import Refused
from ...labelling.learning.heads import matrix_of
from ...labelling.learning.neighbours import Neighbours
from ...labelling.learning.texts import text_key
from ...labelling.prompts import label_listing
from ...labelling.questions import OWN_EXAMPLES, WHY_NO_VECTOR
from ...protocol.json_codec import DECODER, encode
from ...protocol.lessons import Example
from ...queue.shards import Entry
from ...results.outcomes import Outcome
from ..phase import DuePhase
from .vectors import ExampleVectors, text_of, vector_of

MOST_TOKENS = 4096  # for a prompt's examples, so that long documents do not cost five times as much
_TURN_TOKENS = 16  # allowed for what a chat template puts round an example and its label
_CHAT_TOKENS = 64  # and round the whole chat
_BYTES_PER_TOKEN = 3  # for a model whose tokenizer cannot be had


class NearestExamples:
    """Own a job's examples and their vectors, and write into a row those that its prompts are to show."""

    def __init__(self, phase: DuePhase, vectors: ExampleVectors) -> None:
        self._options = options = phase.job_options
        self._examples = vectors.examples
        self._neighbours = {
            name: Neighbours(own, vectors.of_examples(name)) for name, own in self._examples.items()
        }
        self._ruler = None
        with suppress(Refused):  # as for a hosted model
            self._ruler = phase.ruler
        self._sizes: dict[str, list[int]] = {}  # of each example's turn, in tokens
        self._fixed: dict[str, int] = {}  # the tokens of a prompt with no example, and no text of its row's
        for name, own in self._examples.items():
            question = options.asked[name]
            listing = label_listing(question, options, Input())
            frame, rest = self._count(
                [f"{options.template}{question.ask}", f"{options.system or ''}{listing}"]
            )
            sizes = self._count([f"{one.text} {one.label}" for one in own])
            self._sizes[name] = [size + frame + _TURN_TOKENS for size in sizes]
            self._fixed[name] = frame + rest + max(self._count(question.labels or [""])) + _CHAT_TOKENS

    def shown_to_rows(self, embedded: Sequence[Outcome]) -> list[Entry]:
        """Take rows that have been embedded. One that could not be gets the cause, and will fail with it."""
        answered = [row for row in embedded if not row.failed]
        entries = [row.given for row in answered]
        shown = self.shown_to(entries, matrix_of(map(vector_of, answered))) if answered else []
        by_number = {entry.row: entry for entry in shown}
        return [
            _with_field(row.given, WHY_NO_VECTOR, row.error["message"])
            if row.error
            else by_number[row.given.row]
            for row in embedded
        ]

    def shown_to(self, entries: Sequence[Entry], vectors: np.ndarray) -> list[Entry]:
        texts = [text_of(entry, self._options) for entry in entries]
        keys, lengths = list(map(text_key, texts)), self._count(texts)
        chosen: list[dict[str, object]] = [{} for _ in entries]
        for question, neighbours in self._neighbours.items():
            for row, length, places in zip(chosen, lengths, neighbours.of(vectors, keys), strict=True):
                row[question] = [one.model_dump() for one in self._fitting(question, places, length)]
        return [_with_field(entry, OWN_EXAMPLES, own) for entry, own in zip(entries, chosen, strict=True)]

    def _fitting(self, question: str, places: list[int], length: int) -> list[Example]:
        """List those of some examples that fit beside a row of so many tokens. The first goes last, by the row."""
        room = MOST_TOKENS
        if self._ruler and self._ruler.context:
            room = min(room, self._ruler.context - self._fixed[question] - length)
        fitting = []
        for place in places:
            if self._sizes[question][place] <= room:
                room -= self._sizes[question][place]
                fitting.append(self._examples[question][place])
        return fitting[::-1]

    def _count(self, texts: list[str]) -> list[int]:
        if self._ruler:
            return self._ruler.count(texts)
        return [len(text.encode(errors="replace")) // _BYTES_PER_TOKEN for text in texts]


def _with_field(entry: Entry, name: str, value: object) -> Entry:
    return entry._replace(json=encode(DECODER.decode(entry.json.decode()) | {name: value}))
