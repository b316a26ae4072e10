"""Keep the pages of the sliding-window layers, which a sequence gives back as its window leaves them."""

from collections import deque
from dataclasses import dataclass

from ....models.step import PAGE
from ..plans import Chunk, Plan, Sequence, pages_for
from .pages import Page, Pages

BLOCK = 64  # a GPU reads keys from a multiple of this on, and so a little before the window


def window_quota(sequence: Sequence, window: int) -> int:
    """Return the most window pages that a sequence holds between steps."""
    return min(pages_for(sequence.longest), widest_quota(window, sequence.decoding.depth))


def widest_quota(window: int, depth: int) -> int:
    return pages_for(window + BLOCK + depth) + 1


@dataclass(slots=True)
class _Held:
    """Hold the window pages of one running sequence."""

    first: int  # the index of the first of them, among the sequence's pages
    pages: deque[Page]
    quota: int
    forks: list[int]  # those whose windows it has yet to fill
    listed: int = 0  # the index from which the ranks' tables lack them


class WindowPages:
    """Own the window pages, as a `SidePool`. Each is published under the serial of the page with the same tokens.

    Each running sequence is promised its quota, so none ever waits for a window page. A long chunk borrows what is
    not promised, for the length of one step.
    """

    def __init__(self, count: int, window: int) -> None:
        self.places = Pages(count)
        self._window = window
        self._held: dict[Sequence, _Held] = {}
        self._promised = 0
        self._borrowed: dict[Sequence, int] = {}  # by the chunks of the step that is being planned

    def begin_step(self) -> None:
        for sequence in self._borrowed:
            self._slide(sequence)
        self._promised -= sum(self._borrowed.values())
        self._borrowed = {}

    def can_resume(self, shared: list[Page]) -> bool:
        return all(self.places.find(page.serial) for page in reversed(self._seen_after(shared)))

    def is_ready(self, shared: list[Page]) -> bool:
        return True

    def has_room(self, sequence: Sequence, shared: list[Page], forks: list[int]) -> bool:
        return self._promised + window_quota(sequence, self._window) <= self.places.count

    def admit(self, sequence: Sequence, shared: list[Page], forks: list[int]) -> None:
        pages = deque(filter(None, (self.places.find(page.serial) for page in self._seen_after(shared))))
        for page in pages:
            self.places.hold(page)
        quota = window_quota(sequence, self._window)
        self._held[sequence] = _Held(len(shared) - len(pages), pages, quota, forks)
        self._promised += quota

    def can_branch(self) -> bool:
        """Refuse, since a branch copies the end of its prompt, and a step's copies name only the other pages."""
        return False

    def open_branch(self, owner: Sequence, branch: Sequence) -> None:
        raise NotImplementedError

    def reach(self, sequence: Sequence, end: int) -> int:
        self._slide(sequence)
        held = self._held[sequence]
        return min(end, (held.first + held.quota + self.places.count - self._promised) * PAGE)

    def add_chunk(self, plan: Plan, chunk: Chunk) -> None:
        sequence = chunk.sequence
        held = self._held[sequence]
        needed = pages_for(chunk.end)
        held.pages += [self.places.take() for _ in range(held.first + len(held.pages), needed)]
        if len(held.pages) > held.quota:
            self._borrowed[sequence] = len(held.pages) - held.quota
            self._promised += self._borrowed[sequence]
        for index in range(max(held.listed, held.first), needed):
            plan.window_edits += (sequence.table_row, index, held.pages[index - held.first].number)
        held.listed = needed
        while held.forks and held.forks[0] * PAGE <= chunk.end:
            fork = held.forks.pop(0)
            for index in range(self._first_seen(fork * PAGE), fork):
                self.places.publish(held.pages[index - held.first], sequence.pages[index].serial)

    def release(self, sequence: Sequence) -> None:
        held = self._held.pop(sequence)
        self.places.release(list(held.pages))
        self._promised -= held.quota + self._borrowed.pop(sequence, 0)

    def _slide(self, sequence: Sequence) -> None:
        """Free the pages that a window has left. Steps in flight will read one before a later step writes to it."""
        held = self._held[sequence]
        position = sequence.computed
        if sequence.decoding.rewinds:  # each path reads the window at the prompt's end
            position = min(position, sequence.prompt_length)
        while held.first < self._first_seen(position):
            self.places.release([held.pages.popleft()])
            held.first += 1

    def _first_seen(self, position: int) -> int:
        """Return the index of the first page that is read for the token at a position."""
        return max(position - self._window + 1, 0) // BLOCK * BLOCK // PAGE

    def _seen_after(self, shared: list[Page]) -> list[Page]:
        return shared[self._first_seen(len(shared) * PAGE) :]
