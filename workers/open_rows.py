"""Track the rows of held shards that have no result yet, and the requests that they wait for."""

import itertools
import json
from collections.abc import Iterable
from dataclasses import dataclass, field

from ..engine.requests import Request, Result
from ..jobs.labelling.questions import Ask, error_of
from ..jobs.protocol.rows import Row
from ..jobs.queue.declines import Decline
from ..jobs.queue.shards import Entry
from ..jobs.queue.work import LeasedShard
from ..jobs.results.reuse import StoredAnswer

COMPUTED, REUSED, REPEATED = "computed", "reused", "repeated"
# No two workers of a process use the same id, since an engine may outlive one and still send a result for it.
_request_ids = itertools.count(1)


@dataclass(frozen=True, slots=True)
class AskResult:
    """Hold the result of one of a row's asks."""

    result: Result
    source: str  # COMPUTED for this very row, REUSED from another job, or REPEATED from a row of its own
    retry_elsewhere: Decline | None = None  # another worker might give another result
    ran: bool = True  # false if it stands for a crash


@dataclass(eq=False, slots=True)
class OpenRow:
    """Hold a row, with a place for the answer to each of its asks."""

    shard: LeasedShard
    entry: Entry
    row: Row
    asks: list[Ask]
    keys: list[bytes | None] = field(default_factory=list)  # under which each answer is shared and kept
    answers: dict[int, AskResult] = field(default_factory=dict)  # by the ask's index

    @property
    def is_answered(self) -> bool:
        return len(self.answers) == len(self.asks)


_Key = tuple[int, bytes]  # an offer's id, and an ask's key


@dataclass(slots=True)
class _Computing:
    """Hold a request in the engine."""

    key: _Key | None
    waiting: list[tuple[OpenRow, int]]  # rows, each with the index of its ask


class OpenRows:
    """Own the ids of the requests in the engine. Asks of one job that have the same key are computed once."""

    def __init__(self) -> None:
        self.waiting_bytes = 0  # of rows that wait for another's request, and so are no load to the engine
        self._computing: dict[int, _Computing] = {}  # by request's id
        self._id_of: dict[_Key, int] = {}
        # Answers that may not be in the database yet, for as long as the shard that they came for is held.
        self._recent: dict[_Key, tuple[AskResult, LeasedShard]] = {}

    def open(self, row: OpenRow, stored: dict[bytes, StoredAnswer]) -> list[Request]:
        """Open a row, and return those of its requests that the engine has to compute."""
        offer = row.shard.offer
        requests = []
        for index, (ask, own_key) in enumerate(zip(row.asks, row.keys, strict=True)):
            key = (offer.id, own_key) if own_key else None
            if own_key in stored and not error_of(row.row, ask, result := json.loads(stored[own_key].result)):
                source = REPEATED if stored[own_key].job_id == offer.job_id else REUSED
                row.answers[index] = AskResult(result, source)
            elif key in self._recent:
                row.answers[index] = _repeated(self._recent[key][0])
            elif key in self._id_of:
                self._computing[self._id_of[key]].waiting.append((row, index))
                self.waiting_bytes += len(row.entry.json)
            else:
                ask.request.id = next(_request_ids)
                self._computing[ask.request.id] = _Computing(key, [(row, index)])
                if key:
                    self._id_of[key] = ask.request.id
                requests.append(ask.request)
        return requests

    def answer(self, answer: AskResult) -> list[OpenRow]:
        """Take a result, and return the rows that it completes. One that nobody waits for is ignored."""
        computing = self._forget(answer.result["id"])
        if not computing:
            return []
        if computing.key and not answer.retry_elsewhere and answer.ran:
            self._recent[computing.key] = (answer, computing.waiting[0][0].shard)
        complete = []
        for place, (row, index) in enumerate(computing.waiting):
            row.answers[index] = _repeated(answer) if place else answer
            if row.is_answered:
                complete.append(row)
        return complete

    def shards_waiting_for(self, ids: Iterable[int]) -> set[LeasedShard]:
        return {row.shard for id in ids if id in self._computing for row, _ in self._computing[id].waiting}

    def drop(self, shard: LeasedShard, has_open_rows: bool) -> list[int]:
        """Forget a shard's rows, and return the ids of the requests that nobody waits for any more."""
        self._recent = {key: kept for key, kept in self._recent.items() if kept[1] is not shard}
        unwanted = []
        for id, computing in list(self._computing.items()) if has_open_rows else ():
            others = [(row, index) for row, index in computing.waiting if row.shard is not shard]
            if others:
                self.waiting_bytes += _bytes_behind(others) - _bytes_behind(computing.waiting)
                computing.waiting = others
            else:
                self._forget(id)
                unwanted.append(id)
        return unwanted

    def _forget(self, id: int) -> _Computing | None:
        computing = self._computing.pop(id, None)
        if computing and computing.key:
            del self._id_of[computing.key]
            self.waiting_bytes -= _bytes_behind(computing.waiting)
        return computing


def _repeated(answer: AskResult) -> AskResult:
    return AskResult(answer.result, REPEATED, answer.retry_elsewhere, answer.ran)


def _bytes_behind(waiting: list[tuple[OpenRow, int]]) -> int:
    return sum(len(row.entry.json) for row, _ in waiting[1:])
