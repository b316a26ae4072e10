"""FP8 arithmetic on the GPU's kernels, against torch's own float8."""

from types import SimpleNamespace

import pytest
import torch

from batchline.models.kernels.checking import try_backends
from batchline.models.kernels.choosing.candidates import Work
from batchline.models.kernels.cuda.matmul import fp8, matrices
from batchline.models.kernels.cuda.pointwise import RmsNorm
from batchline.models.kernels.cuda.rounding import to_fp8
from batchline.models.kernels.trials import made_up
from batchline.models.operations import MatrixShape
from batchline.models.quantised import Code, Encoding
from tests.gpu.test_kernels import GPU, assert_near, kernels_for, noise
from tests.support.kernels import whole_stage
from tests.support.reference import long_unless


@pytest.fixture(autouse=True)
def needs_fp8(device):
    if not device.fp8:
        pytest.skip("this card has no FP8")


def rounded(x, group):
    """Each group of a row, scaled so that its largest number is FP8's, rounded, and scaled back."""
    scales = [part.abs().amax(1, keepdim=True) / 448 for part in x.float().split(group, 1)]
    parts = zip(x.float().split(group, 1), scales, strict=True)
    return torch.cat([(part / scale).to(torch.float8_e4m3fn).float() * scale for part, scale in parts], 1)


def widened(rows, group):
    scales = rows.scales.T.repeat_interleave(group, 1)[:, : rows.codes.shape[1]]
    return (rows.codes.float() * scales)[: rows.count].cpu()


@pytest.mark.parametrize("group", [128, 4400])
@pytest.mark.parametrize("before", ["nothing", "norm", "gate"])
def test_activations_are_rounded_in_the_launch_that_makes_them(device, before, group):
    x = (
        noise(3, 8800 if before == "gate" else 4400, dtype=torch.float16)
        * torch.tensor([[1e-3], [1], [9]]).half()
    )
    weight, norm, expected = noise(4400, dtype=torch.float32), None, x.float()
    if before == "norm":
        source = SimpleNamespace(norm=SimpleNamespace(weight=weight, variance_epsilon=1e-5))
        norm, expected = (
            RmsNorm(None, source).to(device.place),
            torch.rms_norm(expected, [4400], weight, 1e-5),
        )
    elif before == "gate":
        expected = torch.nn.functional.silu(expected[:, :4400]) * expected[:, 4400:]
    found = widened(to_fp8(x.to(device.place), group, norm, before == "gate"), group)
    differs = ~torch.isclose(found, rounded(expected, group), rtol=1e-4, atol=0)
    assert differs.float().mean() < 0.002  # a near tie may go either way
    assert ((found - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.04


def test_a_row_of_zeros_stays_zeros(device):
    assert not widened(to_fp8(torch.zeros(1, 256, device=device.place), 128), 128).any()


@pytest.mark.parametrize(("inputs", "group"), [(256, 256), (200, 200), (384, 128), (200, 64)])
def test_every_candidate_multiplies_as_torch_does(device, inputs, group):
    dtype = torch.bfloat16 if GPU else torch.float16
    outputs = 256 if GPU else 70
    weight, bias = (
        made_up(outputs, inputs, Encoding(Code.FP8, group, torch.float32, False)),
        noise(outputs, dtype=dtype),
    )
    kernels = kernels_for(device, dtype, fp8_checkpoint=True)
    linear = kernels.linear(weight, bias).to(device.place)
    assert isinstance(linear, fp8.Fp8Linear)
    [choice] = kernels.choices.values()
    x, total = noise(19, inputs, dtype=dtype), noise(19, outputs, dtype=dtype)
    expected = rounded(x, group) @ weight.widened().T + bias
    rows = to_fp8(x.to(device.place), group)
    for candidate in {
        one
        for contest in linear.contests(MatrixShape.of(weight, bias), kernels)
        for one in contest.candidates
    }:
        choice.insist(Work.TOKENS, candidate)
        assert_near(linear(rows), expected)
    linear.add_to(added := total.to(device.place, copy=True), x.to(device.place))
    assert_near(added, expected + total)


def test_tiles_in_bands_cover_every_output(device, monkeypatch):
    monkeypatch.setattr(matrices, "BAND", 2)
    weight = made_up(70, 128, Encoding(Code.FP8, 128, torch.float32, False))
    kernels = kernels_for(device, torch.float16, fp8_checkpoint=True)
    linear = kernels.linear(weight, None).to(device.place)
    next(iter(kernels.choices.values())).insist(Work.TOKENS, fp8.TILES[16][0])
    x = noise(37, 128, dtype=torch.float16)
    assert_near(linear(x.to(device.place)), rounded(x, 128) @ weight.widened().T)


@pytest.mark.parametrize("group", [384, 128])
def test_the_library_gets_operands_and_scales_as_it_documents_them(device, monkeypatch, group):
    def scaled_mm(a, b, a_scales, b_scales, out_dtype, use_fast_accum):
        rows, outputs = len(a), b.shape[1]
        assert a.is_contiguous() and b.T.is_contiguous() and rows % 4 == 0
        if group == 128:
            assert (a_scales.stride(), b_scales.stride(), use_fast_accum) == ((1, rows), (1, 4), False)
        a_scales = a_scales.repeat_interleave(group, 1)
        b_scales = b_scales.repeat_interleave(group, 0).repeat_interleave(outputs // b_scales.shape[1], 1)
        calls.append(rows)
        return ((a.float() * a_scales) @ (b.float() * b_scales)).to(out_dtype)

    calls = []
    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    weight = made_up(256, 384, Encoding(Code.FP8, group, torch.float32, False))
    kernels = kernels_for(device, torch.float16, fp8_checkpoint=True)
    linear = kernels.linear(weight, None).to(device.place)
    next(iter(kernels.choices.values())).insist(Work.TOKENS, fp8.LIBRARY)
    x = noise(5, 384, dtype=torch.float16)
    assert_near(linear(x.to(device.place)), rounded(x, group) @ weight.widened().T)
    if group == 128:  # scales that differ within a block are left to our kernel
        weight.scales[3] *= 2
        finer = kernels.linear(weight, None).to(device.place)
        assert_near(finer(x.to(device.place)), rounded(x, group) @ weight.widened().T)
    assert calls == [8]


@pytest.mark.parametrize("family", [long_unless(GPU, "qwen3")])
def test_the_checks_at_load_find_no_fault(device, tiny, family):
    folder = tiny(family, num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)
    stage = whole_stage(folder, device, "float16", quantize="fp8")
    verdicts = try_backends(device, stage.kernels.precision, stage.shapes.uses)
    assert {"FP8 linear", "Triton MLP block"} <= verdicts.keys() and not any(verdicts.values())
