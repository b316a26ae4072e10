"""Keeping a server supplied with calls, and deciding what each of its answers means."""

import queue
import resource
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

from ...engine.requests import Refusal, Result
from ...models.checkpoints.files import Checkpoint
from ..engine_client import Unloadable
from .connection import Answer, Connection
from .options import RemoteOptions
from .pacing import Concurrency, RateLimit
from .requests import Call
from .responses import Response, error_message, parse
from .rows import Row, RowQueue

ROW_IS_WRONG = (400, 413, 422)
NOT_ALLOWED = (401, 402, 403, 407)
OVERLOADED = (429, 503, 529)
# A row that was in flight at this many failures runs alone, and at so many more it is taken for their cause.
STRIKES_TO_RUN_ALONE = 3
STRIKES_TO_FAIL = 5
FIRST_PAUSE_SECONDS = (
    0.05  # after an overload, where the server names none. It doubles until a call succeeds.
)
LONGEST_PAUSE_SECONDS = 10.0


@dataclass(frozen=True, slots=True)
class _Flight:
    """One call, from its start."""

    row: Row
    url: str
    began: float
    round: int  # of the concurrency
    is_held_back: bool  # whether that was what kept other rows waiting
    likely_tokens: int
    is_alone: bool


@dataclass(frozen=True, slots=True)
class Trouble:
    """The server has given no good answer for a while."""

    cause: str
    since: float
    is_overload: bool = False  # if not, no row is sent until a trial call has succeeded


