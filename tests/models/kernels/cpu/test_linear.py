"""The CPU's matmul kernel, and the packing of its weights."""

import numpy as np
import pytest
import torch

from batchline.models.hardware import processor
from batchline.models.kernels.checking import try_backends
from batchline.models.kernels.cpu.low_rank import room_for_factors
from batchline.models.kernels.cpu.matmul.linear import PackedLinear
from batchline.models.kernels.cpu.matmul.matrices import Norm
from batchline.models.kernels.cpu.matmul.onednn import OneDnnLinear
from batchline.models.operations import MatrixShape, Operation
from batchline.models.precision import Precision
from tests.support.kernels import CPU, cpu_kernels, whole_stage

TOLERANCES = {"float32": 2e-6, "bfloat16": 8e-3, "int8": 3e-2}


@pytest.mark.parametrize("weights", TOLERANCES)
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 7, 3), (13, 100, 130), (530, 3301, 200)])
def test_packed_linear_equals_torch(weights, rows, inputs, outputs):
    torch.manual_seed(0)
    x = torch.randn(rows, inputs)
    weight = torch.randn(outputs, inputs)
    bias = torch.randn(outputs)
    expected = x.double() @ weight.double().T + bias
    assert (PackedLinear(cpu_kernels(weights), weight, bias)(x) - expected).norm() < TOLERANCES[
        weights
    ] * expected.norm()


@pytest.mark.parametrize("weights", TOLERANCES)
@torch.no_grad()
def test_gated_linear_equals_torch(weights):
    """It is large enough to be packed in several blocks, of which the last ends in mid-panel."""
    torch.manual_seed(0)
    x = torch.randn(5, 3301)
    gate = torch.nn.Linear(3301, 300)
    up = torch.nn.Linear(3301, 300)
    expected = torch.nn.functional.silu(gate(x)) * up(x)
    found = PackedLinear(cpu_kernels(weights), up.weight, up.bias, gate=gate)(x)
    assert (found - expected).norm() < TOLERANCES[weights] * expected.norm()


@pytest.mark.parametrize("threads", [1, 2, 3, 16])
@pytest.mark.parametrize(("rows", "outputs"), [(0, 70), (1, 3), (100, 600), (1100, 130)])
def test_threads_add_each_tile_once(monkeypatch, threads, rows, outputs):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    torch.manual_seed(0)
    x, weight = torch.randint(9, (rows, 900)).float(), torch.randint(9, (outputs, 900)).float()
    found = PackedLinear(cpu_kernels("float32"), weight, None).into(
        x.numpy(), np.ones((rows, outputs), np.float32), add=True
    )
    assert torch.equal(torch.from_numpy(found), x @ weight.T + 1)


def test_int8_equals_torch_where_every_product_is_as_large_as_can_be():
    """Some processors add two products in 16 bits."""
    x = torch.tensor([[1.0] * 64, [-1.0] * 64, [1.0, 0.0] * 32, [1.0, 0.99] * 32])
    weight = torch.tensor([[1.0] * 64, [-1.0] * 64])
    torch.testing.assert_close(
        PackedLinear(cpu_kernels("int8"), weight, None)(x), x @ weight.T, rtol=0.02, atol=0
    )


@pytest.mark.parametrize("rows", [0, 5, 300])
@torch.inference_mode()
def test_onednn_does_what_the_tile_does(rows):
    """In bfloat16, as it runs for AMX, wherever oneDNN has that."""
    narrow = torch.ops.mkldnn._is_mkldnn_bf16_supported()
    torch.manual_seed(0)
    x, norm = torch.randn(rows, 100).numpy(), torch.rand(100).numpy()
    gate, up = torch.nn.Linear(100, 70), torch.nn.Linear(100, 70)

    def outputs(kind, numbers):
        plain, gated = (kind(cpu_kernels(numbers), up.weight, up.bias, one) for one in (None, gate))
        assert torch.equal(plain(torch.from_numpy(x))[-1:], plain(torch.from_numpy(x[-1:])))
        return [
            plain.into(x, np.ones((rows, 70), np.float32), add=True),
            plain.into(x, np.ones((rows, 70), np.float32), gelu=True),
            gated.into(x, np.ones((rows, 70), np.float32), norm=Norm(norm, 0.1)),
            gated.into(x, room_for_factors(rows, 70), gated=False)[:, :192].copy(),
        ]

    found = outputs(OneDnnLinear, "bfloat16" if narrow else "float32")
    for own, expected in zip(found, outputs(PackedLinear, "float32"), strict=True):
        np.testing.assert_allclose(own, expected, atol=0.04 if narrow else 1e-5)


def test_fused_blocks_take_onednn_on_a_processor_with_amx_and_pass_their_check(monkeypatch, tiny):
    monkeypatch.setattr(processor, "has_amx", lambda: True)
    if not torch.ops.mkldnn._is_mkldnn_bf16_supported():  # then it multiplies floats here
        monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: True)
        make = OneDnnLinear.__init__
        monkeypatch.setattr(OneDnnLinear, "__init__", lambda own, _, *given: make(own, cpu_kernels(), *given))
    stage = whole_stage(tiny(), dtype="bfloat16")
    linears = [backend.name for use, backend in stage.kernels.made.items() if use.operation == "linear"]
    assert linears == ["oneDNN linear"] * 4
    verdicts = try_backends(CPU, Precision("bfloat16"), stage.shapes.uses)
    assert {"oneDNN linear", "Numba attention block", "Numba MLP block"} <= verdicts.keys()
    assert not any(verdicts.values())
    assert cpu_kernels().choose(Operation.LINEAR, MatrixShape(48, 48)).name == "Numba linear"


def test_int8_takes_a_quarter_of_the_memory():
    sizes = [
        PackedLinear(cpu_kernels(weights), torch.randn(576, 1536), None)._matrix.packed.nbytes
        for weights in ("float32", "bfloat16", "int8")
    ]
    assert np.divide(sizes, sizes[0]).tolist() == [1, 0.5, 0.25]


def test_gelu_is_the_exact_one_and_makes_no_denormal():
    x = torch.cat([torch.linspace(-30, 30, 60_001), torch.tensor([-1e30, 1e30, torch.nan])])[:, None]
    linear = PackedLinear(cpu_kernels(), torch.ones(1, 1), None)
    found = torch.from_numpy(linear.into(x.numpy(), np.empty(x.shape, np.float32), gelu=True))
    expected = torch.nn.functional.gelu(x.double())
    torch.testing.assert_close(found.double(), expected, atol=1e-6, rtol=1e-7, equal_nan=True)
    assert found[x < -1].abs().min() > 1e-20
