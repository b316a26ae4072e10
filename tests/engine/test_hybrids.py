"""Models whose rows hold more than pages: a recurrent state, or a window that moves."""

import pytest

from tests.support.bits import LocalEngine, model_at
from tests.support.ranks import PAGED_PATH
from tests.support.reference import assert_all_greedy, long_unless, tokens_of, varied_requests
from tests.support.requests import changed, request_of
from tests.support.tiny import HYBRIDS


def greedy(prompt, max_tokens=6):
    return request_of(prompts=[prompt], max_tokens=max_tokens, logprobs=0, ignore_eos=True)


@pytest.mark.parametrize("kernels", ["auto", "plain"])
@pytest.mark.parametrize("family", [long_unless(name == "qwen3.5", name) for name in HYBRIDS])
def test_rows_go_on_from_the_states_saved_at_two_levels_of_prefix(ranks, tiny, family, kernels):
    system, texts = list(range(10, 50)), [list(range(at, at + 60)) for at in (100, 200)]
    requests = [greedy(system + text + [question]) for text in texts for question in (5, 6, 7)]
    pipeline = ranks(2) if kernels == "auto" else ranks(1, kernels="plain")
    results = pipeline.run(tiny(family), requests, fresh=True)
    assert_all_greedy(tiny(family), requests, results)
    assert pipeline.path == PAGED_PATH
    assert [result["cached_tokens"] for result in results] == [0, 96, 96, 32, 96, 96]


def test_a_hybrid_rows_samples_do_not_depend_on_its_neighbours(ranks, tiny):
    requests = [changed(one, seed=seed) for seed, one in enumerate(varied_requests(6, temperature=1.0, n=2))]
    together = tokens_of(ranks(1).run(tiny("qwen3.5"), requests))
    assert tokens_of([ranks(1).run(tiny("qwen3.5"), [one])[0] for one in requests]) == together


@pytest.mark.long
def test_hybrid_rows_wait_for_a_state_and_restart_for_a_page(ranks, tiny):
    requests = varied_requests(6, longest=20, max_tokens=170)
    results = ranks(1).run(tiny("qwen3.5"), requests, kv_cache=400_000)
    assert_all_greedy(tiny("qwen3.5"), requests, results)
    assert 1 < max(result["batch_size"] for result in results) < len(requests)


@pytest.mark.long
def test_a_large_default_limit_takes_room_only_once_a_row_grows_into_it(tiny):
    folder = tiny("qwen3.5", max_position_embeddings=8192)
    model, engine = model_at(folder, kv_cache=500_000), LocalEngine()
    runner = engine.manager.open(model).runner
    chats = [changed(greedy([5 + row], 4096), fit_context=True, grammar=("regex", "yes")) for row in range(8)]
    assert max(result["batch_size"] for result in engine.run(model, chats)) > 1
    longest = greedy([7] * (runner.sizes.pages * 16 - 140), 150)
    before = runner.sizes
    assert_all_greedy(folder, [longest], engine.run(model, [longest]))
    assert runner.sizes.pages > before.pages


def test_a_recurrent_layer_of_another_kind_takes_the_general_path(ranks, tiny):
    folder = tiny("qwen3.5", hidden_act="gelu")
    requests = varied_requests(4, longest=8, max_tokens=2)
    assert_all_greedy(folder, requests, ranks(1).run(folder, requests))
    assert ranks(1).path.endswith("recurrent layers of a kind that has no kernel")


@pytest.mark.parametrize(
    ("family", "size"),
    [("gemma3", 1), ("mistral", 2), long_unless(False, "gemma4", 2), long_unless(False, "qwen2", 3)],
)
def test_rows_far_longer_than_the_cache_run_since_their_windows_free_old_pages(ranks, tiny, family, size):
    changes = {"layer_types": ("sliding_attention",) * 3 + ("full_attention",)} if family == "gemma3" else {}
    folder = tiny(family, **changes)
    page = 16 * 2 * 2 * 16 * 4  # of one layer. A row of 470 tokens has 30 in each.
    room = {"gemma3": 84, "mistral": 30, "gemma4": 88, "qwen2": 55}[family] * page
    prefix = [2 + at * 7 % 350 for at in range(300)]
    requests = [greedy(prefix + [own] * 90, max_tokens=80) for own in (5, 6, 7)]
    results = ranks(size).run(folder, requests, kv_cache=room, max_batch_tokens=100)
    assert_all_greedy(folder, requests, results)
    assert (ranks(size).path, len(ranks(size).layers)) == (PAGED_PATH, size)
