"""The GPU's grouped matmul: quantised weights and experts, alone and in a whole stage."""

import pytest
import torch

from batchline.models.cache_sizes import CacheSizes
from batchline.models.experts import group_by_expert
from batchline.models.kernels.checking import try_backends
from batchline.models.kernels.cuda.matmul.grouped import GroupedExperts, QuantisedLinear, Routing, multiply
from batchline.models.kernels.plain.matrices import Matrices
from batchline.models.kernels.trials import made_up
from batchline.models.precision import Precision
from batchline.models.quantised import Code, Encoding
from batchline.models.step import Step
from tests.gpu.test_engine import Waits
from tests.gpu.test_kernels import assert_near, kernels_for, noise
from tests.support.kernels import whole_stage
from tests.support.mixtures import make_mixture
from tests.support.quantising import AWQ, quantise
from tests.support.reference import long_unless, reference_logprobs

GPU = torch.cuda.is_available()
ENCODINGS = {
    "int4": Encoding(Code.INT4, 32, torch.float16, False),
    "int4-reordered": Encoding(Code.INT4, 24, torch.float16, True),
    "int8": Encoding(Code.INT8, 200, torch.float32, False),
    "fp4": Encoding(Code.FP4, 32, torch.bfloat16, False),
    "fp8": Encoding(Code.FP8, 128, torch.float32, False),
}
SMALL = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        long_unless(GPU or dtype == "float16" or name == "fp8", name, dtype)
        for name in ENCODINGS
        for dtype in ("float32", "float16", "bfloat16")
    ],
    indirect=["dtype"],
)
def test_quantised_linear(device, dtype, name):
    weight, bias = made_up(70, 200, ENCODINGS[name]), noise(70, dtype=dtype)
    linear = QuantisedLinear(kernels_for(device, dtype), weight, bias).to(device.place)
    for rows in (1, 20, 150):
        x = noise(rows, 200, dtype=dtype)
        assert_near(linear(x.to(device.place)), x.float() @ weight.widened().T + bias)


@pytest.mark.parametrize("name", [None, "int4-reordered"])
@pytest.mark.parametrize("counts", [[0, 1, 0, 0, 1], [16, 0, 17, 1, 0], [0, 0, 70, 0, 130]], ids=str)
def test_each_row_takes_its_own_matrix(device, dtype, name, counts):
    weights = [made_up(70, 48, ENCODINGS[name or "fp8"], seed) for seed in range(5)]
    wide = torch.stack([weight.widened() for weight in weights])
    bias = noise(5, 70, dtype=dtype)
    matrices = Matrices(weights if name else wide, bias, kernels_for(device, dtype).precision).to(
        device.place
    )
    chosen = torch.arange(5).repeat_interleave(torch.tensor(counts))
    chosen = chosen[torch.randperm(len(chosen), generator=torch.Generator().manual_seed(0))].view(-1, 2)
    x, shares = noise(len(chosen), 48, dtype=dtype), noise(*chosen.shape, dtype=dtype).sigmoid()
    routing = Routing(*group_by_expert(chosen.to(device.place), 5))
    found = multiply(matrices, x.to(device.place), routing, shares.to(device.place))
    expected = (torch.einsum("ti,tkoi->tko", x.float(), wide[chosen]) + bias[chosen]) * shares[:, :, None]
    assert_near(found, expected.flatten(0, 1))


def load(device, folder):
    stage = whole_stage(folder, device)
    assert any(isinstance(module, GroupedExperts) for module in stage._trunk.modules())
    return stage


class HostReads(torch.overrides.TorchFunctionMode):
    """Without a card these copy nothing, and so pass `Waits` by."""

    def __torch_function__(self, function, _types, arguments=(), options=None):
        assert function.__name__ not in ("tolist", "cpu", "bincount", "unique")
        return function(*arguments, **options or {})


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("gpt_oss", None),
        long_unless(GPU, "qwen3_moe", AWQ),
        *(long_unless(GPU, kind, None) for kind in ("mixtral", "granitemoe", "qwen2_moe")),
    ],
)
def test_a_mixture_runs_in_one_graph_whichever_experts_its_tokens_take(device, tmp_path, kind, settings):
    folder = plain = make_mixture(tmp_path / "source", kind, **SMALL)
    if settings:
        folder, plain = quantise(folder, tmp_path, settings)
    stage = load(device, folder)
    stage.prove(16)
    stage.kernels.allocate(CacheSizes(pages=4))

    def decode(tokens, at):
        return stage.forward(Step.pack(tokens, [[at, 1]] * 3, [0, 1, 2], [0, 1, 2]), None)

    decode([5, 6, 7], 0)  # making a graph does wait
    with Waits() as waits, HostReads():
        hidden = decode([90, 200, 31], 1)
    assert waits.seen and not waits.found
    assert len(stage.kernels.graphs.buckets) == 1
    expected = torch.stack([reference_logprobs(plain, row)[1] for row in ([5, 90], [6, 200], [7, 31])])
    torch.testing.assert_close(stage.logits(hidden).log_softmax(1).cpu(), expected, atol=1e-3, rtol=0)
    stage.kernels.vacate()


@pytest.mark.parametrize("kind", [long_unless(GPU, "mixtral"), long_unless(GPU, "llama")])
def test_the_checks_at_load_find_no_fault_in_quantised_kernels(device, tiny, tmp_path, kind):
    source = tiny(kind, **SMALL)
    folder, _ = quantise(source, tmp_path, AWQ)
    verdicts = try_backends(device, Precision("float16"), whole_stage(folder, device, "float16").shapes.uses)
    assert "Triton quantised linear" in verdicts and not any(verdicts.values())
