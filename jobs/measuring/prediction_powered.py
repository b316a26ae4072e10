"""Estimate one label's share of all rows, from a model's labels and a random sample of gold ones.

This is prediction-powered inference (Angelopoulos et al., 2023), with the weight of PPI++ (Angelopoulos, Duchi and
Zrnic, 2023). The papers' normal interval is too narrow for a rare label or a small sample, so ours is built from
Wilson's. In a large sample the two agree.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from ..labelling.statistics import wilson_interval


class Stratum(NamedTuple):
    """Count the rows to which the model gave the label, or those to which it did not."""

    rows: int
    sampled: int  # of those rows, the ones in the gold sample
    gold: int  # of the sampled, the ones whose gold label is the label


@dataclass(frozen=True)
class Estimate:
    """Hold a share, and the ends of its 95% interval."""

    share: float
    low: float
    high: float


def estimate_share(given: Stratum, others: Stratum, accuracy: float, is_whole: bool = True) -> Estimate:
    """Estimate the share of these rows or, unless `is_whole`, of a larger input of which they are a random sample.

    The model's `accuracy` over all labels is the weight of one that no row of the sample was given.
    """
    both = Stratum(*(one + other for one, other in zip(given, others, strict=True)))
    candidates = [_from_gold(both, is_whole)]
    if given.sampled and others.sampled:
        candidates.append(_from_strata(given, others, is_whole))
    if is_whole:
        candidates = [
            *(_in_whole_rows(one, both.rows) for one in candidates),
            _from_gold(both, is_whole=False),
        ]
    interval = min(candidates, key=lambda one: one.high - one.low)
    share = both.gold / both.sampled + _correction(given, others, accuracy)
    return Estimate(min(max(share, interval.low), interval.high), interval.low, interval.high)


def _in_whole_rows(estimate: Estimate, rows: int) -> Estimate:
    """Widen an interval to whole numbers of rows. Otherwise it would miss too often where a few rows decide."""
    low, high = (round(end * rows, 6) for end in (estimate.low, estimate.high))
    return Estimate(estimate.share, math.floor(low) / rows, math.ceil(high) / rows)


def _correction(given: Stratum, others: Stratum, accuracy: float) -> float:
    """Weigh how much more often the model gives the label in all rows than in the sample.

    PPI++'s weight is a covariance over a variance. Both are the sample's here, which makes it a difference of two
    shares. With the variance of all rows, a label that the sample happens to lack would be corrected too little, and
    the shares of 77 labels would add up to 84%.
    """
    has_both = given.sampled and others.sampled
    weight = given.gold / given.sampled - others.gold / others.sampled if has_both else accuracy
    gap = given.rows / (given.rows + others.rows) - given.sampled / (given.sampled + others.sampled)
    return max(weight, 0.0) * gap


def _from_gold(stratum: Stratum, is_whole: bool) -> Estimate:
    """Estimate a share from its gold rows alone. The more of its rows those are, the less is left to chance."""
    rows, sampled, gold = stratum
    share = gold / sampled
    if not is_whole:
        return Estimate(share, *wilson_interval(gold, sampled))
    if sampled == rows:
        return Estimate(share, share, share)
    # Only the rows outside the sample are in doubt. Their share strays from the truth too, so the sample is worth less.
    unsampled = rows - sampled
    worth = sampled * unsampled / rows
    low, high = ((gold + unsampled * end) / rows for end in wilson_interval(share * worth, worth))
    return Estimate(share, low, high)


def _from_strata(given: Stratum, others: Stratum, is_whole: bool) -> Estimate:
    """Add up the two strata's shares by their sizes, and their distances to each end in squares (Newcombe, 1998)."""
    rows = given.rows + others.rows
    size = given.rows / rows
    one, other = _from_gold(given, is_whole), _from_gold(others, is_whole)
    share = size * one.share + (1 - size) * other.share
    below = math.hypot(size * (one.share - one.low), (1 - size) * (other.share - other.low))
    above = math.hypot(size * (one.high - one.share), (1 - size) * (other.high - other.share))
    if not is_whole:  # the strata's sizes are estimates too
        down, up = sorted(
            (end - size) * (one.share - other.share) for end in wilson_interval(given.rows, rows)
        )
        below, above = math.hypot(below, down), math.hypot(above, up)
    return Estimate(share, max(share - below, 0.0), min(share + above, 1.0))
