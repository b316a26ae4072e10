"""Spread a job's last prompts over the steps that its longest output will take anyway.

Otherwise the job ends on many thin steps, each of which waits for all the weights to be read. In a pipeline, steps of
one size and one mix also keep the stages equally busy.
"""

from collections.abc import Collection

from .plans import Sequence

LEAST_TOKENS = 48  # in a step that has prompts to fill it with. Below this, a CPU waits for its memory.
LONGEST_LIKELY_OUTPUT = 512  # a larger max_tokens is a safety limit, and says nothing of when a row will end


def paced_tokens(running: Collection[Sequence], waiting: list[Sequence], micro_batches: int) -> int | None:
    """Return how many tokens the next step should have, or None for as many as fit.

    `waiting` must be all the sequences that have yet to start.
    """
    if not running or not waiting or len({sequence.job for sequence in (*running, *waiting)}) > 1:
        return None
    # A decoding that rewinds fills its own steps, with as many branches as they take.
    if any(sequence.max_tokens > LONGEST_LIKELY_OUTPUT or sequence.decoding.rewinds for sequence in running):
        return None
    rounds = max(sequence.longest + 1 - len(sequence.tokens) for sequence in running)
    outputs = [sequence.max_tokens for sequence in waiting]
    if max(outputs) >= rounds:  # each step that it waits makes the job longer
        return None
    tokens = sum(sequence.longest - sequence.computed for sequence in (*running, *waiting))
    steps = (rounds - min(outputs)) * micro_batches  # before the last must start
    return max(-(-tokens // steps), len(running) // micro_batches + 1, LEAST_TOKENS)
