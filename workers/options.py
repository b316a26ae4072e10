"""What a worker is started with."""

import os
import secrets
import socket
from dataclasses import dataclass, field

from ..engine.options import EngineOptions


def _new_id() -> str:
    return f"{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(2)}"


@dataclass(frozen=True)
class WorkerOptions:
    engine: EngineOptions
    queues: tuple[str, ...] = ("default",)
    allowed_models: tuple[str, ...] = ()  # patterns; none allows every model
    only: str | None = None  # the one job that `run` works on
    id: str = field(default_factory=_new_id)
