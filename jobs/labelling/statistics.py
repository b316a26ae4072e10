"""Compute the intervals, tests and bounds that judging answers needs. Each is exact, unless it says otherwise."""

import math
from collections.abc import Sequence

CONFIDENCE = 0.95
_Z = 1.959963984540054  # the normal quantile for that, on both sides


def wilson_interval(right: float, total: float) -> list[float]:
    """Compute Wilson's score interval for a share."""
    middle = (right + _Z**2 / 2) / (total + _Z**2)
    half = _Z * math.sqrt(right * (total - right) / total + _Z**2 / 4) / (total + _Z**2)
    return [max(middle - half, 0.0), min(middle + half, 1.0)]


def pass_at_k(samples: int, right: int, k: int) -> float:
    """Compute the chance that any of k answers is right, when they are drawn from a row's samples.

    This is the unbiased estimator of Chen et al., 2021.
    """
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def mcnemar_p_value(one_way: int, other_way: int) -> float:
    """Test, on both sides, whether two methods differ, given the rows that favour each."""
    total = one_way + other_way
    tail = (_log_choose(total, count) - total * math.log(2) for count in range(min(one_way, other_way) + 1))
    return min(2 * sum(map(math.exp, tail)), 1.0)


def bowker_p_value(pairs: Sequence[tuple[int, int]]) -> float:
    """Test for symmetry, given how often each two answers were swapped each way. It assumes chi-squared."""
    half = sum((one - other) ** 2 / (one + other) for one, other in pairs) / 2
    if not half:
        return 1.0
    odd = len(pairs) % 2
    powers = (count + odd / 2 for count in range(len(pairs) // 2))
    terms = (math.exp(power * math.log(half) - half - math.lgamma(power + 1)) for power in powers)
    return min(odd * math.erfc(math.sqrt(half)) + sum(terms), 1.0)


def choose_threshold(disagreements: Sequence[float], sample: int, rows: int, agreement: float) -> float:
    """Choose the confidence above which a small model's answers may stand, given those of the sample's disagreements.

    Go down all the rows that disagree, the most confident first. The promise is broken once more than `allowed` of
    them lie outside the sample. We stop at the sample's (k + 1)-th, so we get that far only if the sample holds at
    most k of the first `allowed + 1 + k`. For a random sample that chance is hypergeometric, whatever the confidences
    are, and k is the largest that keeps it within 1 - CONFIDENCE.
    """
    allowed = math.floor((1 - agreement) * rows + 1e-9)
    threshold = math.inf
    for passed, confidence in enumerate([*sorted(disagreements, reverse=True), -math.inf]):
        if _at_most(passed, allowed + 1 + passed, sample, rows) > 1 - CONFIDENCE:
            break
        threshold = confidence
    return threshold


def _at_most(found: int, marked: int, sample: int, rows: int) -> float:
    """Compute the chance that a sample of the rows holds no more than `found` of the marked ones."""
    possible = range(max(sample - (rows - marked), 0), min(found, sample) + 1)
    ways = (_log_choose(marked, count) + _log_choose(rows - marked, sample - count) for count in possible)
    return sum(math.exp(one - _log_choose(rows, sample)) for one in ways)


def _log_choose(total: int, count: int) -> float:
    return math.lgamma(total + 1) - math.lgamma(count + 1) - math.lgamma(total - count + 1)
