"""The stages that one rank holds, loaded in the background."""

import gc
import math
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ...models.checkpoints.config import load_config
from ...models.devices import Device
from ...models.errors import loading
from ...models.splitting.placement import Seat
from ...models.splitting.tensor import Share
from ...models.stage import Stage
from ...models.tokenizer import Tokenizer
from ..options import EngineOptions, Model
from ..sampler import Sampler


@dataclass(frozen=True)
class Host:
    """What a rank's own worker says, whatever the first rank's does."""

    seat: Seat = field(default_factory=Seat)
    cache: float = math.inf  # bytes of models to keep
    settings: dict[str, Any] = field(default_factory=dict)  # engine options that each host has its own of
    locate: Callable[[Model], str] = lambda model: model.folder


@dataclass(frozen=True)
class Held:
    stage: Stage
    sampler: Sampler
    options: EngineOptions


class Loader:
    """Runs one task at a time, each on a thread that ends with it. A thread that stayed would keep its OpenMP
    team, and with more threads than cores OpenMP sleeps at every barrier of every step instead of spinning."""

    def __init__(self, device: Device) -> None:
        self._device, self._turns = device, ThreadPoolExecutor(1)

    def submit(self, task: Callable[..., Any], *arguments: Any) -> Future[Any]:
        def run() -> Any:
            with ThreadPoolExecutor(1, initializer=self._device.enter_thread) as thread:
                return thread.submit(task, *arguments).result()

        return self._turns.submit(run)


class StageCache:
    def __init__(self, device: Device, host: Host, share: Share) -> None:
        self._device, self._host, self._share = device, host, share
        self.loader = Loader(device)
        self._finder = ThreadPoolExecutor(4)  # a download must not hold up a model that is at hand
        self._held: dict[str, Future[Held]] = {}
        self._folders: dict[str, Future[str]] = {}

    def __contains__(self, key: str) -> bool:
        return key in self._held

    def __getitem__(self, key: str) -> Held:
        """Waits for it, and raises what loading it did."""
        return self._held[key].result()

    def await_files(self, key: str) -> None:
        self._folders[key].result()

    def is_loaded(self, key: str) -> bool:
        return key not in self._held or self._held[key].done()

    def load(self, model: Model, layers: range) -> None:
        folder = self._folders[model.key] = self._finder.submit(self._host.locate, model)
        self._held[model.key] = self._finder.submit(
            lambda: self.loader.submit(self._build, Path(folder.result()), model, layers).result()
        )

    def _build(self, folder: Path, model: Model, layers: range) -> Held:
        options, device = replace(model.options, **self._host.settings), self._device
        trusted = options.trust_remote_code
        with loading():
            config = load_config(folder, trusted)
            # Summing across ranks is kept out of graphs: gloo cannot be captured.
            kernels = device.kernels(
                options.dtype, options.quantize, options.graphs and self._share.count == 1
            )
            stage = Stage(folder, config, layers, kernels, trusted, self._share)
        return Held(
            stage, Sampler(device, lambda: Tokenizer(folder, config, trusted), stage.vocabulary), options
        )

    def drop(self, key: str) -> None:
        self._folders.pop(key, None)
        self._held.pop(key, None)
        gc.collect()
