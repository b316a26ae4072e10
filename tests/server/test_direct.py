"""Routes that answer while the caller waits."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import transformers
from sqlalchemy import func, select

from batchline.storage.tables import jobs
from tests.support.reference import reference_logprobs
from tests.support.servers import until
from tests.support.serving import Api, batch_rows, name_models
from tests.support.site import Site, write_rows

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture(scope="module")
def api(tmp_path_factory, tiny):
    with Site(folder := tmp_path_factory.mktemp("direct"), lease_seconds=30) as site:
        name_models(site, tiny=tiny())
        allowed = ("--allow-model", tiny(), "--allow-model", EMBEDDER)
        site.worker("--preload", "tiny", *allowed, faults={"slow": 0.1, "slow_while": str(folder / "brake")})
        running = Api(site, "--model", "tiny", "--max-pending", 16)
        until(lambda: running.openai.models.list().data)
        yield running


def stored_jobs(site):
    with site.backend.database.read() as connection:
        return connection.scalar(select(func.count()).select_from(jobs))


def test_answers_equal_a_batchs_and_leave_nothing_behind(api):
    rows = batch_rows(12)

    def ask(row):
        settings = {"max_tokens": 4, "temperature": 0, "extra_body": {"ignore_eos": True}}
        return api.openai.completions.create(model="tiny", prompt=row["body"]["prompt"], **settings)

    with ThreadPoolExecutor(12) as pool:
        answers = list(pool.map(ask, rows))
    until(lambda: not stored_jobs(api.site))
    until(lambda: not any(names for _, _, names in os.walk(api.site.folder / "home" / "store")), 20)
    results = api.site.finish(job := api.batch(rows).id)
    api.site.client.delete(job)
    assert [one.choices[0].text for one in answers] == [
        row["response"]["body"]["choices"][0]["text"] for row in results
    ]


def test_chat_embeddings_and_models(api):
    messages = [{"role": "user", "content": "Hello"}]
    chat = api.openai.chat.completions.create(
        model="tiny", messages=messages, max_tokens=3, n=2, logprobs=True
    )
    assert [choice.message.role for choice in chat.choices] == ["assistant"] * 2
    vectors = api.openai.embeddings.create(model=EMBEDDER, input=["a cat", "a dog"], encoding_format="float")
    assert [len(one.embedding) for one in vectors.data] == [384, 384]
    packed = api.openai.copy(_extra_kwargs={"_strict_response_validation": False})  # its default is base64
    assert packed.embeddings.create(model=EMBEDDER, input="a cat").data[0].embedding == pytest.approx(
        vectors.data[0].embedding, abs=1e-5
    )
    pair = {"model": EMBEDDER, "query": "a cat", "documents": ["a dog", "a cat"]}
    for url in ("/v1/rerank", "/rerank"):
        status, ranked = api.call("POST", url, pair)
        assert (status, [one["index"] for one in ranked["results"]]) == (200, [1, 0])
    status, refused = api.call("POST", "/v1/classify", {"model": EMBEDDER, "input": "a cat"})
    assert (status, "only makes embeddings" in refused["error"]["message"]) == (400, True)
    until(lambda: [model.id for model in api.openai.models.list()] == [EMBEDDER, "tiny"])
    assert api.openai.models.retrieve(EMBEDDER).id == EMBEDDER


@pytest.mark.parametrize(
    ("change", "status", "param"),
    [
        ({"stream": True}, 400, "stream"),
        ({"temperature": -1}, 400, "temperature"),
        ({"prompt": "word " * 600}, 400, "prompt"),
        ({"model": "not/allowed"}, 404, "model"),
    ],
)
def test_refusals_are_openais(api, change, status, param):
    with pytest.raises(openai.APIStatusError) as raised:
        api.openai.completions.create(**{"model": "tiny", "prompt": "a", "max_tokens": 1} | change)
    assert (raised.value.status_code, raised.value.param) == (status, param)


def test_waiting_requests_are_limited_unlisted_and_cancelled_by_leaving(api):
    (brake := api.site.folder / "brake").touch()
    body = {"prompt": "a", "max_tokens": 500, "ignore_eos": True}
    before = api.metrics()['batchline_rows_total{outcome="succeeded"}']
    connections = [api.send("POST", "/v1/completions", body) for _ in range(16)]
    until(lambda: stored_jobs(api.site) == 16 and api.site.client.workers()[0]["jobs"])
    assert api.call("POST", "/v1/completions", body)[0] == 429
    assert not api.site.client.list()
    for connection in connections:
        connection.close()
    api.site.await_idle()
    brake.unlink()
    assert not stored_jobs(api.site)
    assert api.metrics()['batchline_rows_total{outcome="succeeded"}'] == before


def test_a_request_that_cannot_be_answered_in_time_says_why(api):
    body = {"model": "tiny", "prompt": "a"}
    for flags, status, code in (((), 503, "no_worker"), (("--timeout", 0.5), 504, "timeout")):
        found, answer = (lonely := Api(api.site, "--queue", "empty", *flags)).call(
            "POST", "/v1/completions", body
        )
        assert (found, answer["error"]["code"]) == (status, code)
        api.site.stop(lonely.process)
    assert not stored_jobs(api.site)


def test_megatrons_route(api, tiny):
    prompts = ["The quick brown", "A farmer"]
    asked = {"prompts": prompts, "tokens_to_generate": 5, "top_k": 1, "logprobs": True}
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny())
    status, answer = api.call("PUT", "/api", asked)
    assert status == 200
    assert answer["text"] == [a + b for a, b in zip(prompts, answer["generations"], strict=True)]
    expected = reference_logprobs(tiny(), tokens := tokenizer.encode(prompts[0]))
    expected = [*expected[range(len(tokens) - 1), tokens[1:]].tolist(), expected[-1].max().item()]
    assert answer["logprobs"][0][: len(tokens)] == pytest.approx(expected, abs=1e-3)
    assert len(answer["human_readable_tokens"][0]) == len(tokens) + 5
    assert api.call("PUT", "/api", {"prompts": [""], "add_BOS": True})[1]["generations"][0]
    seeded = [api.call("PUT", "/api", {"prompts": prompts, "random_seed": seed})[1] for seed in (1, 1, 2)]
    assert seeded[0] == seeded[1] != seeded[2]


@pytest.mark.parametrize(
    "body",
    [
        *(
            b"",
            b"[]",
            b"{",
            b"\xff",
            {},
            {"prompts": "a"},
            {"prompts": []},
            {"prompts": ["a"] * 129},
            {"prompts": [""]},
        ),
        *(
            {"prompts": ["a"], name: value}
            for name, value in [
                *(("tokens_to_generate", bad) for bad in (-1, 0, 1.5, 10_000)),
                *(("temperature", 0), ("top_p", 2), ("top_k", "3"), ("logprobs", 1), ("random_seed", -1)),
                *(("model", "/etc"), ("beam_width", 2)),
            ]
        ),
    ],
    ids=lambda body: str(body)[-40:],
)
def test_megatrons_route_refuses_with_400(api, body):
    status, answer = api.call("PUT", "/api", body)
    assert status == 400
    assert answer["error"]["message"]


EVALUATE = """
import json, sys, lm_eval, lm_eval.tasks
folder, url, data = sys.argv[1:]
shared = {"dataset_path": "json", "dataset_kwargs": {"data_files": data}, "test_split": "train", "doc_to_text": "text"}
tasks = [
    shared | {"task": "pick", "output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label",
              "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}]},
    shared | {"task": "write", "output_type": "generate_until", "doc_to_target": "text",
              "generation_kwargs": {"until": ["."], "max_gen_toks": 6, "do_sample": False},
              "metric_list": [{"metric": "exact_match"}]},
]
models = {
    "hf": {"pretrained": folder, "device": "cpu", "dtype": "float32"},
    "local-completions": {"model": "tiny", "base_url": url, "tokenizer": folder, "batch_size": 8},
}
manager, found = lm_eval.tasks.TaskManager(include_defaults=False), []
for name, arguments in models.items():
    arguments["add_bos_token"] = True
    run = lm_eval.simple_evaluate(name, arguments, tasks=list(map(dict, tasks)), task_manager=manager)
    found.append({
        "scores": [run["results"]["pick"][metric] for metric in ("acc,none", "acc_norm,none")],
        "logprobs": [one[0] for sample in run["samples"]["pick"] for one in sample["filtered_resps"]],
        "texts": [sample["filtered_resps"] for sample in run["samples"]["write"]],
    })
print(json.dumps(found))
"""


@pytest.mark.long
def test_lm_eval_scores_as_it_does_with_transformers(api, tiny, tmp_path):
    words = ["fox", "dog", "basket", "market", "river", "window"]
    problems = [
        {"text": f"The {first} near the {second} is a", "choices": words[:4], "label": index % 4}
        for index, (first, second) in enumerate((a, b) for a in words for b in words[:3])
    ]
    arguments = [tiny(), f"{api.url}/v1/completions", write_rows(tmp_path / "task.jsonl", problems)]
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(tmp_path), "OMP_NUM_THREADS": "1"}
    printed = subprocess.check_output(
        [sys.executable, "-c", EVALUATE, *arguments], env=api.site.environment | offline
    )
    theirs, ours = json.loads(printed.splitlines()[-1])
    assert (ours["scores"], ours["texts"]) == (theirs["scores"], theirs["texts"])
    assert len(ours["logprobs"]) == 72
    assert ours["logprobs"] == pytest.approx(theirs["logprobs"], abs=1e-3)
