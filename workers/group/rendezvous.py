"""Tell the ranks of a group their numbers, and where to find each other."""

import shutil
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass

from ...engine.options import EngineOptions
from ..engine_client import Standing
from ..rank.messages import Join, Locate, Located, Open, Opened, Store

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


@dataclass(frozen=True)
class Fault:
    """Say why a group's ranks must start again."""

    cause: str
    out_of_memory: bool = False
    ours: bool = True  # it began on this host


class Rendezvous:
    """Bring together ranks that are all on this host. Subclasses do the same across hosts.

    It outlives the ranks. For each start of them it is asked for `opening`, then for `join` until it answers, and
    then for `fault` until `end`.
    """

    depends_on_others = False  # if so, ranks that open but never form are not this host's fault

    def __init__(self, options: EngineOptions, form_seconds: float = 60, replica: int = 0) -> None:
        self._replica = replica
        self.ranks = options.pipeline * options.tensor  # on this host
        self._size = self.ranks  # of the whole group
        self._options = options
        self._form_seconds = form_seconds
        self._folder: str | None = None

    def standing(self, layers: list[list[int]] | None) -> Standing:
        """Describe this host's place, given each stage's layers if a model is running. Any thread may call it."""
        return Standing()

    def count_devices(self, opened: list[Opened]) -> float:
        """Count the group's devices, taking the ranks of other hosts to share theirs as this host's do."""
        return sum(1 / rank.sharers for rank in opened) * self._size / self.ranks

    def opening(self, index: int) -> Open:
        """Return what one of this host's ranks is told as it starts."""
        local_ranks = (self._options.replicas or 1) * self.ranks
        return Open(self._options, self._replica * self.ranks + index, local_ranks)

    def join(self, opened: list[Opened]) -> list[Join] | None:
        """Return what to tell each rank next, given what each said on taking its device. None means not yet."""
        self._folder = tempfile.mkdtemp(prefix="batchline-")
        return self._joinings(0, Store(file=f"{self._folder}/store"), LOOPBACK, silence=None)

    def _joinings(self, first: int, store: Store, interface: str | None, silence: float | None) -> list[Join]:
        return [
            Join(rank, self._size, store, self._form_seconds, interface, silence, on_leaders_host=first == 0)
            for rank in range(first, first + self.ranks)
        ]

    def clean_up(self) -> None:
        """Remove what the ranks met at, once they have formed or never will."""
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def fault(self) -> Fault | None:
        """Return a reason to start again that the ranks cannot see for themselves."""

    def end(self, fault: Fault) -> None:
        """Note that the ranks have been stopped, and are about to start again."""

    def locate(self, asked: Locate, reply: Callable[[Located], None]) -> None:
        """Find this host's copy of a model, for a rank that is away from the leader's host."""
