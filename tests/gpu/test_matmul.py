"""The GPU's grouped matmul: quantised weights and experts, alone and in a whole stage."""

from dataclasses import replace

import pytest
import torch

from batchline.models.cache_sizes import CacheSizes
from batchline.models.experts import ExpertWeights
from batchline.models.kernels.checking import try_backends
from batchline.models.kernels.choosing.candidates import Work
from batchline.models.kernels.choosing.contests import hold_contests, list_contests
from batchline.models.kernels.choosing.timings import timings_of
from batchline.models.kernels.cuda.matmul import experts, matrices, quantised, routing
from batchline.models.kernels.plain.blocks import MixtureBlock
from batchline.models.kernels.trials import made_up
from batchline.models.operations import ExpertsShape, Heads, MatrixShape, Operation, StateShape, Use
from batchline.models.precision import Precision
from batchline.models.quantised import Code, Encoding
from batchline.models.step import Step
from tests.gpu.test_engine import Waits
from tests.gpu.test_fp8 import rounded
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
    "int8-groups": Encoding(Code.INT8, 64, torch.float16, False),
    "fp4": Encoding(Code.FP4, 32, torch.bfloat16, False),
    "fp8": Encoding(Code.FP8, 128, torch.float32, False),
}
SMALL = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        long_unless(GPU or dtype == "float16" or name == "fp4", name, dtype)
        for name in ENCODINGS
        for dtype in ("float32", "float16", "bfloat16")
    ],
    indirect=["dtype"],
)
def test_our_kernel_and_cublas_multiply_by_quantised_weights(device, dtype, name, monkeypatch):
    monkeypatch.setattr(quantised, "WIDENED_BYTES", 1)
    monkeypatch.setattr(quantised, "LIBRARY_TILE", 48)  # so that it takes two blocks
    weight, bias = made_up(70, 200, ENCODINGS[name]), noise(70, dtype=dtype)
    kernels = kernels_for(device, dtype)
    linear = kernels.linear(weight, bias).to(device.place)
    [choice] = kernels.choices.values()
    x, total = noise(20, 200, dtype=dtype), noise(20, 70, dtype=dtype)
    expected = x.float() @ weight.widened().T + bias
    every = {one for own in quantised.CANDIDATES.values() for one in own}
    for candidate in every if GPU or name == "int4" else quantised.CANDIDATES[256][:2]:
        choice.insist(Work.TOKENS, candidate)
        assert_near(linear(x.to(device.place)), expected)
        linear.add_to(added := total.to(device.place, copy=True), x.to(device.place))
        assert_near(added, expected + total)


@pytest.mark.parametrize("rows", [0, 3, 300])
def test_int8_rounds_each_output_by_its_own_scale(device, rows):
    weight = noise(70, 96, dtype=torch.float32) * torch.logspace(-3, -1, 70)[:, None]
    linear = kernels_for(device, torch.float16, "int8").linear(weight, None).to(device.place)
    assert isinstance(linear, quantised.QuantisedLinear) and linear.matrix.numbers.nbytes == 70 * 96
    scales = weight.abs().amax(1, keepdim=True) / 127
    x = noise(1, rows, 96, dtype=torch.float16)
    assert_near(linear(x.to(device.place)), x.float() @ ((weight / scales).round() * scales).T)


def choices_with(counts):
    """[tokens, 2], shuffled, in which each expert comes as often as `counts` says."""
    chosen = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    return chosen[torch.randperm(len(chosen), generator=torch.Generator().manual_seed(0))].view(-1, 2)


