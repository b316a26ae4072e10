"""The shards that a worker holds: their rows on the way in, and their results on the way out."""

import itertools
import json
import logging
import time
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from ..engine.requests import Refusal, Request, Result, RowError
from ..jobs.backend import Backend
from ..jobs.protocol import replies
from ..jobs.protocol.json_codec import DECODER, encode
from ..jobs.protocol.rows import Row, is_openai, parse_row
from ..jobs.queue.declines import Decline
from ..jobs.queue.offers import Offer
from ..jobs.queue.shards import Entry, Part, read_entries, row_id
from ..jobs.queue.work import LeasedShard, Queue
from ..jobs.results.reuse import answer_key, look_up
from ..storage.errors import Damaged, Unavailable

SAVE_SECONDS = 3.0
PART_BYTES = 4 << 20

log = logging.getLogger("batchline")


@dataclass(frozen=True)
class _OpenRow:
    """A row that has no result yet."""

    entry: Entry
    row: Row
    reuse_key: bytes | None  # under which its answer is looked up and kept


@dataclass(frozen=True)
class _DoubtfulRow:
    """A row whose result here may not be what another worker would give. It stands only if none will take the row."""

    open_row: _OpenRow
    result: Result
    decline: Decline
    ran: bool


@dataclass(eq=False)
class _Progress:
    """How far one held shard has got."""

    shard: LeasedShard
    open_rows: dict[int, _OpenRow] = field(default_factory=dict)  # by request's id
    filling: dict[bool, Part] = field(default_factory=dict)  # by whether its rows failed
    sealed: deque[Part] = field(default_factory=deque)  # these no longer change, so saving can be tried again
    doubtful: list[_DoubtfulRow] = field(default_factory=list)
    save_at: float = 0.0
    begun: bool = False  # some row has finished


