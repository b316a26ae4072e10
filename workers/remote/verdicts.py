"""What a server's status says about who is at fault."""

import math

ROW_IS_WRONG = (400, 413, 422)
KEY_IS_WRONG = (401, 402, 407)
FORBIDDEN = 403  # the key, or else one row's content
OVERLOADED = (429, 503, 529)

# A row that was in flight at this many failures runs alone, and at so many more it is taken for their cause.
STRIKES_TO_RUN_ALONE = 3
STRIKES_TO_FAIL = 5
MOST_STRIKES = 30
CHANCE_OF_INJUSTICE = 1e-7


def is_missing(status: int) -> bool:
    """The model or the route is not there, or not just now: a proxy says the same while its server restarts."""
    return status in (404, 405, 501) or 300 <= status < 400


def strikes_to_fail(passing_errors: int, successes: int) -> int:
    """More for a server that has shown that it fails calls at random, as a balancer with a dead back end does."""
    if not passing_errors:
        return STRIKES_TO_FAIL
    needed = math.log(CHANCE_OF_INJUSTICE) / math.log(passing_errors / (passing_errors + successes))
    return min(max(math.ceil(needed), STRIKES_TO_FAIL), MOST_STRIKES)
