"""LoRA adapters with random weights. transformers loads an adapter's folder through PEFT, so it is a reference too."""

import json
import time
from dataclasses import replace

import torch
import transformers
from safetensors.torch import save_file

from batchline.models.checkpoints.config import load_config
from batchline.models.checkpoints.files import Checkpoint
from batchline.models.loading.adapter import find_targets
from batchline.workers.engine_client import Unloadable

from .ranks import checkpoint


def train_adapter(folder, base, seed=0, size=0.1, **settings):
    """As PEFT itself makes and saves one."""
    import peft

    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    usual = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    model = peft.get_peft_model(model, peft.LoraConfig(**usual | settings))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_B" in name:  # which starts as zeros
                parameter.normal_(std=size)
    model.save_pretrained(folder)
    return folder


def write_adapter(folder, base, seed=0, rank=4, size=0.1, change=lambda tensors: None, **settings):
    """Of every linear layer in the decoder layers. It needs no PEFT, and `change` may edit the tensors."""
    generator = torch.Generator().manual_seed(seed)
    targets = find_targets(load_config(checkpoint(base).folder, False), False)
    tensors = {}
    for name, target in targets.items():
        a = torch.randn(rank, target.inputs, generator=generator) * target.inputs**-0.5
        b = torch.randn(target.outputs, rank, generator=generator) * size
        tensors |= {f"base_model.model.{name}.lora_A.weight": a, f"base_model.model.{name}.lora_B.weight": b}
    change(tensors)
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    names = sorted({target.name.rpartition(".")[2] for target in targets.values()})
    config = {"peft_type": "LORA", "base_model_name_or_path": str(base), "target_modules": names}
    (folder / "adapter_config.json").write_text(
        json.dumps(config | {"r": rank, "lora_alpha": rank} | settings)
    )
    return folder


def run_together(ranks, work, **options):
    """From each model's requests to its results, or to the Unloadable that it met. All reach the ranks at once."""
    models = {name: name if isinstance(name, Checkpoint) else checkpoint(name) for name in work}
    ranks.run(next(iter(models.values())).runs_on, [], **options)  # which sets the options
    ids = {name: [next(ranks._ids) for _ in requests] for name, requests in work.items()}
    for name, requests in work.items():
        ranks.group.add(
            models[name], [replace(one, id=id) for one, id in zip(requests, ids[name], strict=True)]
        )
    results, failures = {}, {}
    deadline = time.monotonic() + 400
    while any(id not in results for name in work.keys() - failures.keys() for id in ids[name]):
        assert time.monotonic() < deadline, "the ranks did not finish"
        try:
            results.update((result["id"], result) for result in ranks.group.poll(0.1))
        except Unloadable as error:
            failures[next(name for name, model in models.items() if model.name == error.model.name)] = error
    assert not ranks.group.plain_because
    return {name: failures.get(name) or [results[id] for id in ids[name]] for name in work}
