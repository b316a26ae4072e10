"""Whole jobs on one real worker, checked against what their readers expect."""

import base64
import csv
import json
import struct
from pathlib import Path

import psutil
import pytest
import torch
import transformers
from openai.types import Completion, CreateEmbeddingResponse, ErrorObject
from openai.types.chat import ChatCompletion

from tests.support.pooling import save_pooling_model
from tests.support.ranks import SMOL, checkpoint
from tests.support.site import Site, read_rows
from tests.support.tiny import make_tokenizer

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
GPT2 = "openai-community/gpt2"
HELLO = [{"role": "user", "content": "Hello 🦜"}]


@pytest.fixture(scope="module")
def working(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("site"), lease_seconds=30) as site:
        site.process = site.worker("--pipeline", 2)
        yield site


def results(site, rows, **options):
    job = site.submit(rows, **options)
    site.finish(job)
    return read_rows(site.cli("results", job).stdout)


def openai_rows(url, *bodies):
    return [
        {"custom_id": str(index), "method": "POST", "url": url, "body": body}
        for index, body in enumerate(bodies)
    ]


def test_lines_validate_against_openais_own_types(working, tiny):
    bodies = [
        {"prompt": "a"},
        {"prompt": [[5, 6], [7]], "n": 2, "logprobs": 3, "top_p": 1e-9},
        {"prompt": "é", "echo": True, "logprobs": 1, "temperature": 1e-5},
        {"prompt": [-1]},
    ]
    plain, listed, echoed, refused = (
        row["response"]
        for row in results(working, openai_rows("/v1/completions", *bodies), model=str(tiny()))
    )
    assert echoed["body"]["choices"][0]["logprobs"]["token_logprobs"].pop(0) is None
    for response in (plain, listed, echoed):
        assert response["status_code"] == 200
        Completion.model_validate(response["body"], strict=True)
    assert [choice["index"] for choice in listed["body"]["choices"]] == [0, 1, 2, 3]
    assert listed["body"]["usage"]["prompt_tokens"] == 3
    assert (
        refused["status_code"],
        ErrorObject.model_validate(refused["body"]["error"], strict=True).param,
    ) == (400, "prompt")

    body = {
        "messages": HELLO,
        "max_completion_tokens": 9,
        "logprobs": True,
        "top_logprobs": 2,
        "ignore_eos": True,
        "logit_bias": {"0": -100, "1": -100},
    }
    [row] = results(working, openai_rows("/v1/chat/completions", body), model=str(tiny()))
    chat = ChatCompletion.model_validate(row["response"]["body"], strict=True)
    tokens = chat.choices[0].logprobs.content
    assert (
        b"".join(bytes(token.bytes) for token in tokens).decode(errors="replace")
        == chat.choices[0].message.content
    )
    assert [len(token.top_logprobs) for token in tokens] == [2] * 9
    templated = transformers.AutoTokenizer.from_pretrained(tiny()).apply_chat_template(
        HELLO, add_generation_prompt=True
    )["input_ids"]
    assert templated.count(0) == 1
    assert (chat.usage.prompt_tokens, chat.usage.completion_tokens) == (len(templated), 9)


def test_embeddings_come_as_numbers_or_base64(working):
    rows = openai_rows(
        "/v1/embeddings", {"input": ["a cat", "a dog"]}, {"input": "a cat", "encoding_format": "base64"}
    )
    numbers, packed = (
        row["response"]["body"]
        for row in results(working, rows, model="sentence-transformers/all-MiniLM-L6-v2")
    )
    vector = CreateEmbeddingResponse.model_validate(numbers, strict=True).data[0].embedding
    assert struct.unpack("<384f", base64.b64decode(packed["data"][0]["embedding"])) == pytest.approx(
        vector, abs=1e-5
    )
    assert numbers["usage"] == {"prompt_tokens": 8, "total_tokens": 8}


def test_documents_are_classified_scored_and_ranked_in_vllms_shapes(working):
    documents = ["Cats purr.", "Paris is the capital of France.", "France makes cheese."]
    query = "What is the capital of France?"
    bodies = {
        "/v1/score": {"text_1": query, "text_2": documents},
        "/score": {"queries": [query] * 3, "documents": documents},
        "/v1/rerank": {"query": query, "documents": documents, "top_n": 2},
        "/v1/classify": {"input": documents},
    }
    rows = [{"custom_id": url, "url": url, "body": body} for url, body in bodies.items()]
    one, each, ranked, classified = (
        row["response"]["body"] for row in results(working, rows, model=RERANKER)
    )
    scores = [item.pop("score") for item in one["data"]]
    assert one["data"] == [{"index": index, "object": "score"} for index in range(3)]
    assert [item["score"] for item in each["data"]] == pytest.approx(scores, abs=1e-4)
    assert ranked["results"] == [
        {
            "index": at,
            "document": {"text": documents[at]},
            "relevance_score": pytest.approx(scores[at], abs=1e-4),
        }
        for at in (1, 2)
    ]
    assert ranked["usage"]["total_tokens"] == one["usage"]["prompt_tokens"] > 30
    assert [(item["label"], item["num_classes"]) for item in classified["data"]] == [("LABEL_0", 1)] * 3


