"""Keep a server supplied with calls, and decide what each of its answers means. It runs on the event loop."""

import asyncio
import queue
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from ....engine.requests import Refusal, Result
from ....models.checkpoints.files import Checkpoint
from ...engine_client import Unloadable
from ..calls import Call, Counts, EngineRefusal
from ..connection import Connection, HttpReply
from ..options import RemoteOptions
from ..routes import Route
from .pacing import Concurrency, Patience, RateLimit
from .rows import RemoteRow, RowCall, RowQueue
from .verdicts import (
    FAILURES_TO_RUN_ALONE,
    KEY_IS_WRONG,
    MAX_HANGS,
    MAX_TURNED_AWAY,
    MOST_FAILURES,
    OVERLOADED,
    ROW_IS_WRONG,
    failures_to_blame,
)

# After an overload, where the server names no pause. It doubles until a call succeeds.
FIRST_PAUSE_SECONDS = 0.05
LONGEST_PAUSE_SECONDS = 10.0
EXCUSED_WAITS = 3
RESTART_SECONDS = 1.0  # in less, no server comes back with another model
LIKELY_OUTPUT_TOKENS = 512  # of a call that sets no limit


@dataclass(eq=False, slots=True)
class Flight:
    """Track one sending of a call."""

    owner: RowCall
    call: Call
    began: float
    round: int  # of the concurrency
    is_held_back: bool  # whether that was what kept other calls waiting
    likely_tokens: int
    is_alone: bool
    overtaken_at: float | None = None  # when the server was seen to have answered a later call


@dataclass(frozen=True, slots=True)
class Outage:
    """Record that the server has given no good answer for a while."""

    cause: str
    since: float
    met_by: RowCall
    is_overload: bool = False  # if not, no call is sent until a trial call has succeeded
    is_rate_limit: bool = False


