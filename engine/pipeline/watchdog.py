"""How long a rank has been at one piece of work, which is how its worker tells a hang."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class Watchdog:
    def __init__(self) -> None:
        self._since: float | None = None
        self.loading = False  # which may take much longer than a step

    @contextmanager
    def resting(self) -> Iterator[None]:
        """While it waits for another, a rank is not the one that hangs."""
        self._since = None
        yield
        self._since = time.monotonic()

    def set_loading(self, loading: bool) -> None:
        self._since, self.loading = time.monotonic(), loading

    def stuck_for(self) -> float:
        since = self._since
        return time.monotonic() - since if since else 0.0
