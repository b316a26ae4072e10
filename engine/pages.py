"""Who holds each page of the KV cache, and which prompt prefixes the pages remember."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field

from .requests import Score


@dataclass(eq=False, slots=True)
class Page:
    """One use of a place in the cache. A place that is taken again gets a new Page, so old keys miss."""

    number: int
    serial: int
    holders: int = 1
    child: "tuple[Page, list[int]] | None" = None  # the page last published after it, with its tokens
    key: Hashable | None = None
    scores: list[Score] = field(default_factory=list)  # of the token after each of this page's, if scored


class Pages:
    def __init__(self, count: int, remembered: int | None = None) -> None:
        self.count, self.remembered = count, count if remembered is None else remembered
        self._untouched = 0
        self._taken = 0
        self._free: list[int] = []
        self._idle: OrderedDict[Page, None] = OrderedDict()  # published but unheld, oldest first
        self._published: dict[Hashable, Page] = {}

    @property
    def available(self) -> int:
        return self.count - self._untouched + len(self._free) + len(self._idle)

    def take(self) -> Page:
        """A page for new tokens. Memory that is already touched goes first, but for the latest prefixes."""
        if self._free:
            number = self._free.pop()
        elif self._untouched < self.count and len(self._idle) <= self.remembered:
            number = self._untouched
            self._untouched += 1
        else:
            evicted, _ = self._idle.popitem(last=False)
            del self._published[evicted.key]
            number, evicted.child = evicted.number, None
        self._taken += 1
        return Page(number, self._taken)

    def find(self, key: Hashable) -> Page | None:
        return self._published.get(key)

    def publish(self, page: Page, key: Hashable) -> None:
        if key not in self._published:
            page.key = key
            self._published[key] = page

    def hold(self, page: Page) -> None:
        self._idle.pop(page, None)
        page.holders += 1

    def release(self, pages: list[Page]) -> None:
        # Last page first: a prefix is useful only from its start, so its end should be evicted sooner.
        for page in reversed(pages):
            page.holders -= 1
            if page.holders == 0 and page.key is None:
                self._free.append(page.number)
            elif page.holders == 0:
                self._idle[page] = None
