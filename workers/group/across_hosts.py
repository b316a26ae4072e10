"""Give every rendezvous across hosts this host's speeds, its limits, and its own copy of each model."""

import hashlib
import json
import os
import socket
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ...engine.options import EngineOptions
from ...models.checkpoints.files import Checkpoint
from ...models.errors import ModelError
from ...models.splitting.placement import Seat
from ..fetching import Fetcher
from ..options import HostOptions
from ..rank.messages import Locate, Located, Open, Opened
from .rendezvous import Rendezvous


@dataclass(frozen=True)
class ThisHost:
    """Hold what a host has of its own, when it meets others."""

    name: str
    options: HostOptions
    home: Path
    fetcher: Fetcher
    form_seconds: float
    silence: float  # seconds after which another host counts as gone


class AcrossHosts(Rendezvous):
    """Own the speeds of this host's ranks, which are measured once and kept in a file under its home."""

    def __init__(self, options: EngineOptions, host: ThisHost, first_local_rank: int = 0) -> None:
        super().__init__(options, host.form_seconds)
        self.ranks = host.options.ranks
        self.fetcher = host.fetcher
        self._host = host
        self._first_local_rank = first_local_rank  # other workers' ranks may share the machine
        self._speeds: list[float] | None = None
        self._lacks: str | None = None  # why it could not serve the last model that it was asked for

    def opening(self, index: int) -> Open:
        return replace(super().opening(index), speed=self._known_speed(index), seat=self._seat(index))

    def _known_speed(self, index: int) -> float | None:
        throughput = self._host.options.throughput
        if isinstance(throughput, float):
            return throughput
        if not self._speeds and throughput == "auto":
            with suppress(OSError, ValueError):
                self._speeds = json.loads(self._speeds_file().read_text())
        return self._speeds[index] if self._speeds else None

    def _seat(self, index: int) -> Seat:
        """Seat a rank. The host's --layers bind its first and last ranks, and its stages share its --max-layers."""
        limits = self._host.options
        begin, end = limits.layers or (None, None)
        stage = index // self._options.tensor
        stages = (self.ranks - 1) // self._options.tensor + 1
        return Seat(
            begin=begin if index == 0 else None,
            end=end if index == self.ranks - 1 else None,
            most=(limits.max_layers + stage) // stages if limits.max_layers else None,
        )

    def _remember_speeds(self, opened: list[Opened]) -> None:
        if self._speeds:
            return
        self._speeds = [rank.speed for rank in opened]
        if not isinstance(self._host.options.throughput, float):
            with suppress(OSError):
                self._speeds_file().parent.mkdir(parents=True, exist_ok=True)
                self._speeds_file().write_text(json.dumps(self._speeds))

    def _speeds_file(self) -> Path:
        """Name the file of speeds by a hash of all that a rank's speed depends on."""
        cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
        cards = os.environ.get("CUDA_VISIBLE_DEVICES")
        options = self._options
        setting = [socket.gethostname(), cores, cards, self.ranks, self._first_local_rank]
        setting += [options.device, options.threads, options.dtype, options.quantize]
        return self._host.home / "speeds" / hashlib.sha256(json.dumps(setting).encode()).hexdigest()

    def locate(self, asked: Locate, reply: Callable[[Located], None]) -> None:
        """Fetch a model for a rank, and then reply from another thread."""

        def refuse(reason: str) -> None:
            self._lacks = reason
            reply(Located(asked.number, error=f"{self._host.name} is refused: {reason}"))

        def fetched(future: Future[Checkpoint]) -> None:
            try:
                model = future.result()
            except ModelError as error:
                refuse(f"it cannot load {asked.name}: {error}")
                return
            if model.fingerprint != asked.fingerprint:
                refuse(f"its files of {asked.name} differ from the leader's")
                return
            self._lacks = None
            reply(Located(asked.number, folder=str(model.folder)))

        if self._host.fetcher.allows(asked.name):
            self._host.fetcher.named(asked.name, asked.commit).checkpoint.add_done_callback(fetched)
        else:
            refuse(f"its --allow-model does not cover {asked.name}")
