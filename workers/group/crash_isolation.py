"""Keeping the group supplied with rows across its crashes, and finding the row that causes them."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass

from ...engine.requests import Request, Result
from ...models.checkpoints.files import Checkpoint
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
        self._models: dict[int, Checkpoint] = {}
        self._trials: deque[list[int]] = deque()
        self._strikes = Counter[int]()
        self._on_trial = self._proven = False
        self._trial_priority = 0

    def __len__(self) -> int:
        return len(self._waiting) + len(self._running)

    def _rows(self) -> list[Request]:
        return [*self._waiting.values(), *self._running.values()]

    def count(self, priority: int) -> int:
        """Of the rows that are at least so urgent."""
        return sum(row.priority >= priority for row in self._rows())

    def front(self) -> tuple[int, Checkpoint] | None:
        """The priority and the model of the most urgent rows."""
        row = max(self._rows(), key=lambda row: row.priority, default=None)
        return (row.priority, self._models[row.id]) if row else None

    def add(self, model: Checkpoint, requests: Iterable[Request]) -> None:
        for request in requests:
            self._waiting[request.id], self._models[request.id] = request, model

    def abort(self, ids: Iterable[int]) -> None:
        known = [row for row in ids if self._models.pop(row, None)]
        if running := [row for row in known if not self._waiting.pop(row, None) and self._running.pop(row)]:
            self._group.abort(running)

    def clear(self, model: Checkpoint) -> list[int]:
        """Abort every row of a model, and say which they were."""
        rows = [row for row, own in self._models.items() if own.fingerprint == model.fingerprint]
        self.abort(rows)
        return rows

    def feed(self) -> None:
        """The group must have formed."""
        while self._on_trial and not self._running:
            self._on_trial = bool(self._trials)
            self._send(self._trials.popleft() if self._trials else [])
        if self._on_trial:
            self._send([row.id for row in self._waiting.values() if row.priority > self._trial_priority])
        else:
            self._strikes.clear()
            self._send(list(self._waiting))

    def _send(self, ids: list[int]) -> None:
        by_model = defaultdict(list)
        for row in filter(self._waiting.__contains__, dict.fromkeys(ids)):
            self._running[row] = self._waiting.pop(row)
            by_model[self._models[row]].append(self._running[row])
        for model, requests in sorted(by_model.items(), key=lambda pair: -pair[1][0].priority):
            self._group.add(model, requests)

    def poll(self, timeout: float) -> list[Result]:
        results = [result for result in self._group.poll(timeout) if self._running.pop(result["id"], None)]
        for result in results:
            del self._models[result["id"]]
        self._proven = self._proven or any("error" not in result for result in results)
        return results

    def judge(self, crash: Crash) -> Verdict:
        level = max((row.priority for row in self._running.values()), default=0)  # the others were waiting
        suspects, again = [row.id for row in self._running.values() if row.priority == level], self._on_trial
        self._waiting.update(self._running)
        self._running = {}
        if crash.shrunk or not crash.loaded or not suspects:
            if again:
                self._trials.appendleft(suspects)
            return Verdict([], [] if crash.shrunk else suspects)

        self._on_trial, self._proven, self._trial_priority = True, self._proven and again, level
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
