"""Real checkpoints on the general path, against their own libraries."""

import numpy as np
import pytest
import transformers

from batchline.engine.requests import Request
from tests.support.ranks import checkpoint

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = [
    "Translate to German: The house is small.",
    "Is the sky blue?",
    "  Summarise: " + "The cat sat on the mat. " * 12,
]


def test_t5_equals_generate(ranks):
    folder = checkpoint("google/flan-t5-small").folder
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(folder),
        transformers.AutoModelForSeq2SeqLM.from_pretrained(folder),
    )
    results = ranks(2).run(folder, [Request(prompts=[text], max_tokens=20) for text in TEXTS])
    for text, result in zip(TEXTS, results, strict=True):
        expected = model.generate(**tokenizer(text, return_tensors="pt"), max_new_tokens=20, do_sample=False)[
            0, 1:
        ]
        assert result["choices"][0]["token_ids"] == expected.tolist()
        assert result["choices"][0]["text"] == tokenizer.decode(
            expected, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
    rows = [
        Request(prompts=["a"], echo=True, logprobs=1),
        Request(prompts=["a"], embed=True, max_tokens=0),
        Request(prompts=["a"], grammar=("regex", "a")),
    ]
    assert [result["error"]["param"] for result in ranks(2).run(folder, rows)] == [
        "echo",
        "model",
        "response_format",
    ]


@pytest.mark.parametrize("pooling", [None, "cls", "max", "lasttoken", "weightedmean", "mean_sqrt_len_tokens"])
def test_embeddings_equal_sentence_transformers(ranks, tmp_path, pooling):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, Pooling

    folder = checkpoint(MINILM).folder
    model = SentenceTransformer(str(folder), device="cpu")
    if pooling:
        modules = [model[0], Pooling(384, pooling_mode=pooling), Dense(384, 20)]
        model = SentenceTransformer(
            modules=modules, device="cpu", prompts={"query": "query: "}, default_prompt_name="query"
        )
        model.save(str(folder := tmp_path), create_model_card=False)
    [result] = ranks(1).run(folder, [Request(prompts=TEXTS, embed=True, max_tokens=0)])
    np.testing.assert_allclose(result["embeddings"], model.encode(TEXTS), atol=2e-5)


def test_text_too_long_to_embed_is_not_cut_silently(ranks):
    [result] = ranks(1).run(MINILM, [Request(prompts=["word " * 300], embed=True, max_tokens=0)])
    assert "(302 tokens)" in result["error"]["message"]
    assert "256" in result["error"]["message"]
