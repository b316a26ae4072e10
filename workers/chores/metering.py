"""Share out the time of a worker's devices among the phases whose rows they compute.

Time counts while the engine has rows, and goes to the model that it runs or loads. A row that ends takes a part of
its model's unshared time: its own tokens, out of all those that the model has computed in that time. So a short row
does not pay for the long ones beside it, nor a waiting row for those before it.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from ...engine.requests import Result
from ...jobs.queue.work import Account
from ...models.checkpoints.files import Checkpoint
from ..engine_client import EngineStatus


@dataclass
class _Unshared:
    """Hold what the engine has spent on one model's unfinished requests."""

    accounts: dict[int, Account] = field(default_factory=dict)  # by request's id
    seconds: float = 0.0  # times the devices
    generated: float = 0.0  # tokens


class Meter:
    """Own the device-seconds that are not in the database yet. Each is unshared, or `owed` by exactly one account."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.owed: dict[Account, float] = defaultdict(float)
        self._clock = clock
        self._models: dict[str, _Unshared] = {}  # by fingerprint. Each has a request
        self._read_at = 0.0
        self._generated = 0  # by the engine, as of then

    def start(self, engine: EngineStatus, account: Account, model: Checkpoint, ids: Iterable[int]) -> None:
        """Note that the engine is being given some requests."""
        self._read(engine)
        self._models.setdefault(model.runs_on.fingerprint, _Unshared()).accounts |= dict.fromkeys(
            ids, account
        )

    def count(self, engine: EngineStatus, results: list[Result]) -> None:
        """Add the time since the last call, and have the requests that ended in it take their parts."""
        self._read(engine)
        for model in self._models.values():
            if not (own := [result for result in results if result["id"] in model.accounts]):
                continue
            tokens = list(map(_computed_tokens, own))
            ended = sum(result.get("completion_tokens", 0) for result in own)
            model.generated = max(model.generated - ended, 0) if len(own) < len(model.accounts) else 0
            each = model.seconds / (sum(tokens) + model.generated)
            for result, count in zip(own, tokens, strict=True):
                self.owed[model.accounts.pop(result["id"])] += each * count
            model.seconds = each * model.generated
        self._forget_idle_models()

    def drop(self, ids: Iterable[int]) -> None:
        """Forget requests that will get no result. Their tokens are unknown, so each takes an even part."""
        self._write_off(ids := set(ids))
        for model in self._models.values():
            for id in ids:
                model.accounts.pop(id, None)
        self._forget_idle_models()

    def crashed(self) -> None:
        """Share out the work that a crash has lost, which no later result will stand for."""
        self._write_off({id for model in self._models.values() for id in model.accounts})

    def skip(self) -> None:
        """Leave out the time since the last call."""
        self._read_at = self._clock()

    def _read(self, engine: EngineStatus) -> None:
        now = self._clock()
        running = engine.model and self._models.get(engine.model.runs_on.fingerprint)
        if model := running or next(iter(self._models.values()), None):
            is_at_work = engine.device and not (engine.trouble and engine.replicas == 1)
            model.seconds += (now - self._read_at) * engine.devices if is_at_work else 0
            model.generated += max(engine.tokens - self._generated, 0)
        self._read_at, self._generated = now, engine.tokens

    def _write_off(self, ids: set[int]) -> None:
        for model in self._models.values():
            own = ids.intersection(model.accounts)
            for id in own:
                self.owed[model.accounts[id]] += model.seconds / len(model.accounts)
            left = 1 - len(own) / len(model.accounts)
            model.seconds, model.generated = model.seconds * left, model.generated * left

    def _forget_idle_models(self) -> None:
        self._models = {key: model for key, model in self._models.items() if model.accounts}


def _computed_tokens(result: Result) -> int:
    """Count the tokens that were computed for a request. One that failed reports none, and counts as one."""
    prompt = result.get("prompt_tokens", 0) - result.get("cached_tokens", 0)
    return max(prompt + result.get("completion_tokens", 0), 1)
