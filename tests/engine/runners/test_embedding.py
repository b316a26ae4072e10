"""Embeddings, against sentence-transformers."""

import numpy as np
import pytest

from batchline.engine.requests import Request
from tests.support.ranks import checkpoint
from tests.support.reference import long_unless

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
POOLINGS = ["cls", "max", "lasttoken", "weightedmean", "mean_sqrt_len_tokens"]
TEXTS = ["The house is small.", "Is the sky blue?", "  " + "The cat sat on the mat. " * 12]


@pytest.fixture(scope="module")
def minilm():
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(checkpoint(MINILM).folder), device="cpu")


def assert_same_embeddings(pipeline, name, reference):
    [result] = pipeline.run(name, [Request(prompts=TEXTS, embed=True, max_tokens=0)])
    np.testing.assert_allclose(result["embeddings"], reference.encode(TEXTS), atol=2e-5)
    assert pipeline.path.endswith("since it makes embeddings, in packed batches, with the tuned matmul")


def test_embeddings_equal_sentence_transformers(ranks, minilm):
    assert_same_embeddings(ranks(1), MINILM, minilm)


def test_text_too_long_to_embed_is_not_cut_silently(ranks):
    [result] = ranks(1).run(MINILM, [Request(prompts=["word " * 300], embed=True, max_tokens=0)])
    assert "(302 tokens)" in result["error"]["message"]
    assert "256" in result["error"]["message"]


@pytest.mark.parametrize("pooling", [long_unless(one == "lasttoken", one) for one in POOLINGS])
def test_pooling_dense_layer_and_default_prompt_are_followed(ranks, minilm, tmp_path, pooling):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, Pooling

    modules = [minilm[0], Pooling(384, pooling_mode=pooling), Dense(384, 20)]
    model = SentenceTransformer(
        modules=modules, device="cpu", prompts={"query": "query: "}, default_prompt_name="query"
    )
    model.save(str(tmp_path), create_model_card=False)
    assert_same_embeddings(ranks(1), tmp_path, model)
