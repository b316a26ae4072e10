"""Find the examples that are nearest to a text, by the cosines of their vectors."""

from collections.abc import Iterator, Sequence

import numpy as np

from ...protocol.lessons import Example
from .examples import NEAREST
from .heads import unit
from .texts import text_key


class Neighbours:
    """Own one question's examples, as vectors [examples, width] of length 1."""

    def __init__(self, examples: Sequence[Example], vectors: np.ndarray) -> None:
        self._vectors = vectors
        self._keys = np.array([text_key(one.text) for one in examples])
        names, self._labels = np.unique([one.label for one in examples], return_inverse=True)
        self._sums = np.zeros((len(names), vectors.shape[1]), vectors.dtype)  # of each label's examples
        np.add.at(self._sums, self._labels, vectors)

    def of(self, vectors: np.ndarray, keys: Sequence[int]) -> Iterator[list[int]]:
        """Yield the places of each text's nearest examples, but for those that have its own key.

        A small model mostly repeats the label that stands next to the row, so the most telling example comes first: by
        its own cosine, plus that of the centre of its label's examples.
        """
        for vector, key, cosines in zip(vectors, keys, vectors @ self._vectors.T, strict=True):
            own = np.flatnonzero(self._keys == key)
            cosines[own] = -np.inf
            count = min(NEAREST, len(cosines) - len(own))
            nearest = np.argpartition(-cosines, count - 1)[:count]
            labels = self._labels[nearest]
            centres = self._sums[labels] - (labels[:, None] == self._labels[own]) @ self._vectors[own]
            yield nearest[np.argsort(-(cosines[nearest] + unit(centres) @ vector), kind="stable")].tolist()
