"""Models on the general path, against transformers."""

import pytest
import transformers

from batchline.engine.requests import Request
from tests.support.ranks import checkpoint
from tests.support.reference import assert_all_greedy, varied_requests
from tests.support.tiny import GENERAL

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


def test_t5_equals_generate(ranks):
    folder = checkpoint(T5).folder
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    results = ranks(2).run(T5, [Request(prompts=[text], max_tokens=20) for text in TEXTS])
    assert_general_path(ranks(2))
    for text, result in zip(TEXTS, results, strict=True):
        output = model.generate(**tokenizer(text, return_tensors="pt"), max_new_tokens=20, do_sample=False)
        expected = output[0, 1:]
        [choice] = result["choices"]
        assert choice["token_ids"] == expected.tolist()
        assert choice["text"] == tokenizer.decode(
            expected, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )


def test_t5_refuses_what_it_cannot_do(ranks):
    rows = [
        Request(prompts=["a"], echo=True, logprobs=1),
        Request(prompts=["a"], embed=True, max_tokens=0),
        Request(prompts=["a"], grammar=("regex", "a")),
    ]
    params = [result["error"]["param"] for result in ranks(2).run(T5, rows)]
    assert params == ["echo", "model", "response_format"]
