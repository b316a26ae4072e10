"""Load a model on the best path that can run it."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ...models.checkpoints.pooling_tasks import pooling_task
from ...models.checkpoints.quantisation import count_numbers
from ...models.errors import ModelError, NotPageable, load_with_retry, loading
from ...models.kernels.checking import Shapes, check_kernels
from ...models.loading.building import may_load_beside_steps
from ...models.loading.layers import load_whole
from ...models.loading.sizing import WIDTHS
from ...models.operations import BLOCKS
from ...models.pooling.pooler import Pooler
from ...models.pooling.tuning import tune
from ...models.precision import Precision
from ...models.splitting.placement import Seat, place_layers, slowest
from ...models.splitting.tensor import check_split
from ...models.vision.tower import VisionTower
from ..engine import Engine
from ..options import Model
from ..pipeline import messages
from ..pipeline.stage_runner import StageRunner
from ..prompts.images import ImageEmbedder, ImagePlacer, takes_images
from ..prompts.input_processor import InputProcessor
from ..prompts.model_files import ModelFiles
from ..runners.general import GeneralRunner
from ..runners.paged import PagedRunner
from ..runners.pooling import PoolingRunner
from ..runners.runner import Runner
from ..sampling.sampler import Sampler
from .paths import PAGED_PATH, describe_tuning, general_path, paged_footprint

BALANCE_SECONDS = 3.0  # of the busiest stage's work, before its speed is believed


class ModelLoader:
    """Decide where one model lies on the ranks, and load it there.

    Making one chooses the path and places the layers, and reads no weights. `begin` then loads them in the
    background, and `finish` makes the engine. A model that fails the paged path's check there takes the general path.
    What cannot load while another model's steps run is left to `finish`.
    """

    def __init__(self, stage_runner: StageRunner, model: Model, seats: list[Seat]) -> None:
        """Choose a model's path and place its layers, given a seat for each rank."""
        tensor = stage_runner.share.count
        self.path = PAGED_PATH
        self.kernel_faults: dict[str, str] = {}  # why a plain kernel runs in a tuned one's place, by its name
        self.bytes = [0.0] * len(seats)  # of its weights, on each rank
        self._stage_runner = stage_runner
        self._model = model
        self._files = ModelFiles(Path(model.folder), model.options.trust_remote_code)
        self._seats = [seats[at : at + tensor] for at in range(0, len(seats), tensor)]  # by stage
        self._stages: list[range] = []  # each one's layers; none on the general path
        self._input_processor: Future[InputProcessor]  # from `begin` on
        self._tower_dtype = stage_runner.policy.tower_dtype or model.options.dtype
        # What rank 0 alone is loading in the background: the whole model, or the part of a paged one that sees.
        self._begun: dict[Callable[[], Any], Future[Any]] = {}
        with loading():
            self._config = self._files.config()
        try:
            device = stage_runner.ring.device.kind
            self._footprint = paged_footprint(self._files.folder, self._config, model.options, device, tensor)
        except NotPageable as reason:
            self._choose_general_path(reason)
            return
        check_split(self._config, tensor)
        self._stages = place_layers(self._footprint, self._seats)
        for rank in range(len(self._stages) * tensor):
            self.bytes[rank] = self._footprint.bytes(self._stages[rank // tensor])

    def _choose_general_path(self, reason: NotPageable) -> None:
        options = self._model.options
        self.path = general_path(reason, options)
        self._stages = []
        self.bytes = [0.0] * len(self.bytes)
        self.bytes[0] = count_numbers(self._files.folder) * WIDTHS[options.dtype]

    @property
    def layers(self) -> list[list[int]]:
        """List each stage's first layer and the one after its last."""
        whole = range(getattr(self._config.get_text_config(), "num_hidden_layers", 1))
        return [[stage.start, stage.stop] for stage in self._stages or [whole]]

    def begin(self) -> None:
        model = self._model
        stages = self._stage_runner.stages
        self._input_processor = stages.loader.submit(
            lambda: InputProcessor(model.name, self._files.folder, model.options, self._files)
        )
        if self._stages:
            stages.reuse_files(model.key, self._files)
            self._stage_runner.tell(messages.LoadStage(model, self.layers))
            if takes_images(self._config) and may_load_beside_steps(self._tower_dtype):
                self._begun[self._load_tower] = stages.loader.submit(self._load_tower)
        elif may_load_beside_steps(model.options.dtype):
            self._begun[self._load_whole] = stages.loader.submit(self._load_whole)

    def is_loaded(self) -> bool:
        """Say whether all that `begin` started in the background has ended."""
        done = all(task.done() for task in (self._input_processor, *self._begun.values()))
        return done and self._stage_runner.ask(messages.IsLoaded(self._model.key)).loaded

    def finish(self) -> Engine:
        input_processor = self._input_processor.result()
        runner = self._runner(input_processor)
        input_processor.restrict(runner.capacity, "the KV cache", "--kv-cache")
        with self._stage_runner.ring.recorder.muted():  # it warms up
            return Engine(runner, input_processor, self._stage_runner.policy)

    def _runner(self, input_processor: InputProcessor) -> Runner:
        if self._stages:
            try:
                self._check_stages()
            except NotPageable as reason:
                self._choose_general_path(reason)
                self._stage_runner.tell(messages.DropStage(self._model.key))
            else:
                return self._paged_runner(input_processor)
        return self._whole_model_runner(input_processor)

    def _check_stages(self) -> None:
        """Wait for every stage to load, and then have each prove itself. Raises the first error of any rank."""
        key = self._model.key
        self._insist(messages.AwaitStage(key))
        while faults := self._check_kernels():
            self.kernel_faults |= faults
            model = replace(self._model, plain_kernels=tuple(self.kernel_faults))
            self._stage_runner.tell(messages.DropStage(key))
            self._stage_runner.tell(messages.LoadStage(model, self.layers))
            self._insist(messages.AwaitStage(key))
        self._insist(messages.ProveStage(key))

    def _check_kernels(self) -> dict[str, str]:
        """Have every rank choose and check its kernels, and return the faults that were not yet known."""
        checked = self._stage_runner.ask(messages.CheckKernels(self._model.key))
        faults = checked.faults
        # Ranks that share a stage must sum in the same way, so a kernel is replaced on all of them.
        if self._stage_runner.share.count > 1 and len(set(checked.fusing)) > 1:
            faults |= dict.fromkeys(BLOCKS, "another rank of its stage cannot run it")
        return {name: fault for name, fault in faults.items() if name not in self.kernel_faults}

    def _insist(self, question: messages.AwaitStage | messages.ProveStage) -> None:
        if failure := self._stage_runner.ask(question).failure:
            raise failure.as_error()

    def _paged_runner(self, input_processor: InputProcessor) -> Runner:
        images = self._image_embedder(input_processor.images)  # first, since it takes some of the room
        rooms = self._stage_runner.ask(messages.MeasureRoom(self._model.key)).rooms
        return PagedRunner(self._stage_runner, self._model, rooms, images)

    def _await(self, load: Callable[[], Any]) -> Any:
        """Wait for one of rank 0's own loads. If it has not begun, it takes its turn now, while no step runs."""
        task = self._begun.get(load) or self._stage_runner.stages.loader.submit(load)
        self._begun.clear()
        return task.result()

    def _load_tower(self) -> VisionTower:
        with loading():
            return VisionTower(self._files.folder, getattr(torch, self._tower_dtype))

    def _image_embedder(self, placer: ImagePlacer) -> ImageEmbedder | None:
        """Make the embedder of a model that takes images. A tower that cannot load fails only the rows with them."""
        if not takes_images(self._config):
            return None
        try:
            tower = load_with_retry(lambda: self._await(self._load_tower))
            embedder = ImageEmbedder(tower, placer, self._stage_runner.ring.device.place)
        except ModelError as error:
            placer.why_not = f"the part of it that sees cannot be loaded: {error}"
            return None
        embedder.enter()
        return embedder

    def _load_whole(self) -> Any:
        options = self._model.options
        folder = self._files.folder
        with loading():
            pools = bool(pooling_task(folder, self._config))
            return load_whole(folder, self._config, pools, options.dtype, options.trust_remote_code)

    def _whole_model_runner(self, input_processor: InputProcessor) -> Runner:
        options = self._model.options
        device, recorder = self._stage_runner.ring.device, self._stage_runner.ring.recorder
        whole = self._await(self._load_whole)
        input_processor.images.why_not = input_processor.images.why_not or "it takes the general path"
        self._stage_runner.tell(messages.ClearDevice())
        with loading():
            whole.to(device.place)
            if pooling_task(self._files.folder, self._config):
                return self._pooling_runner(Pooler(self._files.folder, whole))
        self.kernel_faults |= check_kernels(
            device, Precision(options.dtype), Shapes(input_processor.vocabulary)
        )
        device = device.with_plain(self.kernel_faults)
        sampler = Sampler(device, self._files.tokenizer, input_processor.vocabulary)
        return GeneralRunner(whole, recorder, sampler, input_processor.context, self._model.halvings)

    def _pooling_runner(self, pooler: Pooler) -> Runner:
        options, policy, ring = self._model.options, self._stage_runner.policy, self._stage_runner.ring
        tuning = tune(pooler, ring.device, Precision(options.dtype, options.quantize))
        self.kernel_faults |= tuning.faults
        self.path += describe_tuning(tuning, options)
        max_tokens = policy.pooled_tokens >> self._model.halvings
        return PoolingRunner(pooler, ring.recorder, max_tokens, policy.works_ahead)

    def speeds_if_unbalanced(self, runner: Runner) -> list[float] | None:
        """Return each stage's speed in recent steps, if by those speeds the split is too far from the best."""
        if len(self._stages) < 2 or max(runner.seconds) < BALANCE_SECONDS or not min(runner.seconds):
            return None
        work = map(self._footprint.work, self._stages)
        speeds = [own / seconds for own, seconds in zip(work, runner.seconds, strict=True)]
        runner.seconds = [0.0] * len(speeds)
        seats = [
            [replace(seat, speed=speed) for seat in stage_seats]
            for stage_seats, speed in zip(self._seats, speeds, strict=False)
        ]
        best = slowest(self._footprint, seats, place_layers(self._footprint, seats))
        current = slowest(self._footprint, seats, self._stages)
        return speeds if best / current < self._model.options.balance_quality else None
