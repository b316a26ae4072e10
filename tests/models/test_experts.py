"""Mixtures of experts give transformers' results, on the grouped matmul."""

from functools import cache

import pytest
import torch

from batchline.models.errors import ModelError
from batchline.models.kernels.checking import try_backends
from batchline.models.precision import Precision
from tests.support.kernels import CPU, PLAIN, OneRank, whole_stage
from tests.support.mixtures import MIXTURES, make_mixture
from tests.support.quantising import AWQ, quantise, rewrite
from tests.support.ranks import PAGED_PATH
from tests.support.reference import assert_all_greedy, long_unless, varied_requests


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
