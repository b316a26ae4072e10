"""A thread that renews a worker's leases, tells the database how it is doing, and logs its throughput."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ...jobs.backend import Backend
from ...jobs.queue import roster
from ...jobs.queue.work import Queue
from ...storage.errors import Unavailable
from ..group.group import Group
from ..held_shards import Leases

LOOK_SECONDS = 0.5
RATE_SECONDS = 15

log = logging.getLogger("batchline")


class Heartbeat:
    def __init__(
        self,
        backend: Backend,
        worker_id: str,
        queue: Queue,
        leases: Leases,
        group: Group,
        state: Callable[[], dict[str, Any]],
    ) -> None:
        self._backend, self._id, self._queue, self._leases, self._group, self._state = (
            backend,
            worker_id,
            queue,
            leases,
            group,
            state,
        )
        self._stopped = threading.Event()
        self._counts = deque([(time.monotonic(), group.tokens)], maxlen=round(RATE_SECONDS / LOOK_SECONDS))
        self._logged = self._counts[0]
        self._told: tuple[float, dict[str, Any]] = (0.0, {})
        self._renewed = 0.0
        self._beat()
        self._thread = threading.Thread(target=self._repeat, daemon=True)
        self._thread.start()

    @property
    def tokens_per_second(self) -> float:
        (then, before), (now, tokens) = self._counts[0], self._counts[-1]
        return round((tokens - before) / max(now - then, LOOK_SECONDS), 1)

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join(2)

    def _repeat(self) -> None:
        while not self._stopped.wait(min(LOOK_SECONDS, self._backend.settings.lease_seconds / 6)):
            if not self._group.layers:
                self._counts.extend([(time.monotonic(), self._group.tokens)] * (self._counts.maxlen or 1))
            self._counts.append((time.monotonic(), self._group.tokens))
            self._log()
            with suppress(Unavailable):  # the worker loop reports it
                self._beat()

    def _beat(self) -> None:
        """When something has changed, and otherwise often enough to outlast a few misses."""
        state, now = self._state(), time.monotonic()
        pause = min(self._backend.settings.lease_seconds / 6, 5)
        if now - self._renewed >= pause and (held := self._leases.held):
            self._queue.renew(held)
            self._renewed = now
        if state == self._told[1] and now - self._told[0] < pause:
            return
        roster.beat(
            self._backend,
            self._id,
            state | roster.this_process() | {"tokens_per_second": self.tokens_per_second},
        )
        self._told = (now, state)

    def _log(self) -> None:
        (then, before), (now, tokens) = self._logged, self._counts[-1]
        if now - then >= self._backend.settings.log_seconds:
            self._logged = (now, tokens)
            if tokens > before:
                log.info(
                    "%.0f tokens/s over the last %.0f s, holding %d shards",
                    (tokens - before) / (now - then),
                    now - then,
                    len(self._leases.held),
                )
