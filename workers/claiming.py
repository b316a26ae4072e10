"""Which shards a worker takes next, and which it leaves to others."""

import logging
import math
import sys
import time
from collections.abc import Iterator
from concurrent.futures import wait
from dataclasses import dataclass
from typing import Any

from ..engine.requests import Refusal
from ..jobs.backend import Backend
from ..jobs.queue.roster import living, serves
from ..jobs.queue.work import Lease, Offer, Queue
from ..models.checkpoints.files import Checkpoint
from ..models.errors import ModelError
from .fetching import Fetcher
from .group.group import Group
from .options import WorkerOptions

REFUSAL_SECONDS = 60  # after which the worker looks again: its copy of a model may have been mended
PATIENCE_SECONDS = 60  # for which later jobs may go ahead of one, because their models are loaded
ROSTER_SECONDS = 0.25  # for which a look at the other workers serves. They report only twice a second.
SLOW_FETCH_SECONDS = 3  # after which later jobs may go ahead of one whose model is still on its way

log = logging.getLogger("batchline")


@dataclass(frozen=True)
class _Refused:
    job_id: str
    reason: str
    until: float


class Intake:
    def __init__(
        self, backend: Backend, queue: Queue, group: Group, options: WorkerOptions, fetcher: Fetcher
    ) -> None:
        self._backend, self._queue, self._group, self._options = backend, queue, group, options
        self.fetcher = fetcher
        self.considering: list[str] = []  # jobs that it will take when their model or the ranks are ready
        self._refused: dict[int, _Refused] = {}
        self._roster: tuple[float, list[dict[str, Any]]] = (-math.inf, [])

    @property
    def refusals(self) -> dict[str, str]:
        return {refused.job_id: refused.reason for refused in list(self._refused.values())}

    def candidates(self, held: list[Lease]) -> Iterator[tuple[Offer, Checkpoint]]:
        """Offers that this worker can run, the most deserving first."""
        now = time.monotonic()
        offers = self._queue.offers(
            [offer for offer, refused in self._refused.items() if refused.until > now]
        )
        current = {offer.id for offer in offers}
        self._refused = {
            offer: refused
            for offer, refused in self._refused.items()
            if refused.until > now or offer in current
        }
        self.fetcher.keep_only((current | {lease.offer.id for lease in held}) - self._refused.keys())
        self.considering = considering = []
        held_names = {model.name for model in self._group.models}
        offers.sort(
            key=lambda one: (-one.priority, one.model not in held_names and one.waited < PATIENCE_SECONDS)
        )
        for offer in offers:
            if not self.fetcher.allows(offer.model):
                self.refuse(offer, f"its --allow-model does not cover {offer.model}")
                continue
            fetch = self.fetcher.for_offer(offer)
            if not wait([fetch.checkpoint], 0.02 if fetch.began > now else 0).done or not self._group.device:
                considering.append(offer.job_id)
                if now - fetch.began < SLOW_FETCH_SECONDS or len(considering) > 1:
                    return
                continue
            try:
                yield offer, fetch.checkpoint.result()
            except ModelError as error:
                if offer.fingerprint:  # another worker has it
                    self.refuse(offer, f"cannot load {offer.model}: {error}")
                else:
                    self.abandon(offer, error)

    def reconsider(self) -> None:
        self._refused = {}

    def refuse(self, offer: Offer, reason: str) -> None:
        if offer.id not in self._refused:
            log.info("leaving %s alone: %s", offer.job_id, reason)
        self._refused[offer.id] = _Refused(offer.job_id, reason, time.monotonic() + REFUSAL_SECONDS)

    def abandon(self, offer: Offer, error: ModelError) -> None:
        refusal = Refusal(
            f"cannot load {offer.model}: {str(error).rstrip('.')}.", "model", "model_not_available"
        )
        log.info("%s: %s", offer.job_id, refusal)
        self._queue.abandon(offer, refusal.error)

    def accept(self, offer: Offer, model: Checkpoint) -> bool:
        self._refused.pop(offer.id, None)
        if difference := self._queue.pin(
            offer, model.commit, model.fingerprint, self._group.precision(model)
        ):
            self.refuse(offer, difference)
        return not difference

    def share(self, offer: Offer) -> tuple[int, bool]:
        """How many of an offer's shards this worker may hold, and whether another is idle for want of one."""
        if time.monotonic() - self._roster[0] > ROSTER_SECONDS:
            with self._backend.database.read() as connection:
                self._roster = time.monotonic(), living(connection, self._backend.database)
        workers = [w for w in self._roster[1] if serves(w, offer.options.queue, offer.job_id)]
        others = [w for w in workers if w["id"] != self._options.id and offer.job_id not in w["refusals"]]
        helping = [
            other
            for other in others
            if other["role"] == "leader"
            and (
                offer.job_id in other["jobs"]
                or other["priority"] is None
                or other["priority"] < offer.priority
            )
        ]
        if not helping:
            return sys.maxsize, False
        idle = any(other["activity"] == "idle" for other in helping)
        return math.ceil(self._queue.open_shards(offer) / (1 + len(helping))), idle
