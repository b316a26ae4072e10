"""Read what a dry run needs of each model that a job names. Of weights, it reads only an adapter's."""

from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import torch

from ...engine.loading.paths import Needs, foresee
from ...engine.options import EngineOptions, Model
from ...engine.prompts.adapter_inputs import AdapterInputs
from ...engine.prompts.input_processor import InputProcessor
from ...engine.prompts.model_files import ModelFiles
from ...models.checkpoints.contents import chats, reads_the_clock
from ...models.checkpoints.corrections import corrections
from ...models.checkpoints.files import find_adapter, find_description, join_commits
from ...models.checkpoints.pooling_tasks import pooling_task
from ...models.errors import ModelError, NotPageable, loading
from ...models.loading.adapter import Target, find_targets, read_updates


@dataclass(frozen=True)
class Description:
    """Hold one model or adapter, as far as it can be known without its base's weights."""

    input_processor: InputProcessor
    commit: str  # as a job would be pinned to it, if it is on the hub
    dated: bool  # its chat template writes today's date into prompts
    chats: bool
    corrections: str
    needs: Needs


class _Base:
    """Hold all that a model's adapters share."""

    def __init__(self, name: str, folder: Path, options: EngineOptions) -> None:
        self.files = ModelFiles(folder, options.trust_remote_code)
        self.input_processor = InputProcessor(name, folder, options, self.files)
        self.adapter_inputs = AdapterInputs()
        self.needs = self._foresee(folder, options)
        self.targets = cache(lambda: self._find_targets(folder, options.trust_remote_code))

    def _foresee(self, folder: Path, options: EngineOptions) -> Needs:
        config = self.input_processor.config
        device = options.device
        if device == "auto":
            device = "cuda" if torch.cuda.is_available() else "cpu"
        dtype = options.precision(device, str(config.dtype).removeprefix("torch.")).dtype
        return foresee(folder, config, replace(options, dtype=dtype), device)

    def _find_targets(self, folder: Path, trusted: bool) -> dict[str, Target]:
        config = self.input_processor.config
        try:
            if task := pooling_task(folder, config):
                raise NotPageable(f"it {task}")
            return find_targets(config, trusted)
        except NotPageable as reason:
            raise ModelError(
                f"adapters run only on the paged path, and its base takes the general path, since {reason}"
            ) from None


class Describer:
    """Open each base once, however many of its adapters a job names."""

    def __init__(self, options: EngineOptions) -> None:
        self._options = options
        self._bases: dict[Path, _Base] = {}

    def describe(self, name: str, revision: str | None) -> Description:
        """Describe a model, or raise ModelError for what a worker would refuse."""
        options = self._options
        folder = find_description(name, revision, options.trust_remote_code)
        if folder not in self._bases:
            self._bases[folder] = _Base(name, folder, options)
        base = self._bases[folder]
        adapter = find_adapter(name, revision, options.trust_remote_code)
        if not adapter:
            processor = InputProcessor(name, folder, options, base.files)
            return Description(
                processor,
                folder.name,
                reads_the_clock(folder),
                chats(folder),
                corrections(folder),
                base.needs,
            )
        with loading():
            read_updates(adapter, base.targets())
            own, its_base = (Model(name, name, str(one), options) for one in (adapter, folder))
            processor = base.adapter_inputs.processor_for(own, its_base, base.input_processor)
        dated = reads_the_clock(folder) or reads_the_clock(adapter)
        commit = join_commits(adapter.name, folder.name) or ""
        return Description(processor, commit, dated, chats(folder, adapter), corrections(folder), base.needs)
