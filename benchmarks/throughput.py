"""batchline, OpenVINO GenAI and transformers in turn, on the same jobs and threads."""

import argparse
import json
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from sys import executable
from typing import Any

import torch

from tests.support.ranks import SMOL, checkpoint
from tests.support.site import Site

from . import openvino_setup
from .measuring import Run, interleaved, machine, run_job, run_peer
from .workloads import KINDS, make_rows

FLAGS = {"float32": [], "bfloat16": ["--dtype", "bfloat16"], "int8": ["--quantize", "int8"]}


def matmul_rate(threads: int) -> float:
    """The best float32 FLOP/s that oneDNN reaches here with prepacked weights that stay in cache."""
    torch.set_num_threads(threads)
    x, weight = torch.randn(512, 576), torch.ops.mkldnn._reorder_linear_weight(torch.randn(1536, 576), 512)
    seconds = []
    for _ in range(200):
        began = time.perf_counter()
        torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
        seconds.append(time.perf_counter() - began)
    return 2 * 512 * 576 * 1536 / min(seconds)


def matmul_flops(folder: Path, rows: int, tokens: dict[str, int]) -> float:
    """Of the weights' matmuls alone, with each shared prefix counted once."""
    config = json.loads((folder / "config.json").read_text())
    width, keys = config["hidden_size"], config["num_key_value_heads"] / config["num_attention_heads"]
    layers = config["num_hidden_layers"] * width * ((2 + 2 * keys) * width + 3 * config["intermediate_size"])
    fed = tokens["prompt"] - tokens["cached"] + tokens["completion"] - rows
    return 2 * (fed * layers + tokens["completion"] * width * config["vocab_size"])


def at_best_batch(run: Callable[..., Run], sizes: list[int]) -> Callable[[], Run]:
    """The first call tries every size, and later ones keep to the fastest."""
    sizes = list(sizes)

    def contender() -> Run:
        tried = {size: run(batch=size) for size in sizes}
        if len(sizes) > 1:
            print(
                "  by batch size:", {size: round(one.seconds, 1) for size, one in tried.items()}, flush=True
            )
        sizes[:] = [min(tried, key=lambda size: tried[size].seconds)]
        return tried[sizes[0]]

    return contender


def compare(site: Site, model: str, kind: str, precision: str, given: Any) -> str:
    folder, rows = checkpoint(model).folder, make_rows(kind, given.rows, given.gsm8k)
    peer = {"job": site.file(rows), "threads": given.threads}
    contenders = {
        "batchline": partial(
            run_job, site, rows, "--model", model, "--threads", given.threads, *FLAGS[precision]
        )
    }
    if "openvino" in given.peers:
        export = openvino_setup.exported(folder, "int8" if precision == "int8" else "fp32")
        run = partial(
            run_peer,
            openvino_setup.PYTHON,
            "peer_openvino.py",
            folder=str(export),
            precision=precision,
            **peer,
        )
        contenders["OpenVINO"] = at_best_batch(run, given.openvino_batches)
    if "transformers" in given.peers and precision == "float32":
        run = partial(run_peer, executable, "peer_transformers.py", folder=str(folder), **peer)
        contenders["transformers"] = at_best_batch(
            run, sorted({min(size, len(rows)) for size in given.transformers_batches})
        )
    print(name := f"{model.rpartition('/')[2]} | {precision} | {kind} | {len(rows)}", flush=True)
    runs = interleaved(contenders, given.runs)
    ours = runs["batchline"]
    if any(run.tokens["completion"] != ours.tokens["completion"] for run in runs.values()):
        raise SystemExit(f"the engines did not generate the same number of tokens: {runs}")
    floor = matmul_flops(folder, len(rows), ours.tokens) / matmul_rate(given.threads) / ours.seconds
    cells = [
        f"{ours.seconds:.1f} s, {ours.peak / 1e9:.1f} GB",
        f"{floor:.0%}" if precision == "float32" else "",
    ]
    for peer_name in ("OpenVINO", "transformers"):
        run = runs.get(peer_name)
        cells += (
            [f"{run.seconds:.1f} s, {run.peak / 1e9:.1f} GB", f"{run.seconds / ours.seconds:.2f}x"]
            if run
            else ["", ""]
        )
    print(line := f"| {name} | {' | '.join(cells)} |", flush=True)
    return line


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=[SMOL, SMOL.replace("135M", "360M")])
    parser.add_argument("--kinds", nargs="+", choices=[*KINDS, "gsm8k"], default=[*KINDS])
    parser.add_argument(
        "--gsm8k", type=Path, help="a JSONL file of GSM8K problems, which adds that kind of job"
    )
    parser.add_argument("--precisions", nargs="+", choices=FLAGS, default=[*FLAGS])
    parser.add_argument(
        "--peers", nargs="*", choices=["openvino", "transformers"], default=["openvino", "transformers"]
    )
    parser.add_argument("--openvino-batches", nargs="+", type=int, default=[256, 512], metavar="TOKENS")
    parser.add_argument(
        "--transformers-batches", nargs="+", type=int, default=[4, 8, 16, 32, 64], metavar="ROWS"
    )
    parser.add_argument("--rows", type=int, default=256)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    given = parser.parse_args()
    if "gsm8k" in given.kinds and not given.gsm8k:
        parser.error("the gsm8k kind needs --gsm8k")
    kinds = dict.fromkeys(given.kinds + ["gsm8k"] * bool(given.gsm8k))
    with tempfile.TemporaryDirectory() as folder, Site(folder, lease_seconds=30) as site:
        lines = [
            compare(site, model, kind, precision, given)
            for model in given.models
            for precision in given.precisions
            for kind in kinds
        ]
    print(f"\n{machine()}, {given.threads} threads, medians of {given.runs}\n")
    print(
        "| Model | Precision | Job | Rows | batchline | Matmul floor | OpenVINO | Ratio | transformers | Ratio |"
    )
    print("|---" * 10 + "|", *lines, sep="\n")


if __name__ == "__main__":
    main()
