"""Faults in a rank's process."""

import time
from pathlib import Path

from patching import FAULTS, before, die, note, replace

KEYS = {
    "log",  # a file that gets each prompt that reaches the engine, each model that is built, and each stall
    "slow",  # seconds added to each step
    "slow_while",  # a file without which "slow" does nothing
    "slow_layer",  # seconds added to each layer, which count in the stage's measured speed
    "stalls",  # seconds, for each of the last stage's first steps
    "poison",  # a token that kills the rank
    "raise",  # a file without which each step raises
    "room",  # tokens in a step, beyond which memory runs out
    "bad_kernels",  # by a CPU kernel's name: "differs", or the message of an error that it raises
    "hang",  # a file that makes the next step hang
    "no_prefix_pass",  # on a GPU, each row reads a shared prefix by itself
}


def install():
    from batchline.engine.engine import Engine
    from batchline.engine.pipeline.messages import RunStep
    from batchline.engine.pipeline.stage_cache import StageCache
    from batchline.engine.pipeline.stage_runner import StageRunner
    from batchline.engine.sampling.sampler import Sampler
    from batchline.models.stage import Stage

    before(Engine, "add")(lambda _, requests: note(*(text for row in requests for text in row.input.prompts)))
    before(StageCache, "_build")(lambda _, files, *__: note(f"built {files.folder}"))
    if "slow_layer" in FAULTS:
        before(Stage, "forward")(lambda stage, *_: time.sleep(FAULTS["slow_layer"] * len(stage.layers)))
    for name, fault in FAULTS.get("bad_kernels", {}).items():
        _spoil_kernel(name, fault)
    if "no_prefix_pass" in FAULTS:
        from batchline.models.kernels.cuda.attention import prefixes

        replace(prefixes, "SHARE_PREFIXES", False)
    if "stalls" in FAULTS:
        before(Sampler, "sample")(lambda *_: _stall())

    @before(StageRunner, "handle")
    def _(runner, message, _hidden=None):
        # Not the warm-up.
        if isinstance(message, RunStep) and (tokens := message.batch.tokens.tolist()) != [0]:
            disturb_step(tokens, last=runner.ring.rank == runner.ring.size - 1)


def _spoil_kernel(name, fault):
    from batchline.models.kernels.cpu import attention, blocks, sampling
    from batchline.models.kernels.cpu.matmul import linear

    owner, method = {
        "attention": (attention.PagedAttention, "into"),
        "linear": (linear.PackedLinear, "into"),
        "MLP block": (blocks.MlpBlock, "forward"),
        "sampling": (sampling.Sampling, "choose_tokens"),
    }[name]
    original = getattr(owner, method)

    def spoilt(*arguments, **options):
        if fault != "differs":
            raise RuntimeError(fault)
        result = original(*arguments, **options)
        result[..., -1] += 1
        return result

    replace(owner, method, spoilt)


def _stall():
    if FAULTS["stalls"]:
        time.sleep(FAULTS["stalls"].pop(0))
        note("stalled")


def disturb_step(tokens, last):
    """`last` says that this is the ring's last rank."""
    if len(tokens) > FAULTS.get("room", len(tokens)):
        import torch

        torch.empty(1 << 60, dtype=torch.uint8)
    if not last:
        return
    if Path(FAULTS.get("slow_while", "/")).exists():
        time.sleep(FAULTS.get("slow", 0))
    if FAULTS.get("poison") in tokens:
        die()
    if "raise" in FAULTS and not Path(FAULTS["raise"]).exists():
        raise RuntimeError("the flux capacitor broke")
    if "hang" in FAULTS and Path(FAULTS["hang"]).exists():
        Path(FAULTS["hang"]).unlink()
        time.sleep(1000)
