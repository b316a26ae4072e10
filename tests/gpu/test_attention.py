"""Attention's packed tiles, shared prefixes, FP8 cache and skipped tokens, against plain torch and transformers."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from batchline.models.cache_sizes import CacheSizes
from batchline.models.kernels.choosing.candidates import Work
from batchline.models.kernels.choosing.workloads import _attention_step
from batchline.models.kernels.cuda.attention import prefixes
from batchline.models.kernels.cuda.attention.paged import PagedAttention
from batchline.models.kernels.cuda.attention.spans import BEGIN, POSITION, TOKENS, cut_spans, trim_spans
from batchline.models.kernels.cuda.attention.tiles import NO_PASS, Tile
from batchline.models.kernels.cuda.graphs import choose_bucket
from batchline.models.kernels.cuda.step import lay_out, pad
from batchline.models.kernels.trials import _sharing_step
from batchline.models.operations import Heads, Operation
from batchline.models.quantised import FP8
from batchline.models.step import PAGE, StatePlaces, Step
from tests.gpu.test_kernels import GPU, assert_near, kernels_for, noise
from tests.support.kernels import whole_stage
from tests.support.reference import long_unless, plain_attention, reference_logprobs


@pytest.fixture
def short_prefixes(monkeypatch):
    """Let a page that two chunks share be worth a pass, since the interpreter is slow."""
    least = {
        "LEAST_CHUNKS": 2,
        "LEAST_KEYS": PAGE,
        "LEAST_READS": 0,
        "LEAST_STEP_READS": 1,
        "KEYS_A_TOKEN": 1,
    }
    for name, value in (least | {"PIECE_KEYS": 128}).items():
        monkeypatch.setattr(prefixes, name, value)


def step_of(rows, wanted=()):
    """Each row is its shared pages, its first position and its tokens. The rest of its pages are its own."""
    own = iter(range(1 + max(max(shared, default=0) for shared, _, _ in rows), 1 << 30))
    tables = [
        [*shared, *(next(own) for _ in range(-(-(first + count) // PAGE) - len(shared)))]
        for shared, first, count in rows
    ]
    chunks = [row[1:] for row in rows]
    return Step.pack([0] * sum(count for _, count in chunks), chunks, np.concatenate(tables), wanted)


def slots_of(step, chunk):
    """Of all that a chunk's last token sees."""
    table = step.pages[step.page_starts[chunk] : step.page_starts[chunk + 1]]
    return (table[:, None] * PAGE + np.arange(PAGE)).ravel()[: step.positions[step.starts[chunk + 1] - 1] + 1]


def attend(device, dtype, heads, step, insisted=(), only_wanted=False, fp8=False):
    """The kernel's answers and the right ones. Every slot that no token should see holds NaN."""
    wide = heads.queries * heads.size
    by_slot = noise(int(step.pages.max() + 1) * PAGE, wide + 2 * heads.keys * heads.size, dtype=dtype)
    if fp8:
        by_slot[step.slots[0], -1] = 1000  # which is beyond FP8
    held = by_slot[:, wide:].clamp(-448, 448).to(FP8) if fp8 else by_slot[:, wide:]
    exact = torch.cat([by_slot[:, :wide].float(), held.float()], 1)
    cache, expected = torch.full(held.shape, torch.nan), []
    for chunk, count in enumerate(np.diff(step.starts)):
        slots = slots_of(step, chunk)
        seen = slots[-(count + heads.window - 1) :] if heads.window else slots
        cache[seen] = held.float()[seen]
        answers = plain_attention(exact[slots], heads)
        if heads.sinks:  # a sink takes its share as a key before all others would, if that had no value
            answers *= share_beside_sinks(exact[slots], heads).repeat_interleave(heads.size, 1)
        expected.append(answers[-count:])
    cache[step.slots] = torch.nan
    kernels = kernels_for(device, dtype, fp8_kv_cache=fp8)
    attention = kernels.attention(heads)
    assert isinstance(attention, PagedAttention)
    for work, candidate in insisted:
        kernels.choice(attention, heads).insist(work, candidate)
    attention.use(cache.to(held.dtype).view(torch.uint8).flatten().to(device.place))
    found = attention(by_slot[step.slots].to(device.place), kernels.upload(step), only_wanted=only_wanted)
    return found, torch.cat(expected)


def share_beside_sinks(qkv, heads):
    """For heads with one KV head, and nothing else that changes their scores."""
    by_head = qkv.view(len(qkv), -1, heads.size)
    scores = torch.einsum("qhd,kd->hqk", by_head[:, : heads.queries], by_head[:, heads.queries]) * heads.scale
    weights = scores.exp().tril().sum(2).T
    return weights / (weights + torch.tensor(heads.sinks).exp())


