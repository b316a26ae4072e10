"""Whole jobs through `batchline run` on one GPU, beside their targets. The weights are random, so it needs no network.

It prints each part as it ends, and stops within ten minutes. A part that time ran out for can be run with --only.
"""

import argparse
import random
import subprocess
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers

from tests.support.published_shapes import published_config
from tests.support.site import Site
from tests.support.tiny import make_tokenizer

from .measuring import compute_seconds

SECONDS = 580
FP8 = ("--quantize", "fp8", "--kv-cache-dtype", "fp8")
GPU = torch.cuda.is_available()
# For trying this script under Triton's interpreter.
TOY = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 400}
TOY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}


@dataclass(frozen=True)
class Part:
    """One job, with enough rows for about 20 s at its target. The targets are for an H100.

    They are TensorRT-LLM's published figures for Llama 8B, or in FP8 90% of those, and Quail's for labels.
    """

    model: str
    rows: int
    prompt: int  # tokens of a row's own
    output: int  # 0 for a choice between two labels, whose speed is counted in prompt tokens
    target: int = 0  # tokens a second
    flags: tuple[str, ...] = ()
    shared: int = 0  # tokens that every prompt starts with


PARTS = {
    "bfloat16-short": Part("llama-8b", 2560, 128, 128, 15_567),
    "bfloat16-long": Part("llama-8b", 288, 2048, 128, 1852),
    "shared-prefix": Part("llama-8b", 3072, 50, 32, shared=2000),
    "fp8-short": Part("llama-8b", 4096, 128, 128, 25_481, FP8),
    "fp8-long": Part("llama-8b", 480, 2048, 128, 3105, FP8),
    "fp8-labels": Part("qwen3-4b", 7000, 350, 0, 121_831, FP8[:2]),
}


def make_model(name: str, folder: Path) -> None:
    config = published_config(name, bos_token_id=0, eos_token_id=1, **{} if GPU else TOY)
    with torch.device("cuda" if GPU else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype="bfloat16" if GPU else "float16")
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    del model
    torch.cuda.empty_cache()


def make_rows(part: Part) -> list[dict[str, Any]]:
    rng = random.Random(0)
    if not part.output:  # the tokenizer makes a token of each of these characters
        texts = ("".join(rng.choices("0123456789#%&*+=", k=part.prompt - 1)) for _ in range(part.rows))
        return [{"prompt": text, "candidate_labels": ["#", "%"]} for text in texts]
    shared = rng.choices(range(2, 360), k=part.shared)
    prompts = (shared + rng.choices(range(2, 360), k=part.prompt) for _ in range(part.rows))
    return [
        {"prompt": one, "max_tokens": part.output, "temperature": 0, "ignore_eos": True} for one in prompts
    ]


def tokens_per_second(
    site: Site, part: Part, deadline: float, faults: dict[str, bool] | None = None
) -> float:
    """From the model being loaded to the last row being saved. Making the job's graphs falls inside."""
    folder = site.folder / part.model
    if not folder.exists():
        make_model(part.model, folder)
    flags = ["--model", folder, "--device", "cuda", *part.flags]
    process = site.start("run", site.file(make_rows(part)), "-o", "results.jsonl", *flags, faults=faults)
    try:
        process.wait(deadline - time.monotonic())
    finally:
        process.end()
    if process.returncode:
        raise RuntimeError(process.output()[-2000:])
    [status] = site.client.list(limit=1)
    return status["tokens"]["completion" if part.output else "prompt"] / compute_seconds(status)


def measure(site: Site, part: Part, deadline: float) -> str:
    speed = tokens_per_second(site, part, deadline)
    said = f"{speed:,.0f} {'output' if part.output else 'input'} tokens a second"
    if part.shared:
        without = tokens_per_second(site, part, deadline, {"no_prefix_pass": True})
        return (
            f"{said}, {speed / without:.2f} times the speed without prefix attention, where the target is 2"
        )
    return f"{said}, {speed / part.target:.0%} of the target of {part.target:,}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=[*PARTS])
    names = parser.parse_args().only
    deadline = time.monotonic() + SECONDS
    card = torch.cuda.get_device_name() if GPU else "Triton's interpreter, on a toy"
    print(f"{card}, torch {torch.__version__}, transformers {transformers.__version__}", flush=True)
    failed = False
    with tempfile.TemporaryDirectory() as folder, Site(folder, lease_seconds=None) as site:
        for name in names:
            part = PARTS[name]
            if not GPU:
                part = replace(
                    part, rows=2, prompt=3, output=min(part.output, 2), shared=min(part.shared, 16)
                )
            try:
                said = measure(site, part, deadline) if time.monotonic() < deadline else "no time was left"
            except subprocess.TimeoutExpired:
                said = "time ran out"
            except RuntimeError as error:
                said, failed = f"it failed:\n{error}", True
            print(f"{name}: {said}", flush=True)
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
