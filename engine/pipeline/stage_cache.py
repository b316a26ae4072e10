"""Load one rank's stages in the background, and keep them."""

import gc
import math
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import TypeVar

from ...models.errors import loading
from ...models.hardware.devices import Device
from ...models.kernels.backends import open_kernels
from ...models.kernels.checking import check_kernels
from ...models.kernels.choosing.contests import Progress, hold_contests, list_contests
from ...models.loading.adapter import Target, find_targets, read_updates
from ...models.splitting.placement import Seat
from ...models.splitting.tensor import Share
from ...models.stage import Stage
from ..options import EngineOptions, Model
from ..prompts.model_files import ModelFiles
from ..sampling.sampler import Sampler
from .page_table import PageTable

T = TypeVar("T")


@dataclass(frozen=True)
class Host:
    """Hold what a rank's own worker has decided for it, which may differ from what rank 0's worker has."""

    seat: Seat = field(default_factory=Seat)
    cache: float = math.inf  # bytes of models to keep
    options: EngineOptions | None = None  # its worker's, unless that is rank 0's worker too
    locate: Callable[[Model], str] = lambda model: model.folder  # finds, or downloads, this host's copy

    def options_for(self, model: Model) -> EngineOptions:
        """Return a model's options, with this host's own for those that each host decides."""
        own = self.options or model.options
        return replace(
            model.options, kv_cache=own.kv_cache, trust_remote_code=own.trust_remote_code, graphs=own.graphs
        )


@dataclass(frozen=True)
class LoadedStage:
    """Hold this rank's stage of one model. Only the model's last rank uses the sampler."""

    stage: Stage
    sampler: Sampler
    model: Model  # with the host's own options
    device: Device  # with the kernels that it uses
    targets: Callable[[], dict[str, Target]]  # that an adapter may update; found when first asked for
    page_table: PageTable = field(default_factory=PageTable)

    def check_kernels(self, progress: Progress) -> dict[str, str]:
        """Time the stage's candidates, unless that is cached, and say what is wrong with any of its back ends."""
        device, precision, shapes = self.device, self.model.precision, self.stage.shapes
        contests = [] if device.is_interpreter else list_contests(device, precision, shapes.uses)
        faults = hold_contests(device, precision, contests, progress)
        return faults | check_kernels(device.with_plain(faults), precision, shapes)

    def load_adapter(self, number: int, folder: str) -> int:
        """Add an adapter to the stage, and return the bytes that it takes on this rank."""
        with loading():
            updates = read_updates(Path(folder), self.targets(), self.stage.layers)
            return self.stage.adapters.add(number, updates, self.targets().values())


class BackgroundLoader:
    """Own a rank's queue of loads, and run one at a time so that none meets what another has changed.

    Each task has a thread that ends with it. A thread that stayed would keep its OpenMP team, and with more threads
    than cores OpenMP sleeps at every barrier of every step instead of spinning.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._queue = ThreadPoolExecutor(1)

    def submit(self, task: Callable[[], T]) -> Future[T]:
        def run() -> T:
            with ThreadPoolExecutor(1, initializer=self._device.enter_thread) as thread:
                return thread.submit(task).result()

        return self._queue.submit(run)


class StageCache:
    """Own this rank's stage of each model, by the model's key. A key is in it from `load` until `drop`.

    It never drops a stage by itself: rank 0's model manager decides that for all the ranks.
    """

    def __init__(self, device: Device, host: Host, share: Share) -> None:
        self.loader = BackgroundLoader(device)
        self._device = device
        self._host = host
        self._share = share
        self._finder = ThreadPoolExecutor(4)  # a download must not hold up a model that is at hand
        self._stages: dict[str, Future[LoadedStage]] = {}
        self._folders: dict[str, Future[str]] = {}
        self._opened: dict[str, ModelFiles] = {}

    def __contains__(self, key: str) -> bool:
        return key in self._stages

    def get(self, key: str) -> LoadedStage:
        """Wait for a model's stage to load, and return it or raise what loading it did."""
        return self._stages[key].result()

    def await_files(self, key: str) -> None:
        self._folders[key].result()

    def is_loaded(self, key: str) -> bool:
        return self._stages[key].done()

    def reuse_files(self, key: str, files: ModelFiles) -> None:
        """Have the next `load` of this model use files that this process has already opened."""
        self._opened[key] = files

    def load(self, model: Model, layers: range) -> None:
        own = replace(model, options=self._host.options_for(model))
        opened = self._opened.pop(model.key, None)
        folder = self._finder.submit(self._host.locate, model)

        def build() -> LoadedStage:
            files = opened or ModelFiles(Path(folder.result()), own.options.trust_remote_code)
            return self.loader.submit(lambda: self._build(files, own, layers)).result()

        self._folders[model.key] = folder
        self._stages[model.key] = self._finder.submit(build)

    def _build(self, files: ModelFiles, model: Model, layers: range) -> LoadedStage:
        options = model.options
        # Summing across ranks is kept out of graphs: gloo cannot be captured.
        graphs = options.graphs and self._share.count == 1
        device = self._device.with_plain(model.plain_kernels)
        with loading():
            config = files.config()
            kernels = open_kernels(device, model.precision, graphs)
            stage = Stage(files.folder, config, layers, kernels, options.trust_remote_code, self._share)
        targets = cache(lambda: find_targets(files.config(), options.trust_remote_code))
        return LoadedStage(stage, Sampler(device, files.tokenizer, stage.vocabulary), model, device, targets)

    def drop(self, key: str) -> None:
        self._folders.pop(key, None)
        self._stages.pop(key, None)
        gc.collect()
