"""A worker learns from a server what it holds, and what that can do."""

import csv
import json

import numpy as np
import pytest
import transformers

from batchline.jobs import Refused
from batchline.jobs.protocol.options import JobOptions
from batchline.workers.engine_client import Unloadable
from batchline.workers.remote.sending import dispatch
from tests.support.other_engine import answers, checkpoint, opened, working
from tests.support.pooling import GROUPED, save_pooling_model
from tests.support.requests import request_of
from tests.support.scripted_server import ScriptedServer, completion, listing, text_of
from tests.support.sglang import StandIn
from tests.support.site import texts
from tests.support.tiny import make_tokenizer

ROW = request_of(prompts=["a"])
KINDS = ["vllm", "sglang", "llamacpp"]
TICKETS = [
    {"text": "card gone", "gold": "card"},
    {"text": "send it", "gold": "send"},
    {"text": "card?", "gold": "send"},
]
LABELLING = {"model": "/m", "template": "{{ text }}", "labels": ["card", "send"]}


@pytest.fixture
def server():
    running = ScriptedServer()
    yield running
    running.stop()


def hold(server, kind, name, **card):
    server.pages["/v1/models"] = 200, listing(kind, name, **card)


def done(site, server, rows, **options):
    job = site.submit(rows, **options)
    with working(site, url=server.url, down_seconds=2) as worker:
        worker.drain()
    return job


def table(site, job):
    site.client.write_results(job, path := site.folder / "results.csv")
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("kind", KINDS)
def test_a_worker_takes_only_jobs_for_a_model_that_its_server_lists(embedded, server, kind):
    hold(server, kind, "/held")
    other = embedded.submit([{"prompt": "b"}], model="/other")
    assert texts(embedded.finish(done(embedded, server, [{"prompt": "a"}], model="/held"))) == [("a", "A")]
    assert embedded.client.status(other)["rows"]["succeeded"] == 0
    assert [text_of(body) for _, body, _ in server.calls] == ["a"]


@pytest.mark.quick
@pytest.mark.parametrize("meanwhile", [(0,), (503, b"starting"), (404, b"no upstream"), None], ids=str)
def test_no_row_is_answered_by_the_model_that_a_server_restarts_with(server, monkeypatch, meanwhile):
    def restarting(body):
        """Fail a row as a server does while it is away, and be back for the next call."""
        hold(server, "sglang", "/new")
        is_back = len(server.calls) > 3 or text_of(body) == "Hi"
        return None if is_back else meanwhile

    if not meanwhile or meanwhile[0] == 503:  # only the time that passes shows these
        monkeypatch.setattr(dispatch, "RESTART_SECONDS", 0.04)
    hold(server, "sglang", "/old")
    with opened(url=server.url, requests_per_minute=600) as engine:
        assert "choices" in answers(engine, "/old", [ROW])[0]
        if meanwhile:
            server.script = restarting
        else:
            hold(server, "sglang", "/new")
        for _ in range(2):
            with pytest.raises(Unloadable, match="SGLang holds only /new"):
                answers(engine, "/old", [ROW])
        assert "choices" in answers(engine, "/new", [ROW])[0]


@pytest.mark.quick
def test_a_proxys_answer_does_not_pass_for_a_server_that_takes_any_model(server):
    hold(server, "sglang", "/old")
    with opened(url=server.url, down_seconds=0.2) as engine:
        engine.meet(checkpoint("/old"), False)
        server.pages.clear()
        with pytest.raises(Unloadable, match="it lists no models"):
            engine.meet(checkpoint("/old"), False)


@pytest.mark.quick
def test_a_wrong_key_is_not_taken_for_a_server_without_logprobs(server):
    server.pages["/v1/models"] = 401, b"no"
    with opened(url=server.url) as engine:
        assert engine.meet(checkpoint("/m"), True).why_no_probabilities()  # the key may only not list them
        server.script = lambda _: (401, b"no")
        with pytest.raises(Unloadable, match="Check engine_api_key"):
            engine.meet(checkpoint("/m"), True)


def test_a_model_that_our_transformers_does_not_know_goes_as_text(server, tmp_path):
    make_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "next_years"}')
    hold(server, "vllm", str(tmp_path))
    with opened(url=server.url) as engine:
        assert answers(engine, tmp_path, [ROW])[0]["choices"][0]["text"] == "A"


def choosing(body):
    """Answer with the first label that a row's text has, under whichever constraint it came with."""
    if "response_format" in body:
        labels = body["response_format"]["json_schema"]["schema"]["properties"]["label"]["enum"]
        shape = '{"label": "%s"}'
    elif "structured_outputs" in body:
        labels, shape = body["structured_outputs"]["choice"], "%s"
    else:
        return None
    return 200, completion(shape % min(labels, key=lambda label: (text_of(body) + label).index(label)))


