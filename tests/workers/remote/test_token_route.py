"""A row that goes to a server as token ids gets the answer that our own engine gives."""

import json
import re
from collections import Counter

import pytest
import torch
from scipy.stats import chisquare

from batchline.engine.grammars.guides import Guides
from batchline.engine.requests import Refusal, Sampling
from batchline.engine.requests.tasks import Generate
from batchline.workers.checking.conformance import SCHEMA
from batchline.workers.remote.servers.vllm import Vllm
from batchline.workers.remote.tokens import samples
from batchline.workers.remote.tokens.drawing import Drawing
from tests.support.conformance import OWN_SETTINGS, Reference, make_model
from tests.support.requests import request_of
from tests.support.token_server import LocalTokenServer


@pytest.fixture(scope="module")
def model(tmp_path_factory, tiny):
    return make_model(tmp_path_factory.mktemp("model"), tiny, **OWN_SETTINGS)


def test_every_case_gets_our_own_answer(ranks, model):
    assert Reference(ranks(), model).differences(LocalTokenServer(model).run) == {}


def test_a_server_that_caps_each_answer_and_takes_few_biases_changes_nothing(ranks, model, monkeypatch):
    monkeypatch.setattr(samples, "MOST_LISTED", 16)
    reference = Reference(ranks(), model, only=lambda name: re.search("schema|bad|stop|pattern", name))
    server = LocalTokenServer(model, most_tokens=3)
    assert reference.differences(server.run) == {}
    long = [one for one in server.drawings if len(one.sampling.allowed_token_ids or ()) > 16]
    assert long and all(one.max_tokens == 1 and not one.grammar for one in long)
    assert max(len(one.sampling.logit_bias) for one in server.drawings) <= 16


@pytest.mark.parametrize("kind", ["spelt", "qwen3.5", pytest.param("gpt-oss", marks=pytest.mark.long)])
def test_thinking_in_other_markups(ranks, tiny, tmp_path, kind):
    make_model(tmp_path, tiny, kind)
    names = ("thinking", "thinking budgets", "thinking with a schema")
    reference = Reference(ranks(), tmp_path, only=names.__contains__)
    assert reference.differences(LocalTokenServer(tmp_path).run) == {}


def test_an_answer_that_keeps_the_rules_takes_one_call_and_no_mask(model, monkeypatch):
    monkeypatch.delattr(Guides, "allowed")
    server = LocalTokenServer(model)
    schema = {
        "type": "array",
        "items": {"type": "integer", "minimum": 0, "maximum": 9},
        "minItems": 3,
        "maxItems": 3,
    }
    [result] = server.run([request_of(prompts=["a"], grammar=("json", schema), max_tokens=30)])
    assert len(json.loads(result["choices"][0]["text"])) == 3 and len(server.drawings) == 1


def test_a_servers_own_spacing_stands(model):
    server = LocalTokenServer(model, rewrite=lambda grammar: grammar.replace('": ": "', '": ":"'))
    [result] = server.run([request_of(prompts=["a"], grammar=("json", SCHEMA), max_tokens=60)])
    [choice] = result["choices"]
    assert ": " not in choice["text"] and json.loads(choice["text"]).keys() == {"done", "mood"}
    assert (choice["finish_reason"], len(server.drawings)) == ("stop", 1)


def test_a_token_that_is_drawn_again_has_the_chance_that_a_mask_gives_it(model, monkeypatch):
    monkeypatch.setattr(samples, "MOST_LISTED", 2)  # so the first draw is free
    server, allowed = LocalTokenServer(model), [70, 71, 72, 73]
    bias = {"70": 3.0, "74": 5.0}
    row = request_of(
        prompts=[[5]], max_tokens=1, temperature=1, n=200, allowed_token_ids=allowed, logit_bias=bias
    )
    counts = Counter(choice["token_ids"][0] for choice in server.run([row])[0]["choices"])
    logits = server.model(torch.tensor([[5]])).logits[0, -1, allowed] + torch.tensor([3.0, 0, 0, 0])
    assert 200 < len(server.drawings) < 400 and counts.keys() <= set(allowed)
    assert chisquare([counts[token] for token in allowed], 200 * logits.double().softmax(0)).pvalue > 0.001


def test_vllm_is_sent_no_list_that_its_sampler_has_no_room_for():
    allowed = [3, *range(10, 2000)]
    drawing = Drawing([1], 1, Sampling(allowed_token_ids=allowed), stop_tokens=[*range(200)], logprobs=1)
    body = Vllm().draw("m", drawing).body
    assert body["structured_outputs"]["grammar"].endswith("start: <[3-3,10-1999]>")
    assert (body["allowed_token_ids"], body["logprobs"]) == (None, None) and len(body["stop_token_ids"]) < 128
    with pytest.raises(Refusal, match="1,024 tokens in logit_bias"):
        Vllm().check(Sampling(logit_bias=dict.fromkeys(map(str, allowed), 1)), Generate())
