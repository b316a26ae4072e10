"""Hold a worker's shards: their rows on the way in, and their results on the way out."""

import logging
import time
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from ..engine.requests import Refusal, Request, Result, RowError, Scheduling
from ..engine.requests.tasks import TASKS, Task
from ..jobs.backend import Backend
from ..jobs.labelling.learning.finishing import Finish, finish_for
from ..jobs.labelling.questions import asks_of, combine
from ..jobs.protocol.endings import Failed
from ..jobs.protocol.json_codec import DECODER, encode
from ..jobs.protocol.rows import dialect_of, parse_row
from ..jobs.queue.declines import Decline
from ..jobs.queue.offers import Offer
from ..jobs.queue.repeats import prompt_hash, repeated_among
from ..jobs.queue.shards import Entry, Part, read_entries
from ..jobs.queue.work import LeasedShard, Queue
from ..jobs.results.reuse import StoredAnswer, answer_key, look_up
from ..models.checkpoints.files import Checkpoint
from ..storage.errors import Damaged, Unavailable
from ..storage.tables import TOKEN_COUNTERS
from .chores.metering import Meter
from .open_rows import COMPUTED, REPEATED, REUSED, AskResult, OpenRow, OpenRows

SAVE_SECONDS = 3.0
PART_BYTES = 4 << 20

log = logging.getLogger("batchline")


@dataclass(eq=False)
class _Progress:
    """Say how far one held shard has got."""

    shard: LeasedShard
    finish: Finish
    open_rows: set[OpenRow] = field(default_factory=set)
    filling: dict[bool, Part] = field(default_factory=dict)  # by whether its rows failed
    sealed: deque[Part] = field(default_factory=deque)  # these no longer change, so saving can be tried again
    # Their results here may not be what another worker would give, and stand only if none will take the rows.
    provisional_rows: list[OpenRow] = field(default_factory=list)
    save_at: float = 0.0
    begun: bool = False  # some row has finished


