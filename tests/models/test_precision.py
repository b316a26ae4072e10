"""bfloat16 and int8, and the kernels on other processors."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from batchline.engine.requests import Request
from batchline.models.cpu.linear import PackedLinear
from tests.support.perplexity import perplexity
from tests.support.ranks import SMOL
from tests.support.reference import assert_greedy, varied_requests

PRECISIONS = [{"dtype": "bfloat16"}, {"quantize": "int8"}]


def test_perplexity_stays_within_two_percent(ranks):
    exact = perplexity(ranks(1), SMOL, 6)
    assert 5 < exact < 60
    for options in PRECISIONS:
        assert 1e-6 < abs(perplexity(ranks(1), SMOL, 6, **options) / exact - 1) < 0.02


@pytest.mark.parametrize("options", PRECISIONS, ids=str)
def test_row_does_not_depend_on_its_neighbours(ranks, tiny, options):
    row = Request(prompts=[[361, *range(9, 60)]], max_tokens=20, logprobs=1, ignore_eos=True)
    [alone] = ranks(1).run(tiny(), [row], fresh=True, **options)
    *_, among = ranks(1).run(tiny(), [*varied_requests(8), row], fresh=True, **options)
    assert alone["choices"] == among["choices"]


@pytest.mark.parametrize("options", PRECISIONS, ids=str)
@pytest.mark.parametrize("family", ["qwen3", "gpt2", "gemma2"])
def test_narrow_types_stay_near_transformers(ranks, tiny, family, options):
    requests = varied_requests(6)
    for request, result in zip(requests, ranks(2).run(tiny(family), requests, **options), strict=True):
        assert_greedy(tiny(family), request, result, tolerance=0.3)


@pytest.mark.parametrize(("weights", "tolerance"), [("float32", 1e-6), ("bfloat16", 4e-3), ("int8", 1.5e-2)])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 7, 3), (13, 100, 130), (530, 3301, 70)])
def test_packed_linear_equals_torch(weights, tolerance, rows, inputs, outputs):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(rows, inputs), torch.randn(outputs, inputs), torch.randn(outputs)
    expected = x.double() @ weight.double().T + bias
    assert (PackedLinear(weight, bias, weights)(x) - expected).norm() < tolerance * expected.norm() * 2


@pytest.mark.parametrize("threads", [1, 2, 3, 16])
@pytest.mark.parametrize(("rows", "outputs"), [(0, 70), (1, 3), (100, 600), (1100, 130)])
def test_threads_add_each_tile_once(monkeypatch, threads, rows, outputs):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    torch.manual_seed(0)
    x, weight = torch.randint(9, (rows, 900)).float(), torch.randint(9, (outputs, 900)).float()
    found = PackedLinear(weight, None, "float32").into(
        x.numpy(), np.ones((rows, outputs), np.float32), add=True
    )
    assert torch.equal(torch.from_numpy(found), x @ weight.T + 1)


def test_int8_takes_a_quarter_of_the_memory():
    sizes = [
        PackedLinear(torch.randn(576, 1536), None, weights).packed.nbytes
        for weights in ("float32", "bfloat16", "int8")
    ]
    assert np.divide(sizes, sizes[0]).tolist() == [1, 0.5, 0.25]


@pytest.mark.parametrize(
    ("processor", "features"),
    [("haswell", "+avx2,+fma,+avx"), pytest.param("x86-64", "", marks=pytest.mark.long)],
)
@pytest.mark.skipif(os.uname().machine != "x86_64", reason="these are x86 processors")
def test_kernels_are_right_on_older_processors(tmp_path, processor, features):
    chosen = "test_packed_linear_equals_torch or test_what_a_page_held or (test_every_family and qwen3-1)"
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        f"--basetemp={tmp_path / 'inner'}",
        "-k",
        chosen,
        __file__,
        "tests/models/test_attention.py",
        "tests/engine/test_parity.py",
    ]
    done = subprocess.run(
        command,
        env=os.environ | {"NUMBA_CPU_NAME": processor, "NUMBA_CPU_FEATURES": features},
        capture_output=True,
        text=True,
    )
    assert "22 passed" in done.stdout, done.stdout
