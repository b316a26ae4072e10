"""A quantised checkpoint computes what its format says, stays packed, or is refused by name."""

import json
import shutil

import pytest
import torch
import transformers
from transformers.core_model_loading import Transpose, WeightConverter

from batchline.models.checkpoints.config import load_config
from batchline.models.checkpoints.quantisation import count_numbers
from batchline.models.checkpoints.vetting import vet
from batchline.models.errors import ModelError
from batchline.models.loading.layers import load_layers, skeleton
from batchline.models.loading.sizing import footprint
from batchline.models.precision import Precision
from batchline.models.step import Step
from tests.support.adapters import write_adapter
from tests.support.kernels import CPU, PLAIN, merged, whole_stage
from tests.support.mixtures import make_mixture
from tests.support.published import edit_config, make_wrapped
from tests.support.quantising import (
    AWQ,
    FP8_BLOCK,
    FP8_TENSOR,
    MATRICES,
    compress,
    gptq,
    quantise,
    rewrite,
    to_mxfp4,
    widen_with_transformers,
)
from tests.support.ranks import PAGED_PATH, SMOL, checkpoint
from tests.support.reference import assert_all_greedy, long_unless, varied_requests
from tests.support.requests import request_of
from tests.support.tiny import HYBRIDS

SHAPE = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2}
WRITTEN = {
    "gptq": gptq(),
    "gptq-v2-act-order": gptq(desc_act=True, checkpoint_format="gptq_v2"),
    "gptq-8-bits-by-channel": gptq(bits=8, group_size=-1),
    "gptq-short-last-group": gptq(group_size=128, desc_act=True),
    "awq": AWQ,
    "fp8-by-tensor": FP8_TENSOR,
    "fp8-short-last-block": FP8_BLOCK | {"weight_block_size": [128, 128]},
}
COMPRESSED = {
    "W4A16": {"group_size": 32},
    "W4A16_ASYM": {"group_size": 32},
    "W8A16": {"group_size": 64},
    "W8A8": {},
    "FP8": {},
    "FP8_DYNAMIC": {},
    "FP8_BLOCK": {"block_structure": [32, 64]},
}


@pytest.fixture
def llama(tiny):
    return tiny("llama", **SHAPE)


def assert_runs_as(group, packed, plain, tolerance=1e-3, **options):
    requests = varied_requests(4, longest=60, max_tokens=6)
    assert_all_greedy(plain, requests, group.run(packed, requests, **options), tolerance=tolerance)
    assert group.path == PAGED_PATH


def decompressed(packed, folder):
    with pytest.warns(UserWarning, match="already has a `quantization_config`"):
        return widen_with_transformers(packed, folder, transformers.CompressedTensorsConfig(dequantize=True))


@pytest.mark.parametrize("name", WRITTEN)
def test_each_format_runs(rank, llama, tmp_path, name):
    assert_runs_as(rank, *quantise(llama, tmp_path, WRITTEN[name]))
    assert {"Numba attention block", "Numba MLP block"} <= rank.backends


@pytest.mark.parametrize("name", [long_unless(name == "gptq-v2-act-order", name) for name in WRITTEN])
def test_each_format_runs_on_a_pipeline(ranks, llama, tmp_path, name):
    assert_runs_as(ranks(2), *quantise(llama, tmp_path, WRITTEN[name]))
    assert len(ranks(2).layers) == 2


@pytest.mark.parametrize("name", ["gptq-short-last-group", "fp8-short-last-block"])
def test_the_plain_kernels_agree(plain, llama, tmp_path, name):
    assert_runs_as(plain, *quantise(llama, tmp_path, WRITTEN[name]))


@pytest.mark.parametrize(
    "preset", [long_unless(name not in ("W4A16", "W8A16", "FP8"), name) for name in COMPRESSED]
)
def test_compressed_tensors_runs_as_its_own_loader_reads_it(rank, llama, tmp_path, preset):
    packed = compress(llama, tmp_path / "packed", preset, **COMPRESSED[preset])
    assert_runs_as(rank, packed, decompressed(packed, tmp_path / "plain"))


@pytest.mark.long
@pytest.mark.parametrize("preset", ["W4A16_ASYM", "W8A8", "FP8_DYNAMIC"])
def test_smollm2_runs_as_compressed_tensors_reads_it(ranks, tmp_path, preset):
    packed = compress(checkpoint(SMOL).folder, tmp_path / "packed", preset, **COMPRESSED[preset])
    assert_runs_as(ranks(2), packed, decompressed(packed, tmp_path / "plain"))


@pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral"])
def test_fp8_experts_run_as_transformers_reads_them(rank, tmp_path, kind):
    packed, _ = quantise(make_mixture(tmp_path / "source", kind), tmp_path, FP8_BLOCK)
    settings = transformers.FineGrainedFP8Config(dequantize=True)
    assert_runs_as(rank, packed, widen_with_transformers(packed, tmp_path / "theirs", settings))