@pytest.mark.parametrize("kind", ["other", "llamacpp", "vllm"])
def test_without_logprobs_a_label_is_a_choice_with_an_empty_confidence(embedded, server, kind):
    hold(server, kind, "/m")
    server.script = choosing
    job = done(embedded, server, TICKETS, **LABELLING)
    choices = [row["result"]["choices"][0] for row in embedded.finish(job)]
    assert [(one["text"], one["probabilities"]) for one in choices] == [
        ("card", {}),
        ("send", {}),
        ("card", {}),
    ]
    assert [(row["label"], row["label_confidence"]) for row in table(embedded, job)][1] == ("send", "")
    found = embedded.client.evaluate(job, "gold")
    assert (found["accuracy"], found["calibration"]) == (pytest.approx(2 / 3), None)
    assert [(one["line"], one["confidence"]) for one in found["mistakes"]] == [(3, None)]


def test_without_logprobs_a_task_has_its_labels_and_its_text(embedded, server):
    server.script = choosing
    task = embedded.folder / "task.toml"
    task.write_text(
        'model = "/m"\ntemplate = "{{ text }}"\n'
        '[questions.topic]\nask = "Which?"\nlabels = ["card", "send"]\n[questions.why]\nask = "Why?"\n'
    )
    job = done(embedded, server, TICKETS, task=task)
    row = table(embedded, job)[1]
    assert (row["topic"], row["topic_confidence"], row["why"]) == ("send", "", "SEND IT\n\nWHY?")
    assert embedded.client.evaluate(job, "gold")["accuracy"] == pytest.approx(2 / 3)


@pytest.mark.parametrize("needing", [{"calibrate": "gold"}, {"cascade": "/small"}], ids=str)
@pytest.mark.parametrize(
    ("kind", "why"), [("other", "does not give the logprobs"), ("vllm", "has no tokenizer")]
)
def test_what_needs_probabilities_is_refused_by_a_run_and_declined_by_a_worker(
    embedded, server, needing, kind, why
):
    server.pages["/v1/models"] = 200, listing(kind, "/m", "/small")
    job = embedded.submit(TICKETS, **LABELLING, **needing)
    with working(embedded, url=server.url) as worker:
        with pytest.raises(Refused, match=f"--{next(iter(needing))} needs each label's probability.*{why}"):
            worker.fetcher.check(JobOptions(**LABELLING, **needing))
        worker.drain()
        assert why in str([embedded.client.status(job), *embedded.client.results(job)]) and not server.calls


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
@pytest.mark.parametrize("does", ["embeds", "classifies"])
def test_a_bare_template_does_what_the_checkpoint_does(embedded, server, tmp_path, kind, does):
    auto = transformers.AutoModel if does == "embeds" else transformers.AutoModelForSequenceClassification
    model = save_pooling_model(folder := tmp_path / "model", "mistral", auto, **GROUPED)

    def right(input):
        tokens = input if isinstance(input, list) else make_tokenizer().encode(input)
        output = model(**make_tokenizer().pad({"input_ids": [tokens]}, padding=False, return_tensors="pt"))
        if does == "classifies":
            return output.logits[0].softmax(0).tolist()
        return (output.last_hidden_state[0, -1] / output.last_hidden_state[0, -1].norm()).tolist()

    def vllm(body):
        if body.path == "/v1/embeddings" and does == "embeds":
            return 200, {"data": [{"index": 0, "embedding": right(body["input"][0])}]}
        if body.path == "/classify" and does == "classifies":
            probs = right(body["input"][0])
            return 200, {"data": [{"index": 0, "label": f"LABEL_{np.argmax(probs)}", "probs": probs}]}
        return 404, {"detail": "Not Found"}

    hold(server, "vllm", "served", root=str(folder))
    server.script = vllm
    holder = server if kind == "vllm" else StandIn(folder, auto)
    job = done(embedded, holder, TICKETS, model="served", template="{{ text }}")
    holder.stop()
    for row, ticket in zip(table(embedded, job), TICKETS, strict=True):
        found = json.loads(row["output" if does == "embeds" else "probs"])
        assert np.allclose(found, right(ticket["text"]), atol=1e-4)


@pytest.mark.parametrize(
    ("path", "answer", "output"),
    [
        ("/v1/embeddings", {"data": [{"embedding": [0.5, 1.0]}]}, "[0.5, 1.0]"),
        ("/classify", {"data": [{"label": "glad", "probs": [0.25, 0.75]}]}, "glad"),
    ],
    ids=["embeds", "classifies"],
)
def test_an_unknown_server_is_asked_what_its_model_does(embedded, server, path, answer, output):
    def script(body):
        if body.path != path:
            return 400, b"this model cannot"
        return (502, b"bad gateway") if len(server.calls) == 5 else (200, answer)

    server.script = script
    job = done(embedded, server, TICKETS, model="/m", template="T: {{ text }}")
    assert [row["output"].replace(" ", "") for row in table(embedded, job)] == [output.replace(" ", "")] * 3
    assert ["T: send it"] in [body.get("input") for _, body, _ in server.calls] and len(server.calls) > 5


def test_a_busy_moment_does_not_turn_a_model_that_generates_into_one_that_embeds(embedded, server):
    def script(body):
        if "input" in body:
            return 200, {"data": [{"embedding": [1.0]}]}
        return (429, b"busy") if len(server.calls) == 1 else None

    server.script = script
    job = done(embedded, server, TICKETS[:1], model="/m", template="{{ text }}")
    assert table(embedded, job)[0]["output"] == "CARD GONE"
