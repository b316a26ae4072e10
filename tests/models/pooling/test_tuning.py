"""What a pooler is given at load, and what its batches then do."""

import json

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from batchline.models.hardware.devices import open_device
from batchline.models.loading.layers import load_whole
from batchline.models.pooling import cpu_layers, packing
from batchline.models.pooling.attention import efficient_attention, flash_attention, padded_attention
from batchline.models.pooling.pooler import Pooler
from batchline.models.pooling.tuning import Tuning, tune
from batchline.models.precision import Precision
from tests.support.pooling import GROUPED, MODERNBERT, save_pooling_model
from tests.support.reference import long_unless

TEXTS = [[2 + (length * index) % 97 for index in range(length)] for length in (70, 33, 33, 18, 5, 1)]
FUSED = Tuning("Numba attention", "fused layers")
SWAPPED = Tuning("Numba attention", "the tuned matmul")
FLOAT32, BFLOAT16, INT8 = Precision(), Precision("bfloat16"), Precision(quantize="int8")
# The least and the most by which a tiny model's vectors should differ from float32's, as a share of their norm.
ERRORS = {
    FLOAT32: (0, 1e-4),
    BFLOAT16: (1e-3, 0.05),
    INT8: (1e-3, 0.1),
    Precision(quantize="fp8"): (0.01, 0.4),
}


def save(folder, kind, pooling=None, **changes):
    """Save a classifier, or with `pooling` an embedding model, and return transformers' outputs for each text alone."""
    auto = transformers.AutoModel if pooling else transformers.AutoModelForSequenceClassification
    auto = transformers.AutoModelForTextEncoding if kind == "t5" else auto
    model = save_pooling_model(folder, kind, auto, **changes)
    outputs = [model(torch.tensor([text]))[0][0] for text in TEXTS]
    if not pooling:
        return torch.stack(outputs)
    kinds = ["Transformer", "Pooling"]
    modules = [
        {"type": f"sentence_transformers.models.{one}", "path": one * at} for at, one in enumerate(kinds)
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "Pooling").mkdir()
    (folder / "Pooling" / "config.json").write_text(json.dumps({"pooling_mode": pooling}))
    return torch.stack(
        [{"mean": one.mean(0), "cls": one[0], "lasttoken": one[-1]}[pooling] for one in outputs]
    )


def load(folder, dtype="float32"):
    return Pooler(
        folder, load_whole(folder, transformers.AutoConfig.from_pretrained(folder), True, dtype, False)
    )


def tuned(folder, precision=FLOAT32, plain=False):
    pooler = load(folder, precision.dtype)
    return pooler, tune(pooler, open_device("cpu", torch.get_num_threads(), plain=plain), precision)


def pooled(pooler, texts=TEXTS):
    return pooler(texts, [None] * len(texts))


def assert_close(pooler, expected, precision=FLOAT32):
    least, most = ERRORS[precision]
    assert least <= (pooled(pooler) - expected).norm() / expected.norm() <= most


@pytest.mark.parametrize("precision", [FLOAT32, BFLOAT16, INT8], ids=str)
@pytest.mark.parametrize(
    ("kind", "changes", "pooling", "tuning"),
    [
        ("bert", {}, "mean", FUSED),
        ("distilbert", {"hidden_dim": 48}, None, FUSED),
        ("qwen3", GROUPED, None, SWAPPED),
        long_unless(False, "xlm-roberta", {}, "cls", FUSED),
        long_unless(False, "electra", {}, None, FUSED),
        long_unless(False, "bert", {"hidden_act": "gelu_new"}, None, SWAPPED),
        long_unless(False, "modernbert", MODERNBERT, "mean", SWAPPED),
    ],
)
def test_vector_is_transformers_and_has_the_same_bits_in_any_batch(
    tmp_path, precision, kind, changes, pooling, tuning
):
    expected = save(tmp_path, kind, pooling, initializer_range=0.15, **changes)
    pooler, given = tuned(tmp_path, precision)
    assert given == tuning
    assert_close(pooler, expected, precision)
    assert torch.equal(pooled(pooler), torch.cat([pooled(pooler, [text]) for text in TEXTS]))
    assert torch.equal(pooled(pooler), pooled(pooler, TEXTS[::-1] * 3)[: len(TEXTS)].flip(0))


@pytest.mark.parametrize(("pooling", "rows"), [(None, 6), ("cls", 6), ("mean", 160), ("lasttoken", 160)])
def test_last_layer_finishes_only_the_tokens_that_are_read(monkeypatch, tmp_path, pooling, rows):
    expected = save(tmp_path, "bert", pooling)
    pooler, _ = tuned(tmp_path)
    attended, attend = [], cpu_layers._attend
    monkeypatch.setattr(cpu_layers, "_attend", lambda *all: attended.append(len(all[1])) or attend(*all))
    assert_close(pooler, expected)
    assert attended == [160, rows]