# Two prefixes. The first is cut into pieces, and two of its rows share more. A chunk that fills shared pages, a row
# that shares nothing, and one with enough keys of its own to be split.
LONG, SHORT = list(range(17)), [30, 20]
SHARING = [
    (LONG, 275, 1),
    (SHORT, 0, 33),
    ([*LONG, 25], 290, 1),
    (SHORT, 32, 2),
    ([], 20, 1),
    ([*LONG, 25], 288, 11),
    (SHORT, 330, 1),
]
SCORINGS = {
    "sinks": Heads(2, 1, 16, 0.25, sinks=(5.0, -3.0)),
    "alibi and a cap": Heads(2, 2, 24, 0.3, softcap=2.0, slopes=(0.05, 0.001)),
    "a window": Heads(2, 1, 16, 0.25, window=40),
}
SMALL_TILES = [(work, Tile(16, 64, 4, 1)) for work in (Work.DECODING, Work.PROMPTS, Work.SHARED_PREFIX)]


@pytest.mark.parametrize("name", SCORINGS)
def test_prefixes_are_read_once_and_merged_with_each_rows_own_keys(device, short_prefixes, name):
    step = step_of(SHARING)
    sharing = prefixes.plan_sharing(step)
    assert sharing.covered.tolist() == [272, 0, 288, 32, 0, 288, 32]
    assert sharing.parts.tolist() == [2, 0, 3, 1, 0, 3, 1]
    assert_near(*attend(device, torch.float32, SCORINGS[name], step, SMALL_TILES))


def test_a_pass_is_what_reads_the_prefix_unless_the_device_prefers_none(device, short_prefixes, monkeypatch):
    plan = prefixes._plan_passes

    def without_keys(*given):
        sharing = plan(*given)
        sharing.passes[:, POSITION] = sharing.passes[:, BEGIN]
        return sharing

    monkeypatch.setattr(prefixes, "_plan_passes", without_keys)
    case = (device, torch.float16, Heads(2, 1, 16, 0.25), step_of([([0], 17, 1)] * 2))
    assert_near(*attend(*case, [(Work.SHARED_PREFIX, NO_PASS)]))
    with pytest.raises(AssertionError, match="not close"):
        assert_near(*attend(*case))
    monkeypatch.setattr(prefixes, "SHARE_PREFIXES", False)
    assert_near(*attend(*case))


@pytest.mark.parametrize("window", [None, 90])
def test_a_group_of_seven_packs_into_tiles_that_are_masked_only_at_their_edges(device, window):
    step = step_of([([], 125, 21), ([], 0, 3)])
    heads = Heads(7, 1, 16, 0.25, window=window)
    assert_near(*attend(device, torch.float16, heads, step, [(Work.PROMPTS, Tile(64, 32, 4, 3))]))


@pytest.mark.parametrize("size", [long_unless(GPU, size) for size in (96, 256, 512)])
def test_every_candidate_is_right(device, dtype, short_prefixes, size):
    heads, step = Heads(3, 1, size, size**-0.5), step_of([(LONG[:9], 150, 1), (LONG[:9], 144, 12)])
    contests = PagedAttention.contests(heads, kernels_for(device, dtype))
    for pair in {(contest.work, one) for contest in contests for one in contest.candidates}:
        assert_near(*attend(device, dtype, heads, step, [pair]))


def test_an_fp8_cache_rounds_only_keys_and_values(device, short_prefixes):
    if not device.fp8:
        pytest.skip("this card has no FP8")
    step = step_of([([0, 1], 40, 9), ([0, 1], 35, 1)])
    found, expected = attend(device, torch.float16, Heads(2, 1, 16, 0.25), step, fp8=True)
    assert_near(found, expected)


def test_only_wanted_tokens_attend_in_the_last_layer(device, short_prefixes):
    wanted = [7, 9, 21]
    step = step_of([([0], 16, 10), ([0], 20, 12), ([], 0, 3)], wanted)
    found, expected = attend(device, torch.float16, Heads(2, 1, 16, 0.25), step, only_wanted=True)
    is_right = (found.cpu() - expected).abs().amax(1) < 0.01
    assert is_right.nonzero().flatten().tolist() == [7, 8, 9, 21]


@pytest.mark.parametrize("graphs", [True, False])
def test_a_stage_shares_prefixes_and_finishes_only_wanted_tokens(
    device, tiny, short_prefixes, monkeypatch, graphs
):
    monkeypatch.setattr("batchline.models.kernels.cuda.graphs.FEW_ROWS", 4)
    monkeypatch.setattr("batchline.models.kernels.cuda.graphs.FEW_PASSES", 2)
    monkeypatch.setattr("batchline.models.kernels.cuda.graphs._MIXED", (24,) if graphs else (1,))
    folder = tiny("llama", num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)
    stage = whole_stage(folder, device.with_plain([Operation.NORM]))
    stage.kernels.allocate(CacheSizes(pages=3))
    rows = []
    for block in stage._trunk.layers[0].children():
        closing = block.closing.add_to
        block.closing.add_to = lambda x, *rest, closing=closing: rows.append(len(x)) or closing(x, *rest)
    prefix = list(range(2, 18))
    step = step_of([([0], 0, 16), ([0], 16, 1), ([0], 16, 2)], wanted=[0, 16, 18])
    step = replace(step, token_ids=np.array([*prefix, 30, 40, 41], np.int32))
    found = stage.logits(stage.forward(step, None)).log_softmax(1).cpu()
    expected = [reference_logprobs(folder, one)[-1] for one in (prefix[:1], [*prefix, 30], [*prefix, 40, 41])]
    torch.testing.assert_close(found, torch.stack(expected), atol=1e-3, rtol=0)
    assert set(rows) == {4 if graphs else 3}
    assert [bucket.passes for bucket in stage.kernels.graphs.buckets] == [2] * graphs
    stage.kernels.vacate()