class HeldShards:
    """The shards that this worker has leased, and their results until they are saved.

    Every row of a held shard is in exactly one place: saved, waiting to be saved, open, or doubtful. When a shard is
    let go with open rows, `on_dropped` gets their requests' ids, so that the engine stops computing them.
    """

    def __init__(self, backend: Backend, queue: Queue, on_dropped: Callable[[list[int]], None]) -> None:
        self.count_by_offer = Counter[int]()
        self._database = backend.database
        self._store = backend.store
        self._queue = queue
        self._on_dropped = on_dropped
        self._save_seconds = min(SAVE_SECONDS, backend.settings.lease_seconds / 5)
        self._progress: dict[LeasedShard, _Progress] = {}  # the oldest first
        self._progress_of_request: dict[int, _Progress] = {}
        self._request_ids = itertools.count(1)
        self._crashes = Counter[str]()  # by model, since a row of it last succeeded
        self.unsaved_rows = 0
        self.unsaved_bytes = 0

    def __len__(self) -> int:
        return len(self._progress)

    @property
    def held(self) -> list[LeasedShard]:
        """The oldest first. Any thread may read it."""
        return list(self._progress)

    def of(self, offer: Offer) -> list[LeasedShard]:
        return [shard for shard in self._progress if shard.offer.id == offer.id]

    def with_requests(self, ids: Iterable[int]) -> set[LeasedShard]:
        return {self._progress_of_request[id].shard for id in ids if id in self._progress_of_request}

    def unfinished_offers(self) -> list[Offer]:
        return [shard.offer for shard, progress in self._progress.items() if progress.open_rows]

    def has_begun(self, shard: LeasedShard) -> bool:
        return self._progress[shard].begun

    def take(self, shard: LeasedShard, weights: str) -> list[Request]:
        """Hold a shard that was just claimed. Returns the requests of the rows that have to be computed.

        `weights` describes the model, for finding answers to reuse.
        """
        progress = _Progress(shard)
        refused: list[tuple[Entry, object, RowError]] = []
        try:
            for entry in read_entries(self._store, shard.key, shard.sha256):
                if entry.row not in shard.saved_rows:
                    value = DECODER.decode(entry.json.decode())
                    try:
                        open_row = self._open(shard.offer, entry, value, weights)
                        progress.open_rows[open_row.row.request.id] = open_row
                    except Refusal as refusal:  # another release accepted it
                        refused.append((entry, value, refusal.error))
            keys = {id: row.reuse_key for id, row in progress.open_rows.items() if row.reuse_key}
            known = look_up(self._database, keys.values())
        except Damaged as error:
            log.info("leaving %s to other workers: %s", shard.offer.job_id, error)
            self.release([shard])
            if self._queue.decline(shard.offer, Decline(str(error), "work")):
                advice = "Do all machines have the same store? Submit the job again."
                self._queue.fail(shard.offer.job_id, f"{error}. {advice}")
            return []
        except Unavailable:
            self.release([shard])
            raise

        # Nothing below can fail, so the shard is held whole or not at all.
        self._progress[shard] = progress
        self.count_by_offer[shard.offer.id] += 1
        for entry, value, error in refused:
            self._add_failure(progress, entry, value, error, ran=True)
        for id, key in keys.items():
            if answer := known.get(key):
                self._add_success(progress, progress.open_rows.pop(id), json.loads(answer), reused=answer)
                progress.save_at = 0
        self._progress_of_request.update(dict.fromkeys(progress.open_rows, progress))
        return [open_row.row.request for open_row in progress.open_rows.values()]

    def record(self, results: Iterable[Result]) -> None:
        """Results of shards that are no longer held are ignored."""
        for result in results:
            flag = result.get("limited_by")
            self._record(result, _over_limit(flag) if flag else None, ran=True)

    def record_crash(self, result: Result, doubt: Decline | None) -> None:
        """For a row that never got an answer. With `doubt`, other workers try it first."""
        self._record(result, doubt, ran=False)

    def count_crash(self, shards: Collection[LeasedShard]) -> int:
        """Returns how often the model of these shards has crashed since a row of it last succeeded."""
        models = {shard.offer.model for shard in shards}
        self._crashes.update(models)
        return max((self._crashes[model] for model in models), default=0)

    def save(self, now: Collection[LeasedShard] = ()) -> None:
        """Commit the parts that are due, and all those of `now`. Let go of shards that are done, or lost."""
        for shard, progress in list(self._progress.items()):
            full = any(part.size > PART_BYTES for part in progress.filling.values())
            if full or not progress.open_rows or time.monotonic() > progress.save_at or shard in now:
                progress.sealed.extend(progress.filling.values())
                progress.filling.clear()
            still_ours = self._commit_sealed(progress)
            if still_ours and progress.doubtful and not progress.open_rows:
                self._settle_doubts(progress)
            elif not still_ours or not progress.open_rows:
                self._drop(shard)

    def release(self, shards: Collection[LeasedShard]) -> None:
        """Give shards back to the queue. Whatever is unsaved will be computed again."""
        for shard in shards:
            if shard in self._progress:
                self._drop(shard)
        with suppress(Unavailable):  # then the leases run out instead
            self._queue.release(shards)

    def release_unwanted(self) -> None:
        """Those whose job has ended, or that another worker has taken over."""
        if self._progress:
            self.release(self._queue.unwanted(self.held))

    def _open(self, offer: Offer, entry: Entry, value: object, weights: str) -> _OpenRow:
        row = parse_row(value, offer.options)
        row.request.id = next(self._request_ids)
        row.request.priority = offer.priority
        row.request.job = offer.id
        if not row.seeded:
            row.request.seed = (offer.seed << 32) + entry.row
        return _OpenRow(entry, row, answer_key(weights, row) if offer.options.reuse else None)

    def _record(self, result: Result, doubt: Decline | None, ran: bool) -> None:
        if progress := self._progress_of_request.pop(result["id"], None):
            open_row = progress.open_rows.pop(result["id"])
            if doubt:
                progress.doubtful.append(_DoubtfulRow(open_row, result, doubt, ran))
            else:
                self._add_result(progress, open_row, result, ran)

    def _settle_doubts(self, progress: _Progress) -> None:
        """The shard's other rows are saved. Leave these to other workers, or else let their results stand."""
        shard = progress.shard
        declines = [row.decline for row in progress.doubtful]
        decline = next((one for one in declines if one.blames == "worker"), declines[0])
        if self._queue.decline(shard.offer, decline, shard):
            for row in progress.doubtful:
                self._add_result(progress, row.open_row, row.result, row.ran)
            progress.doubtful.clear()
        else:
            log.info(
                "leaving %d rows of %s to other workers: %s",
                len(declines),
                shard.offer.job_id,
                decline.reason,
            )
            self.release([shard])

    def _add_result(self, progress: _Progress, open_row: _OpenRow, result: Result, ran: bool) -> None:
        if "error" in result:
            self._add_failure(progress, open_row.entry, open_row.row.value, result["error"], ran)
        else:
            self._crashes.pop(progress.shard.offer.model, None)
            self._add_success(progress, open_row, result)

    def _add_success(
        self, progress: _Progress, open_row: _OpenRow, result: Result, reused: bytes | None = None
    ) -> None:
        request = open_row.row.request
        reply = replies.success(open_row.row, result, row_id(progress.shard.offer.job_id, open_row.entry.row))
        entry = open_row.entry._replace(json=encode(reply))
        cut = [choice for choice in result.get("choices", ()) if choice["finish_reason"] == "length"]
        truncated = bool(cut) and request.max_tokens != 0
        part = self._part_for(entry, progress, failed=False)
        if reused:
            part.add(entry, succeeded=1, truncated=truncated, reused=1)
        else:
            part.add(
                entry,
                succeeded=1,
                truncated=truncated,
                prompt_tokens=result.get("prompt_tokens", 0),
                cached_tokens=result.get("cached_tokens", 0),
                completion_tokens=result.get("completion_tokens", 0),
            )
        if open_row.reuse_key and "limited_by" not in result:
            part.answers[open_row.reuse_key] = reused or encode(result)

    def _add_failure(
        self, progress: _Progress, entry: Entry, value: object, error: RowError, ran: bool
    ) -> None:
        id = row_id(progress.shard.offer.job_id, entry.row)
        reply = replies.failure(value, error, entry.line, id, is_openai(value), ran)
        entry = entry._replace(json=encode(reply))
        self._part_for(entry, progress, failed=True).add_failed(entry, error["message"])

    def _part_for(self, entry: Entry, progress: _Progress, failed: bool) -> Part:
        """The part that a finished row is about to be added to."""
        if not progress.filling:
            progress.save_at = time.monotonic() + self._save_seconds
        if failed not in progress.filling:
            progress.filling[failed] = Part(progress.shard.offer.job_id)
        progress.begun = True
        self.unsaved_rows += 1
        self.unsaved_bytes += len(entry.json)
        return progress.filling[failed]

    def _commit_sealed(self, progress: _Progress) -> bool:
        """False if the lease turns out to be lost."""
        while progress.sealed:
            part = progress.sealed[0]
            if not self._queue.commit(progress.shard, part.write(self._store), part.answers):
                job_id = progress.shard.offer.job_id
                log.info("a shard of %s is no longer ours; dropping its unsaved rows", job_id)
                self._store.delete([part.key])
                return False
            self._uncount(progress.sealed.popleft())
        return True

    def _drop(self, shard: LeasedShard) -> None:
        progress = self._progress.pop(shard)
        self.count_by_offer[shard.offer.id] -= 1
        if not self.count_by_offer[shard.offer.id]:
            del self.count_by_offer[shard.offer.id]
        for part in (*progress.sealed, *progress.filling.values()):
            self._uncount(part)
        for id in progress.open_rows:
            del self._progress_of_request[id]
        if progress.open_rows:
            self._on_dropped(list(progress.open_rows))

    def _uncount(self, part: Part) -> None:
        self.unsaved_rows -= len(part.entries)
        self.unsaved_bytes -= part.size


def _over_limit(flag: str) -> Decline:
    """--max-context is the operator's wish that longer rows fail, so they need not wait for a worker yet to come."""
    return Decline(f"its {flag} is too small for some rows", "work" if flag == "--max-context" else "worker")
