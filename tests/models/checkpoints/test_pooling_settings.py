"""Each setting that sentence-transformers saves gives its results here, or has the checkpoint refused."""

import json
import shutil

import numpy as np
import pytest
import transformers

from batchline.engine.options import EngineOptions
from batchline.engine.prompts.input_processor import InputProcessor
from batchline.engine.requests.tasks import Classify, Embed, ScorePairs
from batchline.models.errors import ModelError
from batchline.models.loading.layers import load_whole
from batchline.models.pooling.pooler import Pooler
from tests.support.pooling import save_pooling_model, vectors_of
from tests.support.ranks import checkpoint
from tests.support.requests import request_of

TEXTS = ["The Quick brown fox.", "A farmer carried the basket to the market near the river. " * 6]
SHARED, OWN = "config_sentence_transformers.json", "sentence_bert_config.json"
LONGEST = 20


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A model as sentence-transformers saves it, with the defaults, by the name of its kind."""
    from sentence_transformers import CrossEncoder, SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer

    root = tmp_path_factory.mktemp("saved")
    for kind, last in (("text", Dense(32, 24)), ("chat", Normalize())):
        save_pooling_model(root / "base", "llama", transformers.AutoModel)
        if kind == "text":
            (root / "base" / "chat_template.jinja").unlink()
        modules = [Transformer(str(root / "base"), max_seq_length=LONGEST * 2), Pooling(32), last]
        SentenceTransformer(modules=modules, device="cpu").save(str(root / kind), create_model_card=False)
    save_pooling_model(root / "head", "llama")
    (root / "head" / "chat_template.jinja").unlink()
    CrossEncoder(str(root / "head"), device="cpu").save(str(root / "cross"), create_model_card=False)
    return root


def changed(original, tmp_path, name, change):
    folder = shutil.copytree(original, tmp_path / "model")
    path = folder / name
    if not path.exists():
        (folder / OWN).rename(path)
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    return folder


def answer(folder, **asked):
    processor = InputProcessor("m", folder, EngineOptions())
    model = load_whole(folder, processor.config, True, "float32", False)
    pooler = Pooler(folder, model)
    request = request_of(prompts=TEXTS, truncate_prompt_tokens=-1, **asked)
    [prompts] = processor.prepare([request])
    vectors = pooler([one.tokens for one in prompts], [one.token_types for one in prompts])
    return processor.pooling.result(request, vectors.tolist(), 0)


def results_of(folder):
    return np.append(
        vectors_of(answer(folder, task=Embed())),
        answer(folder, queries=["Who?"], task=ScorePairs())["scores"],
    )


LEFT = {"max_length": LONGEST * 2, "direction": "Left", "strategy": "LongestFirst", "stride": 0}


@pytest.mark.parametrize(
    ("kind", "name", "change"),
    [
        ("text", SHARED, {"truncate_dim": 8}),
        ("chat", SHARED, {"truncate_dim": 8}),
        *(("text", SHARED, {"similarity_fn_name": one}) for one in ("dot", "euclidean", "manhattan")),
        ("text", SHARED, {"prompts": {"query": "query: ", "document": "passage: "}}),
        ("chat", SHARED, {"prompts": {"query": "Find."}}),
        ("text", OWN, {"processing_kwargs": {"text": {"max_length": LONGEST}}}),
        ("text", OWN, {"processing_kwargs": {"common": {"max_length": LONGEST, "truncation": True}}}),
        ("chat", OWN, {"processing_kwargs": {"chat_template": {"max_length": LONGEST}}}),
        ("text", OWN, {"tokenizer_args": {"model_max_length": LONGEST}}),
        ("text", "sentence_roberta_config.json", {"max_seq_length": LONGEST}),
        ("text", "sentence_xlnet_config.json", {"do_lower_case": True}),
        ("text", "tokenizer_config.json", {"truncation_side": "left"}),
        ("chat", "tokenizer_config.json", {"truncation_side": "left"}),
        ("text", "tokenizer.json", {"truncation": LEFT}),
    ],
    ids=str,
)
def test_saved_setting_is_honoured_and_earlier_answers_are_not_reused(saved, tmp_path, kind, name, change):
    from sentence_transformers import SentenceTransformer

    def expected_of(folder):
        model = SentenceTransformer(str(folder), device="cpu")
        scores = model.similarity(model.encode_query(["Who?"]), model.encode_document(TEXTS))
        return np.append(model.encode(TEXTS), scores)

    folder = changed(saved / kind, tmp_path, name, change)
    expected = expected_of(folder)
    assert expected.tolist() != expected_of(saved / kind).tolist()
    np.testing.assert_allclose(results_of(folder), expected, atol=1e-4)
    assert checkpoint(folder).corrections and not checkpoint(saved / kind).corrections


def test_activation_of_a_cross_encoder_with_several_labels_is_honoured(saved, tmp_path):
    from sentence_transformers import CrossEncoder

    folder = changed(
        saved / "cross", tmp_path, SHARED, {"activation_fn": "torch.nn.modules.activation.Sigmoid"}
    )
    model = CrossEncoder(str(folder), device="cpu")
    scores = model(model.preprocess(TEXTS))["scores"].detach()
    for own, expected in ((folder, model.activation_fn(scores)), (saved / "cross", scores.softmax(1))):
        classes = answer(own, task=Classify())["classes"]
        np.testing.assert_allclose([one["probs"] for one in classes], expected, atol=1e-4)
    assert checkpoint(folder).corrections and not checkpoint(saved / "cross").corrections


@pytest.mark.parametrize(
    ("name", "change", "named"),
    [
        (SHARED, {"model_type": "SparseEncoder"}, "model_type"),
        (OWN, {"query_length": 8}, "query_length"),
        (OWN, {"transformer_task": "fill-mask"}, "transformer_task"),
        (OWN, {"config_args": {"num_hidden_layers": 1}}, "config_args.num_hidden_layers"),
        (OWN, {"processing_kwargs": {"text": {"add_special_tokens": False}}}, "add_special_tokens"),
        (OWN, {"processing_kwargs": {"text": {"truncation": "only_second"}}}, "truncation"),
        (
            OWN,
            {"modality_config": {"text": {"method_output_name": ["hidden_states", 1]}}},
            "method_output_name",
        ),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "pooling_mode"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "module_input_name"),
        ("2_Dense/config.json", {"module_output_name": "elsewhere"}, "module_output_name"),
        ("2_Dense/config.json", {"use_residual": True}, "use_residual"),
    ],
    ids=str,
)
def test_setting_that_is_not_honoured_is_refused_by_name(saved, tmp_path, name, change, named):
    folder = changed(saved / "text", tmp_path, name, change)
    with pytest.raises(ModelError, match=f"{named} set to"):
        InputProcessor("m", folder, EngineOptions())
    assert checkpoint(folder).corrections


def test_all_that_is_saved_for_the_whole_model_is_known(saved):
    """Such a setting is passed over unless it is read, where a module's is refused. So a new one must show here."""
    from sentence_transformers import CrossEncoder, SentenceTransformer

    embedder = SentenceTransformer(str(saved / "text"), device="cpu", truncate_dim=8)
    keys = {
        *embedder._get_model_config(),
        *CrossEncoder(str(saved / "cross"), device="cpu")._get_model_config(),
    }
    honoured = {"model_type", "prompts", "default_prompt_name", "similarity_fn_name", "truncate_dim"}
    assert keys == honoured | {"activation_fn", "__version__"}
