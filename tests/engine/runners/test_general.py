"""Models on the general path, against transformers."""

import pytest
import transformers

from batchline.engine.requests.tasks import Embed
from batchline.engine.runners import padding
from tests.support.bits import LocalEngine, model_at
from tests.support.ranks import checkpoint
from tests.support.reference import assert_all_greedy, varied_requests
from tests.support.requests import changed, request_of
from tests.support.servers import until
from tests.support.tiny import GENERAL, PAGED, make_tiny

T5 = "google/flan-t5-small"
TEXTS = [
    "Translate to German: The house is small.",
    "Is the sky blue?",
    "  Summarise: " + "The cat sat on the mat. " * 12,
]


def assert_general_path(pipeline):
    assert pipeline.path.startswith("the general path")
    assert len(pipeline.layers) == 1


@pytest.mark.parametrize("family", GENERAL)
def test_every_family_matches_transformers(ranks, tiny, family):
    requests = varied_requests()
    assert_all_greedy(tiny(family), requests, ranks(2).run(tiny(family), requests))
    assert_general_path(ranks(2))


def test_a_family_that_masks_its_attention_in_its_own_way_is_not_paged(ranks, tmp_path, monkeypatch):
    monkeypatch.setitem(PAGED, "doge", ("doge", PAGED["phi3"][1]))
    folder, requests = make_tiny(tmp_path, "doge"), varied_requests(4, max_tokens=4)
    assert_all_greedy(folder, requests, ranks(2).run(folder, requests))
    assert ranks(2).path.endswith("its attention is not plain causal attention")


def test_t5_equals_generate(ranks):
    folder = checkpoint(T5).folder
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    results = ranks(2).run(T5, [request_of(prompts=[text], max_tokens=20) for text in TEXTS])
    assert_general_path(ranks(2))
    for text, result in zip(TEXTS, results, strict=True):
        output = model.generate(**tokenizer(text, return_tensors="pt"), max_new_tokens=20, do_sample=False)
        expected = output[0, 1:]
        [choice] = result["choices"]
        assert choice["token_ids"] == expected.tolist()
        assert choice["text"] == tokenizer.decode(
            expected, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )


@pytest.mark.long
def test_t5_rows_with_a_large_default_limit_share_a_batch_and_go_on_when_they_outgrow_it(monkeypatch):
    monkeypatch.setattr(padding, "MAX_TOKENS", 40)
    monkeypatch.setattr(padding, "RESERVED_TOKENS", 2)
    texts = ["Translate to German: The house is small, but the garden is large.", "Is the sky blue?"]
    rows = [request_of(prompts=[text], max_tokens=4096, fit_context=True) for text in texts]
    engine, model = LocalEngine(), model_at(checkpoint(T5).folder)
    longer, shorter = engine.run(model, rows)
    assert shorter["batch_size"] == 2
    assert longer["prompt_tokens"] + longer["completion_tokens"] > padding.MAX_TOKENS / 2 + 5
    assert longer["choices"] == engine.run(model, rows[:1])[0]["choices"]


def test_t5_refuses_what_it_cannot_do(ranks):
    rows = [
        request_of(prompts=["a"], echo=True, logprobs=1),
        request_of(prompts=["a"], task=Embed()),
        request_of(prompts=["a"], grammar=("regex", "a")),
    ]
    params = [result["error"]["param"] for result in ranks(2).run(T5, rows)]
    assert params == ["echo", "model", "response_format"]


def test_rows_with_no_max_tokens_are_batched_and_run_to_the_contexts_end(ranks, tiny):
    """Their prompts differ in length, so the batch has to be resumed without those that have ended."""
    model = tiny("gpt-neo")
    requests = [
        request_of(prompts=[list(range(5, 5 + size))], max_tokens=None, ignore_eos=True, logprobs=0)
        for size in (330, 350, 370)
    ]
    results = ranks(2).run(model, requests)
    assert_general_path(ranks(2))
    assert [result["prompt_tokens"] + result["completion_tokens"] for result in results] == [512] * 3
    assert results[-1]["batch_size"] == 3
    exact = [changed(request, max_tokens=512 - len(request.input.prompts[0])) for request in requests]
    assert_all_greedy(model, exact, results)


@pytest.mark.long
def test_an_urgent_row_does_not_park_a_batch_that_has_begun(ranks, tiny):
    group = ranks(2).group
    model = checkpoint(tiny("gpt-neo"))
    ranks(2).run(model, [request_of(prompts=[[5]])])
    bulk = [
        request_of(id=-row, prompts=[[5]], max_tokens=tokens, ignore_eos=True)
        for row, tokens in ((1, 10), (2, 300))
    ]
    group.add(model, bulk)
    finished = until(lambda: group.poll(0.1))
    group.add(model, [request_of(id=-3, prompts=[[5]], max_tokens=400, ignore_eos=True, priority=1)])
    while len(finished) < 3:
        finished += group.poll(0.1)
    assert [result["id"] for result in finished] == [-1, -2, -3]
