"""batchline, OpenVINO GenAI and transformers in turn, on the same jobs and threads."""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from pathlib import Path
from sys import executable
from typing import Any

import torch

from batchline.engine.options import EngineOptions
from batchline.models.hardware.processor import usable_cores
from tests.support.ranks import SMOL, checkpoint
from tests.support.site import Site

from . import openvino_setup
from .measuring import Run, interleaved, machine, run_job, run_peer
from .workloads import KINDS, make_rows


@dataclass(frozen=True)
class Peer:
    """One column of the table: another engine, and how batchline runs against it."""

    title: str
    export: str | None  # OpenVINO's format of the weights. None for transformers
    dtype: str = "float32"
    quantize: str | None = None

    @property
    def flags(self) -> list[str]:
        return ["--dtype", self.dtype, *(["--quantize", self.quantize] if self.quantize else [])]

    @property
    def precision(self) -> str:
        return str(EngineOptions(dtype=self.dtype, quantize=self.quantize).precision("cpu"))


PEERS = {
    "float32": Peer("float32 against its float32", "fp32"),
    "defaults": Peer("`fastest` against its defaults", "fp32", dtype="fastest"),
    "int8": Peer("int8 against its int8", "int8", quantize="int8"),
    "int4": Peer("int8 against its int4", "int4", quantize="int8"),
    "transformers": Peer("float32 against transformers", None),
}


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
    """The first call tries every size, and leaves only the fastest in `sizes`."""

    def contender() -> Run:
        tried = {size: run(batch=size) for size in sizes}
        if len(sizes) > 1:
            print(
                "  by batch size:", {size: round(one.seconds, 1) for size, one in tried.items()}, flush=True
            )
        sizes[:] = [min(tried, key=lambda size: tried[size].seconds)]
        return tried[sizes[0]]

    return contender


def contenders_for(
    site: Site, model: str, rows: list[dict[str, Any]], given: Any
) -> dict[str, Callable[[], Run]]:
    """Ours go by their precision, and the peers by their names."""
    folder = checkpoint(model).folder
    job = {"job": site.file(rows), "threads": given.threads}
    openvino_batches = list(given.openvino_batches)  # the first of its runs narrows them for the others
    contenders: dict[str, Callable[[], Run]] = {}
    for name in given.peers:
        peer = PEERS[name]
        flags = ["--model", model, "--threads", given.threads, *peer.flags]
        contenders.setdefault(peer.precision, partial(run_job, site, rows, *flags))
        if peer.export:
            export = {"folder": str(openvino_setup.exported(folder, peer.export)), "precision": name}
            run = partial(run_peer, openvino_setup.PYTHON, "peer_openvino.py", **export, **job)
            contenders[peer.title] = at_best_batch(run, openvino_batches)
        else:
            run = partial(run_peer, executable, "peer_transformers.py", folder=str(folder), **job)
            sizes = sorted({min(size, len(rows)) for size in given.transformers_batches})
            contenders[peer.title] = at_best_batch(run, sizes)
    return contenders


def compare(site: Site, model: str, kind: str, count: int, given: Any) -> str:
    """One line of the table."""
    rows = make_rows(kind, count, given.gsm8k)
    cells = [model.rpartition("/")[2].removesuffix("-Instruct"), kind, str(len(rows))]
    print(*cells, flush=True)
    runs = interleaved(contenders_for(site, model, rows, given), given.runs)
    if len({run.tokens["completion"] for run in runs.values()}) > 1:
        raise SystemExit(f"the engines did not generate the same number of tokens: {runs}")
    if ours := runs.get("float32"):
        floor = matmul_flops(checkpoint(model).folder, len(rows), ours.tokens) / matmul_rate(given.threads)
        cells.append(f"{floor / ours.seconds:.0%}")
    else:
        cells.append("")
    for peer in (PEERS[name] for name in given.peers):
        seconds = runs[peer.precision].seconds
        cells.append(f"{runs[peer.title].seconds / seconds:.2f}\N{MULTIPLICATION SIGN} ({seconds:.1f} s)")
    print(line := f"| {' | '.join(cells)} |", flush=True)
    return line


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=[SMOL, SMOL.replace("135M", "360M")])
    parser.add_argument(
        "--rows", nargs="+", type=int, default=[256], help="one number, or one for each model"
    )
    parser.add_argument("--kinds", nargs="+", choices=[*KINDS, "gsm8k"], default=[*KINDS])
    parser.add_argument(
        "--gsm8k", type=Path, help="a JSONL file of GSM8K problems, which adds that kind of job"
    )
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=["float32", "defaults", "int8", "int4"])
    parser.add_argument("--openvino-batches", nargs="+", type=int, default=[256, 512], metavar="TOKENS")
    parser.add_argument(
        "--transformers-batches", nargs="+", type=int, default=[4, 8, 16, 32, 64], metavar="ROWS"
    )
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--threads", type=int, default=usable_cores())
    given = parser.parse_args()
    if "gsm8k" in given.kinds and not given.gsm8k:
        parser.error("the gsm8k kind needs --gsm8k")
    if len(given.rows) not in (1, len(given.models)):
        parser.error("--rows needs one number, or one for each model")
    kinds = dict.fromkeys(given.kinds + ["gsm8k"] * bool(given.gsm8k))
    with tempfile.TemporaryDirectory() as folder, Site(folder, lease_seconds=30) as site:
        lines = [
            compare(site, model, kind, count, given)
            for model, count in zip(given.models, cycle(given.rows))
            for kind in kinds
        ]
    print(f"\n{machine()}, {given.threads} threads, medians of {given.runs}\n")
    titles = ["Model", "Job", "Rows", "Matmul floor", *(PEERS[name].title for name in given.peers)]
    print(f"| {' | '.join(titles)} |", "|---" * len(titles) + "|", *lines, sep="\n")


if __name__ == "__main__":
    main()
