"""Fit a head to labelled vectors: logistic regression, with its strength and its scale chosen on held-out folds."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from .heads import Head, softmax, unit

FOLDS = 5
STRENGTHS = (1.0, 10.0, 100.0, 1000.0)  # as scikit-learn's C: the larger, the less the weights are held back
COSINE_SCALE = 20.0  # what sentence-transformers multiplies cosines by, as it trains a model
MAX_STEPS = 200
TOLERANCE = 1e-3  # of the loss, by which a step must lower it
_HISTORY = 10  # steps that L-BFGS remembers


@dataclass(frozen=True)
class Trained:
    """Hold a head, and how it did on the examples that its fits had left out."""

    head: Head
    right: int
    strength: float


def cosine_head(names: np.ndarray) -> Head:
    """Make the head that goes by a text's cosine to each label's name, given their vectors [labels, width]."""
    weights = np.vstack([COSINE_SCALE * names.T, np.zeros(len(names), names.dtype)])
    return Head(np.zeros(names.shape[1], names.dtype), weights[None])


def train(vectors: np.ndarray, gold: np.ndarray, keys: Sequence[int], names: np.ndarray) -> Trained:
    """Fit a head to `vectors` [examples, width] and the places of their labels, `gold` [examples].

    Examples with one key stay in one fold. Each label's name is one more example in every fit, so none lacks a label.
    """
    centre = vectors.mean(axis=0) if len(set(keys)) > 2 * FOLDS else np.zeros_like(vectors[0])
    features = unit(np.vstack([vectors, names]) - centre)
    features = np.hstack([features, np.ones((len(features), 1), features.dtype)])
    labels = np.concatenate([gold, np.arange(len(names))])
    fold_of = _folds(gold, keys)
    folds = np.array([fold_of[key] for key in keys] + [0] * len(names))
    fits = np.zeros((FOLDS, features.shape[1], len(names)), features.dtype)
    best = None
    for strength in STRENGTHS:  # each starts from the fits of the one before
        scores = np.empty((len(gold), len(names)))
        for fold, start in enumerate(fits, 1):
            start[:] = _regress(features[folds != fold], labels[folds != fold], strength, start)
            scores[folds[: len(gold)] == fold] = features[folds == fold] @ start
        scale = fit_scale(scores, gold)
        trial = _Trial(_brier(softmax(scale * scores), gold), strength, scale, fits.copy(), scores)
        if best and trial.loss >= best.loss:
            break
        best = trial
    assert best
    whole = _regress(features, labels, best.strength, best.fits.mean(axis=0))
    head = Head(centre, np.float32(best.scale) * np.concatenate([whole[None], best.fits]), fold_of)
    return Trained(head, int((best.scores.argmax(axis=1) == gold).sum()), best.strength)


@dataclass(frozen=True)
class _Trial:
    """Hold the fits at one strength, and how they did on their held-out folds."""

    loss: float
    strength: float
    scale: float
    fits: np.ndarray  # [folds, width + 1, labels]
    scores: np.ndarray  # [examples, labels]


def _folds(gold: np.ndarray, keys: Sequence[int]) -> dict[int, int]:
    """Deal each label's examples out to the folds in turn. They count from 1."""
    fold_of: dict[int, int] = {}
    for _, key in sorted(zip(gold.tolist(), keys, strict=True)):
        fold_of.setdefault(key, 1 + len(fold_of) % FOLDS)
    return fold_of


def _brier(probabilities: np.ndarray, gold: np.ndarray) -> float:
    return float(np.square(probabilities).sum() - 2 * probabilities[np.arange(len(gold)), gold].sum())


def fit_scale(scores: np.ndarray, gold: np.ndarray) -> float:
    """Find the factor for held-out `scores` [rows, labels] that makes a row's confidence its chance of being right.

    As in Platt's scaling, n rows can show a chance no nearer to 0 or 1 than 1 / (n + 2).
    """
    chances = ((scores.argmax(axis=1) == gold) * len(gold) + 1) / (len(gold) + 2)
    behind = (scores - scores.max(axis=1, keepdims=True)).astype(np.float32)

    def loss(scale: float) -> float:
        confidences = (1 / np.exp(np.float32(scale) * behind).sum(axis=1, dtype=np.float64)).clip(
            max=1 - 1e-9
        )
        return -float(chances @ np.log(confidences) + (1 - chances) @ np.log1p(-confidences))

    rough = min(2.0 ** np.arange(-5, 8), key=loss)
    return float(min(rough * 2.0 ** np.linspace(-0.5, 0.5, 11), key=loss))


def _regress(features: np.ndarray, gold: np.ndarray, strength: float, start: np.ndarray) -> np.ndarray:
    """Minimise the cross-entropy plus the squares of the weights over twice the strength. The biases go free."""
    cells = (np.arange(len(gold)), gold)

    def judge(weights: np.ndarray) -> tuple[float, np.ndarray]:
        errors = softmax(features @ weights)
        loss = -np.log(errors[cells].clip(1e-30)).sum() + np.square(weights[:-1]).sum() / (2 * strength)
        errors[cells] -= 1
        slope = features.T @ errors
        slope[:-1] += weights[:-1] / strength
        return float(loss), slope

    return _minimise(judge, start)


def _minimise(judge: Callable[[np.ndarray], tuple[float, np.ndarray]], point: np.ndarray) -> np.ndarray:
    """Minimise a convex loss by L-BFGS. `judge` gives the loss at a point, and its slope."""
    # Each entry has a move, the slope's change, and their product.
    history: deque[tuple[np.ndarray, np.ndarray, float]] = deque(maxlen=_HISTORY)
    loss, slope = judge(point)
    slow_steps = 0
    for _ in range(MAX_STEPS):
        step, pulls = slope.copy(), []
        for move, change, product in reversed(history):
            pulls.append(float(np.vdot(move, step)) / product)
            step -= pulls[-1] * change
        if history:
            step *= history[-1][2] / float(np.vdot(history[-1][1], history[-1][1]))
        for (move, change, product), pull in zip(history, reversed(pulls), strict=True):
            step += (pull - float(np.vdot(change, step)) / product) * move
        for _ in range(30):
            new_loss, new_slope = judge(point - step)
            if new_loss <= loss - 1e-4 * float(np.vdot(slope, step)):
                break
            step /= 2
        else:
            break
        if (product := float(np.vdot(step, slope - new_slope))) > 0:
            history.append((-step, new_slope - slope, product))
        slow_steps = slow_steps + 1 if loss - new_loss <= TOLERANCE * new_loss else 0
        point, loss, slope = point - step, new_loss, new_slope
        if slow_steps == 3:
            break
    return point
