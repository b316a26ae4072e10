"""Hold what a worker says of itself in the roster. The fields' names are the keys of the JSON in `workers.state`."""

from dataclasses import dataclass, field
from typing import Literal

Role = Literal["leader", "member", "spare", "waiting", "refused"]
Layers = list[list[int]]  # for each stage, its first layer and the one after its last
# The versions and flags on which a group's members must agree.
Terms = dict[str, str | int | list[str] | None]


@dataclass(frozen=True)
class Departure:
    """Say why a member's ranks left a formation, for the other members to read."""

    ticket: str | None
    cause: str
    out_of_memory: bool


@dataclass(frozen=True)
class Member:
    """Say what a worker brings to a group that spans hosts."""

    ranks: int
    since: float  # when it started. The oldest members are preferred.
    terms: Terms
    id: str = ""
    pin: tuple[int, int] | None = None  # its --layers
    address: tuple[str, int] | None = None  # of its first rank's store
    ticket: str | None = None  # new for each start of its ranks, and good for one formation
    epoch: int | None = None  # the number of the formation that it is in
    lacks: str | None = None  # why it could not serve the last model that it was asked for
    departure: Departure | None = None


@dataclass(frozen=True)
class WorkerState:
    """Describe one worker, as of its last heartbeat."""

    id: str
    group: str  # its own id, unless it was given --group
    queues: list[str]
    role: Role = "leader"
    only: str | None = None  # the one job that `run` works on
    activity: str = "idle"  # to follow the words "the worker is"
    problem: str | None = None  # an outage that it is waiting out
    jobs: list[str] = field(default_factory=list)  # of which it holds shards, or is about to
    priority: int | None = None  # the highest among the shards that it holds
    model: str | None = None  # the one that has its ranks
    precision: str | None = None
    layers: Layers | None = None
    models: list[str] = field(default_factory=list)  # all that are loaded
    tokens_per_second: float = 0.0
    busy: list[float] | None = None  # the share of the last seconds in which each stage computed
    kv_cache_use: float | None = None  # the share of the running model's pages that rows hold
    # The process id in `id` means something only within this.
    machine: list[str | int] = field(default_factory=list)
    member: Member | None = None
    speeds: list[float] | None = None  # of a member's ranks, in GFLOP/s
    layers_of: dict[str, Layers] = field(default_factory=dict)  # each member's, which only a leader knows

    def serves(self, queue: str, job_id: str, foreground: bool) -> bool:
        """Say whether the worker would look at a job. One in the foreground belongs to `run`."""
        if self.role in ("member", "spare"):
            return False
        if self.only:
            return self.only == job_id
        return queue in self.queues and not foreground
