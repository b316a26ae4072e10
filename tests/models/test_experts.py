"""Mixtures of experts give transformers' results, on the grouped matmul."""

from functools import cache

import pytest
import torch

from batchline.models.errors import ModelError
from batchline.models.kernels.checking import try_backends
from batchline.models.kernels.plain.experts import Experts
from batchline.models.precision import Precision
from batchline.models.step import Step
from tests.support.adapters import write_adapter
from tests.support.kernels import CPU, PLAIN, OneRank, merged, whole_stage
from tests.support.mixtures import MIXTURES, make_mixture
from tests.support.quantising import AWQ, quantise, rewrite
from tests.support.ranks import PAGED_PATH
from tests.support.reference import (
    assert_all_greedy,
    long_unless,
    reference_logprobs,
    reference_model,
    varied_requests,
)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return cache(lambda kind: make_mixture(tmp_path_factory.mktemp(kind), kind))


@pytest.mark.parametrize(
    ("kind", "device"),
    [
        *((kind, CPU) for kind in MIXTURES),
        *(long_unless(kind in ("qwen2_moe", "gpt_oss"), kind, PLAIN) for kind in MIXTURES),
    ],
    ids=lambda value: {CPU: "tuned", PLAIN: "plain"}.get(value),
)
def test_every_mixture_matches_transformers_and_leaves_it_no_expert(mixture, kind, device):
    rank = OneRank(device)
    requests = varied_requests(6, max_tokens=6)
    results = rank.run(mixture(kind), requests, max_batch_tokens=37)
    assert_all_greedy(mixture(kind), requests, results)
    assert sum(result["cached_tokens"] for result in results) >= 2 * 32
    assert ("Numba experts" if device is CPU else "plain experts") in rank.backends
    is_fused = device is CPU and kind in ("mixtral", "qwen2_moe", "qwen3_moe")
    assert ({"Numba attention block", "plain mixture block"} <= rank.backends) == is_fused
    assert all(parameter.ndim < 3 for parameter in rank.stage._trunk.parameters())


@pytest.mark.parametrize("kind", [long_unless(kind == "qwen3_moe", kind) for kind in MIXTURES])
def test_a_mixture_runs_on_a_pipeline(ranks, mixture, kind):
    requests = varied_requests(6, max_tokens=6)
    assert_all_greedy(mixture(kind), requests, ranks(2).run(mixture(kind), requests, max_batch_tokens=37))
    assert (ranks(2).path, len(ranks(2).layers)) == (PAGED_PATH, 2)


@pytest.mark.parametrize(
    "options", [long_unless(False, {"dtype": "bfloat16"}), long_unless(False, {"quantize": "int8"})], ids=str
)
def test_narrow_types_stay_near_transformers(ranks, tmp_path, options):
    # So that rounding changes no token's experts.
    folder = make_mixture(tmp_path, "mixtral", num_experts_per_tok=4)
    requests = varied_requests(4)
    assert_all_greedy(folder, requests, ranks(2).run(folder, requests, **options), tolerance=0.4)


def test_the_last_layer_gives_its_experts_only_the_wanted_tokens(mixture):
    stage, tokens, seen = whole_stage(mixture("mixtral")), [5, 90, 6, 200, 7], []
    for layer in stage._trunk.layers:
        layer.mlp_block.mlp.experts.register_forward_pre_hook(lambda _, given: seen.append(len(given[0])))
    stage.forward(Step.pack(tokens, [[0, 5]], [0], []), None)
    hidden = stage.forward(Step.pack(tokens, [[0, 5]], [0], [1, 4]), None)
    assert seen == [5, 5, 2]
    expected = reference_logprobs(mixture("mixtral"), tokens)[[1, 4]]
    torch.testing.assert_close(stage.logits(hidden).log_softmax(1), expected, atol=1e-3, rtol=0)


def test_a_fused_layer_takes_adapters_of_its_attention_and_its_shared_expert(mixture, tmp_path):
    base, requests = mixture("qwen2_moe"), varied_requests(4, max_tokens=4)
    adapter = write_adapter(tmp_path / "adapter", base)
    results = OneRank().run(base, requests, adapter, max_batch_tokens=37)
    assert_all_greedy(merged(base, adapter), requests, results)


@pytest.mark.parametrize("kind", [long_unless(kind in ("qwen2_moe", "gpt_oss"), kind) for kind in MIXTURES])
def test_fp8_rounds_every_expert_and_no_router(mixture, kind):
    stage, tokens = whole_stage(mixture(kind), quantize="fp8"), list(range(5, 21))
    modules = dict(stage._trunk.named_modules())
    own = {name: one for name, one in modules.items() if isinstance(one, Experts)}
    assert own and all(one.opening.multiplies_fp8 and one.closing.multiplies_fp8 for one in own.values())
    routers = [one for name, one in modules.items() if {"gate", "router"} & set(name.split("."))]
    assert routers and not any(getattr(one, "multiplies_fp8", False) for one in routers)
    # Rounding may change a token's experts, so they are held against transformers' with the choices given.
    x = torch.randn(8, 64, generator=torch.Generator().manual_seed(0))
    shares, chosen = x[:, :4].softmax(1).topk(2)
    for name, experts in own.items():
        expected = reference_model(mixture(kind), torch.float32).model.get_submodule(name)(x, chosen, shares)
        assert 0.005 < (experts(x, chosen, shares) - expected).norm() / expected.norm() < 0.12
    assert stage.forward(Step.pack(tokens, [[0, 16]], [0], [15]), None).isfinite().all()


def test_a_missing_expert_is_refused(tmp_path):
    folder = make_mixture(tmp_path, "mixtral")
    rewrite(folder, lambda tensors: tensors.pop("model.layers.1.block_sparse_moe.experts.2.w2.weight"))
    with pytest.raises(ModelError, match=r"lacks .*layers\.1\.mlp\.experts\.2\.down_proj"):
        whole_stage(folder)


def test_experts_that_are_not_quantised_alike_are_refused(mixture, tmp_path):
    packed, _ = quantise(mixture("mixtral"), tmp_path, AWQ, r"experts\.[012]\.")
    with pytest.raises(ModelError, match="not all quantised in the same way"):
        whole_stage(packed)


def test_the_checks_at_load_catch_a_wrong_grouped_matmul(mixture, tmp_path, monkeypatch):
    shapes = whole_stage(quantise(mixture("qwen3_moe"), tmp_path, AWQ)[0]).shapes
    assert not any(try_backends(CPU, Precision("float32"), shapes.uses).values())
    monkeypatch.setattr("batchline.models.kernels.cpu.matmul.matrices._SCALE_KINDS", {torch.float16: 1})
    verdicts = try_backends(CPU, Precision("float32"), shapes.uses)
    assert verdicts["Numba linear"] and verdicts["Numba experts"]
