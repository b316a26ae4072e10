"""Embeddings, classes and scores, against sentence-transformers and transformers."""

import numpy as np
import pytest
import torch
import transformers

from batchline.engine.pipeline.recorder import Recorder
from batchline.engine.requests.tasks import Classify, Embed, ScorePairs
from batchline.engine.runners import pooling as runner_module
from batchline.engine.scheduling.plans import Sequence
from batchline.models.pooling.pooler import Pooler
from tests.support.pooling import GROUPED, MODERNBERT, save_pooling_model, vectors_of
from tests.support.ranks import checkpoint
from tests.support.reference import long_unless
from tests.support.requests import changed, request_of
from tests.support.tiny import make_tokenizer

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
FUSED = "in packed batches with Numba attention, on fused layers"
FAST = "in packed batches with Numba attention, on the tuned matmul"
PADDED = "in padded batches, on the tuned matmul"
POOLINGS = ["cls", "max", "lasttoken", "weightedmean", "mean_sqrt_len_tokens"]
TEXTS = ["The house is small.", "Is the sky blue?", "  " + "The cat sat on the mat. " * 12]


@pytest.fixture(scope="module")
def minilm():
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(checkpoint(MINILM).folder), device="cpu")


def assert_same_embeddings(pipeline, name, reference):
    [result] = pipeline.run(name, [request_of(prompts=TEXTS, task=Embed())])
    np.testing.assert_allclose(vectors_of(result), reference.encode(TEXTS), atol=2e-5)
    assert pipeline.path.endswith(f"since it makes embeddings, {FUSED}")


def test_embeddings_equal_sentence_transformers(ranks, minilm):
    assert_same_embeddings(ranks(1), MINILM, minilm)


@pytest.mark.parametrize(
    ("options", "precision", "least"),
    [
        ({"quantize": "int8"}, "float32+int8", 0.998),
        long_unless(False, {"dtype": "bfloat16"}, "bfloat16", 0.9999),
    ],
)
def test_embeddings_in_fewer_bits_stay_close_to_float32s(ranks, minilm, options, precision, least):
    [result] = ranks(1).run(MINILM, [request_of(prompts=TEXTS, task=Embed())], **options)
    assert ranks(1).path.endswith(f"since it makes embeddings, {FUSED}")
    assert ranks(1).precision(MINILM) == precision
    expected = minilm.encode(TEXTS)
    assert (vectors_of(result) * expected).sum(1).min() > least
    assert abs(vectors_of(result) - expected).max() > 1e-4


def test_text_too_long_to_embed_is_not_cut_silently(ranks):
    [result] = ranks(1).run(MINILM, [request_of(prompts=["word " * 300], task=Embed())])
    assert "(302 tokens)" in result["error"]["message"]
    assert "256" in result["error"]["message"]


def test_text_is_cut_and_vectors_are_shortened_and_compared_as_sentence_transformers_does(ranks, minilm):
    long = " ".join(f"word{index}" for index in range(300))
    embed = request_of(prompts=TEXTS, task=Embed())
    cut, short, scored = ranks(1).run(
        MINILM,
        [
            changed(embed, prompts=[long], truncate_prompt_tokens=-1),
            changed(embed, dimensions=64),
            request_of(queries=["A small house"], prompts=TEXTS, task=ScorePairs()),
        ],
    )
    np.testing.assert_allclose(vectors_of(cut), minilm.encode([long]), atol=2e-5)
    expected = minilm.encode(TEXTS, truncate_dim=64, normalize_embeddings=True)
    np.testing.assert_allclose(vectors_of(short), expected, atol=2e-5)
    np.testing.assert_allclose(
        scored["scores"], minilm.encode(TEXTS) @ minilm.encode("A small house"), atol=2e-5
    )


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