@pytest.mark.parametrize(
    ("kind", "changes"), [("modernbert", MODERNBERT), ("mistral", GROUPED | {"sliding_window": 9})]
)
@pytest.mark.parametrize("plain", [False, True])
def test_texts_longer_than_a_window_are_packed(tmp_path, kind, changes, plain):
    expected = save(tmp_path, kind, **changes)
    pooler, tuning = tuned(tmp_path, plain=plain)
    assert tuning == (Tuning("padded attention") if plain else SWAPPED)
    assert pooler.longest_packed == torch.inf
    assert_close(pooler, expected)


def test_window_too_wide_to_try_keeps_long_texts_padded(monkeypatch, tmp_path):
    monkeypatch.setattr("batchline.models.pooling.tuning.WIDEST_TRIED_WINDOW", 20)
    expected = save(tmp_path, "mistral", sliding_window=30, **GROUPED)
    pooler, tuning = tuned(tmp_path)
    assert (tuning, pooler.longest_packed) == (SWAPPED, 15)
    assert_close(pooler, expected)


@pytest.mark.long
@pytest.mark.parametrize("precision", [BFLOAT16, INT8], ids=str)
@pytest.mark.parametrize(("kind", "changes"), [("t5", {"d_ff": 48, "d_kv": 8}), ("mpnet", {})])
def test_families_that_stay_padded_get_the_precision_too(tmp_path, precision, kind, changes):
    expected = save(tmp_path, kind, "mean", initializer_range=0.15, **changes)
    pooler, tuning = tuned(tmp_path, precision)
    assert tuning == Tuning(None, "the tuned matmul")
    assert_close(pooler, expected, precision)


def test_attention_that_is_wrong_gives_way_to_the_next(monkeypatch, tmp_path):
    def mixes_texts(query, key, value, _packing, window, scale):
        return padded_attention(query, key, value, packing.Packing([len(query)], query.device), window, scale)

    monkeypatch.setattr(cpu_layers, "numba_attention", mixes_texts)
    expected = save(tmp_path, "bert")
    pooler, tuning = tuned(tmp_path)
    assert tuning == Tuning("padded attention", "fused layers")
    assert_close(pooler, expected)


def test_fused_layer_that_is_wrong_is_noticed_under_int8_too(monkeypatch, tmp_path):
    forward = cpu_layers.FusedBertLayer.forward
    monkeypatch.setattr(
        cpu_layers.FusedBertLayer, "forward", lambda *all, **named: forward(*all, **named) * 1.002
    )
    expected = save(tmp_path, "bert", initializer_range=0.15)
    pooler, tuning = tuned(tmp_path, INT8)
    assert tuning == SWAPPED
    assert_close(pooler, expected, INT8)


@pytest.mark.parametrize(("quantize", "plain"), [("int8", True), ("fp8", False)])
def test_weights_are_rounded_also_where_no_tuned_kernel_takes_them(tmp_path, quantize, plain):
    expected = save(tmp_path, "bert", "mean", initializer_range=0.15)
    pooler, tuning = tuned(tmp_path, Precision(quantize=quantize), plain)
    assert tuning == Tuning("padded attention", "quantised matmuls")
    assert_close(pooler, expected, Precision(quantize=quantize))


class DeviceOnly(TorchDispatchMode):
    """Refuse a tensor that comes from the host by a plain copy. Reading one back fails on the meta device by itself."""

    def __torch_dispatch__(self, operation, _types, arguments=(), options=None):
        tensors = [one for one in tree_leaves((arguments, options)) if isinstance(one, torch.Tensor)]
        assert operation is not torch.ops.aten.lift_fresh.default
        assert not any(one.is_cpu and one.ndim for one in tensors), operation
        return operation(*arguments, **options or {})


@pytest.mark.parametrize("attention", [flash_attention, efficient_attention, padded_attention, None])
@pytest.mark.parametrize(
    ("kind", "changes", "pooling"),
    [
        ("bert", {}, "mean"),
        ("qwen3", GROUPED, "lasttoken"),
        long_unless(False, "qwen3", GROUPED | {"pad_token_id": None}, None),
        long_unless(False, "xlm-roberta", {}, None),
        long_unless(False, "modernbert", MODERNBERT, "cls"),
    ],
)
def test_nothing_in_a_batch_waits_for_the_device(monkeypatch, tmp_path, attention, kind, changes, pooling):
    def upload(values, _place):
        return torch.empty(values.shape, dtype=getattr(torch, values.dtype.name), device="meta")

    expected = save(tmp_path, kind, pooling, **changes)
    pooler = load(tmp_path, "bfloat16").to("meta")
    pooler.attention = attention
    monkeypatch.setattr(packing, "upload", upload)
    with DeviceOnly():
        assert pooled(pooler).shape == expected.shape
