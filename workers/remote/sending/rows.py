"""Track the rows that wait for another engine, and the order of their calls."""

import asyncio
import heapq
import itertools
from dataclasses import dataclass, field
from typing import Any

from ....engine.requests import Request, Result
from ....models.checkpoints.files import Checkpoint
from ..calls import Call, Exchange


@dataclass(eq=False, slots=True)
class RemoteRow:
    """Track one request, from before its exchange has begun until it has a result."""

    model: Checkpoint
    request: Request
    exchange: Exchange[Result] | None = None
    began: float = 0.0
    turn: int = 0  # in the queue
    # The calls of its present round, each with its answer once that has come. Any other call of it is void.
    answers: "dict[RowCall, Any]" = field(default_factory=dict)
    unanswered: int = 0


@dataclass(eq=False, slots=True)
class RowCall:
    """Track one call of a row, through all the times that it is sent."""

    row: RemoteRow
    call: Call | None  # None stands in the queue for a row that has not begun
    failures: int = 0  # though the server had been working
    errors: int = 0  # those of them that were answered, and not hung up on
    turned_away: int = 0  # times, by a server that says that it is busy
    first_turned_away: float = 0.0
    passed_over: int = 0  # those of those times before which it had taken some other call
    successes_seen: int = 0  # the server's, at the last of them
    hangs: int = 0  # times that it was never answered
    task: asyncio.Task[Any] | None = None  # while it is in flight

    @property
    def is_wanted(self) -> bool:
        return self in self.row.answers

    @property
    def route(self) -> tuple[str, str]:
        """Name its model and its path."""
        return self.row.model.name, self.call.path if self.call else ""


class RowQueue:
    """Own every unfinished row, and the order of the calls that wait: the most urgent first, and then the jobs in turn.

    A job's rows keep their order, which puts those with the same prefix side by side.
    A row's later calls keep its turn.
    """

    def __init__(self) -> None:
        self.rows: dict[int, RemoteRow] = {}  # by request's id
        self._waiting: list[tuple[int, int, int, RowCall]] = []  # a heap, with void calls left in it
        self._arrivals = itertools.count()
        self._turn = 0  # the latest of a call that has left
        self._last_turns: dict[int, int] = {}  # by job

    def add(self, row: RemoteRow) -> None:
        """Queue a row behind the rest of its job."""
        if not self.rows:
            self._last_turns.clear()
        self.rows[row.request.id] = row
        row.turn = self._next_turn(row)
        self.begin_round(row, [None])

    def begin_round(self, row: RemoteRow, calls: list[Call] | list[None]) -> None:
        row.answers = {RowCall(row, call): None for call in calls}
        row.unanswered = len(calls)
        for one in row.answers:
            self.put_back(one)

    def end_round(self, row: RemoteRow) -> None:
        """Make a row's calls void, and hang up on those in flight, which tells the server to stop working on them."""
        for one in row.answers:
            if one.task:
                one.task.cancel()
        row.answers = {}

    def remove(self, id: int) -> None:
        if row := self.rows.pop(id, None):
            self.end_round(row)

    def put_back(self, one: RowCall, at_the_end: bool = False) -> None:
        turn = self._next_turn(one.row) if at_the_end else one.row.turn
        heapq.heappush(self._waiting, (-one.row.request.scheduling.priority, turn, next(self._arrivals), one))

    def first(self) -> RowCall | None:
        while self._waiting and not self._waiting[0][-1].is_wanted:
            heapq.heappop(self._waiting)
        return self._waiting[0][-1] if self._waiting else None

    def take_first(self) -> None:
        self._turn = max(self._turn, heapq.heappop(self._waiting)[1])

    def _next_turn(self, row: RemoteRow) -> int:
        job = row.request.scheduling.job
        self._last_turns[job] = max(self._last_turns.get(job, 0), self._turn) + 1
        return self._last_turns[job]
