"""Each Triton kernel against plain torch."""

from types import SimpleNamespace

import pytest
import torch
import transformers

from batchline.models.kernels.backends import open_kernels
from batchline.models.kernels.checking import try_backends
from batchline.models.kernels.cuda.attention.paged import PagedAttention
from batchline.models.kernels.cuda.pointwise import RmsNorm, gate
from batchline.models.operations import Heads
from batchline.models.precision import Precision
from batchline.models.step import PAGE, Step
from tests.support.kernels import whole_stage
from tests.support.reference import long_unless, plain_attention

GPU = torch.cuda.is_available()
HEADS = {
    "alibi": Heads(2, 2, 24, 0.2, slopes=(0.5, 0.01)),
    "grouped": Heads(6, 2, 32, 0.2, window=300),
    "capped": Heads(2, 1, 80, 0.3, window=21, softcap=2.0),
}
TOLERANCES = {torch.float32: 2e-5, torch.float16: 5e-3, torch.bfloat16: 4e-2}


def assert_near(found, expected):
    tolerance = TOLERANCES[found.dtype]
    torch.testing.assert_close(found.float().cpu(), expected.float(), atol=tolerance, rtol=tolerance)


def noise(*shape, dtype):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def kernels_for(device, dtype, quantize=None, **settings):
    return open_kernels(device, Precision(str(dtype).removeprefix("torch."), quantize, **settings))


def place(step, device):
    return kernels_for(device, torch.float32).upload(step)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        long_unless(GPU or (name == "grouped") == (dtype == "float16"), name, dtype)
        for name in HEADS
        for dtype in ("float32", "float16", "bfloat16")
    ],
    indirect=["dtype"],
)
def test_attention_mixes_prefill_and_decode_over_scattered_pages(device, dtype, name):
    heads = HEADS[name]
    # The first is long enough to be split.
    chunks = [
        [600, 1],
        [0, 70 if GPU else 5],
        [37, 65],
        [0, 1],
        [15, 1],
    ]
    width = (heads.queries + 2 * heads.keys) * heads.size
    wholes = [noise(first + count, width, dtype=dtype) for first, count in chunks]
    order = torch.randperm(80, generator=torch.Generator().manual_seed(0))
    counts = [-(-len(whole) // PAGE) for whole in wholes]
    tables = order[: sum(counts)].split(counts)
    cache = torch.full((80 * PAGE, 2 * heads.keys * heads.size), torch.nan, dtype=dtype)
    for (first, _), whole, table in zip(chunks, wholes, tables, strict=True):
        slots = (table[:, None] * PAGE + torch.arange(PAGE)).flatten()
        cache[slots[:first]] = whole[:first, heads.queries * heads.size :]
    # One earlier key reaches its page only by a copy.
    copy = [int(order[-1]) * PAGE, int(tables[-1][0]) * PAGE + 3]
    cache[copy] = cache[copy[::-1]]

    attention = PagedAttention(kernels_for(device, dtype), heads)
    attention.use(cache.to(device.place).view(torch.uint8).flatten())
    qkv = torch.cat([whole[first:] for (first, _), whole in zip(chunks, wholes, strict=True)])
    step = Step.pack([0] * len(qkv), chunks, torch.cat(tables).tolist(), [], [copy])
    expected = [
        plain_attention(whole, heads)[first:] for (first, _), whole in zip(chunks, wholes, strict=True)
    ]
    assert_near(attention(qkv.to(device.place), place(step, device)), torch.cat(expected))


def test_attention_without_splits(device, dtype, monkeypatch):
    monkeypatch.setattr("batchline.models.kernels.cuda.attention.paged.BUSY_PROGRAMS", 1)
    heads = Heads(71, 1, 16, 0.25)  # more query heads than one program takes
    attention, qkv = PagedAttention(kernels_for(device, dtype), heads), noise(3, 73 * 16, dtype=dtype)
    steps = [place(Step.pack([0], [[at, 1]], [0], []), device) for at in range(3)]
    found = [attention(row[None].to(device.place), step) for row, step in zip(qkv, steps, strict=True)]
    assert_near(torch.cat(found), plain_attention(qkv, heads))


def test_a_sink_is_counted_once_among_the_splits_of_a_row(device, dtype):
    heads = Heads(2, 1, 16, 0.25, sinks=(7.0, -3.0))
    qkv = noise(600, 4 * 16, dtype=dtype)
    attention = PagedAttention(kernels_for(device, dtype), heads)
    cache = torch.cat([qkv[:, 32:], qkv.new_zeros(8, 32)])
    attention.use(cache.to(device.place).view(torch.uint8).flatten())
    found = attention(qkv[-1:].to(device.place), place(Step.pack([0], [[599, 1]], range(38), []), device))
    queries, keys, values = qkv.float().split([32, 16, 16], 1)
    scores = torch.cat([queries[-1].view(2, 16) @ keys.T * 0.25, torch.tensor(heads.sinks)[:, None]], 1)
    assert_near(found, (scores.softmax(1)[:, :-1] @ values).view(1, 32))


@pytest.mark.parametrize("normed", [False, True])
def test_keys_are_normed_and_rotated_on_their_way_to_the_cache(device, dtype, normed):
    heads, qkv = Heads(6, 2, 24, 0.2), noise(9, 10 * 24, dtype=dtype)
    angles, norms = noise(9, 12, dtype=torch.float32).repeat(1, 2), 1 + noise(2, 24, dtype=torch.float32) / 5
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
    query, key, value = qkv.float().view(9, 10, 24).split([6, 2, 2], 1)
    if normed:
        query, key = (
            torch.rms_norm(x, [24], weight, 1e-5) for x, weight in zip((query, key), norms, strict=True)
        )
    query, key = transformers.models.llama.modeling_llama.apply_rotary_pos_emb(query, key, cos, sin)

    attention = PagedAttention(kernels_for(device, dtype), heads)
    attention.use(memory := torch.zeros(2 * attention.page_bytes, dtype=torch.uint8, device=device.place))
    rotary = (cos.to(device.place), sin.to(device.place), norms.to(device.place) if normed else None, 1e-5)
    found = attention(qkv.to(device.place), place(Step.pack([0] * 9, [[0, 9]], [1], []), device), rotary)
    assert_near(memory.view(dtype).view(2 * PAGE, 4, 24)[PAGE:][:9], torch.cat([key, value], 1))
    assert_near(found, plain_attention(torch.cat([query, key, value], 1).flatten(1), heads))


def test_norm_and_activation(device, dtype):
    x, weight = noise(3, 2200, dtype=dtype), noise(2200, dtype=torch.float32)
    norm = RmsNorm(None, SimpleNamespace(norm=SimpleNamespace(weight=weight, variance_epsilon=1e-5)))
    assert_near(norm.to(device.place)(x.to(device.place)), torch.rms_norm(x.float(), [2200], weight, 1e-5))
    assert_near(gate(x.to(device.place)), torch.nn.functional.silu(x.float()[:, :1100]) * x.float()[:, 1100:])


@pytest.mark.parametrize("quantize", [long_unless(GPU, None), "int8"])
def test_the_checks_at_load_find_no_fault(device, tiny, quantize):
    folder = tiny("qwen3", num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)
    verdicts = try_backends(
        device, Precision("float16", quantize), whole_stage(folder, device, "float16").shapes.uses
    )
    tried = [
        "attention",
        "norm",
        "attention block",
        "MLP block",
        "sampling",
        *(["quantised linear"] if quantize else []),
    ]
    assert verdicts == {f"Triton {name}": None for name in tried}
