"""Decide which rows the large model labels to teach a cascade's head, and when the head has learnt enough.

The first round is a random sample. Each later one takes the rows that the head is least sure of. They teach it the
most, and cost next to nothing, since the large model would have got them in the end.
"""

from dataclasses import dataclass

import numpy as np

POOL = 20_000  # random rows, from which the rounds are drawn
POOL_BYTES = 256 << 20  # so that long rows make it smaller. It holds many rows of the greatest length
MOST_TAUGHT = 8000
LEAST_GAIN = 0.005  # in the share of rows that the head is expected to answer, for a round to have paid
# Of the disagreements that are allowed, a sample can vouch for about this share.
USABLE = 0.6


@dataclass(frozen=True)
class Outlook:
    """Say what a head would do if it learnt no more."""

    saved: float  # the share of the job's rows that it would answer
    unsure: list[int]  # the places of the pool's rows that it would not, the least sure first


def first_round(rows: int, labels: int) -> int:
    """Take a twentieth of the rows, or enough to meet each label a few times, but no more than a quarter."""
    return max(min(max(rows // 20, 4 * labels, 100), rows // 4, 2000), 1)


def outlook(confidences: np.ndarray, taught: int, rows: int, agreement: float) -> Outlook:
    """Judge a head by its calibrated confidences in the rows of the pool that it was not taught."""
    if not len(confidences):
        return Outlook(0.0, [])
    order = np.argsort(-confidences, kind="stable")
    allowed = USABLE * (1 - agreement) * rows * len(order) / (rows - taught)
    sure = int(np.searchsorted(np.cumsum(1 - confidences[order]), allowed, side="right"))
    return Outlook(sure / len(order) * (rows - taught) / rows, order[sure:][::-1].tolist())


def next_round(now: Outlook, saved_before: float | None, taught: int) -> int:
    """Say how many of the unsure rows to teach next, which is none once a round has not paid."""
    if saved_before is not None and now.saved < saved_before + LEAST_GAIN:
        return 0
    size = min(taught, len(now.unsure) // 3, MOST_TAUGHT - taught)
    return size if size >= taught // 10 else 0