def test_mxfp4_runs_as_transformers_reads_it(rank, tmp_path):
    packed = to_mxfp4(make_mixture(tmp_path / "source", "gpt_oss"), tmp_path / "packed")
    plain = widen_with_transformers(packed, tmp_path / "plain", transformers.Mxfp4Config(dequantize=True))
    assert_runs_as(rank, packed, plain)


@pytest.mark.parametrize(("kind", "name"), [("qwen2_moe", "awq"), ("mixtral", "gptq-v2-act-order")])
def test_four_bit_experts_and_their_router(rank, tmp_path, kind, name):
    source = make_mixture(tmp_path / "source", kind, num_experts=8, num_local_experts=8)
    assert_runs_as(rank, *quantise(source, tmp_path, WRITTEN[name], MATRICES + r"|\.gate\.weight"))


def test_fp8_experts_keep_their_scales_under_names_without_the_prefix(rank, tmp_path):
    """transformers finds such weights too, and would take their codes for numbers."""
    packed, plain = quantise(make_mixture(tmp_path / "source", "qwen2_moe"), tmp_path, FP8_BLOCK)
    rewrite(
        packed, lambda own: own.update({name.removeprefix("model."): own.pop(name) for name in list(own)})
    )
    assert_runs_as(rank, packed, plain)


def test_experts_in_one_transposed_fp8_tensor(rank, tmp_path):
    """As Qwen3-VL's mixtures have them."""
    packed, plain = quantise(
        make_mixture(tmp_path / "source", "qwen2_moe"), tmp_path, FP8_BLOCK | {"weight_block_size": [32, 32]}
    )

    def fuse(tensors):
        for layer in ("model.layers.0.mlp.experts", "model.layers.1.mlp.experts"):
            for fused, names in {
                "gate_up_proj": ["gate_proj", "up_proj"],
                "down_proj": ["down_proj"],
            }.items():
                for ending in ("", "_scale_inv"):
                    each = [
                        [tensors.pop(f"{layer}.{one}.{name}.weight{ending}") for name in names]
                        for one in range(5)
                    ]
                    tensors[f"{layer}.{fused}{ending}"] = torch.stack([torch.cat(own).T for own in each])

    rewrite(packed, fuse)
    assert_runs_as(rank, packed, plain)


@pytest.mark.parametrize(
    ("family", "only"),
    [("llama", r"0\.self_attn\.k_proj\.weight|1\.mlp\.down_proj|lm_head"), ("gpt2", MATRICES)],
    ids=["some modules and the head", "Conv1D"],
)
def test_each_module_runs_as_it_is_stored(ranks, tiny, tmp_path, family, only):
    source = tiny(family, **SHAPE) if family == "llama" else tiny(family, hidden_size=64)
    assert_runs_as(ranks(2), *quantise(source, tmp_path, gptq(), only))


def test_awq_divides_an_activation_by_its_scales(rank, tiny, tmp_path):
    packed, plain = quantise(tiny("gpt-neox", **SHAPE), tmp_path, AWQ)
    mlp = "gpt_neox.layers.1.mlp"
    scales = torch.linspace(0.5, 2, 192)
    rewrite(packed, lambda tensors: tensors.update({f"{mlp}.act.scales": scales}))
    rewrite(plain, lambda tensors: tensors[f"{mlp}.dense_4h_to_h.weight"].div_(scales))
    assert_runs_as(rank, packed, plain)


def test_the_text_model_of_one_that_sees(rank, tmp_path):
    packed, plain = quantise(make_wrapped(tmp_path / "source", "mistral3"), tmp_path, FP8_TENSOR)
    request = request_of(prompts=[list(range(5, 60))], max_tokens=0, echo=True, logprobs=0)
    expected, found = (
        rank.run(folder, [request])[0]["choices"][0]["tokens"][1:] for folder in (plain, packed)
    )
    assert [one["logprob"] for one in found] == pytest.approx([one["logprob"] for one in expected], abs=1e-3)
    assert rank.path == PAGED_PATH


@pytest.mark.parametrize(
    "family", ["qwen3-next", *(long_unless(False, name) for name in HYBRIDS if name != "qwen3-next")]
)
def test_a_hybrid_in_fp8(rank, tiny, tmp_path, family):
    assert_runs_as(rank, *quantise(tiny(family), tmp_path, FP8_BLOCK, MATRICES + r"|in_proj_\w+\.weight"))


