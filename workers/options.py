"""What a worker is started with."""

import os
import secrets
import socket
from dataclasses import dataclass, field

from ..engine.options import EngineOptions


def _new_id() -> str:
    return f"{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(2)}"


@dataclass(frozen=True)
class HostOptions:
    """What a host brings to a group that spans several."""

    ranks: int = 1
    interface: str | None = None
    throughput: float | str = "auto"  # or "eval"
    layers: tuple[int, int] | None = None  # an end of -1 is the model's own
    max_layers: int | None = None


@dataclass(frozen=True)
class WorkerOptions:
    engine: EngineOptions
    queues: tuple[str, ...] = ("default",)
    only: str | None = None  # the one job that `run` works on
    preload: tuple[str, ...] = ()
    idle_command: str | None = None
    idle_grace: float = 10
    id: str = field(default_factory=_new_id)
