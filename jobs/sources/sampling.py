"""Draw a seeded random sample of rows, in one pass."""

import heapq
from hashlib import blake2b
from typing import Generic, TypeVar

T = TypeVar("T")


class Sample(Generic[T]):
    """Keep the items whose numbers hash lowest. So with one seed, a smaller sample is part of a larger one."""

    def __init__(self, size: int, seed: int) -> None:
        self.offered = 0
        self._size = size
        self._seed = seed
        self._heap: list[tuple[int, int, T]] = []

    def offer(self, item: T) -> T | None:
        """Offer an item, and return the one that then has no room, if there is one."""
        draw = int.from_bytes(blake2b(b"%d/%d" % (self._seed, self.offered), digest_size=8).digest())
        keep = heapq.heappush if len(self._heap) < self._size else heapq.heappushpop
        dropped = keep(self._heap, (-draw, self.offered, item))
        self.offered += 1
        return dropped and dropped[2]

    def shrink(self) -> T:
        """Make the sample one item smaller than it is now, for good, and return the item that goes."""
        self._size = len(self._heap) - 1
        return heapq.heappop(self._heap)[2]

    def items(self, most: int | None = None) -> list[T]:
        """List the sample, in the order in which its items were offered."""
        chosen = heapq.nlargest(most or self._size, self._heap)
        return [item for _, _, item in sorted(chosen, key=lambda one: one[1])]