def test_a_wrapped_hybrid_with_four_bit_experts(ranks, tiny, tmp_path):
    """As Qwen3.5's mixtures are published, with a layer for predicting further tokens that is never run."""
    packed, plain = quantise(tiny("qwen3.5-moe"), tmp_path, gptq(group_size=8), r"\.experts\.")

    def wrap(tensors):
        for name in list(tensors):
            if name.startswith("model.") and "language_model" not in name:
                tensors[name.replace("model.", "model.language_model.", 1)] = tensors.pop(name)
        assert any(name.endswith("experts.3.up_proj.qweight") for name in tensors)
        tensors["mtp.layers.0.mlp.experts.0.up_proj.qweight"] = torch.ones(1)

    rewrite(packed, wrap)
    text = json.loads((plain / "config.json").read_text()) | {"architectures": None}
    wrapper = {"model_type": "qwen3_5_moe", "architectures": ["Qwen3_5MoeForConditionalGeneration"]}
    wrapper |= {"text_config": text, "quantization_config": gptq(group_size=8), "tie_word_embeddings": False}
    (packed / "config.json").write_text(json.dumps(wrapper))
    assert_runs_as(ranks(2), packed, plain)


def test_a_matrix_that_transformers_would_rearrange_is_refused(llama, tmp_path, monkeypatch):
    packed, _ = quantise(llama, tmp_path, AWQ)
    converter = WeightConverter("q_proj.weight", "q_proj.weight", [Transpose(0, 1)])
    monkeypatch.setattr(
        "batchline.models.loading.withheld.get_model_conversion_mapping", lambda *_: [converter]
    )
    with pytest.raises(ModelError, match=r"q_proj\.weight is quantised, in a layout"):
        load_layers(packed, load_config(packed, False), range(2), "eager", False)


def test_an_adapter_runs_on_a_quantised_base(rank, llama, tmp_path):
    packed, plain = quantise(llama, tmp_path, gptq(desc_act=True))
    adapter = write_adapter(tmp_path / "adapter", packed)
    assert_runs_as(rank, packed, merged(plain, adapter), adapter=adapter)


def test_the_general_path_widens_the_weights(rank, tiny, tmp_path):
    packed, plain = quantise(tiny("falcon"), tmp_path, gptq(group_size=16))
    requests = varied_requests(4, longest=20)
    assert_all_greedy(plain, requests, rank.run(packed, requests))
    assert rank.path.startswith("the general path")
    assert count_numbers(packed) == count_numbers(plain) > 100_000


@pytest.mark.parametrize(
    "options", [long_unless(False, {"dtype": "bfloat16"}), long_unless(False, {"quantize": "int8"})], ids=str
)
def test_narrow_types_stay_near(rank, llama, tmp_path, options):
    assert_runs_as(rank, *quantise(llama, tmp_path, AWQ), tolerance=0.4, **options)


def test_a_tensor_split_cuts_between_groups_or_is_refused(ranks, llama, tmp_path):
    group = ranks(1, tensor=2)
    for settings, why in ((gptq(desc_act=True), "act-order"), (gptq(group_size=128), "groups of 128")):
        packed, _ = quantise(llama, tmp_path / why, settings)
        with pytest.raises(ModelError, match=f"--tensor 2 cannot split .*{why}"):
            group.run(packed, [request_of(prompts=["a"])])
    assert_runs_as(group, *quantise(llama, tmp_path / "by group", AWQ))
    assert_runs_as(group, *quantise(llama, tmp_path / "by channel", gptq(group_size=-1)))


def held_bytes(value, seen):
    """Of every array that it can reach, other than a KV cache."""
    if id(value) in seen or isinstance(value, type) or hasattr(value, "page_bytes"):
        return 0
    seen.add(id(value))
    if hasattr(value, "nbytes"):
        return value.nbytes
    inside = vars(value) if hasattr(value, "__dict__") else value
    inside = (
        inside.values() if isinstance(inside, dict) else inside if isinstance(inside, list | tuple) else ()
    )
    return sum(held_bytes(one, seen) for one in inside)


@pytest.mark.parametrize("kernels", ["tuned", "plain"])
@pytest.mark.parametrize("name", ["awq", "mxfp4"])
@pytest.mark.long
def test_a_four_bit_layer_takes_at_most_three_tenths_of_a_bfloat16_one(tiny, tmp_path, name, kernels):
    """With the smallest groups that are published. The estimate for placing layers is near the truth."""
    shape = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 1}
    if name == "awq":
        source = tiny("llama", **shape)
        packed, _ = quantise(source, tmp_path, AWQ)
    else:
        source = make_mixture(tmp_path / "source", "gpt_oss", **shape, num_local_experts=2)
        packed = to_mxfp4(source, tmp_path / "packed")
    config = load_config(packed, False)
    stage = whole_stage(packed, PLAIN if kernels == "plain" else CPU)
    stage.forward(Step.pack([0], [[0, 1]], [0], [0]), None)
    part = "layers.0" if name == "awq" else "layers.0.mlp"  # gpt-oss's attention is not quantised
    numbers = sum(one.numel() for one in skeleton(config, False).model.get_submodule(part).parameters())
    assert 0.25 < held_bytes(stage._trunk.get_submodule(part), set()) / (2 * numbers) <= 0.3
    held = held_bytes(stage._trunk.layers[0], set())
    assert footprint(config, "cpu", Precision(), 1, False).layer_bytes == pytest.approx(held, rel=0.1)


