"""Offer several groups on one machine, each with its own copy of the model, as one engine.

A rank's threads wait for each other five times in every layer, and for Python between steps, so a very wide rank is
mostly idle. One that spans NUMA nodes also reads half of its weights from afar.
"""

import logging
import math
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import zip_longest
from statistics import fmean

from ...engine.options import EngineOptions
from ...engine.requests import Request, Result
from ...models.checkpoints.files import Checkpoint
from ...models.hardware import processor
from ...models.hardware.host_memory import free_memory
from ..engine_client import Crash, EngineClient, EngineStatus
from ..policy import backlog_tokens
from ..rank.messages import Recorded
from .group import Group
from .rendezvous import Rendezvous

WIDEST_RANK = 16  # threads, where the number of replicas is left to us
MEMORY_SHARE = 0.3  # of what is free at the start, that such replicas' copies of one model may take together
POLL_SECONDS = 0.005  # for which one replica is waited for, before the others are looked at again
_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")

log = logging.getLogger("batchline")


def start_engine(options: EngineOptions, step_seconds: float, form_seconds: float) -> "Group | Replicas":
    """Start one group, or several replicas, of ranks that are all on this machine."""
    count = options.replicas or automatic_replicas(options)
    if count == 1:
        return Group(options, step_seconds, Rendezvous(options, form_seconds))
    return Replicas(options, count, step_seconds, form_seconds)


def automatic_replicas(options: EngineOptions) -> int:
    """Choose the number of replicas. It is one if the ranks may get a GPU, or the options divide the machine."""
    has_driver = sys.platform != "linux" or any(map(os.path.exists, _GPU_DRIVERS))
    may_have_gpu = options.device == "auto" and has_driver
    is_divided = options.threads or options.kv_cache or options.pipeline * options.tensor > 1
    if options.device not in ("auto", "cpu") or may_have_gpu or is_divided:
        return 1
    cores = processor.usable_cores()
    nodes = processor.nodes()
    if cores <= min(node.cores for node in nodes):
        return math.ceil(cores / WIDEST_RANK)
    return len(nodes) * math.ceil(cores / len(nodes) / WIDEST_RANK)


@dataclass(frozen=True, slots=True)
class _Placed:
    """Say which replica has an unfinished row, and how much it adds to that one's load."""

    replica: int
    tokens: int


