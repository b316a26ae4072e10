"""The shards that a worker holds: their rows on the way in, and their results on the way out."""

import itertools
import json
import logging
import time
from collections import deque
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from ..engine.requests import Refusal, Request, Result, RowError
from ..jobs.backend import Backend
from ..jobs.protocol import replies
from ..jobs.protocol.json_codec import DECODER, encode
from ..jobs.protocol.rows import Row, is_openai, parse_row
from ..jobs.queue.shards import Entry, Part, read_entries, row_id
from ..jobs.queue.work import Lease, Offer, Queue
from ..jobs.results.reuse import answer_key, look_up
from ..storage.errors import Unavailable

SAVE_SECONDS = 3.0
PART_BYTES = 4 << 20

log = logging.getLogger("batchline")


@dataclass(eq=False)
class _Holding:
    lease: Lease
    rows: dict[int, tuple[Entry, Row]] = field(default_factory=dict)  # unfinished, by request id
    filling: dict[bool, Part] = field(default_factory=dict)  # by whether its rows failed
    sealed: deque[Part] = field(default_factory=deque)  # no longer change, so saving can be tried again
    keys: dict[int, bytes] = field(default_factory=dict)  # of the rows whose answers can be reused
    due: float = 0.0
    begun: bool = False


class Leases:
    def __init__(self, backend: Backend, queue: Queue) -> None:
        self._database, self._store, self._queue = backend.database, backend.store, queue
        self._save_seconds = min(SAVE_SECONDS, backend.settings.lease_seconds / 5)
        self._holdings: dict[Lease, _Holding] = {}
        self._holding_of: dict[int, _Holding] = {}
        self._request_ids = itertools.count(1)
        self.unsaved = 0  # finished rows

    @property
    def held(self) -> list[Lease]:
        """Safe to read from another thread."""
        return list(self._holdings)

    def running(self) -> list[Offer]:
        return [lease.offer for lease, holding in self._holdings.items() if holding.rows]

    def unbegun(self) -> list[Lease]:
        return [lease for lease, holding in self._holdings.items() if not holding.begun]

    def holding(self, ids: Iterable[int]) -> set[Lease]:
        return {self._holding_of[request].lease for request in ids if request in self._holding_of}

    def take(self, lease: Lease, weights: str = "") -> list[Request]:
        """Read a shard, and return the requests of the rows that have to be computed."""
        holding, offer, refused = _Holding(lease), lease.offer, []
        for entry in read_entries(self._store, lease.key, lease.sha256):
            if entry.row in lease.saved_rows:
                continue
            value = DECODER.decode(entry.json.decode())
            try:
                row = parse_row(value, offer.options)
            except Refusal as refusal:  # another release accepted it
                refused.append((entry, value, refusal.error))
                continue
            request = row.request
            request.id, request.priority = next(self._request_ids), offer.priority
            if not row.seeded:
                request.seed = (offer.seed << 32) + entry.row
            if offer.options.reuse and (key := answer_key(weights, row)):
                holding.keys[request.id] = key
            holding.rows[request.id] = (entry, row)
        known = look_up(self._database, holding.keys.values())

        # Nothing below can fail, so the shard is held whole or not at all.
        self._holdings[lease] = holding
        for entry, value, error in refused:
            self._fail(holding, entry, value, error, ran=True)
        for request, key in holding.keys.items():
            if key in known:
                self._succeed(holding, request, json.loads(known[key]), known[key])
                holding.due = 0
        self._holding_of.update(dict.fromkeys(holding.rows, holding))
        return [row.request for _, row in holding.rows.values()]

    def record(self, results: Iterable[Result], ran: bool = True) -> None:
        for result in results:
            if not (holding := self._holding_of.pop(result["id"], None)):
                continue
            if "error" in result:
                entry, row = holding.rows.pop(result["id"])
                self._fail(holding, entry, row.value, result["error"], ran)
            else:
                self._succeed(holding, result["id"], result)

    def _succeed(self, holding: _Holding, request: int, result: Result, reused: bytes | None = None) -> None:
        (entry, row), part = holding.rows.pop(request), self._part(holding, False)
        line = encode(replies.success(row, result, row_id(holding.lease.offer.job_id, entry.row)))
        cut = [choice for choice in result.get("choices", ()) if choice["finish_reason"] == "length"]
        tokens = {
            name: result.get(name, 0) for name in ("prompt_tokens", "cached_tokens", "completion_tokens")
        }
        work = {"reused": 1} if reused else tokens
        part.add(
            entry._replace(json=line),
            succeeded=1,
            truncated=bool(cut and row.request.max_tokens != 0),
            **work,
        )
        # A row that ran out of room would have gone on in a worker with a larger cache or context.
        cramped = row.request.fit_context and any(
            len(choice["token_ids"]) != row.request.max_tokens for choice in cut
        )
        if request in holding.keys and not cramped:
            part.answers[holding.keys[request]] = reused or encode(result)

    def _fail(self, holding: _Holding, entry: Entry, value: object, error: RowError, ran: bool) -> None:
        reply = replies.failure(
            value, error, entry.line, row_id(holding.lease.offer.job_id, entry.row), is_openai(value), ran
        )
        self._part(holding, True).add_failed(entry._replace(json=encode(reply)), error["message"])

    def _part(self, holding: _Holding, failed: bool) -> Part:
        if not holding.filling:
            holding.due = time.monotonic() + self._save_seconds
        if failed not in holding.filling:
            holding.filling[failed] = Part(holding.lease.offer.job_id)
        holding.begun = True
        self.unsaved += 1
        return holding.filling[failed]

    def save(self, now: Collection[Lease] = ()) -> list[int]:
        """Commit the parts that are due. Returns the requests of any shard that turns out to be lost."""
        lost = []
        for lease, holding in list(self._holdings.items()):
            full = any(part.size > PART_BYTES for part in holding.filling.values())
            if full or not holding.rows or time.monotonic() > holding.due or lease in now:
                holding.sealed.extend(holding.filling.values())
                holding.filling.clear()
            while holding.sealed and self._commit(lease, holding.sealed[0]):
                self.unsaved -= len(holding.sealed.popleft().entries)
            if holding.sealed or not holding.rows:
                lost += self._drop(lease)
        return lost

    def _commit(self, lease: Lease, part: Part) -> bool:
        if self._queue.commit(lease, part.write(self._store), part.answers):
            return True
        log.info("a shard of %s is no longer ours; dropping its unsaved rows", lease.offer.job_id)
        self._store.delete([part.key])
        return False

    def unwanted(self) -> list[Lease]:
        """Those whose job has ended, or that another worker has taken over."""
        held = self.held
        wanted = self._queue.still_wanted(held) if held else set()
        return [lease for lease in held if (lease.shard_id, lease.attempt) not in wanted]

    def release(self, leases: Collection[Lease]) -> list[int]:
        """Give shards back, with whatever is unsaved. Returns their unfinished requests."""
        requests = [request for lease in leases if lease in self._holdings for request in self._drop(lease)]
        if leases:
            with suppress(Unavailable):  # then they run out instead
                self._queue.release(leases)
        return requests

    def _drop(self, lease: Lease) -> list[int]:
        holding = self._holdings.pop(lease)
        self.unsaved -= sum(len(part.entries) for part in (*holding.sealed, *holding.filling.values()))
        for request in holding.rows:
            del self._holding_of[request]
        return list(holding.rows)
