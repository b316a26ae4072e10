"""Turn a text's vector into labels with a linear head, and keep a job's heads in the store. It imports NumPy."""

import base64
import hashlib
import io
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from ....engine.requests import Choice, Result, packed
from ....engine.requests.result import Vector
from ....storage.objects import ObjectStore
from ...protocol.lessons import StoredHeads
from ...queue.shards import prefix_of, read_checked


def matrix_of(vectors: Iterable[Vector]) -> np.ndarray:
    """Stack an engine's vectors, each with a length of 1: [texts, width]."""
    return unit(np.stack([np.frombuffer(base64.b64decode(packed(one)), "<f4") for one in vectors]))


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-12)


def softmax(scores: np.ndarray) -> np.ndarray:
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


@dataclass(frozen=True)
class Head:
    """Hold what gives one question's labels their probabilities.

    A text that was an example is judged by the fit that left its fold out, so that no row is its own example.
    """

    centre: np.ndarray  # [width], which is taken from each vector before it gets a length of 1 again
    # [fits, width + 1, labels], with the biases last. The first fit is to all examples, and fit n leaves out fold n.
    weights: np.ndarray
    fold_of: dict[int, int] = field(default_factory=dict)  # by an example's `text_key`

    def probabilities(self, vectors: np.ndarray, fit: int = 0) -> np.ndarray:
        """Take [texts, width], and give [texts, labels]."""
        scores = unit(vectors - self.centre) @ self.weights[fit, :-1] + self.weights[fit, -1]
        return softmax(scores.astype(np.float64))


@dataclass(frozen=True)
class Heads:
    """Hold the head and the labels of each of a job's questions."""

    heads: dict[str, Head]
    labels: dict[str, list[str]]

    def answer(self, embedded: Result, key: int) -> Result:
        """Turn the result that holds a text's vector into one with a choice for each question."""
        vector = matrix_of(embedded.get("embeddings", ()))
        choices = []
        for name, head in self.heads.items():
            [shares] = head.probabilities(vector, head.fold_of.get(key, 0))
            labels = self.labels[name]
            choice = Choice(text=labels[int(shares.argmax())], finish_reason="stop", token_ids=[])
            choice["probabilities"] = dict(zip(labels, shares.tolist(), strict=True))
            if name:
                choice["question"] = name
            choices.append(choice)
        result: Result = {**embedded, "choices": choices}
        del result["embeddings"]
        return result

    def write(self, store: ObjectStore, job_id: str) -> StoredHeads:
        """Store the heads, under a key that no stale planner has."""
        arrays = []
        for name in sorted(self.heads):
            head = self.heads[name]
            arrays += [head.centre, head.weights, np.array(list(head.fold_of.items()), np.int64)]
        np.savez(file := io.BytesIO(), *arrays)
        store.put(key := f"{prefix_of(job_id)}heads/{secrets.token_hex(6)}", file.getvalue())
        return StoredHeads(key=key, sha256=hashlib.sha256(file.getvalue()).hexdigest())

    @classmethod
    def read(cls, store: ObjectStore, stored: StoredHeads, labels: dict[str, list[str]]) -> "Heads":
        data = read_checked(store, stored.key, stored.sha256)
        with np.load(io.BytesIO(data), allow_pickle=False) as file:
            arrays = (file[f"arr_{number}"] for number in range(len(file)))
            heads = {
                name: Head(next(arrays), next(arrays), dict(next(arrays).tolist())) for name in sorted(labels)
            }
        return cls({name: heads[name] for name in labels}, labels)
