"""Rows mean on SGLang what they do on our own engine. The long tests put every message through SGLang's own models."""

import ast
import importlib
import json
import subprocess
import sys
import tempfile
import zipfile
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import torch
import transformers
from tokenizers import processors

from batchline.engine.requests.tasks import Classify, Embed, ScorePairs
from batchline.workers.remote.servers.sglang import SGLang
from batchline.workers.remote.tokens.drawing import Drawing
from tests.support.other_engine import answers, opened
from tests.support.pooling import GROUPED, save_pooling_model, vectors_of
from tests.support.requests import for_labels, request_of
from tests.support.sglang import StandIn
from tests.support.tiny import VOCABULARY, make_tokenizer

CHAT = [{"role": "user", "content": "Where is my card?"}]
TEXTS = ["the first", "a second text", "and more of it"]
WITH_CLASSES = transformers.AutoModelForSequenceClassification


@pytest.fixture(scope="module")
def wheel():
    """Make SGLang's modules importable without its packages' own code, which needs a GPU. Returns the wheel."""
    folder = Path(tempfile.gettempdir(), "sglang")
    pip = [sys.executable, "-m", "pip", "--quiet"]
    if not list(folder.glob("sglang-1.0.1-*.whl")):
        subprocess.run([*pip, "download", "--no-deps", "--dest", folder, "sglang==1.0.1"], check=True)
    if not (libraries := folder / "libraries").exists():
        needed = ["msgspec", "xgrammar==0.2.9", "apache-tvm-ffi"]
        subprocess.run([*pip, "install", "--no-deps", "--target", libraries, *needed], check=True)
    [path] = folder.glob("sglang-1.0.1-*.whl")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(libraries)
        for name in ("", "/api", "/api/v1", "/srt", "/srt/sampling", "/srt/sampling/watermarking"):
            package = ModuleType(f"sglang{name}".replace("/", "."))
            package.__path__ = [f"{path}/sglang{name}"]
            patch.setitem(sys.modules, package.__name__, package)
        yield path


@pytest.fixture(scope="module")
def own_models(wheel):
    models = importlib.import_module("sglang.api.v1.api_types")
    sampling = importlib.import_module("sglang.srt.sampling.sampling_params")
    with zipfile.ZipFile(wheel) as files:  # this one imports half of the server
        source = ast.parse(files.read("sglang/srt/managers/io_struct.py"))
    [embedding] = [node for node in source.body if getattr(node, "name", "") == "EmbeddingReqInput"]
    fields = {node.target.id for node in embedding.body if isinstance(node, ast.AnnAssign)}

    def through(name, value):
        if name == "EmbeddingReqInput":
            assert value.keys() <= fields
            return value
        message = getattr(models, name).from_json_value(value)
        if name.endswith("Request"):
            assert value.keys() <= set(message.__struct_fields__)  # it would ignore the others
        if name == "GenerateRequest":
            settings = sampling.SamplingParams(**value["sampling_params"])
            settings.normalize(make_tokenizer())
            settings.verify(VOCABULARY)
        return message.to_json_value()

    return through


@pytest.fixture(params=["stand-in", pytest.param("its own models", marks=pytest.mark.long)])
def serving(request):
    """serving(folder) starts a stand-in, and returns it with an engine over it."""
    checks = {} if request.param == "stand-in" else {"through": request.getfixturevalue("own_models")}
    with ExitStack() as stack:

        def serve(*model):
            server = StandIn(*model, **checks)
            stack.callback(server.stop)
            return server, stack.enter_context(opened(url=server.url, down_seconds=30))

        yield serve


def numbers(value):
    """Put a margin round each float of a result, and leave out the ranks, of which SGLang gives only the first few."""
    if isinstance(value, dict):
        return {name: numbers(one) for name, one in value.items() if name != "rank"}
    if isinstance(value, (list, tuple)):
        return list(map(numbers, value))
    return Near(value) if isinstance(value, float) else value


class Near(float):
    def __eq__(self, other):
        return abs(self - other) < 0.001

    __hash__ = None


def test_labels_text_and_logprobs_equal_our_own_engines(serving, tiny, ranks):
    def greedy(**values):
        return request_of(**{"prompts": ["the cat"], "temperature": 0, "max_tokens": 6} | values)

    [plain] = ranks().run(tiny(), [greedy()])
    tokens, text = plain["choices"][0]["token_ids"], plain["choices"][0]["text"]
    requests = [
        greedy(),
        greedy(prompts=[], messages=CHAT, logprobs=2),
        greedy(stop=[next(letter for letter in text[2:] if letter.isascii())]),
        greedy(stop_token_ids=[tokens[2]]),
        greedy(logit_bias={"1": 100.0}, min_tokens=2, logprobs=1),
        greedy(logit_bias={"1": 100.0}, ignore_eos=True),
        greedy(allowed_token_ids=[70, 71, 72]),
        greedy(temperature=0.5, top_k=1, logprobs=1),
        greedy(max_tokens=0, echo=True, logprobs=1),
        greedy(max_tokens=1, prompt_logprobs=1),
        for_labels(greedy(prompts=[], messages=CHAT), ["card", "card lost", "transfer"]),
    ]
    _, engine = serving(tiny())
    for ours, theirs in zip(ranks().run(tiny(), requests), answers(engine, "served", requests), strict=True):
        assert numbers(theirs.get("choices", theirs)) == numbers(ours["choices"])
        assert theirs["prompt_tokens"] == ours["prompt_tokens"]


