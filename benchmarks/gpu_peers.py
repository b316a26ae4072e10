"""Llama-shaped models with random weights on one GPU, beside transformers and vLLM. Needs no network or server."""

import argparse
import importlib.util
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

from tests.support.tiny import make_tokenizer

_LLAMA_3 = {"vocab_size": 128_256, "num_attention_heads": 32, "num_key_value_heads": 8}
SHAPES = {
    "1B": _LLAMA_3
    | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
    "8B": _LLAMA_3 | {"hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32},
    # For trying this script under Triton's interpreter.
    "toy": {
        "vocab_size": 400,
        "num_attention_heads": 2,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
    },
}
PEERS = {"generate": "5x", "continuous": "2x", "vllm": ""}  # with the target for each
SECONDS = 1200  # for each contender: enough for a small card, and one that hangs does not cost the report


def make_model(folder: Path, shape: dict[str, Any]) -> None:
    config = transformers.AutoConfig.for_model("llama", **shape, bos_token_id=0, eos_token_id=1)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    torch.cuda.empty_cache()


def contend(name: str, folder: Path, rows: int) -> dict[str, Any]:
    """Each in a process of its own, with the whole card."""
    command = [sys.executable, "-m", "benchmarks.gpu_contenders", name, str(folder), str(rows)]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=SECONDS)
    except subprocess.TimeoutExpired:
        return {"error": f"no result in {SECONDS} s"}
    if done.returncode:
        print(done.stderr, file=sys.stderr)
        return {"error": done.stderr.strip().rpartition("\n")[2] or f"it ended with {done.returncode}"}
    return json.loads((folder / f"{name}.result").read_text())


def report(name: str, folder: Path, rows: int) -> list[str]:
    ours = contend("batchline", folder, rows)
    if "error" in ours:
        raise SystemExit(f"batchline failed on {name}: {ours['error']}")
    lines = [f"## {name}", "", "| | Measured | Ratio | Target |", "|---|---|---|---|"]
    lines.append(f"| batchline, {rows:,} mixed rows | {ours['seconds']:.2f} s | | |")
    for peer, target in PEERS.items():
        absent = peer == "vllm" and not importlib.util.find_spec("vllm")
        run = {"error": "not installed"} if absent else contend(peer, folder, rows)
        cells = (
            f"{run['error']} |"
            if "error" in run
            else f"{run['seconds']:.2f} s | {run['seconds'] / ours['seconds']:.2f}x"
        )
        lines.append(f"| {peer} {run.get('detail', '')} | {cells} | {target} |")
    for what, key, unit, target in (
        ("Prefill", "flops", "TFLOP/s", 70),
        ("Decode at batch 64", "bytes", "TB/s", 75),
    ):
        reached, bound = ours[key]
        lines.append(
            f"| {what} | {reached / 1e12:.2f} of {bound / 1e12:.2f} {unit} | {reached / bound:.0%} | {target}% |"
        )
    switch, copy = ours["switch"]
    lines.append(
        f"| First token after a switch | {switch:.3f} s; the bare copy {copy:.3f} s | "
        f"{switch / copy:.2f}x | 1.15x or less |"
    )
    return [*lines, "", "```", ours["profile"], "```", ""]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=SHAPES, default=["1B", "8B"])
    parser.add_argument("--rows", type=int, default=1024)
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    given = parser.parse_args()
    card = torch.cuda.get_device_name() if torch.cuda.is_available() else "Triton's interpreter"
    lines = [f"# {card}, torch {torch.__version__}, transformers {transformers.__version__}", ""]
    for name in given.models:
        with tempfile.TemporaryDirectory() as folder:
            make_model(Path(folder), SHAPES[name])
            make_model(Path(folder, "other"), SHAPES["toy"])  # to switch from
            lines += report(name, Path(folder), given.rows)
        given.report.write_text("\n".join(lines))
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