def test_scores_equal_a_cross_encoders(ranks):
    from sentence_transformers import CrossEncoder

    reference = CrossEncoder(str(checkpoint(RERANKER).folder), device="cpu")
    queries = ["How big is the house?", "sky [SEP] colour", "Where did the cat sit? " * 9]
    paired = request_of(queries=queries, prompts=TEXTS, task=ScorePairs())
    each, one, cut, embedded = ranks(1).run(
        RERANKER,
        [
            paired,
            changed(paired, queries=queries[:1]),
            changed(paired, truncate_prompt_tokens=14),
            request_of(prompts=TEXTS, task=Embed()),
        ],
    )
    assert ranks(1).path.endswith(f"since it classifies, {FUSED}")
    pairs = list(zip(queries, TEXTS, strict=True))
    np.testing.assert_allclose(each["scores"], reference.predict(pairs), atol=1e-4)
    np.testing.assert_allclose(
        one["scores"], reference.predict([(queries[0], text) for text in TEXTS]), atol=1e-4
    )
    reference.max_seq_length = 14
    np.testing.assert_allclose(cut["scores"], reference.predict(pairs), atol=1e-4)
    assert "only classifies" in embedded["error"]["message"]


@pytest.mark.long
def test_classes_equal_transformers_pipeline(ranks):
    texts = ["A wonderful film.", "Dull, and far too long.", *TEXTS]
    expected = transformers.pipeline("text-classification", str(checkpoint(SENTIMENT).folder))(texts)
    [result] = ranks(1).run(SENTIMENT, [request_of(prompts=texts, task=Classify())])
    assert ranks(1).path.endswith(FUSED)
    assert [one["label"] for one in result["classes"]] == [one["label"] for one in expected]
    assert [max(one["probs"]) for one in result["classes"]] == pytest.approx(
        [one["score"] for one in expected], abs=1e-5
    )


def one_at_a_time(model, texts=TEXTS):
    return [model(torch.tensor([make_tokenizer().encode(text)])) for text in texts]


CLASSIFIERS = [
    long_unless(True, "qwen3", GROUPED | {"pad_token_id": None}, FAST),
    long_unless(True, "deberta-v2", {"relative_attention": True, "pooler_hidden_size": 32}, PADDED),
    long_unless(False, "xlm-roberta", {}, FUSED),
    long_unless(False, "modernbert", MODERNBERT, FAST),
    long_unless(False, "mistral", GROUPED | {"sliding_window": 30}, FAST),
    long_unless(False, "gemma2", GROUPED | {"attn_logit_softcapping": 2.0}, PADDED),
    long_unless(False, "gpt2", {"pad_token_id": None}, FAST),
    long_unless(False, "mpnet", {}, PADDED),
    long_unless(False, "albert", {}, FAST),
]


@pytest.mark.parametrize(("kind", "changes", "how"), CLASSIFIERS)
def test_classifier_gives_each_text_what_transformers_gives_it_alone(ranks, tmp_path, kind, changes, how):
    reference = save_pooling_model(tmp_path, kind, **changes)
    logits = torch.cat([output.logits for output in one_at_a_time(reference)])
    request = request_of(prompts=TEXTS, task=Classify())
    result, scored = ranks(1).run(
        tmp_path, [request, request_of(queries=["a"], prompts=["b"], task=ScorePairs())]
    )
    [raw] = ranks(1).run(tmp_path, [changed(request, prompts=["a", TEXTS[0]], use_activation=False)])
    assert how in ranks(1).path
    np.testing.assert_allclose([one["probs"] for one in result["classes"]], logits.softmax(1), atol=1e-4)
    np.testing.assert_allclose(raw["classes"][1]["probs"], logits[0], atol=1e-4)
    assert [one["label"] for one in result["classes"]] == [f"LABEL_{index}" for index in logits.argmax(1)]
    assert "has 3 labels" in scored["error"]["message"]


