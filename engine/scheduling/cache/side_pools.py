"""Keep the pools that stand beside the pages, and find where a prefix can be shared in spite of them.

A page keeps its keys for as long as anybody might share it. A recurrent state, or a window, moves on with its sequence.
So those are kept only at forks: the ends of the prefixes that other sequences have too.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import Protocol

from ....models.cache_sizes import CacheSizes
from ....models.step import PAGE
from ..plans import Chunk, Plan, Sequence
from .pages import Page
from .states import States
from .windows import WindowPages


class SidePool(Protocol):
    """Define a pool for the scheduler. `shared` is the pages that a sequence starts with, and a fork a page count."""

    def begin_step(self) -> None:
        """Let go of what only the last step needed."""

    def can_resume(self, shared: list[Page]) -> bool: ...

    def is_ready(self, shared: list[Page]) -> bool:
        """Tell whether a sequence can resume after the shared pages in this very step."""
        ...

    def has_room(self, sequence: Sequence, shared: list[Page], forks: list[int]) -> bool: ...

    def admit(self, sequence: Sequence, shared: list[Page], forks: list[int]) -> None: ...

    def can_branch(self) -> bool: ...

    def open_branch(self, owner: Sequence, branch: Sequence) -> None:
        """Admit a branch that starts at the end of its owner's prompt. It is released as any sequence is."""

    def reach(self, sequence: Sequence, end: int) -> int:
        """Return how far towards `end` a sequence's next chunk may go, which is at least to the end of a page."""
        ...

    def add_chunk(self, plan: Plan, chunk: Chunk) -> None:
        """Make room for a chunk. It is not called for a decoded token in the same page as the one before."""

    def release(self, sequence: Sequence) -> None: ...


@dataclass(slots=True)
class Prefix:
    """Say what a waiting sequence would start from."""

    pages: list[Page]
    ready: bool = True  # if not, this step is still computing it, and the sequence starts in the next
    forks: list[int] = field(default_factory=list)  # those beyond it, in rising order
    # The first page that it has in common with the cache, but cannot resume after.
    passed_over: Page | None = None


class SidePools:
    """Own one model's side pools, and count the prefixes of the sequences that wait. Most models have none."""

    def __init__(self, sizes: CacheSizes, window: int, frugal: bool) -> None:
        """Make the pools that these sizes call for. `frugal` is for memory that is taken only as it is touched."""
        self._pools: list[SidePool] = []
        if sizes.window_pages:
            self._pools.append(WindowPages(sizes.window_pages, window))
        if sizes.states:
            self._pools.append(States(sizes.states, frugal))
        # For each waiting sequence, a hash of its first page, of its first two, and so on. They only pick the forks.
        self._hashes: dict[Sequence, list[int]] = {}
        self._wanted: Counter[int] = Counter()

    def __bool__(self) -> bool:
        return bool(self._pools)

    def register_waiting(self, sequence: Sequence) -> None:
        """Record a waiting sequence's prefixes, so that state is saved where prompts part."""
        if self._pools:
            hashes = self._hashes[sequence] = []
            for index in range(sequence.shareable_tokens // PAGE):
                hashes.append(hash(sequence.page_key(hashes[-1] if index else 0, index)))
            self._wanted.update(hashes)

    def unregister_waiting(self, sequence: Sequence) -> None:
        for prefix in self._hashes.pop(sequence, ()):
            self._wanted[prefix] -= 1
            if not self._wanted[prefix]:
                del self._wanted[prefix]

    def choose_prefix(self, sequence: Sequence, found: list[Page]) -> Prefix:
        """Choose the longest run of a waiting sequence's found pages after which every pool can resume."""
        if not self._pools:
            return Prefix(found)
        shared = list(found)
        while shared and not all(pool.can_resume(shared) for pool in self._pools):
            shared.pop()
        # Others leave this sequence's path wherever fewer want the next page. So did whoever left the found pages.
        others = [self._wanted[prefix] - 1 for prefix in self._hashes[sequence]] + [0]
        forks = [
            count
            for count in range(len(shared) + 1, len(others))
            if others[count - 1] > others[count] or count == len(found)
        ]
        ready = all(pool.is_ready(shared) for pool in self._pools)
        return Prefix(shared, ready, forks, found[len(shared)] if len(found) > len(shared) else None)

    def have_room(self, sequence: Sequence, prefix: Prefix) -> bool:
        return all(pool.has_room(sequence, prefix.pages, prefix.forks) for pool in self._pools)

    def admit(self, sequence: Sequence, prefix: Prefix) -> None:
        self.unregister_waiting(sequence)
        for pool in self._pools:
            pool.admit(sequence, prefix.pages, prefix.forks)

    def can_branch(self) -> bool:
        return all(pool.can_branch() for pool in self._pools)

    def open_branch(self, owner: Sequence, branch: Sequence) -> None:
        for pool in self._pools:
            pool.open_branch(owner, branch)

    def begin_step(self) -> None:
        for pool in self._pools:
            pool.begin_step()

    def reach(self, sequence: Sequence, end: int) -> int:
        for pool in self._pools:
            end = pool.reach(sequence, end)
        return end

    def add_chunk(self, plan: Plan, chunk: Chunk) -> None:
        for pool in self._pools:
            pool.add_chunk(plan, chunk)

    def release(self, sequence: Sequence) -> None:
        for pool in self._pools:
            pool.release(sequence)
