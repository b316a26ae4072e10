"""Decide how many requests a server gets at once, how soon, and how long each may take. It needs no clock."""

from dataclasses import dataclass

FIRST_LIMIT = 64
GAIN = 1.1  # in speed, that more requests must bring to be worth it
CALM_ROUNDS = 8  # between tries of a higher limit
BACK_OFF = 0.7
PROMPT_WEIGHT = 0.05  # of a prompt's token, against a generated one
SHORT_TOKENS = 32
SLOWEST_TOKEN_SECONDS = 0.25  # a short answer that took longer has mostly waited
UNLIMITED_TOKENS = 1 << 14  # that a call which sets no limit is given time for


class Concurrency:
    """Own the number of requests that may be in flight.

    It doubles for as long as that makes the server faster, and then stays one doubling beyond the need, so that the
    server's own queue is never empty. It falls only when the server turns requests away. Time goes in rounds: a round
    is judged by the requests that began in it.
    """

    def __init__(self, most: int) -> None:
        self.limit = min(FIRST_LIMIT, most)
        self.round = 0
        self._most = most
        self._growth = 2.0
        self._speed = 0.0  # in the last round
        self._calm_rounds = 0  # still to go before the next try
        self._limit_before: int | None = None  # to go back to, if this round's is a try that brings nothing
        self._begin_round()

    def answered(self, began_in: int, seconds: float, prompt_tokens: int, completion_tokens: int) -> None:
        """Count an answer to a request that was sent while others were waiting."""
        if began_in != self.round:
            return
        self._answers += 1
        unsettled = self.limit // 2  # the first were sent while the server's queue was still filling
        if self._answers <= unsettled:
            return
        self._seconds += seconds
        self._work += 1 + completion_tokens + PROMPT_WEIGHT * prompt_tokens
        if self._answers >= unsettled + self.limit:
            self._judge(self.limit * self._work / max(self._seconds, 1e-9))  # Little's law
            self._begin_round()

    def turned_away(self, began_in: int, in_flight: int) -> None:
        """Lower the limit. The requests of one round meet the same crowd, so only the first refusal counts."""
        if began_in == self.round:
            self.limit = max(int(BACK_OFF * min(self.limit, in_flight)), 1)
            self._growth = 1.25
            self._speed = 0
            self._calm_rounds = 0
            self._limit_before = None
            self._begin_round()

    def _judge(self, speed: float) -> None:
        gained = speed > GAIN * self._speed
        self._speed = speed
        if self._calm_rounds:
            self._calm_rounds -= 1
            if not self._calm_rounds:
                self._limit_before = self.limit
                self._grow()
        elif gained:
            self._limit_before = None
            self._grow()
        else:
            self.limit = self._limit_before or self.limit
            self._limit_before = None
            self._calm_rounds = CALM_ROUNDS

    def _grow(self) -> None:
        self.limit = min(max(int(self.limit * self._growth), self.limit + 1), self._most)

    def _begin_round(self) -> None:
        self.round += 1
        self._answers = 0
        self._seconds = 0.0
        self._work = 0.0


@dataclass
class RateLimit:
    """Spread requests, or their tokens, evenly over each minute. With no limit it never waits."""

    per_minute: float | None
    free_at: float = 0.0

    def spend(self, amount: float, now: float) -> None:
        """Use up some of the allowance. A negative amount gives back what an estimate took too much."""
        if self.per_minute:
            self.free_at = max(self.free_at, now) + 60 * amount / self.per_minute


class Patience:
    """Judge how long a call may take once the server has started on it, by the speed of the longest answer so far."""

    def __init__(self, least: float, most: float) -> None:
        self.latest_answered = 0.0  # when the latest call that has been answered began
        self._least = least
        self._most = most
        self._longest = 0.0  # tokens, with those of its prompt at their weight
        self._token_seconds = 0.0

    def answered(self, began: float, seconds: float, prompt_tokens: int, tokens: int) -> None:
        self.latest_answered = max(self.latest_answered, began)
        if (work := tokens + PROMPT_WEIGHT * prompt_tokens) >= max(self._longest, 1):
            self._longest = work
            pace = seconds / work
            self._token_seconds = pace if work > SHORT_TOKENS else min(pace, SLOWEST_TOKEN_SECONDS)

    def seconds_for(self, prompt_tokens: int, tokens: int | None) -> float:
        """Allow twice what so many tokens should take."""
        work = (UNLIMITED_TOKENS if tokens is None else tokens) + PROMPT_WEIGHT * prompt_tokens
        return min(max(2 * self._token_seconds * work, self._least), self._most)