def test_decoder_is_pooled_at_its_last_token(ranks, tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer

    reference = save_pooling_model(bare := tmp_path / "bare", "qwen3", transformers.AutoModel, **GROUPED)
    last = torch.stack([output.last_hidden_state[0, -1] for output in one_at_a_time(reference)])
    modules = [Transformer(str(bare)), Pooling(32, pooling_mode="lasttoken"), Normalize()]
    full = SentenceTransformer(modules=modules, device="cpu", prompts={"q": "Find."}, default_prompt_name="q")
    full.save(str(tmp_path / "full"), create_model_card=False)  # which goes through its chat template
    for folder, expected in ((bare, last), (tmp_path / "full", torch.tensor(full.encode(TEXTS)))):
        [result] = ranks(1).run(folder, [request_of(prompts=TEXTS, task=Embed(), dimensions=20)])
        np.testing.assert_allclose(
            vectors_of(result), torch.nn.functional.normalize(expected[:, :20]), atol=1e-5
        )
        assert ranks(1).path.endswith(FAST)


def test_cross_encoder_whose_head_is_made_of_modules_scores_pairs(ranks, minilm, tmp_path):
    from sentence_transformers import CrossEncoder
    from sentence_transformers.sentence_transformer.modules import Dense, LayerNorm, Pooling

    head = Dense(384, 1, activation_function=torch.nn.Identity(), module_output_name="scores")
    reference = CrossEncoder(modules=[minilm[0], Pooling(384, "cls"), LayerNorm(384), head], device="cpu")
    reference.save(str(tmp_path), create_model_card=False)
    [result] = ranks(1).run(tmp_path, [request_of(queries=["Which?"], prompts=TEXTS, task=ScorePairs())])
    np.testing.assert_allclose(
        result["scores"], reference.predict([("Which?", text) for text in TEXTS]), atol=1e-4
    )


def test_language_model_scores_pairs_by_its_logits_for_yes_and_no(ranks, tmp_path):
    from sentence_transformers import CrossEncoder
    from sentence_transformers.cross_encoder.modules import LogitScore, Transformer

    save_pooling_model(tmp_path / "base", "qwen3", transformers.AutoModelForCausalLM, **GROUPED)
    settings = {
        "transformer_task": "text-generation",
        "processing_kwargs": {"chat_template": {"add_generation_prompt": True}},
    }
    reference = CrossEncoder(
        modules=[Transformer(str(tmp_path / "base"), **settings), LogitScore(7, 9)], device="cpu"
    )
    reference.save(str(tmp_path / "full"), create_model_card=False)
    request = request_of(queries=["Which?"], prompts=TEXTS, task=ScorePairs())
    whole, cut = ranks(1).run(tmp_path / "full", [request, changed(request, truncate_prompt_tokens=60)])
    assert ranks(1).path.endswith(FAST)
    pairs = [("Which?", text) for text in TEXTS]
    np.testing.assert_allclose(whole["scores"], reference.predict(pairs), atol=1e-4)
    reference.max_seq_length = 60
    np.testing.assert_allclose(cut["scores"], reference.predict(pairs), atol=1e-4)


def test_device_that_works_ahead_has_the_next_batch_before_the_host_waits(monkeypatch, tmp_path):
    events = []

    def download(vectors):
        number = events.count("queued")
        events.append("queued")
        return lambda: events.append(f"awaited {number}") or [vectors]

    monkeypatch.setattr(runner_module, "download", download)
    model = save_pooling_model(tmp_path, "bert")
    runner = runner_module.PoolingRunner(Pooler(tmp_path, model), Recorder(0), max_tokens=4, works_ahead=True)
    sequences = [Sequence(id, [5 + id] * 4, prompt_length=4, max_tokens=0) for id in range(4)]
    runner.add(dict.fromkeys(sequences))
    advances = [
        *runner.step(),
        *runner.step(),
        *runner.step(),
        *runner.settle(),
        *runner.step(),
        *runner.step(),
    ]
    assert events == [
        *("queued", "queued", "awaited 0", "queued", "awaited 1"),
        *("awaited 2", "queued", "awaited 3"),
    ]
    assert [advance.sequence for advance in advances] == sequences
    expected = model(torch.tensor([sequence.tokens for sequence in sequences])).logits
    np.testing.assert_allclose([advance.embedding for advance in advances], expected, atol=1e-5)
