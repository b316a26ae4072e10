"""Decide how many groups a machine runs, each with its own copy of the model, and start them.

A rank's threads wait for each other five times in every layer, and for Python between steps, so a very wide rank is
mostly idle. One that spans NUMA nodes also reads half of its weights from afar.
"""

import logging
import math
import os
import sys
from contextlib import suppress
from dataclasses import replace

from ...engine.options import EngineOptions
from ...engine.requests import Request, Result
from ...models.checkpoints.files import Checkpoint
from ...models.hardware import processor
from ...models.hardware.host_memory import free_memory
from ..engine_client import Crash, EngineStatus
from ..engines.replicas import Replicas
from .group import Group
from .rendezvous import Rendezvous

WIDEST_RANK = 16  # threads, where the number of replicas is left to us
MEMORY_SHARE = 0.3  # of what is free at the start, that such replicas' copies of one model may take together
_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")

log = logging.getLogger("batchline")


def start_groups(options: EngineOptions, step_seconds: float, form_seconds: float) -> "Group | GroupReplicas":
    """Start one group, or several replicas, of ranks that are all on this machine."""
    count = options.replicas or automatic_replicas(options)
    if count == 1:
        return Group(options, step_seconds, Rendezvous(options, form_seconds))
    return GroupReplicas(options, count, step_seconds, form_seconds)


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


class GroupReplicas(Replicas[Group]):
    """Own the groups of one machine.

    Unless the options state their number, they become fewer for good once a model is too large for so many copies.
    """

    def __init__(self, options: EngineOptions, count: int, step_seconds: float, form_seconds: float) -> None:
        self.options = options
        self._step_seconds = step_seconds
        self._form_seconds = form_seconds
        self._memory = MEMORY_SHARE * free_memory()
        self._wanted = count  # once it is less than the groups, the next `poll` starts them afresh
        self._preloaded: list[Checkpoint] = []
        self._tokens_before = 0  # of groups that have been closed
        super().__init__(self._start())

    def _start(self) -> list[Group]:
        options = replace(self.options, replicas=self._wanted)
        return [
            Group(options, self._step_seconds, Rendezvous(options, self._form_seconds, replica))
            for replica in range(self._wanted)
        ]

    @property
    def status(self) -> EngineStatus:
        status = super().status
        return replace(status, tokens=self._tokens_before + status.tokens)

    def wait_for_device(self) -> None:
        for group in self.engines:
            group.wait_for_device()

    def add(self, model: Checkpoint, requests: list[Request]) -> None:
        if self._has_room_for(model):
            super().add(model, requests)

    def poll(self, timeout: float) -> list[Result]:
        if self._wanted < len(self.engines):
            raise self._start_fewer()
        return super().poll(timeout)

    def prepare(self, model: Checkpoint) -> None:
        if self._has_room_for(model):
            super().prepare(model)

    def preload(self, model: Checkpoint) -> None:
        self._preloaded.append(model)
        if self._has_room_for(model):
            super().preload(model)

    def _has_room_for(self, model: Checkpoint) -> bool:
        if not self.options.replicas:
            fitting = max(int(self._memory / _most_bytes(model)), 1)
            if fitting < self._wanted:
                self._wanted = fitting - fitting % len(processor.nodes()) or fitting
        return self._wanted == len(self.engines)

    def _start_fewer(self) -> Crash:
        cause = f"a model is too large for {len(self.engines)} replicas"
        log.info("%s; starting again with %d", cause, self._wanted)
        self._tokens_before = self.status.tokens
        self.close()
        self._use(self._start())
        for model in self._preloaded:
            super().preload(model)
        return Crash(cause, loaded=False, shrunk=True)


def _most_bytes(model: Checkpoint) -> int:
    """Return the most that a model's weights can take in one replica, which may widen them to float32."""
    with suppress(OSError):  # loading it will say what is wrong
        return 2 * sum(path.stat().st_size for path in model.runs_on.stamps) + 1
    return 1
