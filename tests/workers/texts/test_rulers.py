"""Rulers are held against transformers' tokenizers. All but the first test load them in this process, to save time."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest
import transformers

from batchline.jobs.settings import Settings
from batchline.models.checkpoints import hub
from batchline.models.checkpoints.files import find_description
from batchline.storage.errors import Refused, Unavailable
from batchline.workers.fetching import Fetcher
from batchline.workers.remote.options import RemoteOptions
from batchline.workers.remote.starting import start_remote
from batchline.workers.texts import rulers as module
from batchline.workers.texts.exporting import export_here
from batchline.workers.texts.rulers import rulers
from tests.support import scripted_server
from tests.support.adapters import write_adapter
from tests.support.mirror import MODEL, Mirror
from tests.support.ranks import SMOL
from tests.support.tiny import save_sentencepiece

TEXTS = [
    "",
    "The farmer  carried\r\nthe basket. ",
    "今天 🙂 e\u0301",
    "a<|im_end|>b [SEP] </s>",
    "word " * 600,
]
IN_A_WORKER = """
import json, pathlib, sys
from batchline.workers.fetching import Fetcher
from batchline.workers.texts.rulers import rulers

ruler = rulers(Fetcher(False, pathlib.Path(sys.argv[1])))(sys.argv[2], None)
print(json.dumps([ruler.context, ruler.count(json.load(sys.stdin))]))
assert not {"torch", "transformers"} & sys.modules.keys()
"""


def reference(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, split_special_tokens=True)
    encoded = tokenizer(TEXTS, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    return [[end for _, end in spans] for spans in encoded["offset_mapping"]]


@pytest.fixture(autouse=True)
def loads(monkeypatch):
    loaded = []
    monkeypatch.setattr(module, "export_tokenizer", lambda files: loaded.append(files) or export_here(files))
    return loaded


@pytest.fixture
def ruler_of(tmp_path):
    return rulers(Fetcher(False, tmp_path))


@pytest.fixture
def folder(tiny, tmp_path):
    """A model's folder with no weights."""
    return shutil.copytree(tiny(), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@contextmanager
def behind_server(monkeypatch, home, cards=()):
    monkeypatch.setattr(scripted_server._Handler, "do_GET", lambda self: self._answer(200, {"data": cards}))
    server = scripted_server.ScriptedServer()
    engine, fetcher = start_remote(RemoteOptions(url=server.url), Settings(home=home))
    try:
        yield rulers(fetcher)
    finally:
        engine.close()
        server.stop()


def test_a_worker_gets_a_ruler_with_no_weights_and_no_torch(tiny, tmp_path):
    with Mirror() as mirror:
        mirror.push({path.name: path.read_bytes() for path in tiny().iterdir()})
        done = subprocess.run(
            [sys.executable, "-P", "-c", IN_A_WORKER, tmp_path, MODEL],
            env=os.environ | {"HF_ENDPOINT": mirror.url, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"},
            input=json.dumps(TEXTS),
            capture_output=True,
            text=True,
        )
        mirror.shutdown()
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [512, list(map(len, reference(tiny())))]
    assert "tokenizer.json" in mirror.sent and "model.safetensors" not in mirror.sent


@pytest.mark.parametrize(
    ("model", "context"), [(SMOL, 8192), ("sentence-transformers/all-MiniLM-L6-v2", 256)]
)
def test_tokens_and_context_are_the_published_models(ruler_of, model, context):
    ruler = ruler_of(model, None)
    expected = reference(find_description(model, None))
    assert ruler.token_ends(TEXTS) == expected
    assert ruler.count(TEXTS) == list(map(len, expected))
    assert ruler.context == context


def test_a_tokenizer_is_loaded_again_only_when_its_files_change(folder, tmp_path, loads):
    ruler_of = rulers(Fetcher(False, tmp_path), max_context=300)
    assert [ruler_of(str(folder), None).context for _ in range(2)] == [300, 300] and len(loads) == 1
    change_config(folder, max_position_embeddings=128)
    assert ruler_of(str(folder), None).context == 128


def test_an_adapter_has_its_bases_tokenizer_unless_it_brings_one(tiny, tmp_path, ruler_of):
    adapter = write_adapter(tmp_path / "adapter", tiny())
    assert ruler_of(str(adapter), None).token_ends(TEXTS) == reference(tiny())
    save_sentencepiece(adapter)
    own = reference(save_sentencepiece(tmp_path / "own"))
    assert ruler_of(str(adapter), None).token_ends(TEXTS) == own != reference(tiny())


def test_a_model_or_a_base_that_is_not_allowed_is_left_to_other_workers(tiny, tmp_path, loads):
    adapter = write_adapter(tmp_path / "adapter", tiny())
    ruler_of = rulers(Fetcher(False, tmp_path, allowed=(str(adapter),)))
    for model in (tiny(), adapter):
        with pytest.raises(Unavailable, match=f"--allow-model does not cover {tiny()}"):
            ruler_of(str(model), None)
    assert not loads


def test_a_models_own_code_runs_only_if_it_is_trusted(folder, ruler_of):
    change_config(folder, model_type="own", auto_map={"AutoConfig": "own.Config"})
    (folder / "own.py").write_text("raise SystemExit('it ran')")
    with pytest.raises(Unavailable, match="--trust-remote-code"):
        ruler_of(str(folder), None)


def test_a_model_with_no_tokenizer_is_refused(folder, ruler_of):
    for path in folder.glob("tokenizer*"):
        path.unlink()
    with pytest.raises(Refused, match=r"cannot count tokens for .*Name a model"):
        ruler_of(str(folder), None)


def test_a_failing_hub_is_tried_again_later(monkeypatch, tmp_path, ruler_of):
    def fail(*_):
        raise ConnectionError

    monkeypatch.setattr(hub, "_fetch", fail)
    monkeypatch.setattr(hub, "TRIES", 1)
    with behind_server(monkeypatch, tmp_path) as remote_ruler_of:
        for one in (ruler_of, remote_ruler_of):
            with pytest.raises(Unavailable, match="could not be downloaded"):
                one(MODEL, None)


def test_a_server_tells_where_its_tokenizer_is_and_its_context(monkeypatch, tiny, tmp_path):
    card = {"id": "served", "owned_by": "vllm", "root": str(tiny()), "max_model_len": 200}
    with behind_server(monkeypatch, tmp_path, [card]) as ruler_of:
        ruler = ruler_of("served", None)
        with pytest.raises(Unavailable, match="holds only served"):
            ruler_of("another", None)
    assert (ruler.context, ruler.token_ends(TEXTS)) == (200, reference(tiny()))


def test_a_server_that_tells_nothing_leaves_only_the_name(monkeypatch, tiny, folder, tmp_path):
    change_config(folder, model_type="newer_than_transformers")
    with behind_server(monkeypatch, tmp_path) as ruler_of:
        ruler = ruler_of(str(folder), None)
        with pytest.raises(Refused, match=r"no such folder\. Name a model"):
            ruler_of(str(tmp_path / "model.gguf"), None)
    assert (ruler.context, ruler.token_ends(TEXTS)) == (None, reference(tiny()))
