"""Say all that a worker knows of whatever computes its rows: a group of ranks, or another engine's server."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from ..engine.requests import Request, Result
from ..engine.requests.tasks import TASKS, Task
from ..models.checkpoints.files import Checkpoint
from ..models.errors import ModelError
from .rank.messages import Recorded

if TYPE_CHECKING:  # a group of ranks must load without the database's libraries
    from ..jobs.queue.declines import Blame
    from ..jobs.queue.worker_state import Layers, Member, Role


class Crash(Exception):
    """Say that the engine has lost every row that it held, and is starting again."""

    def __init__(self, cause: str, loaded: bool, shrunk: bool, worker_lacks: bool = False) -> None:
        super().__init__(cause)
        self.loaded = loaded  # the model had loaded, so a row may be to blame
        self.shrunk = shrunk  # memory ran out, and the batch is now smaller
        self.worker_lacks = worker_lacks  # memory, a driver or a compiler, which another worker may have


class Unloadable(ModelError):
    """Say that the engine cannot load a model, and has dropped its rows."""

    def __init__(self, cause: str, model: Checkpoint, blames: "Blame" = "work") -> None:
        super().__init__(cause)
        self.model = model
        self.blames: Blame = blames  # which decides whether and when the rows fail: see `Decline`


@dataclass(frozen=True)
class Standing:
    """Hold a worker's place among the hosts that share one engine. The defaults are those of a worker on its own."""

    role: "Role" = "leader"
    leads: bool = True  # this worker takes the jobs
    waiting: str | None = None  # why it is in no formation
    leader_busy: bool = False  # for a worker that does not lead: the one that does has a job
    group: str | None = None
    member: "Member | None" = None
    speeds: list[float] | None = None  # of this host's ranks, in GFLOP/s
    layers_of: "dict[str, Layers]" = field(default_factory=dict)  # by member


@dataclass(frozen=True)
class EngineStatus:
    """Describe an engine at one moment. It never changes, so any thread may read it."""

    standing: Standing
    device: str | None  # None until the engine is ready for rows
    kernel_work: str | None  # what it is doing to its kernels, on a machine's or a model's first run
    model: Checkpoint | None  # the one that runs, or is loading in order to
    layers: "Layers | None"  # that model's, once it has loaded
    loaded: list[Checkpoint]  # all that are ready to run
    preparing: list[Checkpoint]  # those on their way there
    tokens: int  # generated so far
    replicas: int = 1  # each of which needs a backlog of rows
    # It keeps so many devices at work, on all hosts. A host's processors are one, which replicas share.
    devices: float = 1
    stage_seconds: tuple[float, ...] = ()  # that each stage has computed for so far, if the engine says
    kv_cache_use: float | None = None  # as of its last step
    trouble: str | None = None  # what its rows have been waiting for, if that has been long

    @property
    def is_running(self) -> bool:
        """Say whether the engine's model has loaded."""
        return bool(self.model and self.has_loaded(self.model))

    def has_loaded(self, model: Checkpoint) -> bool:
        """Say whether a model is loaded. An adapter counts as loaded with its base."""
        return any(loaded.fingerprint == model.runs_on.fingerprint for loaded in self.loaded)


class EngineClient(Protocol):
    """Take models and rows, and give results. Nothing but `poll` waits, and only `poll` raises.

    One thread uses it at a time, though any may read `status` and `precision`.
    """

    tasks: frozenset[type[Task]] = TASKS  # that it can do. It is never given a request for any other
    max_context: int | None = None  # in tokens, if it fails longer rows whatever their model takes

    @property
    def status(self) -> EngineStatus: ...

    def precision(self, model: Checkpoint) -> str:
        """Name all that this engine's settings change in the model's results."""
        ...

    def add(self, model: Checkpoint, requests: list[Request]) -> None:
        """Give a ready engine rows. They run once their model has loaded, and no other has a more urgent row."""

    def abort(self, ids: Iterable[int]) -> None:
        """Stop computing some rows. A result may still come for one that had already finished."""

    def poll(self, timeout: float) -> list[Result]:
        """Return some rows that have finished, or none if no more are waiting. Raises Crash or Unloadable."""
        ...

    def prepare(self, model: Checkpoint) -> None:
        """Load a model in the background, if there is room."""

    def preload(self, model: Checkpoint) -> None:
        """Prepare a model now, and again whenever the engine has started afresh."""

    def rebalance(self) -> None:
        """Split the running model again, if its stages are uneven, since this is a good moment."""

    def regrow(self) -> None:
        """Forget that memory ran out, since the next job may need less."""

    def rest(self) -> None:
        """Leave the device to another program, until the next row."""

    def set_profile(self, mode: str | None) -> None:
        """Record a profile from the next rows that are added, or stop with None."""

    def take_recorded(self) -> list[Recorded]:
        """Return what has been recorded since the last call."""
        ...

    def close(self) -> None: ...
