"""Compile the GPU's kernels as a card's first load would launch them, with no card, and read the machine code.

Tensors are on the meta device, so each library call meets torch's own checks of its shapes. Run it with
TRITON_INTERPRET=0. It prints a line of JSON for each kernel that it compiles.
"""

import argparse
import json
import re
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from batchline.models.checkpoints.quantisation import Scheme
from batchline.models.hardware.devices import Device
from batchline.models.kernels.backends import load_backends, open_kernels
from batchline.models.kernels.choosing.workloads import TimedTrial
from batchline.models.loading.shapes import described_uses
from batchline.models.operations import Operation, Use
from batchline.models.precision import Precision
from tests.support.published_shapes import published_config

# How a model is stored and run: the precision's settings, and the checkpoint's scheme.
FORMATS = {
    "floats": ({}, None),
    "int8": ({"quantize": "int8"}, None),
    "fp8": ({"quantize": "fp8", "fp8_kv_cache": True}, None),
    "fp8-blocks": ({"fp8_checkpoint": True}, Scheme("fp8", 8, (128,), floats=True)),
    "fp8-widened": ({}, Scheme("fp8", 8, (128,), floats=True)),
    "gptq": ({}, Scheme("gptq", 4, (128,))),
    "mxfp4": ({}, Scheme("mxfp4", 4, (32,), floats=True)),
}


def read_machine_code(cubin):
    """Count the registers, and the loops' spills and tensor-core instructions. A loop ends in a branch backwards."""
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(cubin)
        tool = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
        text = subprocess.run([tool, "-sass", "-res-usage", file.name], capture_output=True, text=True).stdout
    code = [(int(at, 16), line) for at, line in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", text)]
    branches = [(re.search(r"\bBRA\b.*0x([0-9a-f]+)", line), at) for at, line in code]
    loops = [(int(to[1], 16), at) for to, at in branches if to and int(to[1], 16) < at]
    looped = " ".join(line for at, line in code if any(begin <= at <= end for begin, end in loops))
    return {
        "registers": int(re.search(r"REG:(\d+)", text)[1]),
        "spills": len(re.findall(r"\b(LDL|STL)\b", looped)),
        "tensor_cores": sorted({*re.findall(r"\b([HQI]G?MMA)\b", " ".join(line for _, line in code))}),
    }


class Compiler:
    """Stands in for Triton's driver, and turns each launch into a compilation for `card`."""

    def __init__(self, once):
        self.card = self.doing = None
        driver = SimpleNamespace(
            get_current_device=lambda: self.card,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: GPUTarget("cuda", self.card, 32),
        )
        triton.runtime.driver.set_active(driver)
        seen, run = set(), JITFunction.run

        def compile_instead(kernel, *arguments, warmup, **options):
            if once and (kernel, self.card) in seen:
                return
            compiled = run(kernel, *arguments, warmup=True, **options)
            if compiled.hash not in seen:
                seen.update([compiled.hash, (kernel, self.card)])
                facts = {"kernel": kernel.__name__, "card": self.card, "shared": compiled.metadata.shared}
                print(
                    json.dumps(facts | read_machine_code(compiled.asm["cubin"]) | {"for": self.doing}),
                    flush=True,
                )

        JITFunction.run = compile_instead

    def launch_all(self, model, format, dtype, operations):
        """Run every candidate of each of a model's uses, or the check at load for a use that has none."""
        settings, scheme = FORMATS[format]
        device = Device("cuda", torch.device("meta"), capability=self.card)
        assert not load_backends(device)[1], load_backends(device)[1]
        precision = Precision(dtype, **settings)
        config = published_config(model, num_hidden_layers=6)
        uses = described_uses(config, precision, scheme, False)
        uses |= {Use(Operation.SAMPLING, config.vocab_size), Use(Operation.LOW_RANK, None)}
        for use in sorted(uses, key=lambda use: (list(Operation).index(use.operation), str(use.shape))):
            kernels = open_kernels(device, precision)
            backend = kernels.choose(*use)
            if backend.is_plain or use.operation not in operations:
                continue
            contests = backend.kernel.contests(use.shape, kernels)
            workloads = contests and TimedTrial(kernels, use).workloads()
            for contest in reversed(contests):  # the largest first, since `--once` compiles only that
                workload = workloads(contest.work, contest.size)
                for candidate in contest.candidates:
                    self.doing = f"{model} in {format}: {use.operation}, {use.shape}, {contest}: {candidate}"
                    for choice in kernels.choices.values():
                        choice.insist(contest.work, candidate)
                    workload.call()
            if not contests or use.operation is Operation.RECURRENCE:
                self.doing = f"{model} in {format}: {use.operation}"
                list(TimedTrial(open_kernels(device, precision), use).outputs())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", help="each is CARD:MODEL:FORMAT, as in 90:llama-8b:fp8")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--operations", nargs="+", type=Operation, default=list(Operation))
    parser.add_argument(
        "--once", action="store_true", help="compile only each kernel's first launch on a card"
    )
    given = parser.parse_args()
    compiler = Compiler(given.once)
    with torch.inference_mode():
        for case in given.cases:
            card, model, format = case.split(":")
            compiler.card = int(card)
            compiler.launch_all(model, format, given.dtype, given.operations)
