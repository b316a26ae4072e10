"""Define what a worker and its ranks say to each other. Each message is one line of JSON on a pipe.

A rank starts in four steps: it hears `Open`, says `Opened`, hears `Join`, and says `Ready`. After that only the
group's first rank gets commands, and the others follow it round the ring.
"""

from dataclasses import dataclass, field
from typing import Any

from ...engine.codec import Codec
from ...engine.events import EngineLoad, ModelEvent
from ...engine.options import EngineOptions, Model
from ...engine.requests import Request, Result
from ...models.splitting.placement import Seat

Address = tuple[str, int]


@dataclass(frozen=True)
class Open:
    """Take a device."""

    options: EngineOptions
    local_rank: int  # among the ranks on this machine, which share its cores and GPUs
    local_ranks: int
    speed: float | None = 1.0  # in GFLOP/s, or None to measure it
    seat: Seat = field(default_factory=Seat)  # which layers it may take
    listen: Address | None = None  # serve a torch.distributed store here. Port 0 takes any.


@dataclass(frozen=True)
class Store:
    """Name the torch.distributed store at which ranks meet: a file on one host, or else an address."""

    file: str | None = None
    address: Address | None = None
    prefix: str = ""  # of this formation's keys


@dataclass(frozen=True)
class Join:
    """Meet the other ranks."""

    rank: int
    size: int
    store: Store
    form_seconds: float
    interface: str | None
    silence: float | None  # seconds after which a rank on another host counts as gone
    on_leaders_host: bool


@dataclass(frozen=True)
class AddRows:
    """Run these rows, once their model has loaded and no other model has a more urgent row."""

    model: Model
    requests: list[Request]
    adapter: Model | None = None  # of that model, which all these rows take


@dataclass(frozen=True)
class AbortRows:
    """Give these rows no result."""

    ids: list[int]


@dataclass(frozen=True)
class PrepareModel:
    """Load a model in the background, if there is room."""

    model: Model


@dataclass(frozen=True)
class DropModel:
    """Unload a model, and forget its rows."""

    key: str


@dataclass(frozen=True)
class Rebalance:
    """Split the running model again, if its stages' measured speeds call for it."""


@dataclass(frozen=True)
class Rest:
    """Give a GPU's memory back, until the next row."""


@dataclass(frozen=True)
class SetProfile:
    """Record the steps from now on, as `--profile` asks, or stop with None."""

    mode: str | None


@dataclass(frozen=True)
class Located:
    """Answer `Locate` with the model's folder on this host, or with why there is none to use."""

    number: int
    folder: str | None = None
    error: str | None = None


@dataclass(frozen=True)
class Beat:
    """Say that the rank's process is alive, twice a second from its start."""

    pid: int
    stuck_for: float  # seconds spent on its present piece of work
    loading: bool  # that work is starting up or loading a model, which may take longer than a step


@dataclass(frozen=True)
class Opened:
    """Say that the rank has its device."""

    device: str
    speed: float
    port: int | None  # of the store that it serves
    capability: int | None = None  # of an NVIDIA card
    why_plain: str | None = None  # if it cannot use the tuned kernels
    sharers: int = 1  # the ranks of its host that have the same device


@dataclass(frozen=True)
class Choosing:
    """Say how many of its contests between kernels a rank has held, at a model's first load on its device."""

    done: int
    total: int


@dataclass(frozen=True)
class Ready:
    """Say that the rank has met the others."""


@dataclass(frozen=True)
class Results:
    """Carry the rows that have finished, and the count of tokens generated since the last such message."""

    results: list[Result]
    tokens: int
    load: EngineLoad | None = None


@dataclass(frozen=True)
class Recorded:
    """Carry part of a profile."""

    events: list[dict[str, Any]]  # in Chrome's trace format
    table: str | None  # torch's summary of one step


@dataclass(frozen=True)
class Locate:
    """Ask the rank's own worker where a model's files are, on a host other than the leader's."""

    number: int
    name: str
    commit: str | None
    fingerprint: str


@dataclass(frozen=True)
class Fatal:
    """Say that the rank cannot work here, and that starting it again would not help."""

    cause: str


@dataclass(frozen=True)
class Crashed:
    """Say that the rank met an error that it did not expect, and is ending."""

    cause: str
    out_of_memory: bool


@dataclass(frozen=True)
class LostPeer:
    """Say that another rank is gone, so this one is ending too."""


@dataclass(frozen=True)
class Exited:
    """Say that the rank's process has ended. The fork server sends it, being its parent."""

    cause: str
    killed: bool = False  # by SIGKILL


_Work = AddRows | AbortRows | PrepareModel | DropModel | Rebalance | Rest | SetProfile
Command = Open | Join | Located | _Work
_Starting = Opened | Choosing | Ready
Event = Beat | _Starting | Results | Recorded | Locate | Fatal | Crashed | LostPeer | Exited | ModelEvent
COMMANDS = Codec[Command](Command)
EVENTS = Codec[Event](Event)