def test_an_adapter_is_named_as_each_route_wants_and_has_its_bases_context(serving, tiny):
    server, engine = serving(tiny())
    requests = [request_of(prompts=["a"], temperature=0, max_tokens=count) for count in (1, 300)]
    _, long = answers(engine, "tuned", requests)
    assert [body["lora_path"] for _, body, _ in server.calls] == ["tuned"]
    assert "200" in long["error"]["message"]

    server.pages["/model_info"] = 200, {"tokenizer_path": "/gone"}
    server.pages["/v1/models"][1]["data"][0]["id"] = server.pages["/v1/models"][1]["data"][1]["parent"] = (
        "/base"
    )
    server.script = lambda _: (400, b"")
    with opened(url=server.url) as by_text:
        answers(by_text, "tuned", requests[:1])
    assert server.calls[-1][1]["model"] == "/base:tuned"


def test_a_repetition_penalty_fails_by_name_since_sglang_leaves_the_prompt_out_of_it(serving, tiny):
    server, engine = serving(tiny())
    [result] = answers(engine, "served", [request_of(prompts=["a"], repetition_penalty=1.2)])
    assert result["error"]["param"] == "repetition_penalty" and not server.calls


@pytest.mark.quick
@pytest.mark.parametrize(
    ("finish", "is_answer"),
    [
        ({"type": "stop", "matched": 1}, True),
        ({"type": "abort"}, False),
        ({"type": "stop", "matched": "NaN happened"}, False),
    ],
)
def test_a_sample_that_broke_off_is_no_answer(finish, is_answer):
    answer = json.dumps({"output_ids": [5, 1], "meta_info": {"finish_reason": finish}}).encode()
    assert bool(SGLang().draw("m", Drawing([1], 4)).read(answer)) == is_answer


@pytest.mark.parametrize(
    "stated", [{}, {"sbert_ce_default_activation_function": "torch.nn.modules.activation.Sigmoid"}]
)
def test_scores_have_one_sigmoid_and_their_documents_order(serving, tmp_path, stated):
    model = save_pooling_model(tmp_path, "bert", num_labels=1, **stated)
    tokenizer = make_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", pair="<s> $A </s> $B:1", special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    tokenizer.model_input_names = ["input_ids", "token_type_ids", "attention_mask"]
    tokenizer.init_kwargs["model_input_names"] = tokenizer.model_input_names
    tokenizer.save_pretrained(tmp_path)

    def logit(*texts):
        return model(**tokenizer(*texts, return_tensors="pt")).logits[0, 0]

    server, engine = serving(tmp_path, WITH_CLASSES)
    requests = [
        request_of(queries=["which"], prompts=TEXTS, task=ScorePairs()),
        request_of(queries=TEXTS[::-1], prompts=TEXTS, task=ScorePairs(use_activation=False)),
        request_of(prompts=TEXTS[:1], task=Classify()),
    ]
    ranked, paired, classified = answers(engine, "served", requests)
    assert np.allclose(ranked["scores"], [logit("which", text).sigmoid() for text in TEXTS], atol=1e-4)
    assert np.allclose(paired["scores"], list(map(logit, TEXTS[::-1], TEXTS)), atol=1e-3)
    assert np.allclose(classified["classes"][0]["probs"], logit(TEXTS[0]).sigmoid(), atol=1e-4)
    assert {body.path for _, body, _ in server.calls} == {"/v1/rerank", "/encode"}


def test_an_embedding_model_gives_vectors_and_similarities(serving, tmp_path):
    model = save_pooling_model(tmp_path, "mistral", transformers.AutoModel, **GROUPED)
    states = [model(**make_tokenizer()(text, return_tensors="pt")).last_hidden_state[0, -1] for text in TEXTS]
    right = torch.nn.functional.normalize(torch.stack(states)).numpy()
    requests = [
        request_of(prompts=TEXTS, task=Embed()),
        request_of(queries=TEXTS[:1], prompts=TEXTS[1:], task=ScorePairs()),
    ]
    embedded, scored = answers(serving(tmp_path, transformers.AutoModel)[1], "served", requests)
    assert np.allclose(vectors_of(embedded), right, atol=1e-4)
    assert np.allclose(scored["scores"], right[1:] @ right[0], atol=1e-4)


@pytest.mark.long
@pytest.mark.parametrize(
    ("grammar", "right", "wrong"),
    [
        (("json", {"type": "object"}), '{"a": [1, {"b": 2}]}', "[1]"),
        (
            ("json", {"type": "object", "properties": {"a": {"type": "array"}}}),
            '{"a": [1], "b": 2}',
            '{"a": 1}',
        ),
        (("json", {"type": "object", "additionalProperties": False}), "{}", '{"a": 1}'),
        (("regex", r"\d{2}/[a-z]+"), "12/ab", "1/ab"),
        (("choice", ["a b", 'é"']), 'é"', "a"),
    ],
)
def test_sglangs_usual_back_end_reads_our_grammars(own_models, tiny, grammar, right, wrong):
    xgrammar = importlib.import_module("xgrammar")
    server = StandIn(tiny(), through=own_models)
    with opened(url=server.url) as engine:
        answers(engine, "served", [request_of(prompts=["a"], max_tokens=1, grammar=grammar)])
    server.stop()
    tokenizer = make_tokenizer()
    compiler = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo.from_huggingface(tokenizer))
    compiled = compiler.compile_lark(server.calls[0][1]["sampling_params"]["ebnf"])

    def accepts(text):
        tokens = [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]
        return all(map(xgrammar.GrammarMatcher(compiled).accept_token, tokens))

    assert accepts(right) and not accepts(wrong)
