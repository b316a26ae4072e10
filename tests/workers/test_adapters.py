"""LoRA adapters as users name them: in files, jobs, checks, schedules and requests."""

import json
import shutil

import pytest
import torch

from batchline.engine.options import EngineOptions
from batchline.models.adapters import MAX_ADAPTERS
from batchline.models.errors import ModelError
from batchline.workers.checking.describing import Describer
from batchline.workers.fetching import Fetcher, why_unusable
from tests.support.adapters import train_adapter, write_adapter
from tests.support.hosts import Hosts
from tests.support.ranks import checkpoint
from tests.support.requests import request_of
from tests.support.serving import Api, name_models
from tests.support.site import Site, read_rows

PROMPT = "The teacher opened the window"
LAYER = "base_model.model.model.layers.0.self_attn.q_proj"


def row(model, max_tokens=8):
    return {"prompt": PROMPT, "model": str(model), "max_tokens": max_tokens, "ignore_eos": True}


def text(line):
    return line["result"]["choices"][0]["text"]


def batch_size(line):
    return line["result"]["request_time"]["batch_size"]


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    return [write_adapter(tmp_path_factory.mktemp("adapter"), tiny(), seed, size=0.3) for seed in range(3)]


@pytest.fixture
def alone(ranks):
    """The text of `row` from the engine itself, which other tests hold against PEFT."""

    def run(model, max_tokens=8):
        [result] = ranks(1).run(model, [request_of(prompts=[PROMPT], max_tokens=max_tokens, ignore_eos=True)])
        return result["choices"][0]["text"]

    return run


@pytest.fixture(scope="module")
def working(tmp_path_factory):
    """A site with a worker, whose steps are slow while the file `brake` exists."""
    with Site(folder := tmp_path_factory.mktemp("site"), lease_seconds=30) as site:
        site.worker(faults={"slow": 0.05, "slow_while": str(folder / "brake")})
        yield site


@pytest.mark.parametrize("by", ["worker", pytest.param("run", marks=pytest.mark.long)])
def test_one_file_runs_adapters_in_one_batch_and_a_bad_one_fails_only_its_rows(
    working, tiny, adapters, alone, tmp_path, by
):
    dora = write_adapter(tmp_path / "dora", tiny(), use_dora=True)
    misfit = write_adapter(tmp_path / "misfit", tiny(), r=5)  # which only the ranks find out
    good = [*adapters, tiny()]
    path = working.file([row(model, 300) for model in (dora, misfit, *good)])
    if by == "run":
        lines = read_rows(working.cli("run", path, "--device", "cpu", "--threads", 1, code=3).stdout)
    else:
        lines = working.finish(working.client.submit(path))
    assert f"cannot load {dora}: it sets use_dora to true" in lines[0]["error"]["message"]
    assert f"cannot load {misfit}: its matrices for" in lines[1]["error"]["message"]
    expected = [alone(model, 300) for model in good]
    assert len(set(expected)) == len(good)
    assert list(map(text, lines[2:])) == expected
    assert max(map(batch_size, lines[2:])) == len(good)

    report = working.client.check(path)
    assert report["rows"]["runnable"] == len(good)
    assert {one["message"] for one in report["problems"]} == {
        line["error"]["message"].partition(": ")[2] for line in lines[:2]
    }


@pytest.mark.long
def test_jobs_for_different_adapters_share_a_batch(working, tiny, adapters, alone):
    (brake := working.folder / "brake").touch()
    jobs = [working.submit([row(model, 500)]) for model in (adapters[0], tiny())]
    try:
        [urgent] = working.finish(working.submit([row(adapters[1], 30)]))
    finally:
        brake.unlink()
    assert (text(urgent), batch_size(urgent)) == (alone(adapters[1], 30), 3)
    assert [text(*working.finish(job)) for job in jobs] == [alone(adapters[0], 500), alone(tiny(), 500)]


def test_an_answer_is_reused_only_while_the_adapter_and_its_base_stay_the_same(working, tiny, tmp_path):
    base = shutil.copytree(tiny(), tmp_path / "base")
    adapter = write_adapter(tmp_path / "adapter", base, base_model_name_or_path="../base")

    def reused(model=adapter):
        path = working.file([row(model)])
        report = working.client.check(path, reuse=True)
        working.finish(job := working.client.submit(path, reuse=True))
        assert report["rows"]["reused"] == working.client.status(job)["rows"]["reused"]
        return report["rows"]["reused"]

    assert [reused(base), reused(), reused()] == [0, 0, 1]
    write_adapter(adapter, base, seed=1, base_model_name_or_path="../base")
    assert reused() == 0
    shutil.copy(tiny(seed=1) / "model.safetensors", base)
    assert reused() == 0


@pytest.mark.filterwarnings("ignore:deprecated")  # openai, of /v1/completions
def test_an_adapter_is_served_and_scheduled(working, adapters, alone):
    name_models(working, tuned=adapters[2])
    settings = {"prompt": PROMPT, "max_tokens": 8, "temperature": 0, "extra_body": {"ignore_eos": True}}
    answer = Api(working).openai.completions.create(model="tuned", **settings)
    assert (answer.model, answer.choices[0].text) == ("tuned", alone(adapters[2]))
    working.cli("schedule", "add", "nightly", working.file([row(adapters[2])]), "--cron", "@yearly")
    [job] = working.client.run_schedule("nightly")["jobs"]
    assert text(*working.finish(job)) == alone(adapters[2])


