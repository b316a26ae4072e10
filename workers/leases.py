"""The shards that a worker holds: their rows on the way in, and their results on the way out."""

import itertools
import logging
import time
from collections import deque
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from ..engine.requests import Refusal, Request, Result, RowError
from ..jobs import replies
from ..jobs.backend import Backend
from ..jobs.lines import DECODER, encode
from ..jobs.queue import Lease, Queue
from ..jobs.rows import Row, is_openai, parse_row
from ..jobs.shards import Entry, Part, read_entries, row_id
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
    due: float = 0.0
    begun: bool = False


class Leases:
    def __init__(self, backend: Backend, queue: Queue) -> None:
        self._store, self._queue = backend.store, queue
        self._save_seconds = min(SAVE_SECONDS, backend.settings.lease_seconds / 5)
        self._holdings: dict[Lease, _Holding] = {}
        self._holding_of: dict[int, _Holding] = {}
        self._request_ids = itertools.count(1)
        self.unsaved = 0  # finished rows

    @property
    def held(self) -> list[Lease]:
        """Safe to read from another thread."""
        return list(self._holdings)

    def unbegun(self) -> list[Lease]:
        return [lease for lease, holding in self._holdings.items() if not holding.begun]

    def holding(self, ids: Iterable[int]) -> set[Lease]:
        return {self._holding_of[request].lease for request in ids if request in self._holding_of}

    def take(self, lease: Lease) -> list[Request]:
        """Read a shard, and return its unsaved rows as requests."""
        entries = read_entries(self._store, lease.key, lease.sha256)
        holding = self._holdings[lease] = _Holding(lease)
        offer = lease.offer
        for entry in entries:
            if entry.row in lease.saved_rows:
                continue
            value = DECODER.decode(entry.json.decode())
            try:
                row = parse_row(value, offer.options)
            except Refusal as refusal:  # another release accepted it
                self._fail(holding, entry, value, refusal.error, ran=True)
                continue
            request = row.request
            request.id, request.priority = next(self._request_ids), offer.priority
            if row.parameters.seed is None:
                request.seed = (offer.seed << 32) + entry.row
            holding.rows[request.id] = (entry, row)
            self._holding_of[request.id] = holding
        return [row.request for _, row in holding.rows.values()]

    def record(self, results: Iterable[Result], ran: bool = True) -> None:
        for result in results:
            if not (holding := self._holding_of.pop(result["id"], None)):
                continue
            entry, row = holding.rows.pop(result["id"])
            if "error" in result:
                self._fail(holding, entry, row.value, result["error"], ran)
                continue
            line = encode(replies.success(row, result, row_id(holding.lease.offer.job_id, entry.row)))
            truncated = row.request.max_tokens != 0 and any(
                c["finish_reason"] == "length" for c in result.get("choices", ())
            )
            tokens = {
                name: result.get(name, 0) for name in ("prompt_tokens", "cached_tokens", "completion_tokens")
            }
            self._part(holding, False).add(
                entry._replace(json=line), succeeded=1, truncated=truncated, **tokens
            )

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
        if self._queue.commit(lease, part.write(self._store)):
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
