"""Steps of a mixture of experts beside a dense model with the same active weights, and of quantised models beside it.

Each is a stage of four layers with random weights, 1,024 wide. The head, which would hide the difference, is left out.
"""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import transformers

from batchline.models.cache_sizes import CacheSizes
from batchline.models.checkpoints.config import load_config
from batchline.models.hardware.devices import open_device
from batchline.models.kernels.backends import open_kernels
from batchline.models.precision import Precision
from batchline.models.stage import Stage
from batchline.models.step import PAGE, Step
from tests.support.mixtures import make_mixture
from tests.support.quantising import AWQ, FP8_BLOCK, quantise
from tests.support.tiny import VOCABULARY, make_tiny

from .measuring import Run, choose, interleaved

TOKENS = 256  # in a step
CONTEXT = 64
EXPERTS = 8
USED = 2  # by each token
UNITS = 1408  # of one expert
SHAPE = {"hidden_size": 1024, "num_hidden_layers": 4, "num_attention_heads": 16, "num_key_value_heads": 4}
STEPS = 5  # in a run
PRECISIONS = {"float32": ("float32", None), "bfloat16": ("bfloat16", None), "int8": ("float32", "int8")}


def decoding(folder: Path, precision: str, tokens: int = TOKENS) -> Callable[[], Run]:
    """Times steps in which each of so many rows gets one token."""
    kernels = open_kernels(open_device("cpu", None), Precision(*PRECISIONS[precision]))
    stage = Stage(folder, load_config(folder, False), range(SHAPE["num_hidden_layers"]), kernels)
    stage.prove(tokens)
    pages = range(tokens * CONTEXT // PAGE)
    kernels.allocate(CacheSizes(pages=len(pages)))
    ids = torch.randint(VOCABULARY, (tokens,), generator=torch.Generator().manual_seed(0)).tolist()
    step = Step.pack(ids, [[CONTEXT - 1, 1]] * tokens, pages, range(tokens))
    stage.forward(step, None)

    def run() -> Run:
        began = time.perf_counter()
        for _ in range(STEPS):
            stage.forward(step, None)
        return Run(time.perf_counter() - began, 0, {"completion": STEPS * tokens})

    return run


def compare(title: str, contenders: dict[str, Callable[[], Run]], runs: int) -> None:
    (base_name, base), *others = interleaved(contenders, runs).items()
    for name, run in others:
        print(f"{title}: {name} has {base.seconds / run.seconds:.0%} of the speed of {base_name}", flush=True)


def make_dense(folder: Path) -> Path:
    return make_tiny(
        folder / "dense", "mistral", **SHAPE, intermediate_size=USED * UNITS, sliding_window=None
    )


def experts(runs: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        mixture = {"intermediate_size": UNITS, "num_local_experts": EXPERTS, "num_experts_per_tok": USED}
        folders = {
            "Mistral": make_dense(Path(name)),
            "Mixtral": make_mixture(Path(name, "mixture"), "mixtral", **SHAPE, **mixture),
        }
        for precision in PRECISIONS:
            compare(
                precision, {model: decoding(folder, precision) for model, folder in folders.items()}, runs
            )


def quantised(runs: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        dense = make_dense(Path(name))
        schemes = {"AWQ": AWQ | {"group_size": 128}, "FP8": FP8_BLOCK | {"weight_block_size": [128, 128]}}
        folders = {"the plain checkpoint": dense}
        folders |= {one: quantise(dense, Path(name, one), settings)[0] for one, settings in schemes.items()}
        for tokens in (TOKENS, 8):
            contenders = {model: decoding(folder, "float32", tokens) for model, folder in folders.items()}
            compare(f"float32, {tokens} tokens a step", contenders, runs)


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    choose(__doc__, [experts, quantised])
