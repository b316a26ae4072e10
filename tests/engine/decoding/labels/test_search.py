"""The search alone, on made-up logprobs, against the sum over every label."""

import math
import random
import subprocess
import sys

import pytest

from batchline.engine.decoding.labels.search import LabelSearch, LabelTree
from batchline.engine.requests import LOWEST_LOGPROB

pytestmark = pytest.mark.quick

VOCABULARY = range(5)


def logprobs_after(node, seed):
    rng = random.Random(f"{seed} {node}")
    logits = [rng.gauss(0, 1 + seed % 6) for _ in VOCABULARY]
    return [logit - math.log(sum(map(math.exp, logits))) for logit in logits]


def tree_of(seed):
    """Some have a start in common, and in half of them a label may start with another."""
    rng = random.Random(seed)
    start, end = [0] * (seed % 3), [4] * (seed % 2)
    labels = {(*start, *rng.choices(range(4), k=rng.randint(1, 6)), *end) for _ in range(rng.randint(1, 60))}
    return LabelTree({str(label): label for label in sorted(labels)})


def brute_force(tree, seed):
    shares = {}
    for one in sorted(tree.spellings.values(), key=len, reverse=True):
        whole = math.exp(sum(logprobs_after(one[:at], seed)[token] for at, token in enumerate(one)))
        shares[one] = whole - sum(share for other, share in shares.items() if other[: len(one)] == one)
    return {label: shares[tokens] / sum(shares.values()) for label, tokens in tree.spellings.items()}


def searched(tree, seed, prunes, at_once=1000):
    """Return the scores and the nodes that they took. Answers come back in any order, and the root's are shifted."""
    search, rng, taken, nodes = LabelSearch(tree, prunes), random.Random(at_once), [], []
    while not search.has_ended:
        while len(taken) < at_once and search.has_due:
            taken.append(search.take())
        nodes.append(node := taken.pop(rng.randrange(len(taken))))
        logprobs = logprobs_after(node, seed)
        search.record(node, [logprobs[token] + 30 * (node == tree.root) for token in tree.branches[node]])
    assert len(set(nodes)) == len(nodes)
    return search.scores(), set(nodes)


def test_every_share_is_within_the_tolerance_and_no_order_changes_a_bit():
    scored = everything = 0
    for seed in range(120):
        tree = tree_of(seed)
        expected = brute_force(tree, seed)
        full, all_nodes = searched(tree, seed, prunes=False)
        assert {label: math.exp(one) for label, one in full.items()} == pytest.approx(expected, abs=1e-6)
        assert min(full.values()) > LOWEST_LOGPROB
        scores, nodes = searched(tree, seed, prunes=True)
        assert {label: math.exp(one) for label, one in scores.items()} == pytest.approx(expected, abs=1e-4)
        assert sum(expected[label] for label in scores if scores[label] == LOWEST_LOGPROB) <= 1e-4
        assert (
            searched(tree, seed, True, at_once=1) == searched(tree, seed, True, at_once=3) == (scores, nodes)
        )
        scored, everything = scored + len(nodes), everything + len(all_nodes)
    assert scored < 0.6 * everything


def test_an_unlikely_node_is_scored_if_the_labels_so_far_are_unlikelier_still():
    search = LabelSearch(LabelTree({"a": (1, 9), "b": (2, 9), "c": (3, 9)}), prunes=True)
    logprobs = {(): [0, -20, -40], (1,): [-30], (2,): [0]}
    for node in iter(search.take, None):
        search.record(node, logprobs.pop(node))
    assert not logprobs
    assert search.scores() == pytest.approx({"a": -10, "b": 0, "c": LOWEST_LOGPROB}, abs=1e-4)


def test_many_nodes_that_are_each_negligible_are_not_so_together():
    search = LabelSearch(LabelTree({str(token): (token, 0) for token in range(1001)}), prunes=True)
    search.record(search.take(), [0.0] + [math.log(1e-6)] * 1000)
    assert len(list(iter(search.take, None))) > 900


def test_what_all_labels_start_with_is_not_scored():
    tree = LabelTree({"a": (1, 2, 3), "b": (1, 2, 3, 4), "c": (1, 2, 0)})
    assert searched(tree, 0, prunes=False)[1] == {(1, 2), (1, 2, 3)}


@pytest.mark.parametrize("prunes", [False, True])
def test_a_logprob_that_is_no_number_ends_the_search_with_no_scores(prunes):
    search = LabelSearch(LabelTree({"a": (1, 2, 9), "b": (2, 9)}), prunes)
    for node in iter(search.take, None):
        search.record(node, {(): [-1, -1], (1,): [math.nan]}.get(node, [-1]))
    assert search.has_ended and search.scores() is None


def test_it_needs_no_torch():
    code = "import sys, batchline.engine.decoding.labels.search; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
