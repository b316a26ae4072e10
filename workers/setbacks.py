"""Deal with a model that will not load, or an engine that crashes. A worker never fails rows on its own word."""

import logging
from collections.abc import Collection

from ..engine.requests import Refusal, Result
from ..jobs.queue.declines import Blame, Decline
from ..jobs.queue.offers import Offer
from ..jobs.queue.work import LeasedShard, Queue
from ..models.errors import ModelError, WorkerLacks
from .engine_client import Crash, Unloadable
from .group.crash_isolation import CrashIsolation
from .held_shards import HeldShards

MAX_CRASHES = 6  # of one model, with no row of it succeeding in between

log = logging.getLogger("batchline")


class Setbacks:
    """Turn each setback into a decline. Where no worker is left to try, it fails that model's rows, and no others."""

    def __init__(self, queue: Queue, shards: HeldShards, rows: CrashIsolation) -> None:
        self._queue = queue
        self._shards = shards
        self._rows = rows

    def step_aside(self, offer: Offer, decline: Decline, code: str = "model_not_available") -> None:
        if self._queue.decline(offer, decline):
            param = "model" if code == "model_not_available" else None
            self._queue.abandon(offer, Refusal(f"{decline.reason}.", param, code).error)
        elif not offer.declined_before:
            log.info("leaving %s to other workers: %s", offer.job_id, decline.reason)

    def cannot_fetch(self, offer: Offer, error: ModelError) -> None:
        blames = "worker" if isinstance(error, WorkerLacks) else "work"
        self.step_aside(
            offer, _cannot_load(offer.model, error, error.blames if isinstance(error, Unloadable) else blames)
        )

    def cannot_load(self, error: Unloadable) -> None:
        shards = self._shards.with_requests(self._rows.rows_of(error.model))
        if not shards:
            log.warning("cannot load %s: %s", error.model.name, error)
        for offer in self._let_go(shards):
            name = offer.model
            if name != error.model.name and not error.model.base:
                name += f", which runs on {error.model.name}"
            self.step_aside(offer, _cannot_load(name, error, error.blames))

    def crashed(self, crash: Crash) -> None:
        verdict = self._rows.judge(crash)
        blamed = self._shards.with_requests(verdict.blamed)
        blames = "worker" if crash.worker_lacks else "work"
        error = Refusal(f"this row crashes the engine every time: {crash}.", code="server_error").error
        for row in verdict.guilty:
            # If no other row has run either, the fault may be this worker's.
            retry_elsewhere = (
                Decline(f"a row crashes its engine: {crash}", blames)
                if blamed or crash.worker_lacks
                else None
            )
            self._shards.record_crash(Result(id=row, error=error), retry_elsewhere)
        hopeless = self._shards.count_crash(blamed) >= MAX_CRASHES
        self._shards.save(now=self._shards.held)
        self._queue.count_retries(len(blamed))
        if hopeless:
            for offer in self._let_go(blamed):
                reason = f"{offer.model} crashed the engine {MAX_CRASHES} times. The last time, {crash}"
                self.step_aside(offer, Decline(reason, blames), "server_error")

    def _let_go(self, shards: Collection[LeasedShard]) -> list[Offer]:
        """Save and release every shard of these shards' offers, and return the offers."""
        offers = list({shard.offer.id: shard.offer for shard in shards}.values())
        whole = [shard for offer in offers for shard in self._shards.of(offer)]
        try:
            self._shards.save(now=whole)
        finally:  # the engine may have dropped their rows
            self._shards.release(whole)
        return offers


def _cannot_load(model: str, error: ModelError, blames: Blame) -> Decline:
    return Decline(f"cannot load {model}: {str(error).rstrip('.')}", blames)
