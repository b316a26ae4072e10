"""What a dry run needs of each model that a job names. Of weights, it reads only an adapter's."""

from copy import copy
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ..engine.adapter_inputs import AdapterInputs
from ..engine.input_processor import InputProcessor
from ..engine.options import EngineOptions
from ..models.checkpoints.files import find_adapter, find_description, join_commits, reads_the_clock
from ..models.errors import ModelError, NotPageable, loading
from ..models.loading.adapter import Target, find_targets, read_updates
from ..models.pooling.tasks import pooling_task


@dataclass(frozen=True)
class Description:
    """One model or adapter, as far as it can be known without its base's weights."""

    folder: Path  # with the config. For an adapter, its base's
    input_processor: InputProcessor
    commit: str  # as a job would be pinned to it, if it is on the hub
    dated: bool  # its chat template writes today's date into prompts


class _Base:
    """All that a model's adapters share."""

    def __init__(self, folder: Path, options: EngineOptions) -> None:
        self.input_processor = InputProcessor(folder.name, folder, options)
        self.adapter_inputs = AdapterInputs()
        self.targets = cache(lambda: self._find_targets(folder, options.trust_remote_code))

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
    """Opens each base once, however many of its adapters a job names."""

    def __init__(self, options: EngineOptions) -> None:
        self._trusted = options.trust_remote_code
        self._base_in = cache(lambda folder: _Base(folder, options))

    def describe(self, name: str, revision: str | None) -> Description:
        """Raises ModelError for what a worker would refuse."""
        folder = find_description(name, revision, self._trusted)
        base = self._base_in(folder)
        adapter = find_adapter(name, revision, self._trusted)
        if not adapter:
            processor = copy(base.input_processor)
            processor.name = name
            return Description(folder, processor, folder.name, reads_the_clock(folder))
        with loading():
            read_updates(adapter, base.targets())
            processor = base.adapter_inputs.processor_for(
                name, adapter, base.input_processor, folder, self._trusted
            )
        dated = reads_the_clock(folder) or reads_the_clock(adapter)
        return Description(folder, processor, join_commits(adapter.name, folder.name) or "", dated)
