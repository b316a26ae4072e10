"""The head against scikit-learn, its calibration, and the promise of a cascade that learns."""

import numpy as np
import pytest
from scipy import stats
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

from batchline.jobs.labelling.learning import rounds
from batchline.jobs.labelling.learning.heads import softmax, unit
from batchline.jobs.labelling.learning.training import fit_scale, train
from batchline.jobs.phases.cascade import sample_size, threshold_for

pytestmark = pytest.mark.quick


@pytest.fixture(autouse=True)
def one_thread():
    with threadpool_limits(1):
        yield


def clusters(draw, rows, labels, width, noise):
    names = unit(draw.normal(size=(labels, width))).astype("f")
    gold = np.arange(rows) % labels
    draw.shuffle(gold)
    return unit(names[gold] + noise * draw.normal(size=(rows, width)) / width**0.5).astype("f"), gold, names


def test_the_head_is_the_logistic_regression_of_scikit_learn_and_is_calibrated():
    vectors, gold, names = clusters(np.random.default_rng(0), 4400, 20, 48, 2.2)
    trained = train(vectors[:400], gold[:400], range(400), names)
    ours = trained.head.probabilities(vectors[400:])
    centred = [
        unit(one - vectors[:400].mean(axis=0)) for one in (np.vstack([vectors[:400], names]), vectors[400:])
    ]
    peer = LogisticRegression(C=trained.strength, max_iter=1000, tol=1e-6).fit(
        centred[0], [*gold[:400], *range(20)]
    )
    assert (ours.argmax(axis=1) == peer.predict(centred[1])).mean() > 0.99

    right, confidences = ours.argmax(axis=1) == gold[400:], ours.max(axis=1)
    assert 0.6 < right.mean() < 0.95 and abs(trained.right / 400 - right.mean()) < 0.06
    assert np.abs(np.bincount((confidences * 10).astype(int), confidences - right)).sum() / len(right) < 0.05


def test_noise_is_not_learnt_by_heart():
    draw = np.random.default_rng(1)
    vectors, _, names = clusters(draw, 100, 4, 256, 100)
    vectors, gold, keys = np.tile(vectors, (2, 1)), np.tile(draw.integers(4, size=100), 2), [*range(100)] * 2
    trained = train(vectors, gold, keys, names)
    held_out = np.vstack(
        [trained.head.probabilities(vectors[[key]], trained.head.fold_of[key]) for key in range(100)]
    )
    assert (trained.head.probabilities(vectors).argmax(axis=1) == gold).mean() > 0.7
    assert (held_out.argmax(axis=1) == gold[:100]).mean() == trained.right / 200 < 0.4
    assert held_out.max(axis=1).mean() < 0.45


def test_the_scale_undoes_a_known_temperature_and_few_right_rows_give_no_certainty():
    draw = np.random.default_rng(2)
    scores = 2 * draw.normal(size=(5000, 5))
    gold = (softmax(scores).cumsum(axis=1) < draw.random((5000, 1))).sum(axis=1)
    assert fit_scale(4 * scores, gold) == pytest.approx(1 / 4, rel=0.1)
    few = np.tile([3.0, 0.0], (8, 1))
    assert softmax(fit_scale(few, np.zeros(8, int)) * few)[0, 0] == pytest.approx(0.9, abs=0.02)


def teach(vectors, gold, names, agreement):
    """The rounds, as the planner goes through them. Returns the rows that were taught, and the head."""
    taught, saved = list(range(rounds.first_round(len(gold), len(names)))), None
    while True:
        head = train(vectors[taught], gold[taught], taught, names).head
        rest = np.setdiff1d(range(len(gold)), taught)
        outlook = rounds.outlook(
            head.probabilities(vectors[rest]).max(axis=1), len(taught), len(gold), agreement
        )
        if not (size := rounds.next_round(outlook, saved, len(taught))):
            return rest, head
        taught, saved = taught + rest[outlook.unsure[:size]].tolist(), outlook.saved


def divide(draw, shares, gold, rows, agreement):
    """Returns the share of all rows that the head answers, and the share that then agree with the large model."""
    confidences, wrong = shares.max(axis=1), shares.argmax(axis=1) != gold
    sample = draw.choice(len(gold), sample_size(agreement, len(gold)), replace=False)
    kept = confidences > threshold_for(
        confidences[sample][wrong[sample]].tolist(), len(sample), len(gold), rows, agreement
    )
    kept[sample] = False
    return kept.sum() / rows, 1 - (kept & wrong).sum() / rows


@pytest.mark.parametrize("heads", [4, pytest.param(1000, marks=pytest.mark.long)])
def test_a_learning_cascade_keeps_its_promise_in_a_thousand_runs_and_saves_most_rows(heads):
    saved, agreed, taught = [], [], []
    for seed in range(heads):
        draw = np.random.default_rng(seed)
        vectors, gold, names = clusters(draw, 10_000, 8, 16, 1.35)
        rest, head = teach(vectors, gold, names, 0.95)
        shares = head.probabilities(vectors[rest])
        taught.append(10_000 - len(rest))
        for _ in range(1000 // heads):
            own = divide(draw, shares, gold[rest], 10_000, 0.95)
            saved.append(own[0])
            agreed.append(own[1])
    broken = sum(one < 0.95 for one in agreed)
    assert 0 < broken <= stats.binom.ppf(0.99, 1000, 0.05)
    assert np.mean(saved) > 0.6 and min(taught) > rounds.first_round(10_000, 8)


def test_the_rounds_stop_when_the_large_model_cannot_be_learnt():
    draw = np.random.default_rng(3)
    vectors, _, names = clusters(draw, 10_000, 8, 16, 1)
    rest, _ = teach(vectors, draw.integers(8, size=10_000), names, 0.95)
    assert 10_000 - len(rest) == 2 * rounds.first_round(10_000, 8)
