"""These tests run on a GPU where there is one, and otherwise under Triton's interpreter."""

import gc
from dataclasses import replace
from functools import cache

import pytest
import torch


@pytest.fixture(scope="session")
def device():
    from batchline.models.hardware.devices import open_device

    gc.freeze()  # or dropping each stage would scan all that is imported
    yield open_device("cuda", None)
    gc.unfreeze()


@pytest.fixture(params=["float32", "float16", "bfloat16"])
def dtype(request):
    if request.param == "bfloat16" and not torch.cuda.is_available():
        pytest.skip("Triton's interpreter cannot multiply bfloat16")
    return getattr(torch, request.param)


@pytest.fixture(autouse=True)
def small_launches(device, monkeypatch):
    """The interpreter takes milliseconds for each program, token and head. Two splits still need merging."""
    if device.is_interpreter:
        monkeypatch.setattr("batchline.models.kernels.cuda.attention.paged.MAX_SPLITS", 2)
        monkeypatch.setattr("batchline.models.kernels.trials.LONG_CONTEXT", 40)
        monkeypatch.setattr("batchline.models.kernels.trials.MANY_DECODES", 1)


@pytest.fixture(autouse=True)
def less_overhead(device, monkeypatch):
    """Spare the interpreter a third of its time, in two chores that change no result."""
    if device.is_interpreter:
        from triton.runtime import interpreter

        # It works out whether each sum overflows, and then looks at that only when debugging.
        builder = interpreter.interpreter_builder
        monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
        # It patches Triton's language again at each call within a kernel. Once in a launch is enough.
        patch, launch = cache(interpreter._patch_lang), interpreter.GridExecutor.__call__
        monkeypatch.setattr(interpreter, "_patch_lang", patch)
        monkeypatch.setattr(
            interpreter.GridExecutor,
            "__call__",
            lambda *given, **named: patch.cache_clear() or launch(*given, **named),
        )


@pytest.fixture(autouse=True)
def fp8_as_on_a_card(device, monkeypatch):
    """The interpreter's own conversion loses the carry when it rounds up to a power of two. torch's is a card's."""
    if device.is_interpreter:
        from triton.language import float8e4nv
        from triton.runtime import interpreter

        convert = interpreter._convert_float

        def rounded(numbers, source, target, mode):
            if target == float8e4nv:
                return (
                    torch.tensor(numbers).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
                )
            if source == float8e4nv:
                wide = getattr(torch, f"float{target.primitive_bitwidth}")
                return torch.tensor(numbers).view(torch.float8_e4m3fn).to(wide).numpy()
            return convert(numbers, source, target, mode)

        monkeypatch.setattr(interpreter, "_convert_float", rounded)