@pytest.mark.long
def test_a_job_may_name_more_adapters_than_the_ranks_hold(working, tiny, alone, tmp_path):
    folders = [
        write_adapter(tmp_path / str(seed), tiny(), seed, size=0.3) for seed in range(3 * MAX_ADAPTERS)
    ]
    lines = working.finish(working.submit([row(folder, 200) for folder in folders]))
    assert 8 < max(map(batch_size, lines)) <= MAX_ADAPTERS
    assert list(map(text, lines[::16])) == [alone(folder, 200) for folder in folders[::16]]


@pytest.mark.long
def test_each_host_of_a_group_reads_its_own_part_of_an_adapter(embedded, adapters, alone):
    with Hosts(embedded) as hosts:
        for layers in ("0:2", "2:"):
            hosts.worker("--pipeline", 2, "--throughput", 100, "--layers", layers)
        lines = embedded.finish(embedded.submit([row(adapter) for adapter in adapters]))
    assert list(map(text, lines)) == list(map(alone, adapters))


def refusal(folder):
    with pytest.raises(ModelError) as raised:
        Describer(EngineOptions()).describe(str(folder), None)
    return str(raised.value)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"peft_type": "IA3", "feedforward_modules": ["down_proj"]}, 'sets peft_type to "IA3"'),
        ({"modules_to_save": ["lm_head"]}, 'sets modules_to_save to ["lm_head"]'),
        ({"bias": "all"}, 'sets bias to "all"'),
        ({"task_type": "SEQ_CLS"}, 'sets task_type to "SEQ_CLS"'),
        ({"init_lora_weights": "pissa"}, 'sets init_lora_weights to "pissa"'),
        ({"alora_invocation_tokens": [3]}, "sets alora_invocation_tokens"),
        ({"use_next_years_method": True}, "sets use_next_years_method"),
        ({"r": 0}, "the r in its adapter_config.json should be a whole number from 1 to 1,024"),
        ({"lora_alpha": "8"}, "the lora_alpha in its adapter_config.json should be a number"),
        (
            {"rank_pattern": {"q_proj": 3}},
            "q_proj are [4, 48] and [48, 4], where its rank and its base need [3, 48]",
        ),
        ({"alpha_pattern": {"(": 1}}, "in its adapter_config.json fails"),
        ({"target_modules": ["nothing"]}, "it adapts none of its base's layers"),
        ({"base_model_name_or_path": None}, "should be the name of its base"),
        (
            {"base_model_name_or_path": "/no/such/model"},
            "its base, /no/such/model, does not load: there is no such",
        ),
        ({"base_model_name_or_path": "."}, "does not load: it is an adapter too"),
        ({"change": lambda tensors: tensors.pop(f"{LAYER}.lora_B.weight")}, "only one of the two matrices"),
        (
            {"change": lambda tensors: tensors.update({f"{LAYER}.lora_magnitude_vector": torch.ones(48)})},
            "it holds model.layers.0.self_attn.q_proj.lora_magnitude_vector",
        ),
    ],
)
def test_what_is_not_computed_is_refused_by_name(tiny, tmp_path, settings, said):
    assert said in refusal(write_adapter(tmp_path, tiny(), **settings))


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_adapters_of_the_head_or_of_a_general_base_or_with_unreadable_weights_are_refused(tiny, tmp_path):
    assert "lm_head" in refusal(
        train_adapter(tmp_path / "head", tiny(), target_modules=["q_proj", "lm_head"])
    )
    general = write_adapter(tmp_path / "general", tiny(), base_model_name_or_path=str(tiny("gpt-neo")))
    assert "adapters run only on the paged path" in refusal(general)
    weights = write_adapter(tmp_path / "cut", tiny()) / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:1000])
    assert "SafetensorError" in refusal(weights.parent)
    weights.rename(weights.with_suffix(".bin"))
    assert "pickled weights are never loaded" in why_unusable(str(weights.parent), None, True)


def test_updates_of_a_vision_tower_are_refused_unless_they_are_zero(tiny, tmp_path):
    def with_tower(value):
        module = "base_model.model.model.vision_tower.encoder.layers.0.self_attn.q_proj"
        tower = {
            f"{module}.lora_A.weight": torch.ones(4, 8),
            f"{module}.lora_B.weight": torch.full((8, 4), value),
        }
        return write_adapter(tmp_path, tiny(), change=lambda tensors: tensors.update(tower))

    assert "it adapts model.vision_tower.encoder.layers.0" in refusal(with_tower(1.0))
    assert Describer(EngineOptions()).describe(str(with_tower(0.0)), None).needs.path == "the paged path"


def test_an_adapter_does_not_get_round_allow_model(tiny, adapters, tmp_path):
    def fetch(*allowed):
        return Fetcher(False, tmp_path, tuple(map(str, allowed))).named(str(adapters[0]), None).checkpoint

    assert "--allow-model does not cover it" in str(fetch(adapters[0]).exception(10))
    assert fetch(adapters[0], tiny()).result(10).base.folder == tiny()


def test_a_merged_model_with_its_adapters_files_left_over_runs_as_itself(tiny, tmp_path):
    merged = shutil.copytree(tiny(), tmp_path / "merged")
    (merged / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "/gone"}))
    assert checkpoint(merged).base is None