class Dispatcher:
    """Own the rows and the calls in flight. Other threads may only read its counts, and take from `outbox`.

    Each row ends as one item in `outbox`, unless it is aborted or its model is dropped.
    """

    def __init__(self, options: RemoteOptions) -> None:
        self.outbox = queue.SimpleQueue[Result | Exception]()
        self.queue = RowQueue()
        self.news = asyncio.Event()  # set when the rows may be waiting for the watch
        self.connection: Connection | None = None  # None while no server is ready
        self.routes: dict[str, Route] = {}  # by name, for the models that the server is known to hold
        self.flights: dict[Flight, None] = {}  # the oldest first
        self.outage: Outage | None = None
        self.heard_at = time.monotonic()  # when the server last answered anything, or had nothing to answer
        self.worked_at = self.heard_at  # when it last gave a good answer, or listed its models
        self.patience = Patience(options.down_seconds, options.load_seconds)
        self.working_routes: set[tuple[str, str]] = set()  # models and paths that have answered
        self.tokens = 0  # generated so far
        self._options = options
        self._concurrency = Concurrency(options.max_concurrency)
        self._requests = RateLimit(options.requests_per_minute)
        self._token_rate = RateLimit(options.tokens_per_minute)
        self._paused_until = 0.0
        self._pause = FIRST_PAUSE_SECONDS
        self._alarm: asyncio.TimerHandle | None = None
        self._running_alone = False
        self._successes = 0
        self._passing_errors = 0  # of calls that later succeeded
        self._passing_refusals = 0  # likewise, by a busy server

    def add(self, rows: list[RemoteRow]) -> None:
        if not self.queue.rows:
            self.outage = None  # it may be hours old
        for row in rows:
            self.queue.add(row)
        self.news.set()
        self.start_calls()

    def take_route(self, model: str, route: Route) -> None:
        """Note that the server has just shown that it holds a model."""
        self.routes[model] = route
        self.worked_at = time.monotonic()

    def doubt_routes(self) -> None:
        """Hold back calls until the server has listed its models again, since it may have restarted with others."""
        if not self._options.command:
            self.routes = {name: route for name, route in self.routes.items() if not route.server.lists_all}
            self.news.set()

    def abort(self, ids: Iterable[int]) -> None:
        for id in ids:
            self.queue.remove(id)

    def drop(self, error: Unloadable) -> None:
        """Give up all the rows of one model."""
        self.abort([id for id, row in self.queue.rows.items() if row.model.name == error.model.name])
        self.outage = None
        self.outbox.put(error)

    def fail(self, is_hopeless: Callable[[RowCall], bool], refusal: Refusal) -> None:
        """Fail the rows of some calls, and carry on with the others."""
        for row in [row for row in self.queue.rows.values() if any(map(is_hopeless, row.answers))]:
            self._finish(row, refusal.result(row.request.id))
        self.outage = None

    def hang_up(self, flight: Flight, seconds: float) -> None:
        """Give up waiting for a call. It is sent again, unless it has hung before."""
        owner = flight.owner
        if not owner.task or owner.task.cancelling():
            return
        owner.hangs += 1
        if owner.hangs >= MAX_HANGS:
            problem = f"the engine answers other calls, and never this row's, even in {seconds:.0f} s"
            refusal = Refusal(
                f"{problem}. If it needs longer, raise engine_down_seconds.", code="server_error"
            )
            self._finish(owner.row, refusal.result(owner.row.request.id))
        else:
            owner.task.cancel()

    def start_calls(self) -> None:
        """Start as many calls as may start now. Call it after any change that may let one."""
        while (first := self.queue.first()) and self.connection and self._has_room_for(first):
            if not first.call:
                self.queue.take_first()
                self._begin(first.row)
                continue
            now = time.monotonic()
            if (wait := max(self._paused_until, self._requests.free_at, self._token_rate.free_at) - now) > 0:
                if self._alarm:
                    self._alarm.cancel()
                self._alarm = asyncio.get_running_loop().call_later(wait, self.start_calls)
                return
            if not self.flights and now - self.worked_at > RESTART_SECONDS:
                self.worked_at = now
                self.doubt_routes()
                continue
            self.queue.take_first()
            self._start(first, first.call, self.connection, now)

    def _has_room_for(self, one: RowCall) -> bool:
        is_alone = self._running_alone or one.failures >= FAILURES_TO_RUN_ALONE
        if len(self.flights) >= (1 if is_alone else self._concurrency.limit):
            return False
        route = self.routes.get(one.row.model.name)
        is_down = self.outage and not self.outage.is_overload
        return bool(route) and not is_down and route.is_ready_for(one.row.request)

    def _begin(self, row: RemoteRow) -> None:
        row.exchange = self.routes[row.model.name].exchange(row.request)
        row.began = time.monotonic()
        self._advance(row, row.exchange.send, None)

    def _advance(self, row: RemoteRow, resume: Callable[[Any], list[Call]], given: Any) -> None:
        """Take a row's exchange on to its next calls, or to its end."""
        try:
            self.queue.begin_round(row, resume(given))
        except StopIteration as end:
            if "choices" in end.value:
                end.value["batch_time"] = round(time.monotonic() - row.began, 4)
            self._finish(row, end.value)
        except Refusal as refusal:
            self._finish(row, refusal.result(row.request.id))
        except Exception as error:  # it must end the worker, and not leave the row waiting for ever
            self.outbox.put(error)

    def _finish(self, row: RemoteRow, result: Result) -> None:
        self.queue.remove(row.request.id)
        self.outbox.put(result)

    def _start(self, owner: RowCall, call: Call, connection: Connection, now: float) -> None:
        likely_tokens = 0
        if limit := self._token_rate.per_minute:
            output = LIKELY_OUTPUT_TOKENS if call.output_tokens is None else call.output_tokens
            likely_tokens = min(call.prompt_tokens + output, int(limit))
        self._requests.spend(1, now)
        self._token_rate.spend(likely_tokens, now)
        if not self.flights:
            self.heard_at = now
        self._running_alone = owner.failures >= FAILURES_TO_RUN_ALONE
        concurrency = self._concurrency
        is_paced = max(self._requests.free_at, self._token_rate.free_at) > now
        is_held_back = len(self.queue.rows) > concurrency.limit and not is_paced
        flight = Flight(owner, call, now, concurrency.round, is_held_back, likely_tokens, self._running_alone)
        self.flights[flight] = None
        owner.task = asyncio.create_task(connection.send(call))
        owner.task.add_done_callback(partial(self._land, flight, connection))

    def _land(self, flight: Flight, connection: Connection, task: asyncio.Task[HttpReply]) -> None:
        owner = flight.owner
        owner.task = None
        self._running_alone &= not flight.is_alone
        try:
            reply = None if task.cancelled() else task.result()
            answer = flight.call.read(reply.body) if reply and reply.status == 200 else None
            if answer:
                self._count(flight, answer.counts)
            else:
                self._token_rate.spend(-flight.likely_tokens, time.monotonic())
            if owner.is_wanted and answer:
                self._take(owner, answer)
            elif owner.is_wanted:
                if reply:
                    self._judge_failure(flight, reply, connection.describe(reply))
                # One that is always turned away, for its size, must not keep the others waiting.
                if owner.is_wanted:
                    self.queue.put_back(owner, at_the_end=owner.turned_away > 1)
        except Exception as error:  # it must end the worker, and not leave its rows waiting for ever
            self.outbox.put(error)
        del self.flights[flight]
        self.start_calls()

    def _count(self, flight: Flight, counts: Counts) -> None:
        """Learn from a good answer how the server is doing."""
        self.heard_at = self.worked_at = now = time.monotonic()
        seconds = now - flight.began
        self.tokens += counts.generated
        self.working_routes.add(flight.owner.route)
        self._successes += 1
        self._passing_errors += flight.owner.errors
        self._passing_refusals += flight.owner.passed_over
        self.outage = None
        self._pause = FIRST_PAUSE_SECONDS
        self.patience.answered(flight.began, seconds, counts.prompt, counts.generated)
        if counts.prompt:
            self._token_rate.spend(counts.prompt + counts.generated - flight.likely_tokens, now)
        if flight.is_held_back:
            self._concurrency.answered(flight.round, seconds, counts.prompt, counts.generated)

    def _take(self, owner: RowCall, answer: object) -> None:
        row = owner.row
        row.answers[owner] = answer
        row.unanswered -= 1
        if not row.unanswered and row.exchange:
            self._advance(row, row.exchange.send, list(row.answers.values()))

    def _judge_failure(self, flight: Flight, reply: HttpReply, cause: str) -> None:
        """Decide who is at fault for a failed call. It stays wanted if it is to be sent again."""
        owner, row = flight.owner, flight.owner.row
        now = time.monotonic()
        if reply.status:
            self.heard_at = now
        if reply.status in ROW_IS_WRONG and row.exchange:
            self.queue.end_round(row)
            self._advance(row, row.exchange.throw, EngineRefusal(cause.partition(": ")[2]))
        elif reply.status in KEY_IS_WRONG:
            self.drop(refused_key(cause, row.model))
        elif reply.status in OVERLOADED:
            if self._is_singled_out(owner, now):
                self._finish(row, turned_away(cause, reply.status == 429).result(row.request.id))
            else:
                self._slow_down(flight, reply, cause, now)
        else:
            owner.failures += 1
            owner.errors += bool(reply.status)
            if owner.failures >= min(failures_to_blame(self._passing_errors, self._successes), MOST_FAILURES):
                message = f"the engine fails each time that it gets this row: {cause}."
                self._finish(row, Refusal(message, code="server_error").result(row.request.id))
            else:
                self.outage = Outage(cause, self.outage.since if self.outage else now, owner)
                self.news.set()

    def _is_singled_out(self, one: RowCall, now: float) -> bool:
        """Count that a call was turned away, and tell whether that has gone on too long while others were taken."""
        if not one.turned_away:
            one.first_turned_away = now
        one.turned_away += 1
        one.passed_over += self._successes > one.successes_seen
        one.successes_seen = self._successes
        is_long = now - one.first_turned_away > self._options.down_seconds
        return is_long and one.passed_over >= failures_to_blame(self._passing_refusals, self._successes)

    def _slow_down(self, flight: Flight, reply: HttpReply, cause: str, now: float) -> None:
        if flight.owner.turned_away <= MAX_TURNED_AWAY:
            self._concurrency.turned_away(flight.round, len(self.flights))
        if reply.retry_after is not None:
            self._paused_until = max(self._paused_until, now + reply.retry_after)
        elif self._paused_until < now:
            self._paused_until = now + self._pause
            self._pause = min(2 * self._pause, LONGEST_PAUSE_SECONDS)
        # The first few waits that a server asks for are no sign that it is down, however long they are.
        since = now + EXCUSED_WAITS * (reply.retry_after or 0)
        self.outage = self.outage or Outage(cause, since, flight.owner, True, reply.status == 429)


def turned_away(cause: str, is_rate_limit: bool) -> Refusal:
    code = "rate_limit_exceeded" if is_rate_limit else "server_error"
    return Refusal(f"the engine always turns this row away: {cause}.", code=code)


def refused_key(cause: str, model: Checkpoint) -> Unloadable:
    return Unloadable(f"the engine refuses this worker ({cause}). Check engine_api_key", model, "nothing")
