"""A CPU's kernels and an engine on them, in the test's own process, where no rank has to start."""

import shutil

import torch
from safetensors.torch import load_file, save_file

from batchline.engine.loading.model_manager import ModelManager
from batchline.engine.options import EngineOptions, Model
from batchline.engine.pipeline.ring import Ring
from batchline.engine.pipeline.stage_runner import StageRunner
from batchline.models.checkpoints.config import load_config
from batchline.models.hardware.devices import Device
from batchline.models.kernels.backends import open_kernels
from batchline.models.operations import Operation
from batchline.models.precision import Precision
from batchline.models.stage import Stage
from tests.support.requests import changed

CPU = Device("cpu", torch.device("cpu"))
PLAIN = CPU.with_plain(Operation)


def cpu_kernels(numbers="float32"):
    return open_kernels(CPU, Precision("float32", "int8") if numbers == "int8" else Precision(numbers))


def whole_stage(folder, device=CPU, dtype="float32", **settings):
    config = load_config(folder, False)
    return Stage(
        folder, config, range(config.num_hidden_layers), open_kernels(device, Precision(dtype, **settings))
    )


def merged(base, adapter):
    """Save a copy of a model with one of `write_adapter`'s adapters added to its weights."""
    folder = shutil.copytree(base, adapter.with_suffix(".merged"))
    weights, updates = load_file(base / "model.safetensors"), load_file(adapter / "adapter_model.safetensors")
    for name, weight in weights.items():
        key = f"base_model.model.{name.removesuffix('.weight')}"
        if f"{key}.lora_A.weight" in updates:
            weight += updates[f"{key}.lora_B.weight"] @ updates[f"{key}.lora_A.weight"]
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


class OneRank:
    """Runs rows as `Ranks` does. Each run loads its model, whose stage and path it then keeps."""

    def __init__(self, device=CPU):
        self._device = device

    def run(self, folder, requests, adapter=None, faults=frozenset(), **options):
        """The results, in order. `faults` names the back ends that must fail their check."""
        events = []
        runner = StageRunner(Ring(self._device))
        manager = ModelManager(runner, events.append)
        options = EngineOptions(**{"device": "cpu", "dtype": "float32", "kv_cache": 64 << 20} | options)
        adapter = adapter and Model("adapter", "adapter", str(adapter), options)
        requests = [changed(request, id=id) for id, request in enumerate(requests, 1)]
        manager.add(Model("model", "model", str(folder), options), requests, adapter)
        results = {}
        while manager.busy:
            results.update((result["id"], result) for result in manager.step())
        assert len(results) == len(requests), events
        [running] = [event for event in events if hasattr(event, "kernel_faults")]
        assert running.kernel_faults.keys() == faults  # or a wrong kernel would pass, on another's results
        self.path = running.path
        self.stage = runner.stages.get("model").stage if "model" in runner.stages else None
        return [results[request.id] for request in requests]

    @property
    def backends(self):
        """The names of those that the stage has made kernels with."""
        return {backend.name for backend in self.stage.kernels.made.values()}
