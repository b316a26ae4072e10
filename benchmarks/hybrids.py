"""A hybrid model on the mixed job, against transformers' `generate` at its best batch size."""

import argparse
import os
import tempfile
from functools import partial
from pathlib import Path
from sys import executable

import torch
import transformers

from tests.support.ranks import SMOL, checkpoint
from tests.support.site import Site

from .measuring import interleaved, machine, run_job, run_peer
from .throughput import at_best_batch
from .workloads import make_rows

# Qwen3.5-0.8B's layers: three of Gated DeltaNet, and then one of attention.
SHAPE = {
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "tie_word_embeddings": True,
}


def make_model(folder: Path, layers: int) -> Path:
    """Random weights, with SmolLM2's vocabulary."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint(SMOL).folder)
    tokenizer.save_pretrained(folder)
    config = transformers.AutoConfig.for_model(
        "qwen3_5_text", vocab_size=len(tokenizer), num_hidden_layers=layers, **SHAPE
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--rows", type=int, default=64)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--batches", nargs="+", type=int, default=[4, 8, 16], help="for generate")
    given = parser.parse_args()
    rows = make_rows("mixed", given.rows)
    threads = len(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as folder, Site(folder, lease_seconds=30) as site:
        model = str(make_model(Path(folder, "model"), given.layers))
        generate = partial(
            run_peer, executable, "peer_transformers.py", site.file(rows), folder=model, threads=threads
        )
        contenders = {
            "batchline": partial(run_job, site, rows, "--model", model, "--threads", threads),
            "generate": at_best_batch(generate, given.batches),
        }
        ours, theirs = interleaved(contenders, given.runs).values()
    print(f"{machine()}: {theirs.seconds / ours.seconds:.2f}x generate's speed")


if __name__ == "__main__":
    main()
