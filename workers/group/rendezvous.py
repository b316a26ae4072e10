"""How the ranks of a group learn their numbers, and where to find each other."""

import hashlib
import json
import os
import shutil
import socket
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ...engine.options import EngineOptions
from ...models.checkpoints.files import Checkpoint
from ...models.errors import ModelError
from ...storage.errors import BatchlineError
from ..fetching import Fetcher
from ..options import HostOptions

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


class Fault(NamedTuple):
    cause: str
    out_of_memory: bool = False
    ours: bool = True  # it began on this host


class Rendezvous:
    """Ranks that are all on this host."""

    role = "leader"  # or "member", "spare", "refused" or "waiting"
    leads = True  # this worker takes the jobs
    patient = False  # it is no fault of this host's if the ranks do not form
    busy = False  # for a worker that does not lead: the one that does has a job
    waiting: str | None = None  # for what

    def __init__(self, options: EngineOptions, form_seconds: float = 60) -> None:
        self.ranks, self._form_seconds = options.pipeline * options.tensor, form_seconds
        self._folder: str | None = None

    def opening(self, index: int) -> dict[str, Any]:
        """What one of this host's ranks is told as it starts."""
        return {"local": [index, self.ranks], "speed": 1.0, "seat": {}, "listen": None}

    def places(self, opened: list[dict[str, Any]]) -> list[dict[str, Any]] | None:
        """Given what each rank said on taking its device: what to tell it next, or None for not yet."""
        self._folder = tempfile.mkdtemp(prefix="batchline-")
        return self._places(0, self.ranks, {"file": f"{self._folder}/store"}, LOOPBACK, None)

    def _places(
        self, first: int, size: int, meeting: dict[str, Any], interface: str | None, silence: float | None
    ) -> list[dict[str, Any]]:
        shared = {"size": size, "meeting": meeting, "interface": interface, "silence": silence}
        shared |= {"form_seconds": self._form_seconds, "elsewhere": first > 0}
        return [shared | {"rank": first + index} for index in range(self.ranks)]

    def tidy(self) -> None:
        """The ranks have formed, or never will."""
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def fault(self) -> Fault | None:
        """Why the ranks must start again, where they could not know."""

    def end(self, fault: Fault) -> None:
        """The ranks have been stopped, and are about to start again."""

    def locate(self, asked: dict[str, Any], reply: Callable[[dict[str, Any]], None]) -> None:
        """Only ranks away from the leader's host ask."""

    def state(self, layers: list[list[int]] | None) -> dict[str, Any]:
        """For the roster."""
        return {"role": self.role}


@dataclass(frozen=True)
class Local:
    """What a host has of its own, when it meets others."""

    name: str
    options: HostOptions
    home: Path
    fetcher: Fetcher
    form_seconds: float
    silence: float


class AcrossHosts(Rendezvous):
    def __init__(self, options: EngineOptions, local: Local) -> None:
        super().__init__(options, local.form_seconds)
        self.ranks, self._size = local.options.ranks, options.pipeline * options.tensor
        self._options, self._local = options, local
        self._speeds: list[float] | None = None
        self.lacks: str | None = None  # why it could not serve the last model that it was asked for

    def _speed_note(self) -> Path:
        cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
        options, cards = self._options, os.environ.get("CUDA_VISIBLE_DEVICES")
        setting = [socket.gethostname(), cores, cards, self.ranks, self.opening_index()]
        setting += [options.device, options.threads, options.dtype, options.quantize]
        return self._local.home / "speeds" / hashlib.sha256(json.dumps(setting).encode()).hexdigest()

    def opening_index(self) -> int:
        """Of this worker's first rank, among those on its machine."""
        return 0

    def opening(self, index: int) -> dict[str, Any]:
        host = self._local.options
        if not self._speeds and host.throughput == "auto":
            with suppress(OSError, ValueError):
                self._speeds = json.loads(self._speed_note().read_text())
        speed = (
            host.throughput if isinstance(host.throughput, float) else self._speeds and self._speeds[index]
        )
        stages, stage = -(-self.ranks // self._options.tensor), index // self._options.tensor
        begin, end = host.layers or (None, None)
        seat = {
            "begin": begin if index == 0 else None,
            "end": end if index == self.ranks - 1 else None,
            "most": host.max_layers and (host.max_layers + stage) // stages,
        }
        return super().opening(index) | {"speed": speed, "seat": seat}

    def _remember(self, opened: list[dict[str, Any]]) -> None:
        if not self._speeds:
            self._speeds = [one["speed"] for one in opened]
            if not isinstance(self._local.options.throughput, float):
                with suppress(OSError):
                    self._speed_note().parent.mkdir(parents=True, exist_ok=True)
                    self._speed_note().write_text(json.dumps(self._speeds))

    def locate(self, asked: dict[str, Any], reply: Callable[[dict[str, Any]], None]) -> None:
        def answer(folder: Path | None, lacks: str | None) -> None:
            self.lacks = lacks
            found = {"error": f"{self._local.name} is refused: {lacks}"} if lacks else {"folder": str(folder)}
            reply(found | {"number": asked["number"]})

        def fetched(future: Future[Checkpoint]) -> None:
            try:
                same = future.result().fingerprint == asked["fingerprint"]
                answer(
                    future.result().folder, None if same else f"its files of {name} differ from the leader's"
                )
            except ModelError as error:
                answer(None, f"it cannot load {name}: {error}")

        if self._local.fetcher.allows(name := asked["name"]):
            self._local.fetcher.named(name, asked["commit"]).checkpoint.add_done_callback(fetched)
        else:
            answer(None, f"its --allow-model does not cover {name}")


class Dismissed(Exception):
    """The first rank has gone, so the launch is over."""


class Launched(AcrossHosts):
    """One rank of those that torchrun started. Starting them again is torchrun's job."""

    VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")

    def __init__(self, options: EngineOptions, local: Local) -> None:
        super().__init__(options, local)
        self._rank = int(os.environ["RANK"])
        self._address = [os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])]
        self._neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self.leads = not self._rank

    def opening_index(self) -> int:
        return int(os.environ.get("LOCAL_RANK", 0))

    def opening(self, index: int) -> dict[str, Any]:
        hosts = self.leads and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        opening = super().opening(index) | {"local": [self.opening_index(), self._neighbours]}
        opening |= {"speed": 1.0} if self._neighbours == self._size else {}
        return opening | {"listen": self._address if hosts else None}

    def places(self, opened: list[dict[str, Any]]) -> list[dict[str, Any]] | None:
        prefix = f"batchline/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        meeting = {"address": self._address, "prefix": prefix}
        if self._neighbours == self._size:
            return self._places(self._rank, self._size, meeting, LOOPBACK, None)
        self._remember(opened)
        return self._places(
            self._rank, self._size, meeting, self._local.options.interface, self._local.silence
        )

    def end(self, fault: Fault) -> None:
        if self.leads or fault.ours:
            raise BatchlineError(
                f"{fault.cause}. The finished rows are saved, and the same command goes on from them."
            )
        raise Dismissed