def test_template_scores_embeds_or_classifies_a_table_by_its_model(working, tmp_path):
    def table(model, **options):
        job = working.submit(rows, model=str(model), template="{{ text }}", **options)
        working.finish(job)
        return list(csv.DictReader(working.cli("results", job, "--format", "csv").stdout.splitlines()))

    rows = [{"text": text, "topic": "Do cats purr?"} for text in ("Cats purr.", "Rain [SEP] falls.")]
    near, far = (float(row["output"]) for row in table(RERANKER, query="{{ topic }}"))
    assert near > 0 > far
    vectors = table("sentence-transformers/all-MiniLM-L6-v2", set={"dimensions": 8})
    assert [len(json.loads(row["output"])) for row in vectors] == [8, 8]
    reference = save_pooling_model(tmp_path, "bert", id2label={0: "red", 1: "green", 2: "blue"})
    for row in table(tmp_path):
        probs = reference(torch.tensor([make_tokenizer().encode(row["text"])])).logits[0].softmax(0)
        assert (row["output"], row["error"]) == (reference.config.id2label[int(probs.argmax())], "")
        assert [float(row["score"]), *json.loads(row["probs"])] == pytest.approx(
            [probs.max().item(), *probs.tolist()], abs=1e-4
        )


def test_helm_gets_what_it_reads(working, tiny):
    shared = {
        "request_type": "language-model-inference",
        "model": str(tiny()),
        "prompt": "The quick",
        "stop": None,
        "top_p": 1,
    }
    asked = [
        shared | {"n": 3, "best_of": 2, "logprobs": 2, "temperature": 0.7, "max_tokens": 4, "echo": False},
        shared | {"n": 1, "best_of": 1, "logprobs": 1, "temperature": 0, "max_tokens": 0, "echo": True},
    ]
    sampled, scored = results(working, [{"scenario": "qa", "request": request} for request in asked])
    assert [json.dumps(row["request"]) for row in (sampled, scored)] == [
        json.dumps(request) for request in asked
    ]
    assert len(sampled["result"]["choices"]) == 3
    assert sampled["result"]["request_time"].keys() == {"batch_time", "batch_size"}
    [choice] = scored["result"]["choices"]
    logprobs = choice["logprobs"]
    assert (choice["text"], logprobs["token_logprobs"][0]) == ("The quick", None)
    assert len(logprobs["token_logprobs"]) == scored["result"]["usage"]["prompt_tokens"]
    assert all(isinstance(top, dict) for top in logprobs["top_logprobs"])


def test_rows_that_the_model_cannot_take_fail_alone(working):
    good = {"prompt": "One, two, three,", "max_tokens": 3}
    bad = {
        "the prompt (1,022 tokens) plus max_tokens (3) is over openai-community/gpt2's context of 1,024": {
            "prompt": [13] * 1022,
            "max_tokens": 3,
        },
        "prompt holds token id 9999999": {"prompt": [9999999]},
        "prompt holds token id -1": {"prompt": [4, -1]},
        "logit_bias holds token id 9999999": {"prompt": "a", "logit_bias": {"9999999": 1}},
        "logit_bias holds token id -1": {"prompt": "a", "logit_bias": {"-1": 1}},
        "no chat template": {"messages": HELLO},
        "lone surrogate": {"prompt": "a\ud800b"},
        "cannot load": {"prompt": "a", "model": "not a name"},
    }
    rows = [
        good,
        *(row for one in bad.values() for row in (one, good)),
        {"prompt": [13] * 1021, "max_tokens": 3, "ignore_eos": True},
    ]
    *lines, exact = results(working, rows, default={"model": GPT2})
    assert [line["request"] for line in lines] == rows[:-1]
    assert {line["result"]["choices"][0]["text"] for line in lines[::2]} == {" four, five"}
    for said, line in zip(bad, lines[1::2], strict=True):
        assert said in line["error"]["message"]
    assert exact["result"]["usage"]["total_tokens"] == 1024


