"""Offer several engines on one machine, each with its own copy of the model, as one."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from statistics import fmean
from typing import Generic, TypeVar

from ...engine.requests import Request, Result
from ...models.checkpoints.files import Checkpoint
from ..engine_client import Crash, EngineClient, EngineStatus, Unloadable
from ..policy import backlog_tokens
from ..rank.messages import Recorded
from .sharing import Sharer

POLL_SECONDS = 0.005  # for which one replica is waited for, before the others are looked at again
IDLE_SECONDS = 3.0  # for which a replica has no row, before it takes some of another's
RETRY_SECONDS = 300  # after which a replica that could not run a model gets new rows of it again
BEGUN_ROWS = 1024  # the oldest rows of a replica that works, which it may be computing

Engine = TypeVar("Engine", bound=EngineClient)

log = logging.getLogger("batchline")


@dataclass(slots=True)
class _Row:
    """Hold an unfinished request, and say where it is."""

    model: Checkpoint
    request: Request
    replica: int | None = None  # None until the next `poll`
    # It changes replicas only once for speed. One that crashes servers would otherwise go round them for ever.
    has_moved: bool = False


@dataclass(frozen=True)
class _Failure:
    """Record why a replica cannot run a model that the others may."""

    cause: str
    at: float


class Replicas(EngineClient, Generic[Engine]):
    """Own the engines, and know which one has each row.

    Rows are shared out at the next `poll`, since a prefix may go on in the next shard. When one engine cannot load a
    model, its rows go to the others. When one raises `Crash`, all lose their rows.
    """

    def __init__(self, engines: Sequence[Engine]) -> None:
        self.tasks = engines[0].tasks
        self.max_context = engines[0].max_context
        self._use(engines)

    def _use(self, engines: Sequence[Engine]) -> None:
        """Begin with these engines, which have no rows."""
        self.engines = engines
        self._rows: dict[int, _Row] = {}  # by request's id, the oldest first
        self._unshared: dict[int, _Row] = {}
        self._loads = [0] * len(engines)  # in tokens
        self._failures: dict[tuple[int, str], _Failure] = {}  # by replica, and the model's fingerprint
        self._sharer = Sharer()
        self._polled = 0
        self._all_busy_at = time.monotonic()

    @property
    def status(self) -> EngineStatus:
        statuses = [engine.status for engine in self.engines]
        loaded = {model.fingerprint: model for status in statuses for model in status.loaded}
        preparing = {model.fingerprint: model for status in statuses for model in status.preparing}
        seconds = zip_longest(*(status.stage_seconds for status in statuses), fillvalue=0.0)
        uses = [status.kv_cache_use for status in statuses if status.kv_cache_use is not None]
        troubles = {replica: status.trouble for replica, status in enumerate(statuses) if status.trouble}
        if self._rows:
            troubles |= {replica: failure.cause for (replica, _), failure in list(self._failures.items())}
        return replace(
            max(statuses, key=lambda status: (status.is_running, bool(status.model))),
            device=statuses[0].device if all(status.device for status in statuses) else None,
            kernel_work=next(filter(None, (status.kernel_work for status in statuses)), None),
            loaded=list(loaded.values()),
            # A replica that is slow to load a model, which another has, must not keep a finished job waiting.
            preparing=[model for fingerprint, model in preparing.items() if fingerprint not in loaded],
            tokens=sum(status.tokens for status in statuses),
            replicas=len(statuses),
            devices=sum(status.devices for status in statuses),
            stage_seconds=tuple(map(fmean, seconds)),
            kv_cache_use=fmean(uses) if uses else None,
            trouble="; ".join(f"{self._name(one)}: {troubles[one]}" for one in sorted(troubles)) or None,
        )

    def precision(self, model: Checkpoint) -> str:
        return self.engines[0].precision(model)

    def add(self, model: Checkpoint, requests: list[Request]) -> None:
        long_ago = time.monotonic() - RETRY_SECONDS
        self._failures = {key: failure for key, failure in self._failures.items() if failure.at > long_ago}
        for request in requests:
            self._rows[request.id] = self._unshared[request.id] = _Row(model, request)

    def abort(self, ids: Iterable[int]) -> None:
        rows = [self._rows.pop(id) for id in ids if id in self._rows]
        self._take_back(rows)
        for row in rows:
            del self._unshared[row.request.id]

    def poll(self, timeout: float) -> list[Result]:
        try:
            self._share()
            self._keep_all_busy()
            count = len(self.engines)
            for _ in range(max(math.ceil(timeout / POLL_SECONDS), 1)):
                for asked in range(1, count + 1):
                    self._polled = (self._polled + 1) % count
                    if results := self._take(
                        self._polled, min(timeout, POLL_SECONDS) if asked == count else 0
                    ):
                        return results
        except Crash:
            self.abort(list(self._rows))
            raise
        return []

    def prepare(self, model: Checkpoint) -> None:
        for engine in self.engines:
            engine.prepare(model)

    def preload(self, model: Checkpoint) -> None:
        for engine in self.engines:
            engine.preload(model)

    def rebalance(self) -> None:
        for engine in self.engines:
            engine.rebalance()

    def regrow(self) -> None:
        for engine in self.engines:
            engine.regrow()

    def rest(self) -> None:
        for engine in self.engines:
            engine.rest()

    def set_profile(self, mode: str | None) -> None:
        """Profile only the first replica, since a trace has one line for each rank of a group."""
        self.engines[0].set_profile(mode)

    def take_recorded(self) -> list[Recorded]:
        return self.engines[0].take_recorded()

    def close(self) -> None:
        for engine in self.engines:
            engine.close()

    def _name(self, replica: int) -> str:
        return f"replica {replica + 1} of {len(self.engines)}"

    def _fit_for(self, model: Checkpoint) -> list[int]:
        keys = {model.fingerprint, model.runs_on.fingerprint}
        unfit = {replica for replica, fingerprint in self._failures if fingerprint in keys}
        return [replica for replica in range(len(self.engines)) if replica not in unfit]

    def _share(self, among: Sequence[int] = ()) -> None:
        """Give each row that has no replica to one: of those listed, or else of all that can run its model."""
        by_model: dict[Checkpoint, list[_Row]] = defaultdict(list)
        for row in self._unshared.values():
            by_model[row.model].append(row)
        self._unshared.clear()
        for model, rows in by_model.items():
            replicas = among or self._fit_for(model) or range(len(self.engines))
            loads = {replica: self._loads[replica] for replica in replicas}
            chosen = self._sharer.share(model.fingerprint, [row.request for row in rows], loads)
            shares: dict[int, list[Request]] = defaultdict(list)
            for row, replica in zip(rows, chosen, strict=True):
                row.replica = replica
                self._loads[replica] += backlog_tokens(row.request)
                shares[replica].append(row.request)
            for replica, share in shares.items():
                self.engines[replica].add(model, share)

    def _take_back(self, rows: Iterable[_Row]) -> None:
        """Abort some rows where they are, and leave them to be shared again."""
        shares: dict[int, list[int]] = defaultdict(list)
        for row in rows:
            if row.replica is not None:
                self._loads[row.replica] -= backlog_tokens(row.request)
                shares[row.replica].append(row.request.id)
            row.replica = None
            self._unshared[row.request.id] = row
        for replica, share in shares.items():
            self.engines[replica].abort(share)

    def _keep_all_busy(self) -> None:
        """Give idle replicas the rows that wait for one that is not ready or in trouble, or behind many others."""
        now = time.monotonic()
        if all(self._loads) or not self._rows:
            self._all_busy_at = now
        if now - self._all_busy_at < IDLE_SECONDS:
            return
        self._all_busy_at = now
        model = next(iter(self._rows.values())).model
        statuses = {replica: self.engines[replica].status for replica in self._fit_for(model)}
        working = [one for one, status in statuses.items() if status.has_loaded(model) and not status.trouble]
        if all(self._loads[replica] for replica in working):
            return
        held: dict[int | None, list[_Row]] = defaultdict(list)
        for row in self._rows.values():
            held[row.replica].append(row)
        waiting = [
            row
            for replica, rows in held.items()
            for row in rows[BEGUN_ROWS if replica in working else 0 :]
            if row.model == model and not row.has_moved
        ]
        for row in waiting:
            row.has_moved = True
        self._take_back(waiting)
        self._share(working)

    def _take(self, replica: int, timeout: float) -> list[Result]:
        """Take a replica's results, less those of rows that were aborted there and may have gone to another."""
        results = []
        try:
            for result in self.engines[replica].poll(timeout):
                if (row := self._rows.get(result["id"])) and row.replica == replica:
                    self._loads[replica] -= backlog_tokens(self._rows.pop(result["id"]).request)
                    results.append(result)
        except Unloadable as error:
            if not self._do_without(replica, error):
                raise
        return results

    def _do_without(self, replica: int, error: Unloadable) -> bool:
        """Give other replicas the rows of a model that one cannot run. Returns False if no other could either."""
        fingerprint = error.model.fingerprint
        rows = [
            row
            for row in self._rows.values()
            if fingerprint in (row.model.fingerprint, row.model.runs_on.fingerprint)
        ]
        if error.blames == "work" or not rows or not set(self._fit_for(error.model)) - {replica}:
            self._failures = {key: one for key, one in self._failures.items() if key[1] != fingerprint}
            self.abort(row.request.id for row in rows)
            return False
        cause = f"cannot load {error.model.name}: {error}"
        log.warning("%s %s; its rows go to the others", self._name(replica), cause.rstrip("."))
        self._failures[replica, fingerprint] = _Failure(cause, time.monotonic())
        self._take_back([row for row in rows if row.replica == replica])
        self._share()
        return True