class Dispatcher:
    """Owns the rows, a thread for each call in flight, and the one thread that starts calls and takes their answers.

    `lock` guards all of it. The sending threads never take that, since hundreds of them would queue for it.
    Each row ends as one item in `outbox`, unless it is aborted or its model is dropped.
    """

    def __init__(self, options: RemoteOptions) -> None:
        self.lock = threading.RLock()
        self.outbox = queue.SimpleQueue[Result | Exception]()
        self.queue = RowQueue()
        self.url = options.url  # None while no server is ready
        self.only_model: Checkpoint | None = None  # of a server that we have started
        self.trouble: Trouble | None = None
        self.heard_at = time.monotonic()  # when the server last answered anything, or had nothing to answer
        self.in_flight = 0
        self.tokens = 0  # generated so far
        self._options = options
        self._concurrency = Concurrency(options.max_concurrency)
        self._requests = RateLimit(options.requests_per_minute)
        self._token_rate = RateLimit(options.tokens_per_minute)
        self._paused_until = 0.0
        self._pause = FIRST_PAUSE_SECONDS
        self._running_alone = False
        self._max_tokens_name = "max_tokens"
        self._flights = queue.SimpleQueue[_Flight | None]()
        self._senders = 0
        self._landings = queue.SimpleQueue[tuple[_Flight, Answer] | None]()  # None only wakes the thread
        self._closed = False
        # Each request in flight is an open file, and many systems start a process with room for only 1,024.
        allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(allowed, options.max_concurrency + 1024), most))

        threading.Thread(target=self._run, daemon=True).start()

    def wake(self) -> None:
        """Call it after any change that may let a call start."""
        self._landings.put(None)

    def abort(self, ids: Iterable[int]) -> None:
        with self.lock:
            for row in [self.queue.rows.pop(id, None) for id in ids]:
                if connection := row and row.connection:
                    connection.interrupt()

    def drop(self, error: Unloadable) -> None:
        """Give up all the rows of one model."""
        with self.lock:
            fingerprint = error.model.fingerprint
            self.abort([id for id, row in self.queue.rows.items() if row.model.fingerprint == fingerprint])
            self.trouble = None
            self.outbox.put(error)
        self.wake()

    def close(self) -> None:
        self._closed = True
        self.abort(list(self.queue.rows))
        self.wake()

    def describe(self, answer: Answer) -> str:
        """Some servers repeat the key or the URL that they refuse."""
        message = error_message(answer.body)
        for secret in filter(None, (self._options.key, urlsplit(self._options.url or "").query)):
            message = message.replace(secret, "[secret]")
        message = message[:500].rstrip(".")
        return f"HTTP {answer.status}: {message}" if answer.status else message

    def send(self, connection: Connection, call: Call, timeout: float) -> Answer:
        """OpenAI's newer models want another name for max_tokens, which many other servers would ignore."""
        name = self._max_tokens_name
        body = {name if key == "max_tokens" else key: value for key, value in call.body.items()}
        answer = connection.request(call.path, body, timeout)
        wants_other = b"unsupported_parameter" in answer.body and b"max_completion_tokens" in answer.body
        if answer.status == 400 and wants_other and name == "max_tokens":
            self._max_tokens_name = "max_completion_tokens"
            return self.send(connection, call, timeout)
        return answer

    def _run(self) -> None:
        try:
            while not self._closed:
                with self.lock:
                    wait = self._start_calls()
                with suppress(queue.Empty):
                    landings = [self._landings.get(timeout=wait)]
                    landings += [self._landings.get() for _ in range(self._landings.qsize())]
                    with self.lock:
                        for landing in filter(None, landings):
                            self._land(*landing)
        except Exception as error:  # it must end the worker, and not leave its rows waiting for ever
            self.outbox.put(error)
        for _ in range(self._senders):
            self._flights.put(None)

    def _start_calls(self) -> float | None:
        """As many as may start now. Returns the seconds until time alone will allow another."""
        while (row := self.queue.first()) and self.url and self._has_room_for(row):
            now = time.monotonic()
            if (wait := max(self._paused_until, self._requests.free_at, self._token_rate.free_at) - now) > 0:
                return wait
            self._start(row, self.url, now)
        return None

    def _has_room_for(self, row: Row) -> bool:
        if self.trouble and not self.trouble.is_overload:
            return False
        if self.only_model and self.only_model.fingerprint != row.model.fingerprint:
            return False
        is_alone = self._running_alone or row.strikes >= STRIKES_TO_RUN_ALONE
        return self.in_flight < (1 if is_alone else self._concurrency.limit)

    def _start(self, row: Row, url: str, now: float) -> None:
        self.queue.take_first()
        likely_tokens = row.likely_tokens() if self._token_rate.per_minute else 0
        self._requests.spend(1, now)
        self._token_rate.spend(likely_tokens, now)
        if not self.in_flight:
            self.heard_at = now
        self.in_flight += 1
        self._running_alone = row.strikes >= STRIKES_TO_RUN_ALONE
        is_held_back = (
            len(self.queue.rows) > self._concurrency.limit
            and max(self._requests.free_at, self._token_rate.free_at) <= now
        )
        self._flights.put(
            _Flight(
                row,
                url,
                now,
                self._concurrency.round,
                is_held_back,
                likely_tokens,
                self._running_alone,
            )
        )
        if self._senders < self.in_flight:
            self._senders += 1
            threading.Thread(target=self._keep_sending, daemon=True).start()

    def _keep_sending(self) -> None:
        connection = None
        while flight := self._flights.get():
            row = flight.row
            answer = Answer(0, b"it was aborted")
            try:
                if not connection or connection.url != flight.url:
                    connection = Connection(flight.url, self._options.key)
                row.connection = connection
                if self.queue.holds(row):
                    answer = self.send(connection, row.next_call(), self._options.load_seconds)
            except Exception as error:
                self.outbox.put(error)
            row.connection = None
            self._landings.put((flight, answer))
        if connection:
            connection.close()

    def _land(self, flight: _Flight, answer: Answer) -> None:
        row = flight.row
        if self.queue.holds(row):
            response = parse(answer.body, row.request) if answer.status == 200 else None
            self._settle(
                row, self._take(flight, response) if response else self._judge_failure(flight, answer)
            )
        self.in_flight -= 1
        self._running_alone &= not flight.is_alone

    def _settle(self, row: Row, result: Result | None) -> None:
        if not self.queue.holds(row):  # its model has just been dropped
            return
        if result:
            del self.queue.rows[row.request.id]
            self.outbox.put(result)
        else:
            self.queue.put_back(row)

    def _take(self, flight: _Flight, response: Response) -> Result | None:
        """The row's result, unless it needs another call."""
        prompt_tokens, _, generated = response.counts
        self.heard_at = now = time.monotonic()
        seconds = now - flight.began
        self.tokens += generated
        self.trouble = None
        self._pause = FIRST_PAUSE_SECONDS
        if prompt_tokens:
            self._token_rate.spend(prompt_tokens + generated - flight.likely_tokens, now)
        if flight.is_held_back:
            self._concurrency.answered(flight.round, seconds, prompt_tokens, generated)
        try:
            return flight.row.take(response, seconds)
        except Refusal as refusal:
            return Result(id=flight.row.request.id, error=refusal.error)

    def _judge_failure(self, flight: _Flight, answer: Answer) -> Result | None:
        """A result if the row has failed. Otherwise it is sent again."""
        row = flight.row
        now = time.monotonic()
        cause = self.describe(answer)
        if answer.status:
            self.heard_at = now
        if answer.status in ROW_IS_WRONG:
            refusal = Refusal(f"the engine refused the row: {cause.partition(': ')[2]}.")
            return Result(id=row.request.id, error=refusal.error)
        if error := _refusal_of(answer, cause, row.model):
            self.drop(error)
        elif answer.status in OVERLOADED:
            self._slow_down(flight, answer, cause, now)
        else:
            row.strikes += 1
            if row.strikes >= STRIKES_TO_FAIL:
                refusal = Refusal(
                    f"the engine fails each time that it gets this row: {cause}.", code="server_error"
                )
                return Result(id=row.request.id, error=refusal.error)
            self.trouble = Trouble(cause, self.trouble.since if self.trouble else now)
        return None

    def _slow_down(self, flight: _Flight, answer: Answer, cause: str, now: float) -> None:
        self._concurrency.turned_away(flight.round, self.in_flight)
        if answer.retry_after is not None:
            self._paused_until = max(self._paused_until, now + answer.retry_after)
        elif self._paused_until < now:
            self._paused_until = now + self._pause
            self._pause = min(2 * self._pause, LONGEST_PAUSE_SECONDS)
        # The first wait that a server asks for is no sign that it is down, however long.
        self.trouble = self.trouble or Trouble(cause, self._paused_until, is_overload=True)


def _refusal_of(answer: Answer, cause: str, model: Checkpoint) -> Unloadable | None:
    """For the answers that no waiting will change."""
    if answer.status in NOT_ALLOWED:
        return Unloadable(f"the engine refuses this worker ({cause}). Check engine_api_key", model, "nothing")
    if answer.status in (404, 405, 501) or 300 <= answer.status < 400:
        return Unloadable(f"the engine has no such model or route ({cause})", model, "worker")
    return None