@pytest.mark.long
def test_many_echo_rows_near_the_context_length_take_bounded_memory(working, tiny):
    def peak():
        status = (Path(f"/proc/{rank.pid}/status").read_text() for rank in working.process.ranks())
        return [int(text.split("VmHWM:")[1].split()[0]) << 10 for text in status]

    scoring = {"max_tokens": 0, "echo": True, "logprobs": 1}
    model = str(tiny("gpt2", vocab_size=50_000, max_position_embeddings=1024))
    results(working, [{"prompt": [3] * 1000} | scoring], model=model)
    for rank in working.process.ranks():
        with open(f"/proc/{rank.pid}/clear_refs", "w") as file:
            file.write("5")  # resets the peak
    before = [psutil.Process(rank.pid).memory_info().rss for rank in working.process.ranks()]
    lines = results(working, [{"prompt": [index + 4] * 1020} | scoring for index in range(4)], model=model)
    assert [len(line["result"]["choices"][0]["logprobs"]["tokens"]) for line in lines] == [1020] * 4
    # These rows' logits would take 820 MB, and their keys and values take 6.
    assert sum(peak()) - sum(before) < 200e6


def test_seeded_samples_differ_from_each_other_but_not_from_run_to_run(working, tiny):
    row = {"prompt": "a", "n": 4, "seed": 7, "temperature": 1, "max_tokens": 8}
    first, second = (
        [choice["text"] for choice in results(working, rows, model=str(tiny()))[-1]["result"]["choices"]]
        for rows in ([row], [row, row])
    )
    assert first == second
    assert len(set(first)) == 4


def test_a_schema_that_max_tokens_cuts_off_fails_until_it_is_retried_with_more(working, tiny):
    schema = {
        "type": "object",
        "properties": {"ok": {"type": "boolean"}},
        "required": ["ok"],
        "additionalProperties": False,
    }
    form = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    job = working.submit(
        [{"messages": HELLO, "response_format": form, "max_tokens": count} for count in (2, 40)],
        model=str(tiny()),
    )
    cut, whole = working.finish(job)
    assert cut["error"]["code"] == "cut_off"
    assert json.loads(whole["result"]["choices"][0]["text"]).keys() == {"ok"}
    assert working.client.retry(job, set={"max_tokens": 40}) == 1
    mended, same = working.finish(job)
    assert (mended["result"]["choices"], same) == (whole["result"]["choices"], whole)


def test_model_that_the_hub_lacks_fails_the_job_once(working):
    job = working.submit([{"prompt": "a", "model": "batchline-tests/no-such-model"}])
    working.finish(job, "failed", timeout=30)
    status = working.client.status(job)
    assert "cannot load batchline-tests/no-such-model: the model hub has no such model" in status["error"]
    assert [event["status"] for event in status["history"]] == ["queued", "failed"]


@pytest.mark.long
def test_few_shot_examples_are_computed_once_on_two_ranks(working):
    shots = "".join(
        f"Q: A shop has {a} boxes of {a + 3} pens. How many pens?\nA: {a * (a + 3)}\n\n" for a in (2, 5, 7, 9)
    )
    rows = [
        {"prompt": f"{shots}Q: A van has {index} crates of 4 eggs. How many eggs?\nA:", "max_tokens": 2}
        for index in range(20)
    ]
    job = working.submit(rows, model=SMOL)
    working.finish(job)
    shared = len(transformers.AutoTokenizer.from_pretrained(checkpoint(SMOL).folder).encode(shots))
    assert working.client.status(job)["tokens"]["cached"] >= 19 * (shared // 16 * 16)


def test_loom_shape_splits_prompt_from_completion(working, tiny):
    rows = [
        {"prompt": "The quick", "echo": echo, "logprobs": 1, "max_tokens": 3, "logit_bias": {"70": 100}}
        for echo in (True, False)
    ]
    job = working.submit([*rows, "broken"], model=str(tiny()))
    working.finish(job)
    echoed, plain, failed = read_rows(working.cli("results", job, "--format", "loom").stdout)
    assert echoed.keys() == {"completions", "prompt", "id", "model", "timestamp"}
    assert plain["prompt"] == {"text": "The quick", "tokens": None}
    assert echoed["prompt"]["tokens"][-1]["position"]["end"] == len("The quick")
    for line in (echoed, plain):
        [completion] = line["completions"]
        assert (completion["text"], completion["finishReason"]) == ("eee", "length")
        assert [token["position"] for token in completion["tokens"]] == [
            {"start": at, "end": at + 1} for at in (9, 10, 11)
        ]
        assert completion["tokens"][0].keys() == {"generatedToken", "position", "counterfactuals"}
    assert failed["completions"] == []
