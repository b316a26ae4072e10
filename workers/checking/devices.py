"""Find out whether this machine's devices and their kernels work, and how fast, with a model's shapes."""

import shutil
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from ...engine.options import EngineOptions
from ...models.checkpoints.config import load_config
from ...models.checkpoints.files import find_description
from ...models.checkpoints.quantisation import Scheme, read_scheme
from ...models.errors import ModelError, NotPageable, loading
from ...models.hardware.devices import Device, open_device
from ...models.hardware.timing import Limits, measure_limits
from ...models.kernels.checking import Shapes, try_backends
from ...models.kernels.choosing.contests import Entry, Progress, hold_contests, list_contests
from ...models.kernels.choosing.timings import Outcome, timings_of
from ...models.loading.shapes import described_uses
from ...models.precision import Precision
from .doctor import Finding

# Stands in where no model is named: Llama 3's heads, in a narrow layer.
_USUAL_SHAPE = {
    "hidden_size": 1024,
    "intermediate_size": 2816,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
}
_STILL_RUNS = "Jobs still run, on slower kernels."


def check_devices(options: EngineOptions, model: str | None, progress: Progress) -> Iterator[Finding]:
    """Check each device and its kernels, with the shapes of a model or else of a usual one. Reads no weights."""
    transformers.logging.set_verbosity_error()
    config = transformers.AutoConfig.for_model("llama", num_hidden_layers=1, dtype="bfloat16", **_USUAL_SHAPE)
    scheme = None
    try:
        if model:
            with loading():
                folder = find_description(model, None, options.trust_remote_code)
                config, scheme = load_config(folder, options.trust_remote_code), read_scheme(folder)
        _shapes(config, Precision(), scheme, options)
    except ModelError as error:
        yield Finding(
            "model", f"cannot load {model}: {error}", "Name another with --model, or leave that out."
        )
        return
    if shutil.which("nvidia-smi") and not torch.cuda.is_available() and options.device != "cpu":
        problem = f"this machine has NVIDIA's driver, and torch {torch.__version__} finds no GPU"
        yield Finding(
            "device", problem, "Install a CUDA build of torch that suits the driver, or pass --device cpu."
        )
    count = torch.cuda.device_count() if options.device in ("auto", "cuda") else 0
    stated = str(config.dtype).removeprefix("torch.")
    for rank in range(count or 1):
        try:
            device = open_device(
                options.device, options.threads, rank, count or 1, options.kernels == "plain"
            )
            precision = options.precision(
                device.kind, stated, device.capability, bool(scheme and scheme.fp8_activations)
            )
            yield Finding("device", f"{device.describe()}, in {options.describe(precision)}")
            shapes = _shapes(config, precision, scheme, options)
            yield from _check_kernels(device, precision, shapes, progress, shows_choices=bool(model))
        except (ModelError, RuntimeError) as error:
            yield Finding(
                "device",
                str(error),
                "Choose another --device or --dtype, or install the torch that it needs.",
            )
            return


def _shapes(config: Any, precision: Precision, scheme: Scheme | None, options: EngineOptions) -> Shapes:
    vocabulary = config.get_text_config().vocab_size
    try:
        with loading():
            return Shapes(vocabulary, described_uses(config, precision, scheme, options.trust_remote_code))
    except NotPageable:
        return Shapes(vocabulary)


def _check_kernels(
    device: Device, precision: Precision, shapes: Shapes, progress: Progress, shows_choices: bool
) -> Iterator[Finding]:
    if device.ruled_out:
        remedy = _STILL_RUNS if device.why_plain and device.bfloat16 and not torch.version.hip else None
        yield Finding(
            "kernels", f"the plain ones{f': {device.why_plain}' if device.why_plain else ''}", remedy
        )
    entries = [] if device.is_interpreter else list_contests(device, precision, shapes.uses)
    faults = hold_contests(device, precision, entries, progress)
    remedy = f"{_STILL_RUNS} Upgrade torch and Numba or Triton, and report it if that does not help."
    for name, fault in (faults | try_backends(device.with_plain(faults), precision, shapes.uses)).items():
        yield Finding(f"{name} kernel", fault or "agrees with the plain one", fault and remedy)
    if shows_choices and entries:
        dtype = "float32" if device.kind == "cpu" else precision.dtype
        limits = measure_limits(device.place, getattr(torch, dtype))
        rates = f"{_rate(limits.operations, 'FLOP')} in torch's {dtype} matmul, {_rate(limits.bytes, 'B')} in a copy"
        yield Finding("limits", rates)
        for entry in entries:
            if (outcome := timings_of(device).get(entry.key)).seconds:
                yield _describe_choice(entry, outcome, limits)


def _describe_choice(entry: Entry, outcome: Outcome, limits: Limits) -> Finding:
    """Set a contest's winner beside whichever of the device's limits binds its work."""
    winner = str(outcome.winner(entry.contest))
    seconds = outcome.seconds[winner]
    most_operations = limits.operations * (2 if entry.in_fp8 else 1)  # as every card with FP8 is built
    if outcome.operations / most_operations > outcome.bytes / limits.bytes:
        reached, limit, unit = outcome.operations / seconds, most_operations, "FLOP"
    else:
        reached, limit, unit = outcome.bytes / seconds, limits.bytes, "B"
    speed = f"{_rate(reached, unit)}, {reached / limit:.0%} of the limit"
    detail = f"{winner}, the fastest of {len(outcome.seconds)}: {speed}"
    passed_over = "".join(f". Not {name}, since {fault}" for name, fault in outcome.faults.items())
    return Finding(f"{entry.use.operation}, {entry.use.shape}, at {entry.contest}", detail + passed_over)


def _rate(count: float, unit: str) -> str:
    return f"{count / 1e12:,.2f} T{unit}/s" if count >= 1e12 else f"{count / 1e9:,.0f} G{unit}/s"