class Replicas(EngineClient):
    """Own the groups, and know which one has each row. When one of them crashes, all lose their rows.

    Unless the options state their number, they become fewer for good once a model is too large for so many copies.
    """

    def __init__(self, options: EngineOptions, count: int, step_seconds: float, form_seconds: float) -> None:
        self.options = options
        self._step_seconds = step_seconds
        self._form_seconds = form_seconds
        self._memory = MEMORY_SHARE * free_memory()
        self._wanted = count  # once it is less than the groups, the next `poll` starts them afresh
        self._preloaded: list[Checkpoint] = []
        self._profile: str | None = None
        self._tokens_before = 0  # of groups that have been closed
        self._polled = 0
        self._start()

    def _start(self) -> None:
        options = replace(self.options, replicas=self._wanted)
        self.groups = [
            Group(options, self._step_seconds, Rendezvous(options, self._form_seconds, replica))
            for replica in range(self._wanted)
        ]
        self._rows: dict[int, _Placed] = {}
        self._loads = [0] * self._wanted  # in tokens
        self.set_profile(self._profile)
        for group in self.groups:
            for model in self._preloaded:
                group.preload(model)

    @property
    def status(self) -> EngineStatus:
        statuses = [group.status for group in self.groups]
        loaded = {model.fingerprint: model for status in statuses for model in status.loaded}
        preparing = {model.fingerprint: model for status in statuses for model in status.preparing}
        seconds = zip_longest(*(status.stage_seconds for status in statuses), fillvalue=0.0)
        uses = [status.kv_cache_use for status in statuses if status.kv_cache_use is not None]
        return replace(
            max(statuses, key=lambda status: (status.is_running, bool(status.model))),
            device=statuses[0].device if all(status.device for status in statuses) else None,
            kernel_work=next(filter(None, (status.kernel_work for status in statuses)), None),
            loaded=list(loaded.values()),
            preparing=list(preparing.values()),
            tokens=self._tokens_before + sum(status.tokens for status in statuses),
            replicas=len(statuses),
            stage_seconds=tuple(map(fmean, seconds)),
            kv_cache_use=fmean(uses) if uses else None,
        )

    def precision(self, model: Checkpoint) -> str:
        return self.groups[0].precision(model)

    def wait_for_device(self) -> None:
        for group in self.groups:
            group.wait_for_device()

    def add(self, model: Checkpoint, requests: list[Request]) -> None:
        """Level the loads, with runs of adjacent rows, since those are the ones that share prefixes."""
        if not self._has_room_for(model):
            return
        sizes = [backlog_tokens(request) for request in requests]
        level = (sum(self._loads) + sum(sizes)) / len(self.groups)
        shares: list[list[Request]] = [[] for _ in self.groups]
        replica = None
        for request, tokens in zip(requests, sizes, strict=True):
            if replica is None or self._loads[replica] >= level:
                replica = self._loads.index(min(self._loads))
            shares[replica].append(request)
            self._rows[request.id] = _Placed(replica, tokens)
            self._loads[replica] += tokens
        for group, share in zip(self.groups, shares, strict=True):
            if share:
                group.add(model, share)

    def abort(self, ids: Iterable[int]) -> None:
        shares: list[list[int]] = [[] for _ in self.groups]
        for row in ids:
            if row in self._rows:
                shares[self._forget(row)].append(row)
        for group, share in zip(self.groups, shares, strict=True):
            if share:
                group.abort(share)

    def poll(self, timeout: float) -> list[Result]:
        if self._wanted < len(self.groups):
            raise self._start_fewer()
        try:
            for _ in range(max(math.ceil(timeout / POLL_SECONDS), 1)):
                for asked in range(1, len(self.groups) + 1):
                    self._polled = (self._polled + 1) % len(self.groups)
                    wait = min(timeout, POLL_SECONDS) if asked == len(self.groups) else 0
                    if results := self._take(self._polled, wait):
                        return results
        except Crash:
            self.abort(list(self._rows))
            raise
        return []

    def prepare(self, model: Checkpoint) -> None:
        if self._has_room_for(model):
            for group in self.groups:
                group.prepare(model)

    def preload(self, model: Checkpoint) -> None:
        self._preloaded.append(model)
        if self._has_room_for(model):
            for group in self.groups:
                group.preload(model)

    def rebalance(self) -> None:
        for group in self.groups:
            group.rebalance()

    def regrow(self) -> None:
        for group in self.groups:
            group.regrow()

    def rest(self) -> None:
        for group in self.groups:
            group.rest()

    def set_profile(self, mode: str | None) -> None:
        """Profile only the first group, since a trace has one line for each rank of a group."""
        self._profile = mode
        self.groups[0].set_profile(mode)

    def take_recorded(self) -> list[Recorded]:
        return self.groups[0].take_recorded()

    def close(self) -> None:
        for group in self.groups:
            group.close()

    def _take(self, replica: int, timeout: float) -> list[Result]:
        """Take a replica's results, less those of rows that were aborted there and may have gone to another."""
        results = []
        for result in self.groups[replica].poll(timeout):
            if (placed := self._rows.get(result["id"])) and placed.replica == replica:
                self._forget(result["id"])
                results.append(result)
        return results

    def _forget(self, row: int) -> int:
        placed = self._rows.pop(row)
        self._loads[placed.replica] -= placed.tokens
        return placed.replica

    def _has_room_for(self, model: Checkpoint) -> bool:
        if not self.options.replicas:
            fitting = max(int(self._memory / _most_bytes(model)), 1)
            if fitting < self._wanted:
                self._wanted = fitting - fitting % len(processor.nodes()) or fitting
        return self._wanted == len(self.groups)

    def _start_fewer(self) -> Crash:
        cause = f"a model is too large for {len(self.groups)} replicas"
        log.info("%s; starting again with %d", cause, self._wanted)
        self._tokens_before = self.status.tokens
        self.close()
        self._start()
        return Crash(cause, loaded=False, shrunk=True)


def _most_bytes(model: Checkpoint) -> int:
    """Return the most that a model's weights can take in one replica, which may widen them to float32."""
    with suppress(OSError):  # loading it will say what is wrong
        return 2 * sum(path.stat().st_size for path in model.runs_on.stamps) + 1
    return 1
