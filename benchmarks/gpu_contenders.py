"""One engine's turn in the GPU benchmark. Each warms up on other prompts, and loading is not timed."""

import itertools
import json
import os
import random
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from .workloads import mixed_lengths

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
DTYPE = "bfloat16" if GPU else "float32"
Job = list[tuple[list[int], int]]  # prompts, each with the tokens to generate
_seeds = itertools.count()


def timed(action: Callable[[], object]) -> float:
    torch.get_device_module(DEVICE).synchronize()
    began = time.perf_counter()
    action()
    torch.get_device_module(DEVICE).synchronize()
    return time.perf_counter() - began


def make_job(lengths: list[tuple[int, int]], seed: int) -> Job:
    """No two seeds share a prefix. The interpreter gets a sixteenth of each length."""
    rng = random.Random(seed)
    cut = 1 if GPU else 16
    return [(rng.choices(range(2, 360), k=-(-prompt // cut)), -(-new // cut)) for prompt, new in lengths]


def median_seconds(run: Callable[[Job], object], lengths: list[tuple[int, int]], runs: int) -> float:
    """After one run that does not count."""
    jobs = [make_job(lengths, next(_seeds)) for _ in range(1 + (runs if GPU else 1))]
    return statistics.median([timed(partial(run, job)) for job in jobs][1:])


def bounds() -> tuple[float, float]:
    """The card's FLOP/s in a large matmul, and its bytes/s in a large copy."""
    size = 8192 if GPU else 256
    square = torch.randn(size, size, device=DEVICE, dtype=getattr(torch, DTYPE))
    large = square.repeat(8, 1)
    flop_rate = 2 * size**3 / _best_seconds(lambda: square @ square.T)
    byte_rate = 2 * large.nbytes / _best_seconds(large.clone)
    return flop_rate, byte_rate


def _best_seconds(action: Callable[[], object]) -> float:
    """For one call, in the best of three runs of twenty."""

    def twenty() -> None:
        for _ in range(20):
            action()

    return min(timed(twenty) for _ in range(3)) / 20


def batchline(folder: Path, lengths: list[tuple[int, int]]) -> dict[str, Any]:
    from batchline.engine.loading.model_manager import ModelManager
    from batchline.engine.options import EngineOptions, Model
    from batchline.engine.pipeline.ring import Ring
    from batchline.engine.pipeline.stage_runner import StageRunner
    from batchline.models.hardware.devices import open_device
    from tests.support.requests import request_of

    flop_rate, byte_rate = bounds()
    manager = ModelManager(StageRunner(Ring(open_device("cuda", None))))
    options = EngineOptions("cuda", DTYPE)
    model = Model("model", "model", str(folder), options)
    other = Model("other", "other", str(folder / "other"), replace(options, kv_cache=1 << 20))
    engine = manager.open(model)

    def run(job: Job) -> None:
        requests = [
            request_of(id=id, prompts=[prompt], max_tokens=new, ignore_eos=True)
            for id, (prompt, new) in enumerate(job)
        ]
        if [result["completion_tokens"] for result in engine.run(requests)] != [new for _, new in job]:
            raise SystemExit("a row came out short")

    def switch_back() -> None:
        """From a model that waits in the host's memory to its first token."""
        manager.open(model)
        run(make_job([(16, 1)], next(_seeds)))

    rows = min(64, len(lengths))
    prefill = median_seconds(run, [(512, 1)] * rows, 3)
    step = (median_seconds(run, [(16, 129)] * rows, 3) - median_seconds(run, [(16, 1)] * rows, 3)) / 128
    seconds = median_seconds(run, lengths, 3)
    with torch.profiler.profile() as profiler:
        run(make_job(lengths[:256], -1))
    switches = []
    for _ in range(5 if GPU else 1):
        manager.open(other)
        switches.append(timed(switch_back))
    manager.rest()
    config = transformers.AutoConfig.from_pretrained(folder)
    return {
        "switch": [statistics.median(switches), _upload_seconds(folder)],
        "seconds": seconds,
        "flops": [2 * _layer_weights(config) * 512 * rows / prefill, flop_rate],
        "bytes": [_decode_bytes(config, rows, context=16 + 64) / step, byte_rate],
        "profile": profiler.key_averages().table(sort_by=f"self_{DEVICE}_time_total", row_limit=20),
    }


def _kv_width(config: Any) -> int:
    return 2 * config.num_key_value_heads * config.head_dim


def _layer_weights(config: Any) -> int:
    width = config.hidden_size
    return config.num_hidden_layers * width * (2 * width + _kv_width(config) + 3 * config.intermediate_size)


def _decode_bytes(config: Any, rows: int, context: int) -> int:
    """What one step of decoding must read: the layers, the head and each row's KV cache."""
    head = config.hidden_size * config.vocab_size
    cache = rows * context * config.num_hidden_layers * _kv_width(config)
    return 2 * (_layer_weights(config) + head + cache)


def _upload_seconds(folder: Path) -> float:
    """For a bare copy of the weights from pinned memory to the card."""
    size = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    source = torch.empty(min(size, 1 << 30), dtype=torch.uint8, pin_memory=GPU)
    target = torch.empty_like(source, device=DEVICE)
    return min(timed(lambda: target.copy_(source, non_blocking=True)) for _ in range(3)) * size / len(source)


def _load(folder: Path) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=DTYPE).to(DEVICE)


def generate(folder: Path, lengths: list[tuple[int, int]]) -> dict[str, Any]:
    model = _load(folder)

    def run(job: Job, size: int) -> None:
        job = sorted(job, key=lambda row: (row[1], len(row[0])))  # like lengths together waste the least
        for batch in (job[at : at + size] for at in range(0, len(job), size)):
            prompts = [torch.tensor(prompt) for prompt, _ in batch]
            ids = torch.nn.utils.rnn.pad_sequence(prompts, True, 0, "left").to(DEVICE)
            settings = {
                "max_new_tokens": batch[-1][1],
                "do_sample": False,
                "eos_token_id": None,
                "pad_token_id": 0,
            }
            model.generate(input_ids=ids, attention_mask=(ids > 0).long(), **settings)

    run(make_job([(16, 4)] * 4, -1), 4)
    tried = {size: timed(partial(run, make_job(lengths, size), size)) for size in (128, 256, 512)}
    return {"seconds": min(tried.values()), "detail": f"at batch {min(tried, key=tried.__getitem__)}"}


def continuous(folder: Path, lengths: list[tuple[int, int]]) -> dict[str, Any]:
    settings = transformers.GenerationConfig(
        do_sample=False, eos_token_id=-1, pad_token_id=0, max_new_tokens=128
    )
    # Its cache takes nearly all of a device's memory, which on a CPU is the machine's.
    cache = None if GPU else transformers.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=256)
    batching = _load(folder).continuous_batching_context_manager
    with batching(generation_config=settings, continuous_batching_config=cache) as manager:

        def run(job: Job) -> None:
            for prompt, new in sorted(job, key=lambda row: -row[1]):
                manager.add_request(prompt, max_new_tokens=new)
            generated = sum(len(manager.get_result(timeout=60).generated_tokens) for _ in job)
            if generated < sum(new for _, new in job):
                raise SystemExit("a row came out short")

        return {"seconds": median_seconds(run, lengths, 1)}


def vllm(folder: Path, lengths: list[tuple[int, int]]) -> dict[str, Any]:
    os.environ |= {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
    from vllm import LLM, SamplingParams

    engine = LLM(str(folder), dtype=DTYPE, skip_tokenizer_init=True)

    def run(job: Job) -> None:
        settings = [
            SamplingParams(temperature=0, max_tokens=new, ignore_eos=True, detokenize=False) for _, new in job
        ]
        engine.generate([{"prompt_token_ids": prompt} for prompt, _ in job], settings, use_tqdm=False)

    return {"seconds": median_seconds(run, lengths, 1)}


if __name__ == "__main__":
    name, folder, rows = sys.argv[1:]
    contender = {one.__name__: one for one in (batchline, generate, continuous, vllm)}[name]
    result = contender(Path(folder), list(mixed_lengths(random.Random(0), int(rows))))
    Path(folder, f"{name}.result").write_text(json.dumps(result))
