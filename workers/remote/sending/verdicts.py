"""Decide from a server's status who is at fault."""

import math

ROW_IS_WRONG = (400, 413, 422)
KEY_IS_WRONG = (401, 402, 407)
FORBIDDEN = 403  # the key, or else one row's content
OVERLOADED = (429, 503, 529)
PASSING = (0, 408, 502, 504, *OVERLOADED)  # these say nothing of the call that met them

# A row that was in flight at this many failures runs alone, and at so many more it is taken for their cause.
FAILURES_TO_RUN_ALONE = 3
FAILURES_TO_BLAME = 5
MOST_FAILURES = 30
MAX_HANGS = 2
MAX_TURNED_AWAY = 4  # times, after which the fault may be the call's and not a crowd's
MAX_FALSE_BLAME_RATE = 1e-7


def is_missing(status: int) -> bool:
    """Tell whether the model or the route is not there, or not just now, as a proxy says while its server restarts."""
    return status in (404, 405, 501) or 300 <= status < 400


def failures_to_blame(passing_errors: int, successes: int) -> int:
    """Count the failures at which a row is blamed. It takes more where a server has shown that it fails at random."""
    if not passing_errors:
        return FAILURES_TO_BLAME
    needed = math.log(MAX_FALSE_BLAME_RATE) / math.log(passing_errors / (passing_errors + successes))
    return max(math.ceil(needed), FAILURES_TO_BLAME)
