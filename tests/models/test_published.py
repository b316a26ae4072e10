"""A checkpoint as its makers publish it runs rightly, or is refused in one plain sentence."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import conversion_mapping

from batchline.models.checkpoints import wrappers
from batchline.models.errors import ModelError
from batchline.models.step import PAGE
from tests.support.kernels import PLAIN, whole_stage
from tests.support.mirror import MODEL, Mirror
from tests.support.published import WRAPPERS, edit_config, make_published, make_wrapped
from tests.support.ranks import PAGED_PATH
from tests.support.reference import assert_all_greedy, long_unless, varied_requests
from tests.support.requests import request_of
from tests.support.tiny import GENERAL, PAGED

# Those whose published layouts differ most from what transformers writes today. `make test-all` has the others.
KEPT = {"gemma3", "phi3", "gpt2", "gpt-neox", "bloom", "opt", "falcon"}
KEPT |= {"gemma4", "mistral3", "qwen2_5_vl", "qwen3_vl_moe"}


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny(), tmp_path / "model")


@pytest.fixture(autouse=True)
def usual_conversions():
    """Undo what reading Qwen3-VL's config registers, with which this process would save Qwen3's mixtures wrongly."""
    usual = conversion_mapping.get_checkpoint_conversion_mapping("qwen3_moe")
    yield
    conversion_mapping.register_checkpoint_conversion_mapping("qwen3_moe", usual, overwrite=True)
    wrappers._accept_transposed_experts.cache_clear()


def problems(site, folder):
    path = site.file([{"prompt": "a", "model": str(folder)}])
    return [one["message"] for one in site.client.check(path)["problems"]]


@pytest.mark.parametrize("family", [long_unless(name in KEPT, name) for name in (*PAGED, *GENERAL)])
def test_every_family_runs_as_published(ranks, tmp_path, family):
    """By a worker that trusts the checkpoint's own code, and must still prefer transformers'."""
    folder = make_published(tmp_path, family)
    requests = varied_requests(4, longest=60)
    assert_all_greedy(folder, requests, ranks(2).run(folder, requests, trust_remote_code=True))
    is_old_gpt_j = family == "gpt-j" and not transformers.GPTJForCausalLM._can_set_attn_implementation()
    assert (ranks(2).path == PAGED_PATH) == (family in PAGED and not is_old_gpt_j)


@pytest.mark.parametrize("kind", [long_unless(name in KEPT, name) for name in WRAPPERS])
def test_the_text_model_of_one_that_sees_runs(ranks, embedded, tmp_path, kind):
    folder = make_wrapped(tmp_path / kind, kind)
    prompt = list(range(5, 60))
    [result] = ranks(2).run(folder, [request_of(prompts=[prompt], max_tokens=0, echo=True, logprobs=0)])
    whole = transformers.AutoModelForImageTextToText.from_pretrained(folder, attn_implementation="eager")
    expected = whole(torch.tensor([prompt])).logits[0].log_softmax(1)[range(len(prompt) - 1), prompt[1:]]
    logprobs = [token["logprob"] for token in result["choices"][0]["tokens"][1:]]
    assert logprobs == pytest.approx(expected.tolist(), abs=1e-3)
    assert (ranks(2).path, len(ranks(2).layers), problems(embedded, folder)) == (PAGED_PATH, 2, [])


def as_float8(folder):
    weights = load_file(folder / "model.safetensors")
    name = "model.layers.0.mlp.up_proj.weight"
    save_file(weights | {name: weights[name].to(torch.float8_e4m3fn)}, folder / "model.safetensors")


def beside(name, content):
    return lambda folder: (folder / name).write_text(content)


def stating(**changes):
    return lambda folder: edit_config(folder, **changes)


REFUSED = {
    r"quantised with modelopt \(FP8\)": stating(
        quantization_config={"quant_method": "modelopt", "quant_algo": "FP8"}
    ),
    "quantised with modelopt,": beside("hf_quant_config.json", '{"quantization": {"quant_algo": "NVFP4"}}'),
    "quantised with mlx": stating(quantization={"bits": 4}),
    "quantised with F8_E4M3 weights": as_float8,
    "does not know its type, 'llama9'": stating(model_type="llama9"),
    "has no model_type": stating(model_type=None),
    "is a LlamaForTokenClassification": stating(architectures=["LlamaForTokenClassification"]),
    "is a ViTModel": beside("config.json", '{"model_type": "vit", "architectures": ["ViTModel"]}'),
    "is a BertModel": beside("config.json", '{"model_type": "bert", "architectures": ["BertModel"]}'),
    "is a whisper": beside("config.json", '{"model_type": "whisper"}'),
    "brings its own code": stating(architectures=["OwnModel"], auto_map={"AutoModel": "own.OwnModel"}),
    "config.json is not valid JSON": beside("config.json", "{"),
    "Git LFS pointer": beside("model.safetensors", "version https://git-lfs.github.com/spec/v1"),
    "no safetensors weights": lambda folder: (folder / "model.safetensors").rename(
        folder / "pytorch_model.bin"
    ),
}


@pytest.mark.parametrize("said", REFUSED)
def test_check_and_the_ranks_refuse_alike(ranks, embedded, copy, said):
    REFUSED[said](copy)
    with pytest.raises(ModelError, match=said) as refusal:
        ranks(2).run(copy, [request_of(prompts=["a"])])
    assert problems(embedded, copy) == [f"cannot load {copy}: {refusal.value}."]
    assert len(str(refusal.value)) < 200


@pytest.mark.long
def test_a_worker_refuses_before_it_downloads_the_weights(embedded, tmp_path):
    with Mirror() as mirror:
        mirror.push(
            {"config.json": json.dumps({"model_type": "llama9"}).encode(), "model.safetensors": b"large"}
        )
        env = {"HF_ENDPOINT": mirror.url, "HF_HUB_CACHE": str(tmp_path / "hub")}
        job = embedded.submit([{"prompt": "a", "model": MODEL}])
        embedded.fake_worker(env=env)
        [row] = embedded.finish(job, "failed")
        mirror.shutdown()
    assert "does not know its type" in row["error"]["message"]
    assert mirror.sent == ["config.json"]


def test_weights_that_give_nan_are_an_error(ranks, copy):
    weights = load_file(copy / "model.safetensors")
    weights["model.layers.3.mlp.up_proj.weight"][0, 0] = torch.nan
    save_file(weights, copy / "model.safetensors", {"format": "pt"})
    with pytest.raises(ModelError, match="NaN or infinity"):
        ranks(2).run(copy, [request_of(prompts=["a"])])


def test_a_mistake_of_ours_does_not_pass_for_the_models(tiny, monkeypatch):
    stage = whole_stage(tiny("gpt2"))
    monkeypatch.setattr(stage, "share", None)
    with pytest.raises(AttributeError, match="'NoneType' object has no attribute 'of'"):
        stage.prove(16)


def test_check_says_a_models_path_and_the_memory_that_it_needs(embedded, tiny):
    folders = [tiny("qwen3.5"), tiny("mamba")]
    rows = embedded.file([{"prompt": "a", "model": str(folder)} for folder in folders])
    report = embedded.client.check(rows, device="cpu")
    hybrid, general = ({one["name"]: one for one in report["models"]}[str(folder)] for folder in folders)
    assert (hybrid["path"], general["path"][:16]) == (PAGED_PATH, "the general path")
    for needs, folder in zip((hybrid, general), folders, strict=True):
        assert needs["weights"] == pytest.approx((folder / "model.safetensors").stat().st_size, rel=0.05)
    stage = whole_stage(folders[0], PLAIN)
    stage.prove(16)
    assert hybrid["cache_per_token"] == stage.cache_costs.page / PAGE
    assert hybrid["cache_per_row"] == pytest.approx(stage.cache_costs.state, rel=0.1)
