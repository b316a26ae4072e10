"""Keeping the group supplied with rows across its crashes, and finding the row that causes them."""

from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass

from ..engine.requests import Request, Result
from .group import Crash, Group


@dataclass(frozen=True)
class Verdict:
    guilty: list[int]  # rows that have now crashed the ranks twice while running alone
    blamed: list[int]  # rows whose shards count a failure, since nothing shows that any row can run


class Feeder:
    """After a crash, the rows that were running go on trial: first all together, since the cause is
    usually elsewhere, and after each further crash in quarters."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._waiting: dict[int, Request] = {}
        self._running: dict[int, Request] = {}
        self._trials: deque[list[int]] = deque()
        self._strikes = Counter[int]()
        self._on_trial = self._proven = False

    def __len__(self) -> int:
        return len(self._waiting) + len(self._running)

    def add(self, requests: Iterable[Request]) -> None:
        self._waiting.update((request.id, request) for request in requests)

    def abort(self, ids: Iterable[int]) -> None:
        running = [row for row in ids if not self._waiting.pop(row, None) and self._running.pop(row, None)]
        if running:
            self._group.abort(running)

    def clear(self) -> list[int]:
        """Abort every row, and say which they were."""
        rows = [*self._waiting, *self._running]
        self.abort(rows)
        return rows

    def feed(self) -> None:
        """The group must have been given the model."""
        while self._on_trial and not self._running:
            self._on_trial = bool(self._trials)
            self._send(self._trials.popleft() if self._trials else [])
        if not self._on_trial:
            self._strikes.clear()
            self._send(list(self._waiting))

    def _send(self, ids: list[int]) -> None:
        if requests := [self._waiting.pop(row) for row in ids if row in self._waiting]:
            self._running.update((request.id, request) for request in requests)
            self._group.add(requests)

    def poll(self, timeout: float) -> list[Result]:
        results = [result for result in self._group.poll(timeout) if self._running.pop(result["id"], None)]
        self._proven = self._proven or any("error" not in result for result in results)
        return results

    def judge(self, crash: Crash) -> Verdict:
        suspects, again = list(self._running), self._on_trial
        self._waiting.update(self._running)
        self._running = {}
        if crash.shrunk or not crash.loaded or not suspects:
            if again:
                self._trials.appendleft(suspects)
            return Verdict([], [] if crash.shrunk else suspects)

        self._on_trial, self._proven = True, self._proven and again
        blamed = [] if self._proven else suspects
        if len(suspects) == 1:
            self._strikes.update(suspects)
            if self._strikes[suspects[0]] == 2:
                self.abort(suspects)
                return Verdict(suspects, blamed)
        if len(suspects) == 1 or not again:
            self._trials.append(suspects)
            return Verdict([], blamed)
        if not self._proven:  # one success shows quickly that the fault is in some rows and not in the model
            self._trials.extend([suspects[index]] for index in (len(suspects) // 2, -1, 0))
        self._trials.extend(suspects[len(suspects) * k // 4 : len(suspects) * (k + 1) // 4] for k in range(4))
        return Verdict([], blamed)
