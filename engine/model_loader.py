"""Loading a model on the best path that can run it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ..models.checkpoints.config import load_config
from ..models.errors import ModelError, NotPageable, loading
from ..models.families.sentence_transformers import Embedder, embeds
from ..models.loading.layers import load_whole
from ..models.splitting.placement import Seat, place_layers, slowest
from ..models.splitting.sizing import WIDTHS, footprint
from ..models.splitting.tensor import check_split
from .engine import Engine
from .input_processor import InputProcessor
from .options import Model
from .pipeline.stage_runner import StageRunner
from .runners.embedding import EmbeddingRunner
from .runners.general import GeneralRunner
from .runners.paged import PagedRunner
from .runners.runner import Runner
from .sampler import Sampler

BALANCE_SECONDS = 3.0  # of the busiest stage's work, before its speed is believed


@contextmanager
def patiently(stage_runner: StageRunner) -> Iterator[None]:
    stage_runner.tell("loading", on=True)
    try:
        yield
    except ModelError:  # after any other, the ring may not be in a state to be told anything
        stage_runner.tell("loading", on=False)
        raise
    stage_runner.tell("loading", on=False)


class Plan:
    """Where a model will lie on the ranks. `begin` loads it in the background, and `finish` makes its engine."""

    def __init__(self, stage_runner: StageRunner, model: Model, seats: list[Seat]) -> None:
        self._stage_runner, self._model, self._folder = stage_runner, model, Path(model.folder)
        options, tensor = model.options, stage_runner.share.count
        self._seats = [seats[at : at + tensor] for at in range(0, len(seats), tensor)]
        self.path, self.stages = "the paged path", list[range]()
        self.bytes = [0.0] * len(seats)  # on each rank
        try:
            with loading():
                self._config = load_config(self._folder, options.trust_remote_code)
                if embeds(self._folder):
                    raise NotPageable("it makes embeddings")
                precision = (stage_runner.ring.device.kind, options.dtype, options.quantize)
                self._size = footprint(self._config, *precision, tensor, options.trust_remote_code)
        except ModelError as error:
            self._go_general(error)
            return
        check_split(self._config, tensor)
        self.stages = place_layers(self._size, self._seats)
        for rank in range(len(self.stages) * tensor):
            self.bytes[rank] = self._size.bytes(self.stages[rank // tensor])

    def _go_general(self, error: ModelError) -> None:
        if not isinstance(error, NotPageable):
            raise error
        options, stated = self._model.options, 2 if str(self._config.dtype).endswith("16") else 4
        self.path = f"the general path, on one rank, since {error}"
        self.path += ", with no quantisation" * bool(options.quantize)
        files = sum(path.stat().st_size for path in self._folder.glob("*.safetensors"))
        self.stages, self.bytes = [], [files * WIDTHS[options.dtype] / stated] + [0.0] * (len(self.bytes) - 1)

    @property
    def layers(self) -> list[list[int]]:
        whole = range(getattr(self._config.get_text_config(), "num_hidden_layers", 1))
        return [[stage.start, stage.stop] for stage in self.stages or [whole]]

    def begin(self) -> None:
        model, loader = self._model, self._stage_runner.stages.loader
        self._input_processor = loader.submit(InputProcessor, model.name, self._folder, model.options)
        self._whole = None if self.stages else loader.submit(self._load_whole)
        if self.stages:
            self._stage_runner.tell("load", model.key, source=asdict(model), stages=self.layers)

    @property
    def loaded(self) -> bool:
        """Whether `finish` would be quick."""
        return (self._whole or self._input_processor).done() and all(
            self._stage_runner.ask("loaded?", self._model.key)
        )

    def finish(self) -> Engine:
        input_processor = self._input_processor.result()
        runner = (self._paged(input_processor) if self.stages else None) or self._general(input_processor)
        return Engine(runner, input_processor, self._stage_runner.ring.recorder)

    def _paged(self, input_processor: InputProcessor) -> Runner | None:
        stage_runner, key = self._stage_runner, self._model.key
        try:
            stage_runner.ask("await", key)
            stage_runner.ask("prove", key)
        except ModelError as error:
            self._go_general(error)
            stage_runner.tell("drop", key)
            return None
        if not (pages := min(count for count in stage_runner.ask("room", key) if count is not None)):
            raise ModelError("--kv-cache is too small for a single page of it")
        runner = PagedRunner(stage_runner, key, pages, len(self.stages), self._model.options)
        input_processor.restrict(runner.capacity, "the KV cache", "raise --kv-cache")
        return runner

    def _load_whole(self) -> Any:
        options = self._model.options
        with loading():
            return load_whole(
                self._folder, self._config, embeds(self._folder), options.dtype, options.trust_remote_code
            )

    def _general(self, input_processor: InputProcessor) -> Runner:
        stage_runner, options, device = (
            self._stage_runner,
            self._model.options,
            self._stage_runner.ring.device,
        )
        # Always on the loader's thread: transformers cannot load two models at once.
        model, self._whole = (
            (self._whole or stage_runner.stages.loader.submit(self._load_whole)).result(),
            None,
        )
        stage_runner.tell("clear")
        with loading():
            model.to(device.place)
            if input_processor.embedding:
                return EmbeddingRunner(Embedder(self._folder, model), options)
        sampler = Sampler(device, lambda: input_processor.tokenizer, input_processor.vocabulary)
        return GeneralRunner(model, sampler, input_processor.context, options)

    def better_speeds(self, runner: Runner) -> list[float] | None:
        """Each stage's speed in recent steps, if by those the split is too far from the best."""
        if not isinstance(runner, PagedRunner) or len(self.stages) < 2:
            return None
        if max(runner.seconds) < BALANCE_SECONDS or not min(runner.seconds):
            return None
        speeds = [
            self._size.work(stage) / time for stage, time in zip(self.stages, runner.seconds, strict=True)
        ]
        runner.seconds = [0.0] * len(speeds)
        seats = [
            [replace(seat, speed=speed) for seat in own]
            for own, speed in zip(self._seats, speeds, strict=False)
        ]
        best, now = (
            slowest(self._size, seats, one) for one in (place_layers(self._size, seats), self.stages)
        )
        return speeds if best / now < self._model.options.balance_quality else None