def compressed(layout="pack-quantized", bits=4, kind="int", **rest):
    groups = {"group_0": {"weights": {"num_bits": bits, "type": kind}}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups} | rest


REFUSED = {
    "bitsandbytes": {"quant_method": "bitsandbytes", "load_in_4bit": True},
    "gptq (3 bits)": gptq(bits=3),
    "gptq (2 bits)": gptq() | {"dynamic": {"+:.*mlp.*": {"bits": 2}}},
    "gptq (marlin)": gptq(checkpoint_format="marlin"),
    "gptq (with its own rotation)": gptq() | {"rotation": "hadamard"},
    "gptq (with settings that cannot be read)": {"quant_method": "gptq"},
    "awq (gemv)": AWQ | {"version": "GEMV"},
    "fp8 (e5m2)": FP8_BLOCK | {"fmt": "e5m2"},
    "fp8 (float8_e4m3fnuz)": FP8_BLOCK | {"fmt": "float8_e4m3fnuz"},
    "fp8 (with fp4 experts)": FP8_BLOCK | {"expert_dtype": "fp4"},
    "compressed-tensors (nvfp4-pack-quantized)": compressed("nvfp4-pack-quantized", kind="float"),
    "compressed-tensors (int3, pack-quantized)": compressed(bits=3),
    "compressed-tensors (sparse-24-bitmask)": compressed(sparsity_config={"format": "sparse-24-bitmask"}),
    "compressed-tensors (with its own transform)": compressed(transform_config={"config_groups": {"u": {}}}),
}


@pytest.mark.parametrize("said", REFUSED)
def test_another_scheme_is_refused_by_name_with_no_weights_at_hand(llama, tmp_path, said):
    shutil.copy(llama / "config.json", tmp_path)
    with pytest.raises(ModelError) as refusal:
        vet(edit_config(tmp_path, quantization_config=REFUSED[said]), False)
    assert f"quantised with {said}, which" in str(refusal.value)


@pytest.mark.parametrize(
    "beside", [{"expert_dtype": "fp4"}, {"text_config": {"expert_dtype": "fp4"}}], ids=str
)
def test_experts_of_another_type_are_refused_wherever_that_is_stated(llama, tmp_path, beside):
    shutil.copy(llama / "config.json", tmp_path)
    with pytest.raises(ModelError, match=r"quantised with fp8 \(with fp4 experts\)"):
        vet(edit_config(tmp_path, quantization_config=FP8_BLOCK, **beside), False)


def test_fp8_runs_under_torchs_name_for_it(rank, llama, tmp_path):
    assert_runs_as(rank, *quantise(llama, tmp_path, FP8_BLOCK | {"fmt": "float8_e4m3fn"}))


def test_an_old_checkpoint_states_its_scheme_in_a_file_of_its_own(rank, llama, tmp_path):
    packed, plain = quantise(llama, tmp_path, gptq())
    (edit_config(packed, quantization_config=None) / "quantize_config.json").write_text(
        json.dumps({"bits": 4, "group_size": 32})
    )
    assert_runs_as(rank, packed, plain)


UP = "model.layers.1.mlp.up_proj"
DAMAGE = {
    "lacks its weight_scale": lambda tensors: tensors.pop(f"{UP}.weight_scale_inv"),
    "5 scales do not fit 64": lambda tensors: tensors.update({f"{UP}.weight_scale_inv": torch.ones(12, 5)}),
    "with pre_quant_scale": lambda tensors: tensors.update({f"{UP}.pre_quant_scale": torch.ones(64)}),
    "float32 weights": lambda tensors: tensors.update({f"{UP}.weight": tensors[f"{UP}.weight"].float()}),
    "in model.layers.1.mlp.other": lambda tensors: tensors.update(
        {"model.layers.1.mlp.other.qweight": torch.ones(1)}
    ),
}


@pytest.mark.parametrize("said", DAMAGE)
def test_weights_that_are_not_as_stated_never_run(llama, tmp_path, said):
    packed, _ = quantise(llama, tmp_path, FP8_BLOCK)
    rewrite(packed, DAMAGE[said])
    with pytest.raises(ModelError, match=said):
        load_layers(packed, load_config(packed, False), range(2), "eager", False)
