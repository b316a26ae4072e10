"""Every candidate compiles for each kind of card at published models' shapes, and its machine code is sound."""

import json
import os
import subprocess
import sys

import pytest
import torch

from tests.support.published_shapes import SHAPES

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="here the other tests compile them")

SHARED_MEMORY = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10}  # that one program may have
ON_TENSOR_CORES = {"attend", "multiply_tile", "_relate", "_scan_pieces", "_shrink", "_expand"}
QUANTISED = [
    *(f"llama-8b:{format}" for format in ("int8", "gptq", "fp8-widened", "fp8")),
    *(f"qwen3-30b-a3b:{format}" for format in ("gptq", "fp8", "fp8-blocks")),
    "qwen3-8b:fp8-blocks",
    "gpt-oss-20b:mxfp4",
]


def compile_for(*arguments):
    done = subprocess.run(
        [sys.executable, "-m", "tests.support.compiling", *arguments],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    reports = [json.loads(line) for line in done.stdout.splitlines()]
    assert reports and not [one for one in reports if one["shared"] > SHARED_MEMORY[one["card"]]]
    return reports


def assert_sound(reports):
    assert not [one for one in reports if one["spills"]]
    assert not [one for one in reports if one["kernel"] in ON_TENSOR_CORES and not one["tensor_cores"]]


@pytest.mark.long
def test_each_kernels_first_launch_compiles_for_an_h100():
    reports = compile_for("90:qwen3.5-4b:fp8", "90:qwen3-30b-a3b:gptq", "--once")
    assert_sound(reports)
    instructions = {one["kernel"]: one["tensor_cores"] for one in reports}
    assert instructions.keys() >= ON_TENSOR_CORES
    assert instructions["multiply_tile"] == ["QGMMA"]  # FP8's own, for a group of warps


@pytest.mark.long
@pytest.mark.parametrize("card", SHARED_MEMORY)
def test_every_candidate_compiles_at_every_published_shape(card):
    cases = [f"{model}:floats" for model in SHAPES] + QUANTISED
    needs_fp8 = ("fp8", "fp8-blocks")
    assert_sound(
        compile_for(*(f"{card}:{case}" for case in cases if card > 80 or not case.endswith(needs_fp8)))
    )


@pytest.mark.long
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_the_other_types_compile_for_the_card_with_the_least_shared_memory(dtype):
    compile_for("89:qwen3.5-4b:floats", "89:qwen3-30b-a3b:gptq", "--once", "--dtype", dtype)
