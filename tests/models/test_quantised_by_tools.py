"""GPTQ and AWQ checkpoints that the formats' own tools make from SmolLM2, against GPTQModel's loader.

The tools ask for other versions of torch, so they are not among the project's dependencies. These tests are
skipped unless they are installed apart:

    pip install --no-deps --target build/tools gptqmodel auto-round py-cpuinfo threadpoolctl device-smi pypcre \\
        tokenicer logbar defuser torchao pillow ninja
    export GPTQMODEL_CPU_WORKERS=2 TORCHDYNAMO_DISABLE=1 PYTHONPATH=build/tools
    pytest -m long tests/models/test_quantised_by_tools.py
"""

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.support.quantising import AWQ, gptq, quantise
from tests.support.ranks import PAGED_PATH, SMOL, checkpoint
from tests.support.reference import assert_all_greedy, varied_requests

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def gptqmodel():
    return pytest.importorskip("gptqmodel")


@pytest.fixture(scope="module")
def short_smol(tmp_path_factory):
    """Its first two layers, since GPTQ takes a CPU minutes for all of them."""
    folder = tmp_path_factory.mktemp("short")
    transformers.AutoModelForCausalLM.from_pretrained(SMOL, num_hidden_layers=2).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)
    return folder


def assert_runs_as_gptqmodel_reads_it(gptqmodel, group, packed, folder, backend):
    theirs = gptqmodel.GPTQModel.load(
        str(packed), device="cpu", backend=backend, dtype=torch.float16
    ).model.float()
    config = transformers.AutoConfig.from_pretrained(packed)
    del config.quantization_config
    plain = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    # Its layers compute in 16 bits. Their integers, times scales of 1, come out exactly all the same.
    weights = {
        name: one
        for name, one in load_file(next(packed.glob("*.safetensors"))).items()
        if name.endswith(".weight")
    }
    for name, module in theirs.named_modules():
        if hasattr(module, "qweight"):
            scales, module.scales = module.scales, torch.ones_like(module.scales)
            inputs = module.in_features
            groups = (
                getattr(module, "g_idx", None)
                if backend == "torch"
                else torch.arange(inputs) // module.group_size
            )
            weights[f"{name}.weight"] = (module(torch.eye(inputs)).float() * scales[groups.long()]).T
    assert plain.load_state_dict(weights, strict=False).missing_keys in ([], ["lm_head.weight"])
    plain.save_pretrained(folder)
    requests = varied_requests(4, longest=40, max_tokens=6)
    assert_all_greedy(folder, requests, group.run(packed, requests))
    assert group.path == PAGED_PATH


@pytest.mark.parametrize(("layout", "backend"), [("auto_gptq", "torch"), ("auto_awq", "torch_awq")])
def test_auto_round(gptqmodel, ranks, tmp_path, layout, backend):
    tool = pytest.importorskip("auto_round").AutoRound(
        str(checkpoint(SMOL).folder), iters=0, disable_opt_rtn=True, group_size=64, sym=layout == "auto_gptq"
    )
    tool.quantize_and_save(str(tmp_path / "packed"), format=layout)
    [config] = (tmp_path / "packed").rglob("config.json")
    assert_runs_as_gptqmodel_reads_it(gptqmodel, ranks(2), config.parent, tmp_path / "plain", backend)


@pytest.mark.parametrize(("layout", "bits"), [("gptq_v2", 4), ("gptq", 4), ("gptq", 8)])
def test_gptqmodel_with_act_order(gptqmodel, ranks, short_smol, tmp_path, layout, bits):
    settings = gptqmodel.QuantizeConfig(
        bits=bits, group_size=64, desc_act=True, act_group_aware=False, sym=False, format=layout, device="cpu",
        offload_to_disk=False,
    )  # fmt: skip
    tool = gptqmodel.GPTQModel.load(str(short_smol), settings)
    tool.quantize(
        [
            f"Row {row} of the table holds the number {row * 37}, as the clerk wrote it down."
            for row in range(8)
        ]
    )
    tool.save(str(tmp_path / "packed"))
    groups = load_file(next((tmp_path / "packed").glob("*.safetensors")))["model.layers.0.mlp.up_proj.g_idx"]
    assert (groups.diff() < 0).any()
    assert_runs_as_gptqmodel_reads_it(gptqmodel, ranks(2), tmp_path / "packed", tmp_path / "plain", "torch")


@pytest.mark.parametrize(
    ("settings", "backend"), [(gptq(desc_act=True), "torch"), (AWQ, "torch_awq")], ids=["gptq", "awq"]
)
def test_the_other_tests_own_writers(gptqmodel, ranks, short_smol, tmp_path, settings, backend):
    packed, _ = quantise(short_smol, tmp_path, settings | {"meta": {"quantizer": ["gptqmodel:7.7.0"]}})
    assert_runs_as_gptqmodel_reads_it(gptqmodel, ranks(2), packed, tmp_path / "theirs", backend)
