"""What a server is started with."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ServerOptions:
    queue: str
    priority: int  # of direct requests
    model: str | None  # for requests that name none
    timeout: float  # of a direct request
    max_pending: int
    max_upload: int