@pytest.mark.parametrize("counts", [[0, 1, 0, 0, 1], [16, 0, 17, 1, 0], [0, 0, 70, 0, 130]], ids=str)
def test_choices_are_sorted_as_torch_sorts_them_and_every_expert_has_its_tiles(device, counts, monkeypatch):
    monkeypatch.setattr(routing, "SORT_BLOCK", 32)
    chosen = choices_with(counts)
    found = routing.route(chosen.to(device.place), 5, 2)
    order = chosen.flatten().argsort(stable=True)
    assert found.sources.tolist() == (order // 2).tolist()
    assert found.places.flatten().tolist() == order.argsort().tolist()
    assert found.starts.diff().tolist() == counts and found.starts[0] == 0
    assert found.owners.tolist() == sorted(found.owners.tolist())
    assert all(2 * found.owners.tolist().count(expert) >= count for expert, count in enumerate(counts))


# How the experts are stored, whether they are multiplied in FP8, and their activation.
MIXTURES = {
    "floats": (None, False, None),
    "own gate": (ENCODINGS["fp4"], False, torch.nn.GLU()),
    "int4-reordered": (ENCODINGS["int4-reordered"], False, None),
    "int8": (ENCODINGS["int8"], False, None),
    "fp8 by row": (replace(ENCODINGS["fp8"], group=200), True, None),
    "fp8 by group": (replace(ENCODINGS["fp8"], group=32), True, None),
}


@pytest.mark.parametrize("name", MIXTURES)
@pytest.mark.parametrize("every", [False, long_unless(GPU, True)], ids=["two tiles", "every candidate"])
def test_each_token_takes_its_own_experts(device, name, every, monkeypatch):
    monkeypatch.setattr(matrices, "BAND", 2)
    encoding, in_fp8, activation = MIXTURES[name]
    if in_fp8 and not device.fp8:
        pytest.skip("this card has no FP8")
    dtype = torch.bfloat16 if GPU else torch.float16
    stacks = [
        [made_up(*size, encoding or ENCODINGS["fp8"], seed) for seed in range(4)]
        for size in ((80, 72), (72, 40))
    ]
    wide = [torch.stack([one.widened() for one in stack]) for stack in stacks]
    biases = [noise(4, one.shape[1], dtype=dtype) / 4 for one in wide]
    kernels = kernels_for(device, dtype, fp8_checkpoint=in_fp8)
    mixture = kernels.experts(ExpertWeights(*(stacks if encoding else wide), *biases, activation))
    assert isinstance(mixture.to(device.place), experts.GroupedExperts)
    chosen = choices_with([0, 35, 0, 1] if not every else [16, 0, 133, 1])
    x, shares = noise(len(chosen), 72, dtype=dtype), noise(*chosen.shape, dtype=dtype).sigmoid()

    def product(index, rows):
        rows = rounded(rows, encoding.group) if in_fp8 else rows.float()
        own = chosen.flatten()
        return torch.einsum("ri,roi->ro", rows, wide[index][own]) + biases[index][own]

    opened = product(0, x.repeat_interleave(2, 0))
    units = activation(opened) if activation else torch.nn.functional.silu(opened[:, :40]) * opened[:, 40:]
    expected = (product(1, units.to(dtype)).view(-1, 2, 72) * shares[:, :, None]).sum(1)
    [(_, shape)], [choice] = kernels.choices, kernels.choices.values()
    tiles = {one for contest in mixture.contests(shape, kernels) for one in contest.candidates}
    given = [one.to(device.place) for one in (x, chosen, shares)]
    for index, tile in enumerate(tiles if every else [experts.TILES[size][0] for size in (8, 32)]):
        choice.insist(Work.EXPERTS, tile)
        if index % 2:
            mixture.add_to(found := given[0].clone(), *given)
        found = found.cpu().float() - x if index % 2 else mixture(*given).cpu()
        error = (found - expected).norm(dim=1) / expected.norm(dim=1)
        assert error.max() < (0.04 if GPU else 0.01), tile  # leaving out FP8's rounding would be 0.04


def test_grouped_mm_is_a_candidate_only_where_it_does_not_wait_for_the_host(device):
    def is_offered(capability=90, dtype=torch.bfloat16, quantize=None, **changes):
        shape = ExpertsShape(MatrixShape(64, 48, **changes), MatrixShape(48, 32, **changes), True)
        kernels = kernels_for(replace(device, capability=capability), dtype, quantize)
        return any(
            experts.LIBRARY in one.candidates for one in experts.GroupedExperts.contests(shape, kernels)
        )

    assert is_offered() and is_offered(100)
    refused = [{"capability": 80}, {"capability": 120}, {"dtype": torch.float16}, {"quantize": "int8"}]
    assert not any(is_offered(**one) for one in [*refused, {"biased": True}, {"encoding": ENCODINGS["fp8"]}])


def test_a_contest_of_experts_finds_ours_and_grouped_mm_right(device, monkeypatch):
    monkeypatch.setattr("batchline.models.kernels.choosing.workloads.MOST_EXPERTS", 4)
    monkeypatch.setattr("batchline.models.kernels.choosing.contests.ROUNDS", 1)
    precision = Precision("bfloat16" if GPU else "float16")
    use = Use(Operation.EXPERTS, ExpertsShape(MatrixShape(64, 48), MatrixShape(48, 32), True))
    entry = list_contests(device, precision, [use])[0]
    candidates = (entry.contest.candidates[0], experts.LIBRARY)
    entry = replace(entry, contest=replace(entry.contest, size=5, candidates=candidates), key="experts-test")
    assert not hold_contests(device, precision, [entry])
    assert timings_of(device).get(entry.key).seconds.keys() == set(map(str, candidates))


@pytest.mark.parametrize(
    ("quantize", "use"),
    [
        (None, Use(Operation.ATTENTION, Heads(2, 1, 16, 0.25))),
        ("int8", Use(Operation.LINEAR, MatrixShape(64, 128))),
        (None, Use(Operation.EXPERTS, ExpertsShape(MatrixShape(64, 48), MatrixShape(48, 32), True))),
        (None, Use(Operation.RECURRENCE, StateShape(32, 4, True, 1, 1, 16, 16, True))),
    ],
    ids=["attention", "linear", "experts", "recurrence"],
)
def test_every_contest_of_a_use_finds_a_right_candidate(device, monkeypatch, quantize, use):
    choosing = "batchline.models.kernels.choosing"
    for name, value in {"MOST_EXPERTS": 2, "CONTEXTS": (16, 32)}.items():
        monkeypatch.setattr(f"{choosing}.workloads.{name}", value)
    for name, value in {"ROUNDS": 1, "SECONDS": 0}.items():
        monkeypatch.setattr(f"{choosing}.contests.{name}", value)
    precision = Precision("float16", quantize)
    entries = [
        replace(one, contest=replace(one.contest, size=5 + number), key=f"small-{one.key}")
        for number, one in enumerate(list_contests(device, precision, [use]))
    ]
    assert len(entries) > 1 and not hold_contests(device, precision, entries)
    assert all(timings_of(device).get(one.key).seconds for one in entries)


def load(device, folder):
    stage = whole_stage(folder, device)
    assert any(isinstance(module, experts.GroupedExperts) for module in stage._trunk.modules())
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
        ("mixtral", None),
        long_unless(GPU, "qwen3_moe", AWQ),
        *(long_unless(GPU, kind, None) for kind in ("granitemoe", "qwen2_moe")),
    ],
)
def test_a_mixture_runs_in_one_graph_whichever_experts_its_tokens_take(device, tmp_path, kind, settings):
    folder = plain = make_mixture(tmp_path / "source", kind, **SMALL)
    if settings:
        folder, plain = quantise(folder, tmp_path, settings)
    stage = load(device, folder)
    is_fused = any(isinstance(module, MixtureBlock) for module in stage._trunk.modules())
    assert is_fused == (kind not in ("gpt_oss", "granitemoe"))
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