class HeldShards:
    """Hold the shards that this worker has leased, and their results until they are saved.

    Every row of a held shard is in exactly one place: saved, waiting to be saved, open, or provisional. When a shard is
    let go with open rows, `on_dropped` gets their requests' ids, so that the engine stops computing them.
    """

    def __init__(self, backend: Backend, queue: Queue, on_dropped: Callable[[list[int]], None]) -> None:
        self.count_by_offer = Counter[int]()
        self.meter = Meter()  # what a phase owes goes to the database with its next part
        self._database = backend.database
        self._store = backend.store
        self._queue = queue
        self._on_dropped = on_dropped
        self._save_seconds = min(SAVE_SECONDS, backend.settings.lease_seconds / 5)
        self._progress: dict[LeasedShard, _Progress] = {}  # the oldest first
        self._open_rows = OpenRows()
        self._crashes = Counter[str]()  # by model, since a row of it last succeeded
        self.unsaved_rows = 0
        self._unsaved_bytes = 0

    def __len__(self) -> int:
        return len(self._progress)

    @property
    def unsaved_bytes(self) -> int:
        return self._unsaved_bytes + self._open_rows.waiting_bytes

    @property
    def held(self) -> list[LeasedShard]:
        """List the held shards, the oldest first. Any thread may call it."""
        return list(self._progress)

    def of(self, offer: Offer) -> list[LeasedShard]:
        return [shard for shard in self._progress if shard.offer.id == offer.id]

    def with_requests(self, ids: Iterable[int]) -> set[LeasedShard]:
        return self._open_rows.shards_waiting_for(ids)

    def unfinished_offers(self) -> list[Offer]:
        return [shard.offer for shard, progress in self._progress.items() if progress.open_rows]

    def has_begun(self, shard: LeasedShard) -> bool:
        return self._progress[shard].begun

    def take(
        self, shard: LeasedShard, model: Checkpoint, weights: str, tasks: Collection[type[Task]] = TASKS
    ) -> list[Request]:
        """Hold a shard that was just claimed. Returns the requests of the rows that have to be computed.

        `weights` describes the model, for finding answers to reuse. `tasks` are those that the engine can do.
        """
        opened: list[OpenRow] = []
        refused: list[tuple[Entry, object, RowError]] = []
        try:
            progress = _Progress(shard, finish_for(self._store, shard.options))
            for entry in read_entries(self._store, shard.key, shard.sha256):
                if entry.row not in shard.saved_rows:
                    value = DECODER.decode(entry.json.decode())
                    try:
                        opened.append(_open(shard, entry, value, model.chats))
                    except Refusal as refusal:  # another release accepted it
                        refused.append((entry, value, refusal.error))
            if undoable := {row: task for row in opened if (task := _unsupported_task(row, tasks))}:
                if self._leave_to_others(shard, next(iter(undoable.values()))):
                    return []
                refused += [
                    (row.entry, row.row.value, task.unsupported().error) for row, task in undoable.items()
                ]
                opened = [row for row in opened if row not in undoable]
            stored = self._find_answers(shard, opened, weights, model.is_known)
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
        requests = []
        for row in opened:
            requests += self._open_rows.open(row, stored)
            if row.is_answered:
                self._add_result(progress, row)
                progress.save_at = 0
            else:
                progress.open_rows.add(row)
        return requests

    def record(self, results: Iterable[Result]) -> None:
        """Take the engine's results. Those of shards that are no longer held are ignored."""
        for result in results:
            flag = result.get("limited_by")
            self._record(result, _over_limit(flag) if flag else None, ran=True)

    def record_crash(self, result: Result, retry_elsewhere: Decline | None) -> None:
        """Take the error of a row that never got an answer. With `retry_elsewhere`, other workers try it first."""
        self.meter.drop([result["id"]])
        self._record(result, retry_elsewhere, ran=False)

    def count_crash(self, shards: Collection[LeasedShard]) -> int:
        """Count a crash, and return how often these shards' model has crashed since a row of it last succeeded."""
        models = {shard.offer.model for shard in shards}
        self._crashes.update(models)
        return max((self._crashes[model] for model in models), default=0)

    def save(self, now: Collection[LeasedShard] = ()) -> None:
        """Commit the parts that are due, and all those of `now`. Let go of shards that are done, or lost."""
        for shard, progress in list(self._progress.items()):
            full = any(part.size > PART_BYTES for part in progress.filling.values())
            if full or not progress.open_rows or time.monotonic() > progress.save_at or shard in now:
                # The failures go last, since they may end the job, which then takes no more parts.
                progress.sealed.extend(progress.filling[failed] for failed in sorted(progress.filling))
                progress.filling.clear()
            still_ours = self._commit_sealed(progress)
            if still_ours and progress.provisional_rows and not progress.open_rows:
                self._release_or_keep_provisional(progress)
            elif not still_ours or not progress.open_rows:
                self._drop(shard)
        self._charge_the_rest()

    def release(self, shards: Collection[LeasedShard]) -> None:
        """Give shards back to the queue. Whatever is unsaved will be computed again."""
        for shard in shards:
            if shard in self._progress:
                self._drop(shard)
        with suppress(Unavailable):  # then the leases run out instead
            self._queue.release(shards)
            self._charge_the_rest()

    def release_unwanted(self) -> None:
        """Give back the shards whose job has ended, or that another worker has taken over."""
        if self._progress:
            self.release(self._queue.unwanted(self.held))

    def _charge_the_rest(self) -> None:
        """Record the time that is owed by phases of which no shard is held, and so no part will come."""
        owed = self.meter.owed
        for account in owed.keys() - {shard.account for shard in self._progress}:
            if owed[account]:
                self._queue.charge(account, owed[account])
            del owed[account]

    def _leave_to_others(self, shard: LeasedShard, task: Task) -> bool:
        """Decline a job with a task that this engine cannot do, and return whether another worker may take it.

        All of its rows of that model are left, since the first that is saved would pin the rest to this engine.
        """
        decline = Decline(f"its engine cannot {task.action}", "work")
        if self._queue.decline(shard.offer, decline):
            return False
        log.info("leaving %s to other workers: %s", shard.offer.job_id, decline.reason)
        self.release([shard, *self.of(shard.offer)])
        return True

    def _find_answers(
        self, shard: LeasedShard, rows: list[OpenRow], weights: str, are_known: bool
    ) -> dict[bytes, StoredAnswer]:
        """Give a key to each ask that may come again, and return the stored answers that this job may use.

        Those of its sample are among them only if the weights `are_known` by more than their name.
        """
        offer = shard.offer
        hashes = [
            prompt_hash(one.row.request, one.row.seeded) if offer.answers_from else None for one in rows
        ]
        repeated = repeated_among(self._database, offer.job_id, hashes) if offer.answers_from else ()
        for row, hash in zip(rows, hashes, strict=True):
            is_shared = shard.options.reuse or hash in repeated
            row.keys = [
                answer_key(weights, ask.request, row.row.seeded) if is_shared or ask.is_blank else None
                for ask in row.asks
            ]
        stored = look_up(self._database, (key for row in rows for key in row.keys if key))
        own = (offer.job_id, offer.answers_from if are_known else None)
        return {key: answer for key, answer in stored.items() if shard.options.reuse or answer.job_id in own}

    def _record(self, result: Result, retry_elsewhere: Decline | None, ran: bool) -> None:
        for row in self._open_rows.answer(AskResult(result, COMPUTED, retry_elsewhere, ran)):
            progress = self._progress[row.shard]
            progress.open_rows.remove(row)
            if any(answer.retry_elsewhere for answer in row.answers.values()):
                progress.provisional_rows.append(row)
            else:
                self._add_result(progress, row)

    def _release_or_keep_provisional(self, progress: _Progress) -> None:
        """Leave a shard's provisional rows to other workers, or else let their results stand. Its others are saved."""
        shard = progress.shard
        declines = [
            one.retry_elsewhere
            for row in progress.provisional_rows
            for one in row.answers.values()
            if one.retry_elsewhere
        ]
        decline = next((one for one in declines if one.blames == "worker"), declines[0])
        if self._queue.decline(shard.offer, decline, shard):
            for row in progress.provisional_rows:
                self._add_result(progress, row)
            progress.provisional_rows.clear()
        else:
            log.info(
                "leaving %d rows of %s to other workers: %s",
                len(progress.provisional_rows),
                shard.offer.job_id,
                decline.reason,
            )
            self.release([shard])

    def _add_result(self, progress: _Progress, row: OpenRow) -> None:
        answers = [row.answers[index] for index in range(len(row.asks))]
        result = combine(row.row, row.asks, [answer.result for answer in answers])
        computed = [answer.result for answer in answers if answer.source == COMPUTED]
        tokens = {name: sum(one.get(name, 0) for one in computed) for name in TOKEN_COUNTERS}
        if "error" in result:
            ran = all(answer.ran for answer in answers)
            self._add_failure(progress, row.entry, row.row.value, result["error"], ran, **tokens)
            return
        result = progress.finish(row.row, result)
        cut = [choice for choice in result.get("choices", ()) if choice["finish_reason"] == "length"]
        sources = {answer.source for ask, answer in zip(row.asks, answers, strict=True) if not ask.is_blank}
        if computed:
            self._crashes.pop(row.shard.offer.model, None)
        part = self._part_for(progress, failed=False)
        self._unsaved_bytes += part.add(
            row.entry,
            row.row.dialect.NAME,
            row.row.answered(result),
            truncated=(bool(cut) and row.row.request.max_tokens != 0)
            or ("choices" in result and "was_cut" in result),
            reused=REUSED in sources and COMPUTED not in sources,
            repeated=sources == {REPEATED},
            **tokens,
        )
        for key, answer in zip(row.keys, answers, strict=True):
            if key and answer.source != REPEATED and "limited_by" not in answer.result:
                part.answers[key] = encode(answer.result)

    def _add_failure(
        self, progress: _Progress, entry: Entry, value: object, error: RowError, ran: bool, **tokens: int
    ) -> None:
        part = self._part_for(progress, failed=True)
        self._unsaved_bytes += part.add(entry, dialect_of(value).NAME, Failed(error, ran), **tokens)

    def _part_for(self, progress: _Progress, failed: bool) -> Part:
        """Return the part that a finished row is about to be added to, and count that row as unsaved."""
        if not progress.filling:
            progress.save_at = time.monotonic() + self._save_seconds
        if failed not in progress.filling:
            progress.filling[failed] = Part(progress.shard.offer.job_id)
        progress.begun = True
        self.unsaved_rows += 1
        return progress.filling[failed]

    def _commit_sealed(self, progress: _Progress) -> bool:
        """Commit a shard's sealed parts, and return False if its lease turns out to be lost."""
        while progress.sealed:
            part = progress.sealed[0]
            seconds = self.meter.owed[progress.shard.account]
            if not self._queue.commit(progress.shard, part.write(self._store), part.answers, seconds):
                job_id = progress.shard.offer.job_id
                log.info("a shard of %s is no longer ours; dropping its unsaved rows", job_id)
                self._store.delete([part.key])
                return False
            del self.meter.owed[progress.shard.account]
            self._uncount(progress.sealed.popleft())
        return True

    def _drop(self, shard: LeasedShard) -> None:
        progress = self._progress.pop(shard)
        self.count_by_offer[shard.offer.id] -= 1
        if not self.count_by_offer[shard.offer.id]:
            del self.count_by_offer[shard.offer.id]
        for part in (*progress.sealed, *progress.filling.values()):
            self._uncount(part)
        if unwanted := self._open_rows.drop(shard, bool(progress.open_rows)):
            self.meter.drop(unwanted)
            self._on_dropped(unwanted)

    def _uncount(self, part: Part) -> None:
        self.unsaved_rows -= len(part.entries)
        self._unsaved_bytes -= part.size


def _open(shard: LeasedShard, entry: Entry, value: object, model_chats: bool) -> OpenRow:
    offer = shard.offer
    row = parse_row(value, shard.options)
    asks = asks_of(row, shard.options, model_chats)
    for ask in asks:
        ask.request.scheduling = Scheduling(
            offer.priority, offer.id, ask.request.scheduling.has_siblings, entry.row
        )
        if not row.seeded:
            ask.request.seed = (offer.seed << 32) + entry.row
    return OpenRow(shard, entry, row, asks)


def _unsupported_task(row: OpenRow, tasks: Collection[type[Task]]) -> Task | None:
    return next((ask.request.task for ask in row.asks if type(ask.request.task) not in tasks), None)


def _over_limit(flag: str) -> Decline:
    """Decline rows over a limit. --max-context is the operator's wish that they fail, so they await no new worker."""
    return Decline(f"its {flag} is too small for some rows", "work" if flag == "--max-context" else "worker")