def random_tree(rng):
    """Rows below a tree of prefixes, in any order."""
    rows, pages = [], iter(range(1 << 30))

    def grow(shared, depth):
        shared = shared + [next(pages) for _ in range(rng.choice([0, 3, 9, 40, 130]))]
        for _ in range(rng.choice([1, 2, 6])):
            if depth and rng.random() < 0.7:
                grow(shared, depth - 1)
            else:
                first = max(len(shared) * PAGE + rng.randrange(-20, 40), 0)
                count = rng.choice([1, 1, 1, 3, 50, 200])
                rows.append((shared[: (first + count) // PAGE], first, count))

    for _ in range(3):
        grow([], 2)
    rng.shuffle(rows)
    return rows


def test_passes_and_spans_give_each_token_each_of_its_keys_once():
    with_passes = 0
    for seed in range(12):
        rng = random.Random(seed)
        step = step_of(random_tree(rng))
        wanted = np.array(sorted(rng.sample(range(len(step.slots)), len(step.slots) // 9)))
        sharing = prefixes.plan_sharing(step)
        with_passes += len(sharing.passes) > 0
        parts = {}
        for first, count, end, table, begin, piece, _ in sharing.passes.tolist():
            assert begin % PAGE == end % PAGE == 0
            for token, part in sharing.sharers[first : first + count].tolist():
                assert part + piece not in parts
                parts[part + piece] = (
                    token,
                    step.pages[table + begin // PAGE : table + end // PAGE].tolist(),
                )
        assert max(parts, default=0) < len(sharing.sharers) + prefixes.SPARE_PARTS
        every = cut_spans(step, sharing)
        for spans, needed in ((every, range(len(step.slots))), (trim_spans(every, wanted), wanted)):
            answered = []
            for first, count, position, table, begin, part, each in spans.tolist():
                assert begin <= position == step.positions[first]
                answered += range(first, first + count)
                for offset in range(count):
                    own = [parts[part + offset * each + number] for number in range(each)]
                    assert all(token == first + offset for token, _ in own)
                    read = [page for _, pages in own for page in pages]
                    assert read == step.pages[table : table + begin // PAGE].tolist()
            assert len(answered) == len(set(answered)) and set(answered) >= set(needed)
    assert with_passes >= 6


@pytest.mark.parametrize(
    ("rows", "passes"),
    [
        ([(range(125), 2060, 1)] * 992 + [(range(125), 2000, 50)] * 32, 21),  # a job with one prefix
        ([(range(125), 2060, 1)] * 32, 7),  # its end, in pieces
        (
            [(range(20 * (row // 4) * 2, 20 * (row // 4 + 1) * 2), 650, 1) for row in range(1024)],
            256,
        ),  # samples
        ([(range(22), 352, 3)] * 1000, 24),  # the branches of labels
        ([([], 0, 350)] * 11, 0),
        ([([], 2060, 1)] * 64, 0),
        ([(range(7), 2060, 1)] * 64, 0),  # too short to pay
    ],
)
def test_real_steps_get_their_passes_and_fit_a_graph(rows, passes):
    ends = np.cumsum([count for _, _, count in rows]) - 1
    fields = lay_out(step_of(rows, ends))
    assert len(fields["passes"]) == passes
    bucket = choose_bucket(fields)
    padded = pad(fields, bucket)
    assert padded["passes"][:, TOKENS].sum() == fields["passes"][:, TOKENS].sum()
    if bucket.rows < bucket.tokens:  # or two rows would race to write one token
        assert len(set(padded["wanted"])) == bucket.rows


def test_recurrent_layers_still_see_that_short_chunks_are_not_decoding():
    step = step_of([(range(22), 352, 3)] * 32)
    assert len(lay_out(step)["prefills"]) == 0
    fields = lay_out(replace(step, states=StatePlaces.in_one_place(step)))
    assert len(fields["prefills"]) == 32 and len(fields["passes"])


def test_the_check_at_load_and_the_contests_have_passes_to_try(monkeypatch):
    monkeypatch.setattr("batchline.models.kernels.trials.LONG_CONTEXT", 300)  # as on a card
    fields = lay_out(_sharing_step())
    assert (
        len(fields["passes"]) == 2
        and fields["prefills"][:, BEGIN].any()
        and fields["decodes"][:, BEGIN].all()
    )
    assert len(lay_out(_attention_step(Work.SHARED_PREFIX, 13))["passes"])
