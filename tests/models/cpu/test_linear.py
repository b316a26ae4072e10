"""The CPU's matmul kernel, and the packing of its weights."""

import numpy as np
import pytest
import torch

from batchline.models.cpu.linear import PackedLinear

TOLERANCES = {"float32": 2e-6, "bfloat16": 8e-3, "int8": 3e-2}


@pytest.mark.parametrize("weights", TOLERANCES)
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 7, 3), (13, 100, 130), (530, 3301, 200)])
def test_packed_linear_equals_torch(weights, rows, inputs, outputs):
    torch.manual_seed(0)
    x = torch.randn(rows, inputs)
    weight = torch.randn(outputs, inputs)
    bias = torch.randn(outputs)
    expected = x.double() @ weight.double().T + bias
    assert (PackedLinear(weight, bias, weights)(x) - expected).norm() < TOLERANCES[weights] * expected.norm()


@pytest.mark.parametrize("weights", TOLERANCES)
@torch.no_grad()
def test_gated_linear_equals_torch(weights):
    """It is large enough to be packed in several blocks, of which the last ends in mid-panel."""
    torch.manual_seed(0)
    x = torch.randn(5, 3301)
    gate = torch.nn.Linear(3301, 300)
    up = torch.nn.Linear(3301, 300)
    expected = torch.nn.functional.silu(gate(x)) * up(x)
    found = PackedLinear(up.weight, up.bias, weights, gate=gate)(x)
    assert (found - expected).norm() < TOLERANCES[weights] * expected.norm()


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
